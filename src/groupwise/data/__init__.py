"""Rows from files and datasets in, prompts out."""
