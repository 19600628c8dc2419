"""A transformers model as a function from token rows to log-probs."""
