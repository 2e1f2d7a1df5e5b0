"""The rows of a batch: which of them a process supplies, and how they are counted."""

import functools
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import tree_leaves

from jaxhooks.devices.mesh import DATA, check_mesh, make_mesh
from jaxhooks.trees import PyTree


class DataShard(NamedTuple):
    """Share `index` of `count` equal shares of the data."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    count: int  # type: ignore[assignment]


def data_shard(mesh: Mesh | None = None, *, process: int | None = None) -> DataShard:
    """The share of the data that this process, or `process`, yields on `mesh`.

    Its batches have `1 / count` of the global batch's rows. Processes whose devices hold the same
    rows get the same `index`, and must yield the same batches.
    """
    mesh = make_mesh() if mesh is None else mesh
    mine = _places(mesh, process)
    shares = sorted(set(_places_by_process(mesh).values()))
    return DataShard(shares.index(mine), len(shares))


def local_rows(mesh: Mesh, global_rows: int, *, process: int | None = None) -> np.ndarray:
    """The sorted rows of a global batch that this process, or `process`, owns."""
    mine = _places(mesh, process)
    size = mesh.shape.get(DATA, 1)
    if global_rows % size:
        raise ValueError(
            f"A batch has {global_rows} rows, which the mesh's {size} {DATA!r} devices cannot "
            f"share equally. Use a batch size that is a multiple of {size}."
        )
    return np.arange(global_rows).reshape(size, -1)[list(mine)].ravel()


def uneven_share(mesh: Mesh, global_rows: int) -> np.ndarray:
    """As `local_rows`, for any number of rows. The last devices get fewer."""
    share = local_rows(mesh, global_rows + -global_rows % mesh.shape.get(DATA, 1))
    return share[share < global_rows]


def _places(mesh: Mesh, process: int | None) -> tuple[int, ...]:
    check_mesh(mesh)
    process = jax.process_index() if process is None else process
    by_process = _places_by_process(mesh)
    if process not in by_process:
        raise ValueError(
            f"Process {process} has no device in the mesh, which is on the processes "
            f"{sorted(by_process)}. Make the mesh from the devices of all processes."
        )
    return by_process[process]


@functools.lru_cache(maxsize=16)
def _places_by_process(mesh: Mesh) -> dict[int, tuple[int, ...]]:
    """Where on the data axis each process has devices."""
    axis = mesh.axis_names.index(DATA) if DATA in mesh.axis_names else None
    found = defaultdict(set)
    for place, device in np.ndenumerate(mesh.devices):
        found[device.process_index].add(0 if axis is None else place[axis])
    by_process = {process: tuple(sorted(found[process])) for process in sorted(found)}
    shares = set(by_process.values())
    if len(set(map(len, shares))) > 1 or sum(map(len, shares)) != mesh.shape.get(DATA, 1):
        raise ValueError(
            f"On the mesh {dict(mesh.shape)} the processes cannot take equal, separate shares of "
            f"a batch: their places on the {DATA!r} axis are {by_process}. Give all processes "
            "equally many devices, and let the product of the other axes divide that number or "
            "be a multiple of it."
        )
    return by_process


def devices_per_share(mesh: Mesh) -> int:
    """Into how many parts the mesh splits this process's rows."""
    return int(mesh.shape.get(DATA, 1)) // data_shard(mesh).count


def rows_of(batch: PyTree) -> int | None:
    """The length of the batch's first array, or None if it has only scalars."""
    for leaf in tree_leaves(batch):
        if shape := getattr(leaf, "shape", None):
            return int(shape[0])
    return None
