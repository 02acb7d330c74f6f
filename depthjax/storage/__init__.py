"""Stored forms: a run's description, checkpoints, exported weights, and the records of predictions."""
