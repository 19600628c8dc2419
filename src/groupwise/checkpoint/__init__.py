"""Writes checkpoints, and resumes a run from them."""
