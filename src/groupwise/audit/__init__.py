"""The loss audit: tests any policy loss for the guarantees that groupwise's objective gives."""
