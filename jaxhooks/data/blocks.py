"""Blocks: batches of one layout, which go to the devices together."""

import abc
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhooks.data.digests import digests, row_digests
from jaxhooks.data.layouts import Layout, stacked
from jaxhooks.data.positions import Bookmark, Position, Sizes
from jaxhooks.devices.transfers import (
    HostOrDevice,
    as_argument,
    moving_data,
    put,
    shares_host_memory,
)
from jaxhooks.narrowing import Overflow, copy_narrowing, overflow_in
from jaxhooks.trees import Leaves, PyTree

_ALIGNMENT = 64  # on CPU, JAX takes memory that is aligned so without a copy
_WORTH_ALIGNING = 64 << 10

# A few batches go to the devices in pieces, and not with all the empty room around them.
_PIECE_BYTES = 128 << 10
_MOST_PIECES = 8
_BEGINNING = Position()
_NO_DIGESTS = np.zeros(0, np.uint64)
_NUMBERS = (int, float, np.generic)


class _Staged(NamedTuple):
    """A block's arrays on the devices, and the positions whose batches they hold."""

    positions: range
    arrays: Leaves


_NOT_STAGED = _Staged(range(0), [])


class Block(abc.ABC):
    """A stack of consecutive batches.

    Attributes:
        start, end: how many batches came before this block, and up to its last.
        first_row: where its first batch lies in its `arrays`.
        sealed: no more will be added.
        before: the position at its start, with the newest bookmark up to there.
        bookmark: the one after its first batch.
        overflows: by leaf, the first value that narrowing has changed, and how many batches came
            before its own. It is replaced, never changed, as another thread may be reading it.
    """

    def __init__(self, layout: Layout, start: int, end: int, *, sealed: bool) -> None:
        self.layout = layout
        self.start = start
        self.end = end
        self.first_row = 0
        self.sealed = sealed
        self.before = _BEGINNING
        self.bookmark: Bookmark | None = None
        self.overflows: Mapping[int, tuple[int, Overflow]] = {}

    def position_after(self, batches: int) -> Position:
        """The position after that many batches.

        Its bookmark is at least one batch earlier, so a resume can compare that batch's size.
        """
        before = self.before
        bookmark = self.bookmark if batches - self.start > 1 else before.bookmark
        sizes = before.sizes and self._sizes_after(before.sizes, batches)
        return replace(before, batches=batches, bookmark=bookmark, sizes=sizes)

    def part_at(self, position: int) -> "Block":
        """The batch after `position`, with those around it that one dispatch could take too."""
        return self

    @property
    def bytes_a_batch(self) -> int:
        """What a batch takes on the devices, with its share of the rows that stay empty."""
        layout = self.layout
        if not (self.sealed and layout.is_local) or layout.capacity == 1:
            return layout.nbytes  # processes seal their blocks at different times
        return layout.nbytes * layout.capacity // (self.end - self.start)

    def prepare(self) -> None:
        """Compiles what `arrays` will need, while the training thread has time."""
        return

    @abc.abstractmethod
    def arrays(self, position: int, count: int) -> Sequence[HostOrDevice]:
        """The stacks on the devices, with at least the `count` batches after `position`."""

    @abc.abstractmethod
    def row(self, position: int) -> Sequence[HostOrDevice]:
        """The leaves of the one batch that follows `position`, as a compiled call takes them."""

    def batch(self, position: int) -> PyTree:
        """The same batch as a pytree on the devices."""
        return self.layout.treedef.unflatten(map(put, self.row(position), self.layout.specs))

    def digests(self, position: int, count: int) -> np.ndarray:
        """A number for each of `count` batches after `position`. Empty if they cannot vary."""
        return _NO_DIGESTS

    def row_digests(self, position: int) -> np.ndarray:
        """A number for each of this process's rows of the batch after `position`."""
        return _NO_DIGESTS

    def is_intact(self) -> bool:
        return True

    def unstage(self) -> None:  # noqa: B027
        """Frees what it has sent to the devices, and can send again."""

    def shrink(self) -> None:  # noqa: B027
        """Frees the room that a sealed block, kept only for a replay, has left."""

    def _sizes_after(self, sizes: Sizes, batches: int) -> Sizes:
        return sizes.after(self.layout.rows, batches - self.start)


