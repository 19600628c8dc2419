"""Data, engine, environments and rewards, joined to make scored groups."""
