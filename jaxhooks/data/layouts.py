"""The form of a batch, and how many batches of that form go to the devices together."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr, tree_flatten

from jaxhooks.data.rows import data_shard
from jaxhooks.devices.mesh import DATA
from jaxhooks.devices.transfers import HostOrDevice
from jaxhooks.trees import PyTree, TreeDef, describe, is_key, total_bytes

BLOCK_BYTES = 8 << 20
_MOST_BATCHES = 1024
_FEWEST_WHEN_FIXED = 64  # short runs need no long blocks, and reading less far ahead is kinder


@dataclass(frozen=True, eq=False)
class Layout:
    """What all batches of a block share. Each layout has its own compiled program."""

    name: str
    treedef: TreeDef
    specs: tuple[jax.ShapeDtypeStruct, ...]  # of one batch, over all processes
    capacity: int  # above 1, batches are stacked on a new first axis
    rows: int  # over all processes
    nbytes: int  # of this process's share
    is_local: bool  # one process has all the devices

    @property
    def block_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [stacked(spec, self.capacity) if self.capacity > 1 else spec for spec in self.specs]


def stacked(spec: jax.ShapeDtypeStruct, count: int) -> jax.ShapeDtypeStruct:
    sharding = spec.sharding.update(spec=PartitionSpec(None, *spec.sharding.spec))
    return jax.ShapeDtypeStruct((count, *spec.shape), spec.dtype, sharding=sharding)


class Layouts:
    """Finds each batch's layout. With `stack=False` every batch is a block of its own."""

    def __init__(self, mesh: Mesh, steps_per_run: int | None = None, *, stack: bool = True) -> None:
        self._mesh = mesh
        self._steps_per_run = steps_per_run
        self._stack = stack
        self._on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._known: dict[Any, Layout] = {}
        self._last: tuple[Any, Layout] | None = None

    def inspect(self, batch: PyTree) -> tuple[list[HostOrDevice], Layout]:
        """The batch's leaves, each a NumPy array or one to keep on the devices, and its layout."""
        leaves, treedef = tree_flatten(batch)
        leaves = [leaf if type(leaf) is np.ndarray else self._as_array(leaf) for leaf in leaves]
        signature = (treedef, [(leaf.shape, leaf.dtype, type(leaf)) for leaf in leaves])
        if self._last is None or signature != self._last[0]:
            layout = self._describe(batch, leaves)
            key = (treedef, layout.specs, layout.capacity)
            self._last = signature, self._known.setdefault(key, layout)
        return leaves, self._last[1]

    def _as_array(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and (not self._mesh.is_multi_process or _is_global(leaf)):
            free_to_read = self._on_cpu and not _is_global(leaf) and not is_key(leaf)
            if not (self._stack and free_to_read):
                return leaf
        return leaf if is_key(leaf) else np.asarray(leaf)

    def _describe(self, batch: PyTree, leaves: list[Any]) -> Layout:
        entries, treedef = jax.tree.flatten_with_path(batch)
        specs = {}
        for (path, given), leaf in zip(entries, leaves, strict=True):
            name = f"batch{keystr(path)}"
            if type(leaf) is np.ndarray and leaf.dtype.kind in "OSUmM":
                raise TypeError(
                    f"{name} is of type {type(given).__name__} with dtype {leaf.dtype}, but a "
                    "batch may hold only arrays of numbers. Encode it, or leave it out."
                )
            specs[name] = self._spec(name, leaf)
        shares = data_shard(self._mesh).count
        nbytes = total_bytes(specs.values()) // shares
        stack = self._stack and all(type(leaf) is np.ndarray for leaf in leaves)
        return Layout(
            name=", ".join(f"{name}: {describe(spec)}" for name, spec in specs.items()),
            treedef=treedef,
            specs=tuple(specs.values()),
            capacity=self._capacity(nbytes) if stack else 1,
            rows=next((spec.shape[0] for spec in specs.values() if spec.shape), 0),
            nbytes=nbytes,
            is_local=not self._mesh.is_multi_process,
        )

    def _spec(self, name: str, leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if is_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)
        if not leaf.shape:
            return jax.ShapeDtypeStruct((), dtype, sharding=self._sharding())
        if DATA not in self._mesh.shape:
            raise ValueError(
                f"Batches are split over the mesh's {DATA!r} axis, but its axes are "
                f"{self._mesh.axis_names}. Name one {DATA!r}, of size 1 to split nothing."
            )
        shares = 1 if _is_global(leaf) else data_shard(self._mesh).count
        rows, devices = leaf.shape[0], self._mesh.shape[DATA] // shares
        if rows % devices:
            whose = "the mesh's" if shares == 1 else "this process's"
            raise ValueError(
                f"{name} has {rows} rows, which {whose} {devices} {DATA!r} devices cannot share "
                "equally. Drop or pad the last batch, or use a batch size that is a multiple of "
                f"{devices}."
            )
        shape = (rows * shares, *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding(DATA))

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _capacity(self, nbytes: int) -> int:
        capacity = max(1, min(BLOCK_BYTES // max(nbytes, 1), _MOST_BATCHES))
        run = self._steps_per_run
        if run is None or run > capacity:
            return capacity
        return min(capacity, max(run, _FEWEST_WHEN_FIXED)) // run * run


def _is_global(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
