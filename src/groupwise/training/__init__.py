"""The one loop: sample, score, weigh, update, log."""
