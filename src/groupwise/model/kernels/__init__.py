"""Faster implementations of linear and decoder layers, which change results only by rounding."""
