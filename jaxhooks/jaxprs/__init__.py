"""Reads, runs and rewrites jaxprs."""
