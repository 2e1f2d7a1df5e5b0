"""The rows of a batch: which of them a process supplies, and how they are counted."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import tree_leaves

from jaxhooks.devices.mesh import DATA, choose_mesh, data_axis
from jaxhooks.trees import PyTree

Axes = tuple[str, ...]  # of a mesh


class DataShard(NamedTuple):
    """The share `index` of `count` equal shares of the data."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    count: int  # type: ignore[assignment]


def data_shard(
    mesh: Mesh | None = None, batch_sharding: Any = None, *, process: int | None = None
) -> DataShard:
    """The share of the data that this process, or `process`, yields on `mesh`.

    Its batches have `1 / count` of the global batch's rows. Processes whose devices hold the same
    rows get the same `index`, and must yield the same batches.

    Args:
        mesh: the job's. By default the ambient one, or else all devices.
        batch_sharding: the job's, if it has one. The share follows the axes that split the rows.
    """
    mesh = choose_mesh(mesh, shardings=batch_sharding)
    return shard_over(mesh, axes_of_shares(mesh, batch_sharding), process)


def axes_of_shares(mesh: Mesh, batch_sharding: Any) -> Axes:
    """The mesh's axes that split rows, among the specs that `batch_sharding` has in any form."""
    specs = []
    data = data_axis(mesh)
    kinds = PartitionSpec | NamedSharding | None
    for entry in tree_leaves(batch_sharding, is_leaf=lambda node: isinstance(node, kinds)):
        spec = entry.spec if isinstance(entry, NamedSharding) else entry
        if isinstance(spec, PartitionSpec):
            specs.append(axes_by_dimension(spec))
        elif entry is None:
            specs.append(((data,),))
    return rows_among(mesh, specs)[1] if specs else (data,)


def axes_by_dimension(spec: PartitionSpec) -> tuple[Axes, ...]:
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in spec)


def rows_among(mesh: Mesh, specs: Sequence[tuple[Axes, ...]]) -> tuple[list[int | None], Axes]:
    """Which dimension has the rows under each spec, and over which axes processes share those.

    The rows are what the data axis splits. Where no spec names it, they are axis 0, if that is
    split between processes. A share follows the axes that all arrays with rows begin with.
    """
    data = data_axis(mesh)
    dims = [next((d for d, axes in enumerate(spec) if data in axes), None) for spec in specs]
    if all(dim is None for dim in dims):
        dims = [0 if spec and _count(mesh, spec[0]) > 1 else None for spec in specs]
    splits = [spec[dim] for spec, dim in zip(specs, dims, strict=True) if dim is not None]
    common: Axes = ()
    for axes in zip(*splits, strict=False):
        if len(set(axes)) > 1:
            break
        common += axes[:1]
    count = _count(mesh, common)
    is_as_by_data = (count == 1 or common[0] == data) and count == _count(mesh, (data,))
    return dims, (data,) if splits and is_as_by_data else common


def shard_over(mesh: Mesh, axes: Axes, process: int | None = None) -> DataShard:
    """The share of this process, or `process`, of rows that are split over these axes."""
    mine = _places(mesh, axes, process)
    shares = sorted(set(_places_by_process(mesh, axes).values()))
    return DataShard(shares.index(mine), len(shares))


def local_rows(
    mesh: Mesh, global_rows: int, axes: Axes = (DATA,), *, process: int | None = None
) -> np.ndarray:
    """The sorted rows of a global batch that this process, or `process`, owns."""
    mine = _places(mesh, axes, process)
    size = ways(mesh, axes)
    if global_rows % size:
        raise ValueError(
            f"A batch has {global_rows} rows, which the mesh's {size} {in_words(axes)} devices "
            f"cannot share equally. Use a batch size that is a multiple of {size}."
        )
    return np.arange(global_rows).reshape(size, -1)[list(mine)].ravel()


def uneven_share(mesh: Mesh, global_rows: int, axes: Axes) -> np.ndarray:
    """The `local_rows` of a batch with any number of rows. The last devices get fewer."""
    share = local_rows(mesh, global_rows + -global_rows % ways(mesh, axes), axes)
    return share[share < global_rows]


def ways(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def in_words(axes: Axes) -> str:
    return " and ".join(map(repr, axes))


def _count(mesh: Mesh, axes: Axes) -> int:
    return len(set(_places_by_process(mesh, axes).values()))


def _places(mesh: Mesh, axes: Axes, process: int | None) -> tuple[int, ...]:
    process = jax.process_index() if process is None else process
    by_process = _places_by_process(mesh, axes)
    if process not in by_process:
        raise ValueError(
            f"Process {process} has no device in the mesh, which is on the processes "
            f"{sorted(by_process)}. Make the mesh from the devices of all processes."
        )
    return by_process[process]


@functools.lru_cache(maxsize=64)
def _places_by_process(mesh: Mesh, axes: Axes) -> dict[int, tuple[int, ...]]:
    """Which of the parts into which these axes split the rows each process has devices for."""
    dims = [mesh.axis_names.index(axis) for axis in axes if axis in mesh.axis_names]
    found = defaultdict(set)
    for place, device in np.ndenumerate(mesh.devices):
        part = 0
        for dim in dims:
            part = part * mesh.devices.shape[dim] + place[dim]
        found[device.process_index].add(part)
    by_process = {process: tuple(sorted(found[process])) for process in sorted(found)}
    shares = set(by_process.values())
    if len(set(map(len, shares))) > 1 or sum(map(len, shares)) != ways(mesh, axes):
        raise ValueError(
            f"On the mesh {dict(mesh.shape)} the processes cannot take equal, separate shares of "
            f"a batch: their places on the {in_words(axes)} axis are {by_process}. Give all "
            "processes equally many devices, and let the product of the other axes divide that "
            "number or be a multiple of it."
        )
    return by_process


def rows_of(batch: PyTree) -> int | None:
    """The length of the batch's first array, or None if it has only scalars."""
    for leaf in tree_leaves(batch):
        shape = getattr(leaf, "shape", None)
        if shape:
            return int(shape[0])
    return None
