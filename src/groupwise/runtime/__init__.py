"""The process that a run lives in: its device, its ranks, signals and random generators."""
