"""Checks a step for the bugs that raise nothing. A check that cannot follow passes over."""
