"""Chips, meshes, sharding and transfers."""
