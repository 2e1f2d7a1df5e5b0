"""Which part of each batch a process supplies."""

import functools
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhooks.devices.mesh import DATA, make_mesh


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
    mine = _positions(mesh, process)
    shares = sorted(set(_positions_by_process(mesh).values()))
    return DataShard(shares.index(mine), len(shares))


def local_rows(mesh: Mesh, global_rows: int, *, process: int | None = None) -> np.ndarray:
    """The sorted rows of a global batch that this process, or `process`, owns."""
    mine = _positions(mesh, process)
    size = mesh.shape.get(DATA, 1)
    if global_rows % size:
        raise ValueError(
            f"A batch has {global_rows} rows, which the mesh's {size} {DATA!r} devices cannot "
            f"share equally. Use a batch size that is a multiple of {size}."
        )
    return np.arange(global_rows).reshape(size, -1)[list(mine)].ravel()


def _positions(mesh: Mesh, process: int | None) -> tuple[int, ...]:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, such as jh.make_mesh() gives, but is {mesh!r}.")
    process = jax.process_index() if process is None else process
    by_process = _positions_by_process(mesh)
    if process not in by_process:
        raise ValueError(
            f"Process {process} has no device in the mesh, which is on the processes "
            f"{sorted(by_process)}. Make the mesh from the devices of all processes."
        )
    return by_process[process]


@functools.lru_cache(maxsize=16)
def _positions_by_process(mesh: Mesh) -> dict[int, tuple[int, ...]]:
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
