"""Reads values from inside a step, and dumps them."""
