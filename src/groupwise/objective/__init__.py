"""Tensors in, loss and metrics out. Imports only torch."""
