"""Reads the partitioning that Flax models carry with their parameters."""

import sys
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def annotated_specs(state: Any) -> list[PartitionSpec | None]:
    """Flax's spec for each of the state's leaves, static ones included, or None."""
    if "flax" not in sys.modules:  # then the state has none, and Flax is slow to import
        return [None] * len(jax.tree.leaves(state))
    from flax import linen, nnx
    from flax.linen.spmd import logical_to_mesh_axes

    def spec_of(node: Any) -> PartitionSpec | None:
        if isinstance(node, linen.LogicallyPartitioned):
            return logical_to_mesh_axes(node.names, node.rules)
        if isinstance(node, linen.Partitioned):
            return node.get_partition_spec()
        if isinstance(node, nnx.Variable):
            given = node.get_metadata().get("out_sharding")
            if isinstance(given, NamedSharding):
                return given.spec
            if given and isinstance(given, tuple | list | PartitionSpec):
                spec: PartitionSpec = nnx.get_partition_spec(node).get_raw_value()
                return spec
        return None

    boxes = jax.tree.leaves(state, lambda node: isinstance(node, linen.Partitioned | nnx.Variable))
    return [spec_of(box) for box in boxes for _ in jax.tree.leaves(box)]
