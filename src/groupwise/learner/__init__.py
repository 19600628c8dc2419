"""Model and objective, joined to turn a batch into new weights."""
