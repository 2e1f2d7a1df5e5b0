"""Runs a job again, to look at one of its steps or to compare it with another."""
