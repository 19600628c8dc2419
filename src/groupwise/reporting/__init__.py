"""What a run tells its user: metrics, progress and the run folder."""
