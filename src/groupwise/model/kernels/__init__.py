"""Faster routines for a layer's work, which change results by rounding alone."""
