"""Builds a step function and its state from a loss function and an optimizer."""
