"""How the arrays of a batch are split over a mesh, and so which of their dimensions has rows."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr, tree_flatten

from jaxhooks.data.digests import row_digests
from jaxhooks.data.rows import (
    Axes,
    DataShard,
    axes_by_dimension,
    axes_of_shares,
    local_rows,
    rows_among,
    shard_over,
    uneven_share,
    ways,
)
from jaxhooks.devices.mesh import DATA, data_axis
from jaxhooks.devices.sharding import Choice, choices_for
from jaxhooks.trees import PyTree, TreeDef, is_key, is_traced

WHOLE = "batch_sharding=jax.P() leaves a batch whole on every device"


class Split(NamedTuple):
    """How one leaf is split.

    Attributes:
        axes: for each dimension that its spec covers, the mesh's axes.
        dim: the dimension that has the rows, if those are split. Processes share that one.
        is_asked: `batch_sharding` has a spec for it.
        share_axes: those over which the processes share the rows. A batch's leaves agree on them.
    """

    name: str
    axes: tuple[Axes, ...]
    is_asked: bool
    dim: int | None = None
    share_axes: Axes = ()

    @property
    def row_axes(self) -> Axes:
        """The mesh's axes that split the leaf's rows."""
        return () if self.dim is None else self.axes[self.dim]


class Splitting:
    """What `batch_sharding` says of each batch. By default axis 0 is split over the data axis.

    On a mesh with no such axis, a batch stays whole by default.
    """

    def __init__(self, mesh: Mesh, batch_sharding: Any = None) -> None:
        self.mesh = mesh
        self.is_default = batch_sharding is None
        self.batch_sharding = batch_sharding
        self._known: dict[tuple[TreeDef, tuple[int, ...]], list[Split]] = {}

    @functools.cached_property
    def share(self) -> DataShard:
        """This process's share, as far as `batch_sharding` alone tells."""
        return shard_over(self.mesh, axes_of_shares(self.mesh, self.batch_sharding))

    def of(self, batch: PyTree) -> list[tuple[Any, Split]]:
        """Pairs each leaf of a batch with its split."""
        leaves, treedef = tree_flatten(batch)
        key = treedef, tuple(map(np.ndim, leaves))
        splits = self._known.get(key)
        if splits is None:
            names = [f"batch{keystr(path)}" for path, _ in jax.tree.leaves_with_path(batch)]
            choices = self._choices(batch) if leaves else []
            splits = list(map(self._split, names, key[1], choices))
            dims, axes = rows_among(self.mesh, [split.axes for split in splits])
            pairs = zip(splits, dims, strict=True)
            splits = [split._replace(dim=dim, share_axes=axes) for split, dim in pairs]
            self._known[key] = splits
        return list(zip(leaves, splits, strict=True))

    def share_axes(self, batch: PyTree) -> Axes:
        """The axes over which the processes share the rows of this batch."""
        return next((split.share_axes for _, split in self.of(batch)), ())

    def share_in(self, batch: PyTree) -> DataShard:
        return shard_over(self.mesh, self.share_axes(batch))

    def row_parts(self, batch: PyTree) -> int:
        """The number of which its rows, over all processes, must be a multiple to split equally."""
        return math.lcm(*(ways(self.mesh, split.row_axes) for _, split in self.of(batch)))

    def is_by_rows(self, batch: PyTree) -> bool:
        """Whether every array has its rows on axis 0, and they are split."""
        return self.is_default or all(split.dim == 0 for _, split in self.of(batch))

    def rows(self, batch: PyTree) -> int | None:
        """The rows that its split arrays have in common. None if it cannot be padded or cut."""
        entries = self.of(batch)
        rows = set(row_counts(entries).values())
        is_split = any(split.dim is not None for _, split in entries)
        return rows.pop() if len(rows) == 1 and (is_split or 0 in rows) else None

    def global_rows(self, batch: PyTree) -> int:
        """The rows over all processes of the first array of which `batch` is a share, or 0."""
        entries = self.of(batch)
        rows = next(iter(row_counts(entries).values()), 0)
        is_whole = any(not getattr(leaf, "is_fully_addressable", True) for leaf, _ in entries)
        return rows if is_whole else rows * self.share_in(batch).count

    def row_digests(self, batch: PyTree) -> np.ndarray:
        """A number for each of its rows, if they are split and this process has them all."""
        entries = self._readable(batch)
        return row_digests([np.asarray(leaf) for leaf, _ in entries], [dim for _, dim in entries])

    def column_digests(self, batch: PyTree) -> list[np.ndarray]:
        """The `row_digests` of each of its arrays alone, if it has several."""
        entries = self._readable(batch)
        if len(entries) < 2:
            return []
        return [row_digests([np.asarray(leaf)], [dim]) for leaf, dim in entries]

    def rows_to_take(self, batch: PyTree, rows: int, *, is_even: bool) -> np.ndarray:
        """The rows that this process takes of a global batch of this form and that many `rows`.

        `is_even` demands that every device gets equally many.
        """
        pick = local_rows if is_even else uneven_share
        return pick(self.mesh, rows, self.share_axes(batch))

    def share_of(self, batch: PyTree, *, is_even: bool) -> PyTree:
        """This process's share of a global batch."""

        def take(leaf: Any, dim: int | None) -> Any:
            if dim is None or not getattr(leaf, "is_fully_addressable", True):
                return leaf
            rows = self.rows_to_take(batch, np.shape(leaf)[dim], is_even=is_even)
            return (
                leaf[(*[slice(None)] * dim, rows)]
                if is_key(leaf)
                else np.asarray(leaf).take(rows, dim)
            )

        leaves = [take(leaf, split.dim) for leaf, split in self.of(batch)]
        return jax.tree.unflatten(jax.tree.structure(batch), leaves)

    def padded(self, batch: PyTree, rows: int) -> PyTree:
        """Pads `batch` to that many rows, by repeating its last, or with zeros if it has none."""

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
        """The checksums of the host's arrays that stay whole. All processes' must agree."""
        return {
            split.name: zlib.crc32(np.asarray(leaf).tobytes())
            for leaf, split in self.of(batch)
            if self.mesh.is_multi_process and split.dim is None and np.ndim(leaf)
            if _is_readable(leaf)
        }

    def _readable(self, batch: PyTree) -> list[tuple[Any, int | None]]:
        """The leaves that this process can read whole, each with the dimension of its rows."""
        return [(leaf, split.dim) for leaf, split in self.of(batch) if _is_readable(leaf)]

    def _choices(self, batch: PyTree) -> list[Choice]:
        if self.is_default:
            return [None] * len(jax.tree.leaves(batch))
        arrays = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.zeros(()), batch)
        return choices_for(arrays, self.batch_sharding, "batch_sharding", "the batch")

    def _split(self, name: str, ndim: int, choice: Choice) -> Split:
        spec = choice.spec if isinstance(choice, NamedSharding) else choice
        if not ndim:
            return Split(name, (), is_asked=True)
        if not isinstance(spec, PartitionSpec):  # "fsdp" adds nothing to the default
            axis = data_axis(self.mesh)
            if axis not in self.mesh.shape:
                return Split(name, (), is_asked=True)
            return Split(name, ((axis,),), is_asked=False)
        axes = axes_by_dimension(spec)
        problem = self._misfit(axes, ndim)
        if problem:
            raise ValueError(f"batch_sharding gives {spec} to {name}, but {problem}")
        return Split(name, axes, is_asked=True)

    def _misfit(self, axes: Sequence[Axes], ndim: int) -> str | None:
        used = [axis for names in axes for axis in names]
        for axis in used:
            if axis not in self.mesh.shape:
                return f"the mesh has no axis {axis!r}. Name one of {dict(self.mesh.shape)}."
            if used.count(axis) > 1:
                return f"the axis {axis!r} can split only one dimension. Name it once."
        if len(axes) > ndim:
            return "that is more entries than it has dimensions. Give this leaf a rule of its own."
        return None


def _is_readable(leaf: Any) -> bool:
    return not is_key(leaf) and getattr(leaf, "is_fully_addressable", True)


def row_counts(entries: Sequence[tuple[Any, Split]]) -> dict[str, int]:
    """The rows, by name, of the arrays whose rows are split, or if there are none, of all."""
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
