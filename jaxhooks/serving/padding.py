"""Pads batches until every device, in every process, has equally many rows."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhooks.cluster.peers import Peers
from jaxhooks.data.rows import count_rows
from jaxhooks.data.shards import devices_per_share
from jaxhooks.trees import is_key


def padded_batches(batches: Iterator[Any], mesh: Mesh) -> Generator[tuple[Any, int]]:
    """A padded copy of each batch, and how many of its rows are real."""
    devices = devices_per_share(mesh)
    counted = ((batch, count_rows(batch)) for batch in batches)
    if not mesh.is_multi_process:
        for batch, rows in counted:
            if rows:
                yield _padded(batch, rows + -rows % devices), rows
        return
    with contextlib.closing(Peers()) as peers:
        batch = None
        while True:
            # A process whose data has ended goes on with its last batch: the others need it.
            batch, count = next(counted, (batch, None))
            shapes = [(np.shape(leaf)[1:], np.ndim(leaf)) for leaf in jax.tree.leaves(batch)]
            reports = peers.exchange([count, shapes])
            counts = [count for count, _ in reports if count is not None]
            if not counts:
                return
            if most := max(counts):
                _check_alike([shapes for _, shapes in reports])
                yield _padded(batch, most + -most % devices), count or 0


def _check_alike(shapes: list[Any]) -> None:
    for process, found in enumerate(shapes):
        if not found:
            raise ValueError(f"Process {process} has no batches. Give every process at least one.")
        if found != shapes[0]:
            first, other = ([tuple(row) for row, _ in each] for each in (shapes[0], found))
            raise ValueError(
                f"Process 0 has examples of the shapes {first}, and process {process} of {other}. "
                "Pad the examples of all processes to the same shapes."
            )


def _padded(batch: Any, rows: int) -> Any:
    def pad(leaf: Any) -> Any:
        if np.ndim(leaf) and not len(leaf):
            return np.zeros((rows, *leaf.shape[1:]), leaf.dtype)
        if np.ndim(leaf) and len(leaf) != rows:
            host = leaf if is_key(leaf) else np.asarray(leaf)
            return host[np.minimum(np.arange(rows), len(leaf) - 1)]
        # The loader may fill its buffers again while the device still reads them.
        return leaf if isinstance(leaf, jax.Array) else np.array(leaf)

    return jax.tree.map(pad, batch)
