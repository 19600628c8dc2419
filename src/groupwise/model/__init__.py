"""Tokens to log-probs: loads, runs and saves a transformers model."""
