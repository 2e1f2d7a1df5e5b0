"""A batch that the devices cannot share equally travels padded, and is cut back on the devices."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import tree_leaves

from jaxhooks.data.rows import count_rows
from jaxhooks.data.shards import devices_per_share, local_rows
from jaxhooks.devices.mesh import DATA
from jaxhooks.trees import is_key


@functools.partial(jax.tree_util.register_dataclass, data_fields=["padded"], meta_fields=["rows"])
@dataclass(frozen=True)
class Ragged:
    """A padded batch. Its real rows are part of its structure, and so of its layout.

    Attributes:
        padded: the batch, with each process's share padded to one length.
        rows: for each process, its number and how many rows of its share are real.
    """

    padded: Any
    rows: tuple[tuple[int, int], ...]

    def real_rows(self, mesh: Mesh) -> Any:
        """While tracing, the batch without its padding."""
        length = count_rows(self.padded)
        shares = [local_rows(mesh, length, process=process)[:rows] for process, rows in self.rows]
        real = np.unique(np.concatenate(shares))

        def cut(leaf: jax.Array) -> Any:
            if not leaf.ndim:
                return leaf
            if DATA in mesh.explicit_axes:
                whole = jax.sharding.reshard(leaf, PartitionSpec())[real]
                even = len(real) % mesh.shape[DATA] == 0
                return jax.sharding.reshard(whole, PartitionSpec(DATA)) if even else whole
            # Inside a program the compiler can share out any number of rows.
            return jax.lax.with_sharding_constraint(leaf[real], PartitionSpec(DATA))

        return jax.tree.map(cut, self.padded)


def rows_of(batch: Any) -> int | None:
    """The length of the batch's first array, or None if it has only scalars."""
    for leaf in tree_leaves(batch):
        if shape := getattr(leaf, "shape", None):
            return int(shape[0])
    return None


def as_arrays(batch: Any) -> Any:
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), batch
    )


def pad(batch: Any, rows: dict[int, int], mesh: Mesh) -> Ragged:
    """`batch` is this process's share, and `rows` has the length of each process's."""
    batch = as_arrays(batch)
    longest, mine = max(rows.values()), count_rows(batch)
    length = longest + -longest % devices_per_share(mesh)

    def pad_leaf(leaf: Any) -> Any:
        if not leaf.ndim:
            return leaf
        if is_key(leaf):
            return leaf[np.arange(length) % mine]
        padded = np.zeros((length, *leaf.shape[1:]), leaf.dtype)
        padded[:mine] = jax.device_get(leaf)
        return padded

    return Ragged(jax.tree.map(pad_leaf, batch), tuple(rows.items()))
