"""Finds why a run is not learning, from its metrics and its recipe."""
