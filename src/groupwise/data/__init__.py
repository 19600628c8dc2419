"""Data loading: turns rows from files and datasets into tokenized prompts and training examples."""
