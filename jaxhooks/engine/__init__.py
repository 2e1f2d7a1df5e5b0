"""Runs a job. `trainer.py` has the order of events."""
