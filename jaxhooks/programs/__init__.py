"""Traces and compiles the step, and dispatches it."""
