"""Prompts in, groups of rollouts out."""
