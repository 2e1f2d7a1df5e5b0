"""Finds where a NaN began, and keeps that step."""
