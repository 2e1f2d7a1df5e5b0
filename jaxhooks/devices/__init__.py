"""Chips, meshes, sharding and agreement between processes."""
