"""Saves, commits, verifies and restores checkpoints."""
