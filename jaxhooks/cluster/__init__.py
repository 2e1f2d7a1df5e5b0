"""Joins the processes of a cluster, and lets them meet."""
