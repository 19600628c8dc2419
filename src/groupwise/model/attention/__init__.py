"""Attention on the prefix tree, and the function through which a transformers model calls it."""
