"""The form of a batch, and how many batches of that form go to the devices together."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import tree_flatten

from jaxhooks.data.ragged import Ragged
from jaxhooks.data.rows import Axes, in_words, shard_over, ways
from jaxhooks.data.splitting import WHOLE, Split, Splitting, row_counts, unequal_rows
from jaxhooks.devices.transfers import HostOrDevice
from jaxhooks.notices import notice
from jaxhooks.trees import PyTree, TreeDef, describe, is_key, total_bytes

BLOCK_BYTES = 8 << 20
MOST_BATCHES = 1024
_MATRIX = " jh.epochs takes a DataFrame as one matrix: for its columns, give it dict(frame)."
_MOST_CHANGES = 3
_MOST_NUMBERS = 64  # Python's in one batch, each of which is an argument of the program


@dataclass(frozen=True, eq=False)
class Layout:
    """What all batches of a block share. Each layout has its own compiled program."""

    name: str
    treedef: TreeDef
    specs: tuple[jax.ShapeDtypeStruct, ...]  # of one batch, over all processes
    capacity: int  # above 1, batches are stacked on a new first axis
    rows: int  # over all processes; 0 if its arrays differ in theirs, and that was meant
    nbytes: int  # of this process's share
    is_local: bool  # one process has all the devices
    leaf_names: tuple[str, ...] = ()
    unequal_rows: str = ""  # how its arrays differ in their rows, if they do
    checksums: dict[str, int] = field(default_factory=dict)  # `Splitting`'s, of its first batch
    unread: set[int] = field(default_factory=set)  # leaves whose overflows are known not to matter
    row_dims: tuple[int | None, ...] = ()  # of each leaf, as its `Split` has it
    share_axes: Axes = ()  # over which the processes share the rows
    reads_devices: bool = False  # any array on the devices lies in this host's memory

    @property
    def block_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [stacked(spec, self.capacity) if self.capacity > 1 else spec for spec in self.specs]


def difference_of(layout: Layout, earlier: Layout) -> str:
    """Why a batch needs another program than an earlier one. It completes "since ..."."""
    if layout.treedef != earlier.treedef:
        return f"the batch has other parts: ({layout.name}), and not ({earlier.name})"
    changes = [
        f"{name} is {describe(new)}, and not {describe(old)}"
        for name, new, old in zip(layout.leaf_names, layout.specs, earlier.specs, strict=True)
        if (new.shape, new.dtype) != (old.shape, old.dtype)
    ]
    return "; ".join(changes[:_MOST_CHANGES]) or "the batch comes in another kind of array or block"


def stacked(spec: jax.ShapeDtypeStruct, count: int) -> jax.ShapeDtypeStruct:
    sharding = spec.sharding.update(spec=PartitionSpec(None, *spec.sharding.spec))
    return jax.ShapeDtypeStruct((count, *spec.shape), spec.dtype, sharding=sharding)


class Layouts:
    """Finds each batch's layout.

    With `stack=False` every batch is a block of its own. With `any_size=True` a dimension that the
    devices cannot share equally stays whole, where it would be refused. With `has_slots=True` a
    batch has a first axis for the slots of a population, and each member's rows on the second.
    """

    def __init__(
        self,
        splitting: Splitting,
        steps_per_run: int | None = None,
        *,
        stack: bool = True,
        any_size: bool = False,
        most_batches: int = MOST_BATCHES,
        has_slots: bool = False,
    ) -> None:
        self.splitting = splitting
        mesh = splitting.mesh
        self._mesh = mesh
        self._any_size = any_size
        # An evaluation counts no examples, and in one process any split gives the same values.
        self._tells_of_guess = not any_size or mesh.is_multi_process
        self._steps_per_run = steps_per_run
        self._most_batches = most_batches
        self._stack = stack
        self._has_slots = has_slots
        # To stack a CPU's arrays takes no transfer. A process's share is placed anew in any case.
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._reads_arrays = (stack and on_cpu) or mesh.is_multi_process
        self._known: dict[Any, Layout] = {}
        self._by_signature: dict[Any, Layout] = {}

    def inspect(self, batch: PyTree) -> tuple[list[HostOrDevice], Layout]:
        """The batch's leaves, each a NumPy array or one to keep on the devices, and its layout."""
        leaves, treedef = tree_flatten(batch)
        leaves = [leaf if type(leaf) is np.ndarray else self._as_array(leaf) for leaf in leaves]
        signature = (treedef, *[(leaf.shape, leaf.dtype, type(leaf)) for leaf in leaves])
        layout = self._by_signature.get(signature)
        if layout is None:
            layout = self._first_like(self._describe(batch, treedef, leaves))
            self._by_signature[signature] = layout
        return leaves, layout

    def lengthened(self, layout: Layout, times: int) -> Layout:
        """The layout with blocks of that many times the bytes. Batches that go singly still do."""
        if layout.capacity == 1:
            return layout
        return self._first_like(replace(layout, capacity=self._capacity(layout.nbytes // times)))

    def _first_like(self, layout: Layout) -> Layout:
        return self._known.setdefault((layout.treedef, layout.specs, layout.capacity), layout)

    def _as_array(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and (not self._reads_arrays or _is_global(leaf)):
            return leaf
        return leaf if is_key(leaf) else np.asarray(leaf)

    def _describe(self, batch: PyTree, treedef: TreeDef, leaves: list[Any]) -> Layout:
        batch = batch.padded if isinstance(batch, Ragged) else batch
        entries = self.splitting.of(batch)
        share = self.splitting.share_in(batch)
        unequal = unequal_rows(entries)
        placed = []
        nbytes = 0
        for (given, split), leaf in zip(entries, leaves, strict=True):
            if type(leaf) is np.ndarray and leaf.dtype.kind in "OSUmM":
                raise TypeError(
                    f"{split.name} is of type {type(given).__name__} with dtype {leaf.dtype}, but "
                    "a batch may hold only arrays of numbers. Encode it, or leave it out."
                    + (_MATRIX if leaf.ndim == 2 and leaf.dtype == object else "")
                )
            spec = self._spec(leaf, split, unequal)
            placed.append((spec, split))
            shares = 1 if split.dim is None else share.count
            nbytes += total_bytes([spec]) // shares
        is_guess = bool(unequal) and not all(split.is_asked for _, split in entries)
        if is_guess:
            self._tell_of_guess(unequal)
        self._tell_of_lists(entries)
        stack = self._stack and all(type(leaf) is np.ndarray for leaf in leaves)
        rows = next(iter(row_counts(placed).values()), 0) if is_guess or not unequal else 0
        return Layout(
            name=", ".join(f"{split.name}: {describe(spec)}" for spec, split in placed),
            treedef=treedef,
            specs=tuple(spec for spec, _ in placed),
            capacity=self._capacity(nbytes) if stack else 1,
            rows=leaves[0].shape[1] if self._has_slots else rows,
            nbytes=nbytes,
            is_local=not self._mesh.is_multi_process,
            leaf_names=tuple(split.name for _, split in placed),
            unequal_rows=unequal,
            checksums=self.splitting.checksums(batch),
            row_dims=tuple(split.dim for _, split in placed),
            share_axes=self.splitting.share_axes(batch),
            reads_devices=self._reads_arrays and not self._mesh.is_multi_process,
        )

    def _spec(self, leaf: Any, split: Split, unequal: str) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if is_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)
        shape = list(leaf.shape)
        entries = []
        for dim, axes in enumerate(split.axes):
            is_shared = dim == split.dim and not _is_global(leaf)
            shares = shard_over(self._mesh, split.share_axes).count if is_shared else 1
            shape[dim] *= shares
            while shape[dim] % (parts := ways(self._mesh, axes)):
                if not self._any_size or (axes == split.share_axes and shares > 1):
                    raise ValueError(_cannot_share(leaf, split, dim, parts, shares, unequal))
                axes = axes[:-1]
            entries.append(axes or None)
        sharding = NamedSharding(self._mesh, PartitionSpec(*entries))
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)

    def _tell_of_guess(self, unequal: str) -> None:
        if self._tells_of_guess:
            notice(
                "unequal-rows",
                f"A batch's arrays differ in their numbers of rows: {unequal}. Each is split on "
                "axis 0 over the devices and processes, and the first counts the examples, which "
                f"may not be meant. Say how to split them: {WHOLE}, and a tree of specs gives each "
                "its own.",
            )
        self._tells_of_guess = False  # not `once`, since `predict` is lazy and has no job

    def _tell_of_lists(self, entries: list[tuple[Any, Split]]) -> None:
        numbers = [split.name for given, split in entries if type(given) in (int, float)]
        if len(numbers) > _MOST_NUMBERS and not self._known:
            notice(
                "python-numbers",
                f"A batch holds {len(numbers)} separate Python numbers, such as {numbers[0]}: a "
                "list is a node of a pytree, and no array. If it is meant as one, use np.asarray, "
                "or have a Hugging Face dataset make arrays with with_format('numpy').",
            )

    def _capacity(self, nbytes: int) -> int:
        capacity = max(1, min(BLOCK_BYTES // max(nbytes, 1), self._most_batches))
        run = self._steps_per_run
        if run is None or run > capacity:
            return capacity
        return capacity // run * run


def _cannot_share(leaf: Any, split: Split, dim: int, parts: int, shares: int, unequal: str) -> str:
    what = "rows" if dim == 0 else f"entries in dimension {dim}"
    whose = "the mesh's" if shares == 1 else "this process's"
    devices = parts // shares
    if unequal:
        fix = (
            f"The batch's arrays differ in their numbers of rows ({unequal}), as a graph's do. "
            f"{WHOLE}. To split it, pad each array to a multiple of {devices}."
        )
    elif dim == split.dim:
        fix = f"Drop or pad the last batch, or use a batch size that is a multiple of {devices}."
    else:
        fix = f"Pad it to a multiple of {devices}, or give it a rule of its own in batch_sharding."
    return (
        f"{split.name} has {leaf.shape[dim]} {what}, which {whose} {devices} "
        f"{in_words(split.axes[dim])} devices cannot share equally. {fix}"
    )


def _is_global(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
