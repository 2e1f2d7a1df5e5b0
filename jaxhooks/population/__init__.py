"""Trains many members in one program."""
