"""Batches of one layout that go to the devices together."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxhooks.data.layout import Layout
from jaxhooks.data.sources import Bookmark

_ALIGNMENT = 64  # on CPU, JAX takes memory that is aligned so without a copy
_WORTH_ALIGNING = 64 << 10


class Block:
    """Holds copies, so a loader may reuse its buffers.

    One thread may add batches while another trains on those added so far.

    Attributes:
        start, end: how many batches came before this block, and up to its last.
        room: how many it can hold. That is the layout's capacity, except that batches which are
            dispatched singly from the host may share a block there.
        sealed: no more will be added.
    """

    def __init__(self, layout: Layout, start: int, leaves: Sequence[Any], room: int = 0) -> None:
        self.layout = layout
        self.start = self.end = start
        self.room = room or layout.capacity
        self.sealed = self.room == 1
        self.bookmark: Bookmark | None = None
        self._staged: list[Any] | None = None
        pairs = zip(leaves, layout.specs, strict=True)
        if self.sealed:
            self._buffers: list[Any] = [_own(leaf, spec.dtype) for leaf, spec in pairs]
            self.end += 1
        else:
            self._buffers = [_allocate((self.room, *x.shape), spec.dtype) for x, spec in pairs]
            self._forms = [(leaf.shape, leaf.dtype) for leaf in leaves]
            self.add(leaves)

    def add(self, leaves: Sequence[Any]) -> None:
        row = self.end - self.start
        for buffer, leaf in zip(self._buffers, leaves, strict=False):
            buffer[row] = leaf
        self.end += 1

    def fill(self, batches: Iterable[Any]) -> list[Any]:
        """Adds batches for as long as they are NumPy arrays of just the block's types.

        Returns the one that was not, if any. This is the feeder's inner loop.
        """
        flatten, row = self.layout.treedef.flatten_up_to, self.end - self.start
        for batch in batches:
            try:
                leaves = flatten(batch)
            except ValueError:
                return [batch]
            for buffer, (shape, dtype), leaf in zip(self._buffers, self._forms, leaves):  # noqa: B905
                if type(leaf) is not np.ndarray or leaf.shape != shape or leaf.dtype != dtype:
                    return [batch]
                buffer[row] = leaf
            row += 1
            self.end += 1
        return []

    def seal(self) -> None:
        """Sends the block to the devices."""
        self._staged = self._put()
        self.sealed = True

    def arrays(self, position: int) -> list[Any]:
        """What the compiled program takes for the step after `position`."""
        if self._staged is not None:
            return self._staged
        if self.room == 1:
            return list(map(_as_argument, self._buffers, self.layout.specs))
        return self._put() if self.layout.capacity > 1 else self._row(position)

    def batch(self, position: int) -> Any:
        """The one batch that follows `position`, on the devices."""
        leaves = self._buffers if self.room == 1 else self._row(position)
        return self.layout.treedef.unflatten(map(put, leaves, self.layout.specs))

    def is_intact(self) -> bool:
        """Arrays that came on the devices are not copied, so their owner can delete them."""
        return not any(isinstance(b, jax.Array) and b.is_deleted() for b in self._buffers)

    def shelve(self) -> None:
        """Frees all that a sealed block, kept only for a replay, can do without."""
        self._staged = None
        if self.end - self.start < self.room:
            self._buffers = [buffer[: self.end - self.start].copy() for buffer in self._buffers]

    def _row(self, position: int) -> list[Any]:
        return [buffer[position - self.start, ...] for buffer in self._buffers]

    def _put(self) -> list[Any]:
        capacity = self.layout.capacity
        whole = [buffer if capacity == 1 else _padded(buffer, capacity) for buffer in self._buffers]
        return list(map(put, whole, self.layout.block_specs))


def put(array: Any, spec: jax.ShapeDtypeStruct) -> Any:
    """A global array from one that is on the devices, or from this process's share of it."""
    if isinstance(array, jax.Array):
        placed = array.sharding.is_equivalent_to(spec.sharding, array.ndim)
        return array if placed else jax.device_put(array, spec.sharding)
    if spec.sharding.is_fully_addressable:
        return jax.device_put(array, spec.sharding)
    return jax.make_array_from_process_local_data(spec.sharding, np.asarray(array), spec.shape)


def _as_argument(leaf: Any, spec: jax.ShapeDtypeStruct) -> Any:
    """A compiled call takes a host array several times faster than `device_put` does."""
    as_it_is = type(leaf) is np.ndarray and not spec.sharding.mesh.is_multi_process
    return leaf if as_it_is else put(leaf, spec)


def _own(leaf: Any, dtype: np.dtype) -> Any:
    if type(leaf) is not np.ndarray:
        return leaf
    if leaf.nbytes < _WORTH_ALIGNING:
        return leaf.astype(dtype, order="C")
    copy = _allocate(leaf.shape, dtype)
    copy[...] = leaf
    return copy


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _padded(buffer: np.ndarray, rows: int) -> np.ndarray:
    if len(buffer) == rows:
        return buffer
    padded: np.ndarray = _allocate((rows, *buffer.shape[1:]), buffer.dtype)
    padded[: len(buffer)] = buffer
    return padded
