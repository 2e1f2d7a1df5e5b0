"""Scores a state, or a job's checkpoints, on held-out batches."""
