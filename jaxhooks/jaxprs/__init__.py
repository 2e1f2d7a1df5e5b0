"""Reads, runs and rewrites jaxprs.

No other folder walks over a jaxpr's equations, or knows how JAX's versions lay them out. Code
elsewhere gives a rule for one equation to `interpret`, `follow`, `rewritten` or `run_probed`, or
searches the `Graph` that is made here.
"""
