"""Explains a spike of the loss."""