class HostBlock(Block):
    """Holds copies, so a loader may reuse its buffers.

    One thread may add batches while another trains on those added so far.

    Attributes:
        room: how many it can hold. That is the layout's capacity, except that batches which are
            dispatched singly from the host may share a block there.
    """

    def __init__(
        self, layout: Layout, start: int, leaves: Sequence[HostOrDevice], room: int = 0
    ) -> None:
        self.room = room or layout.capacity
        super().__init__(layout, start, start, sealed=self.room == 1)
        self._staged = _NOT_STAGED
        self._digests = _NO_DIGESTS  # of its first batches
        if self.sealed:
            self._buffers: list[Any] = [self._own(index, leaf) for index, leaf in enumerate(leaves)]
            self.end += 1
        else:
            pairs = zip(leaves, layout.specs, strict=True)
            self._buffers = [_allocate((self.room, *x.shape), spec.dtype) for x, spec in pairs]
            self._forms = [
                (buffer, leaf.shape, leaf.dtype, index if self._needs_care(index, leaf) else None)
                for index, (buffer, leaf) in enumerate(zip(self._buffers, leaves, strict=True))
            ]
            self.add(leaves)

    def add(self, leaves: Sequence[Any]) -> None:
        row = self.end - self.start
        for index, (buffer, leaf) in enumerate(zip(self._buffers, leaves, strict=False)):
            if leaf.dtype == buffer.dtype:
                buffer[row] = leaf
            elif not copy_narrowing(buffer, row, leaf):
                self._note_overflow(index, [leaf])
        self.end += 1

    def fill(self, batches: Iterable[PyTree]) -> list[PyTree]:
        """Adds batches for as long as they lie in host memory and have just the block's types.

        Returns the one that was not, if any. This is the prefetcher's inner loop.
        """
        flatten = self.layout.treedef.flatten_up_to
        row = self.end - self.start
        for batch in batches:
            try:
                leaves = flatten(batch)
            except ValueError:
                return [batch]
            for (buffer, shape, dtype, wide_index), leaf in zip(self._forms, leaves):  # noqa: B905
                if type(leaf) is not np.ndarray:
                    if not self._can_read(leaf, dtype):
                        return [batch]
                    leaf = np.asarray(leaf)
                if leaf.shape != shape or leaf.dtype != dtype:
                    return [batch]
                if wide_index is None:
                    buffer[row] = leaf
                elif not copy_narrowing(buffer, row, leaf):
                    self._note_overflow(wide_index, [leaf])
            row += 1
            self.end += 1
        return []

    def gather(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> None:
        """Adds a batch for each row of `rows`, which numbers rows of `arrays`."""
        first = self.end - self.start
        for (buffer, _, _, wide_index), array in zip(self._forms, arrays, strict=True):
            room = buffer[first : first + len(rows)]
            if array.dtype == room.dtype and array.flags.c_contiguous and array.flags.aligned:
                np.take(array, rows, 0, room, "clip")  # with no copy in between
            elif wide_index is None:
                room[...] = array[rows]
            elif not copy_narrowing(room, ..., array[rows]):
                self._note_overflow(wide_index, (array[batch] for batch in rows))
        self.end += len(rows)

    def seal(self) -> None:
        """Sends the block to the devices. Any thread may, so it starts no program there.

        Arrays that are on them already wait for `arrays`, since moving one can take all processes.
        """
        if self.layout.capacity == 1:
            pairs = zip(self._buffers, self.layout.specs, strict=True)
            arrays = [put(x, spec) if type(x) is np.ndarray else x for x, spec in pairs]
            self._staged = _Staged(range(self.start, self.end), arrays)
        elif not self._goes_in_pieces(self.end - self.start):
            self._staged = self._stage(self.start)
        self.sealed = True

    def arrays(self, position: int, count: int) -> Sequence[HostOrDevice]:
        staged = self._staged
        if position < staged.positions.start or position + count > staged.positions.stop:
            staged = self._stage(position)
            self._staged = staged
        return staged.arrays

    def row(self, position: int) -> Sequence[HostOrDevice]:
        if self.room == 1:
            return list(map(as_argument, self._staged.arrays or self._buffers, self.layout.specs))
        return [buffer[position - self.start, ...] for buffer in self._buffers]

    def digests(self, position: int, count: int) -> np.ndarray:
        """The digests of those batches, each computed once. Arrays on the devices are not read."""
        first = position - self.start
        known = self._digests
        if len(known) < first + count:
            on_host = [buffer for buffer in self._buffers if type(buffer) is np.ndarray]
            rest = [buffer[None] if self.room == 1 else buffer[len(known) :] for buffer in on_host]
            known = np.concatenate([known, digests(rest, first + count - len(known))])
            self._digests = known
        return known[first : first + count]

    def row_digests(self, position: int) -> np.ndarray:
        leaves = self._buffers if self.room == 1 else self.row(position)
        return row_digests(leaves, self.layout.row_dims)

    def is_intact(self) -> bool:
        """Arrays that came on the devices are not copied, so their owner can delete them."""
        return not any(isinstance(b, jax.Array) and b.is_deleted() for b in self._buffers)

    def unstage(self) -> None:
        self._staged = _NOT_STAGED

    def shrink(self) -> None:
        self._forms = []
        if self.end - self.start < self.room:
            self._buffers = [buffer[: self.end - self.start].copy() for buffer in self._buffers]

    def _own(self, index: int, leaf: HostOrDevice) -> HostOrDevice:
        """A copy of a host array, in its spec's dtype."""
        dtype = self.layout.specs[index].dtype
        if type(leaf) is not np.ndarray:
            if leaf.dtype != dtype:
                self._note_overflow(index, [leaf])
            return leaf
        if leaf.dtype == dtype and leaf.nbytes < _WORTH_ALIGNING:
            return leaf.copy()
        allocate = np.empty if leaf.nbytes < _WORTH_ALIGNING else _allocate
        copy = allocate(leaf.shape, dtype)
        if leaf.dtype == dtype:
            copy[...] = leaf
        elif not copy_narrowing(copy, ..., leaf):
            self._note_overflow(index, [leaf])
        return copy

    def _can_read(self, leaf: Any, dtype: np.dtype) -> bool:
        """Whether a leaf that is no NumPy array is on the host all the same."""
        if isinstance(leaf, jax.Array):
            return self.layout.reads_devices and leaf.dtype == dtype  # and so is no key
        return isinstance(leaf, _NUMBERS)

    def _needs_care(self, index: int, leaf: HostOrDevice) -> bool:
        """Whether it takes `copy_narrowing`. Without that NumPy warns of a float that overflows."""
        is_ignored = index in self.layout.unread and leaf.dtype.kind in "iu"
        return leaf.dtype != self.layout.specs[index].dtype and not is_ignored

    def _note_overflow(self, index: int, arrays: Iterable[HostOrDevice]) -> None:
        """Notes a value that narrowing changes. `arrays` are that leaf of each new batch."""
        if index in self.overflows or index in self.layout.unread:
            return
        for position, array in enumerate(arrays, self.end):
            overflow = overflow_in(self.layout.leaf_names[index], array)
            if overflow:
                self.overflows = {**self.overflows, index: (position, overflow)}
                return

    def _stage(self, position: int) -> _Staged:
        """Sends at least the batches that it has so far after `position`."""
        end = self.end
        if self._goes_in_pieces(end - position):
            arrays = self._in_pieces(position - self.start, end - position)
            return _Staged(range(position, end), arrays)
        whole = [_padded(buffer, self.layout.capacity) for buffer in self._buffers]
        return _Staged(range(self.start, end), list(map(put, whole, self.layout.block_specs)))

    @property
    def _piece(self) -> int:
        return max(1, _PIECE_BYTES // max(self.layout.nbytes, 1))

    def _goes_in_pieces(self, count: int) -> bool:
        pieces = math.ceil(count / self._piece)
        specs = self.layout.specs
        is_few = pieces <= _MOST_PIECES and pieces * self._piece * 4 <= self.layout.capacity
        return is_few and self.layout.nbytes > 0 and not shares_host_memory(specs[0].sharding.mesh)

    def _in_pieces(self, first: int, count: int) -> Leaves:
        """A block in which only those rows are filled.

        It is put together device by device, since other processes may be sending theirs whole.
        """
        size = self._piece
        capacity = self.layout.capacity
        piece_specs = [stacked(spec, size) for spec in self.layout.specs]
        blocks: dict[jax.Device, Leaves] = {}
        for row in range(first, first + count, size):
            row = min(row, capacity - size)
            pieces = [_padded(buffer[row : row + size], size) for buffer in self._buffers]
            arrays = map(put, pieces, piece_specs)
            with moving_data():
                for shards in zip(*(array.addressable_shards for array in arrays), strict=True):
                    device = shards[0].device
                    parts = [shard.data for shard in shards]
                    block = blocks.get(device) or _blank(parts, capacity)
                    blocks[device] = _write_rows(block, parts, row)
        return [
            jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, parts)
            for spec, *parts in zip(self.layout.block_specs, *blocks.values(), strict=True)
        ]


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _blank(pieces: Leaves, rows: int) -> Leaves:
    return [jax.numpy.zeros((rows, *piece.shape[1:]), piece.dtype) for piece in pieces]


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(block: Leaves, pieces: Leaves, row: int) -> Leaves:
    pairs = zip(block, pieces, strict=True)
    return [jax.lax.dynamic_update_slice_in_dim(whole, piece, row, 0) for whole, piece in pairs]


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _padded(buffer: np.ndarray, rows: int) -> np.ndarray:
    if len(buffer) == rows:
        return buffer
    padded = _allocate((rows, *buffer.shape[1:]), buffer.dtype)
    padded[: len(buffer)] = buffer
    return padded
