"""The `groupwise` command."""
