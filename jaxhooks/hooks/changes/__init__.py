"""Compares a start of a job with the one before it."""
