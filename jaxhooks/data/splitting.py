"""How the arrays of a batch are split over a mesh, and so which of their dimensions has rows."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr, tree_flatten

from jaxhooks.data.rows import data_shard, uneven_share
from jaxhooks.devices.mesh import DATA
from jaxhooks.devices.sharding import Choice, choices_for
from jaxhooks.trees import PyTree, TreeDef, is_key, is_traced

WHOLE = "batch_sharding=jax.P() leaves a batch whole on every device"


class Split(NamedTuple):
    """How one leaf is split.

    Attributes:
        axes: for each dimension that its spec covers, the mesh's axes.
        dim: the dimension that is split over the data axis, if one is. Processes share that one.
        is_asked: `batch_sharding` has a spec for it.
    """

    name: str
    axes: tuple[tuple[str, ...], ...]
    dim: int | None
    is_asked: bool


class Splitting:
    """What `batch_sharding` says of each batch. By default axis 0 is split over the data axis."""

    def __init__(self, mesh: Mesh, batch_sharding: Any = None) -> None:
        self.mesh, self.is_default = mesh, batch_sharding is None
        self._sharding = batch_sharding
        self._known: dict[tuple[TreeDef, tuple[int, ...]], list[Split]] = {}

    def of(self, batch: PyTree) -> list[tuple[Any, Split]]:
        """Each leaf, with its split."""
        leaves, treedef = tree_flatten(batch)
        key = treedef, tuple(map(np.ndim, leaves))
        if (splits := self._known.get(key)) is None:
            names = [f"batch{keystr(path)}" for path, _ in jax.tree.leaves_with_path(batch)]
            choices = self._choices(batch) if leaves else []
            splits = self._known[key] = list(map(self._split, names, key[1], choices))
        return list(zip(leaves, splits, strict=True))

    def is_by_rows(self, batch: PyTree) -> bool:
        """Whether axis 0 of every array is split over the data axis."""
        return self.is_default or all(split.dim == 0 for _, split in self.of(batch))

    def rows(self, batch: PyTree) -> int | None:
        """The rows that its split arrays have in common. None if it cannot be padded or cut."""
        entries = self.of(batch)
        rows = set(row_counts(entries).values())
        is_split = any(split.dim is not None for _, split in entries)
        return rows.pop() if len(rows) == 1 and (is_split or 0 in rows) else None

    def share_of(self, batch: PyTree) -> PyTree:
        """This process's share of a global batch on the host."""
        leaves = [
            leaf if (dim := split.dim) is None else leaf.take(self._share(leaf.shape[dim]), dim)
            for leaf, split in self.of(batch)
        ]
        return jax.tree.unflatten(jax.tree.structure(batch), leaves)

    def padded(self, batch: PyTree, rows: int) -> PyTree:
        """`batch` with that many rows. Its last is repeated, or if it has none they are zeros."""

        def pad(leaf: Any, dim: int | None) -> Any:
            if dim is None or (real := np.shape(leaf)[dim]) == rows:
                return leaf
            host = leaf if is_key(leaf) else np.asarray(jax.device_get(leaf))
            if not real:
                return np.zeros((*host.shape[:dim], rows, *host.shape[dim + 1 :]), host.dtype)
            return host[(*[slice(None)] * dim, np.minimum(np.arange(rows), real - 1))]

        leaves = [pad(leaf, split.dim) for leaf, split in self.of(batch)]
        return jax.tree.unflatten(jax.tree.structure(batch), leaves)

    def checksums(self, batch: PyTree) -> dict[str, int]:
        """Of the host's arrays that are to stay whole, which all processes must give alike."""
        return {
            split.name: zlib.crc32(np.asarray(leaf).tobytes())
            for leaf, split in self.of(batch)
            if self.mesh.is_multi_process and split.dim is None and np.ndim(leaf)
            if not is_key(leaf) and getattr(leaf, "is_fully_addressable", True)
        }

    def _share(self, rows: int) -> np.ndarray:
        return uneven_share(self.mesh, rows)

    def _choices(self, batch: PyTree) -> list[Choice]:
        if self.is_default:
            return [None] * len(jax.tree.leaves(batch))
        arrays = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.zeros(()), batch)
        return choices_for(arrays, self._sharding, "batch_sharding", "the batch")

    def _split(self, name: str, ndim: int, choice: Choice) -> Split:
        spec = choice.spec if isinstance(choice, NamedSharding) else choice
        if not ndim:
            return Split(name, (), None, is_asked=True)
        if not isinstance(spec, PartitionSpec):  # "fsdp" adds nothing to the default
            if DATA not in self.mesh.shape:
                raise ValueError(
                    f"Batches are split over the mesh's {DATA!r} axis, but its axes are "
                    f"{self.mesh.axis_names}. Name one {DATA!r}, of size 1 to split nothing, or "
                    "give batch_sharding=."
                )
            return Split(name, ((DATA,),), 0, is_asked=False)
        axes = tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in spec)
        if problem := self._misfit(axes, ndim):
            raise ValueError(f"batch_sharding gives {spec} to {name}, but {problem}")
        dim = next((dim for dim, names in enumerate(axes) if DATA in names), None)
        return Split(name, axes, dim, is_asked=True)

    def _misfit(self, axes: Sequence[tuple[str, ...]], ndim: int) -> str | None:
        used = [axis for names in axes for axis in names]
        for axis in used:
            if axis not in self.mesh.shape:
                return f"the mesh has no axis {axis!r}. Name one of {dict(self.mesh.shape)}."
            if used.count(axis) > 1:
                return f"the axis {axis!r} can split only one dimension. Name it once."
        if len(axes) > ndim:
            return "that is more entries than it has dimensions. Give this leaf a rule of its own."
        if any(DATA in names[1:] for names in axes) and data_shard(self.mesh).count > 1:
            return f"the processes' shares would then be interleaved. Name {DATA!r} first."
        return None


def row_counts(entries: Sequence[tuple[Any, Split]]) -> dict[str, int]:
    """By name, the rows of the arrays that are split over the data axis, or if none is, of all."""
    found = {split.name: np.shape(x)[split.dim] for x, split in entries if split.dim is not None}
    return found or {split.name: np.shape(x)[0] for x, split in entries if np.ndim(x)}


def unequal_rows(entries: Sequence[tuple[Any, Split]]) -> str:
    """How the arrays differ in their numbers of rows, in words. Empty if they do not."""
    named: dict[int, str] = {}
    for name, rows in row_counts(entries).items():
        named.setdefault(rows, name)
    words = [f"{name} has {rows}" for rows, name in named.items()]
    return " and ".join(words) if len(words) > 1 else ""


def require_same_values(checksums: Sequence[dict[str, int]]) -> None:
    """Raises unless the processes' `Splitting.checksums` of a batch agree."""
    for name, checksum in checksums[0].items():
        if any(other.get(name, checksum) != checksum for other in checksums):
            raise ValueError(
                f"batch_sharding does not split {name} over the {DATA!r} axis, so every process "
                "must give the same whole array, but theirs differ. Let all read the same data, "
                f"or split it over {DATA!r}."
            )
