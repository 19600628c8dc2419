"""Reporting to the user: metrics, progress, the run folder, diagnosis, trackers and the HTML report."""
