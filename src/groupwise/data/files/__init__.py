"""Reads data files, as people save them, into rows."""
