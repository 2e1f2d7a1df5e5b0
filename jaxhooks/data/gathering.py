"""Makes the blocks of `jh.epochs` whole, on the devices if its arrays can be kept there."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.epochs import Epochs, ShareOf, Stretch
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.positions import Position
from jaxhooks.data.splitting import Splitting
from jaxhooks.devices.transfers import (
    HostOrDevice,
    is_on_cpu,
    moving_data,
    put,
    shares_host_memory,
    to_devices,
    unguarded,
)
from jaxhooks.narrowing import narrowed, overflow_in
from jaxhooks.trees import Leaves, PyTree, spec_of, total_bytes

BUDGET_BYTES = 256 << 20  # a device, with the state and the constants

# On a lone CPU device, a step on smaller batches leaves a core free for the prefetcher. In a
# population it is one member's batch that counts.
_LARGE_BATCH_BYTES = 64 << 10
_LONGER_ON_CPU = 4  # there a dispatch takes the step's cores, and only one block exists at a time


class _Resident:
    """Arrays on the devices, and the one block of their rows that is gathered at a time.

    Each block is written over the last, which on a CPU is several times faster than new memory.
    """

    def __init__(self, arrays: Leaves) -> None:
        self._arrays = arrays
        self._rows: np.ndarray | None = None
        self._block: Leaves = []
        self._layout: Layout | None = None

    def block(self, rows: np.ndarray, layout: Layout) -> Leaves:
        if rows is not self._rows:
            used = self._block if layout is self._layout else []
            self.forget_block()
            numbers = np.pad(rows, [(0, layout.capacity - len(rows))] + [(0, 0)] * (rows.ndim - 1))
            numbers = numbers if layout.capacity > 1 else numbers[0]
            self._block = self.gather(numbers, layout.block_specs, used)
            self._rows = rows
            self._layout = layout
        return self._block

    def gather_on_host(self, rows: np.ndarray) -> list[np.ndarray]:
        """For one batch on a CPU, where that is quicker than a dispatch."""
        with unguarded("device_to_host"):
            return [np.asarray(array).take(rows, 0) for array in self._arrays]

    def forget_block(self) -> None:
        self._block = []
        self._rows = None

    def gather(
        self, rows: np.ndarray, specs: Sequence[jax.ShapeDtypeStruct], used: Sequence[Any] = ()
    ) -> Leaves:
        gathered = []
        with moving_data():
            for array, spec, room in itertools.zip_longest(self._arrays, specs, used):
                if getattr(array.sharding, "mesh", None) == spec.sharding.mesh:
                    gathered.append(_taker(spec.sharding)(array, rows, room))
                else:
                    gathered.append(put(_taker(None)(array, rows, None), spec))
        return gathered


class _Plan(NamedTuple):
    """How batches of one size are gathered: from the `resident` arrays, or else on the host."""

    layout: Layout
    resident: _Resident | None


class Gatherer:
    """Gives the batches that iterating `epochs` would. The job has `taken` bytes on each device.

    A program of its own gathers a block, so the step's results are those that any source gives.

    Attributes:
        device_bytes: the most that the arrays take on a device, unless they were given split.
    """

    def __init__(self, epochs: Epochs, layouts: Layouts, taken: int) -> None:
        self._epochs = epochs
        self._layouts = layouts
        mesh = layouts.splitting.mesh
        self._mesh = mesh
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        numeric = [leaf for leaf in epochs.leaves if leaf.dtype.kind not in "OSUmM"]
        self._specs = [spec_of(_like_a_batch(leaf, leaf.shape[:1])) for leaf in numeric]
        sizes = [total_bytes([spec]) for spec in self._specs]
        on_host = [n for n, leaf in zip(sizes, numeric, strict=True) if type(leaf) is np.ndarray]
        self._all_fit = taken + sum(sizes) <= BUDGET_BYTES
        fits = not on_host or taken + sum(on_host) <= BUDGET_BYTES
        self._nbytes = sum(sizes)
        self._can_be_on_devices = fits and not mesh.is_multi_process
        self._members: np.ndarray | None = None  # in a population's slots
        on_devices = self._is_on_devices(max(epochs.sizes.by_step.values()))
        copied = sum(sizes if self._all_fit else on_host) * on_devices
        self.device_bytes = max(copied, epochs.jax_bytes)
        self._resident: _Resident | None = None

    @staticmethod
    def can_serve(epochs: Epochs, splitting: Splitting) -> bool:
        """Whether the processes share a batch by rows or not at all, as a gatherer needs."""
        return splitting.is_by_rows(epochs.example) or splitting.share_in(epochs.example).count == 1

    @property
    def is_outdated(self) -> bool:
        """Whether slots of a population have other members than when `blocks` was called."""
        orders = self._epochs.member_orders
        if orders is None or self._members is None:
            return False
        return not np.array_equal(orders.members(), self._members)

    def blocks(self, position: Position, limit: int) -> Iterator[Block]:
        """Yields the blocks after `position`. One ends at `limit`, as the job probably will."""
        epochs = self._epochs
        splitting = self._layouts.splitting
        epochs.require_even_split(position, splitting)
        share_of: ShareOf = np.arange
        if splitting.is_by_rows(epochs.example):
            share_of = functools.partial(splitting.rows_to_take, epochs.example, is_even=True)
        if epochs.member_orders:
            self._members = epochs.member_orders.members()
        stretches = epochs.stretches(position, share_of)
        plans = [self._plan_for(stretch.shape) for stretch in stretches]
        return self._blocks(stretches, plans, position.batches, limit)

    def forget_block(self) -> None:
        """Drops the block, since after an error on the devices all that overwrite it fail too."""
        if self._resident:
            self._resident.forget_block()

    def release(self) -> None:
        self._resident = None

    def _is_on_devices(self, batch_rows: int) -> bool:
        """Whether batches of that many rows are gathered there."""
        is_small = self._nbytes * batch_rows < _LARGE_BATCH_BYTES * len(self._epochs.on_host[0])
        return self._can_be_on_devices and not (is_small and shares_host_memory(self._mesh))

    def _plan_for(self, shape: tuple[int, ...]) -> _Plan:
        epochs = self._epochs
        example = epochs.treedef.unflatten(_like_a_batch(leaf, shape) for leaf in epochs.leaves)
        _, layout = self._layouts.inspect(example)
        if not self._is_on_devices(shape[-1]):
            return _Plan(layout, None)
        if is_on_cpu(self._everywhere):
            layout = self._layouts.lengthened(layout, _LONGER_ON_CPU)
        self._resident = self._resident or self._send_arrays()
        return _Plan(layout, self._resident)

    def _blocks(
        self, stretches: Sequence[Stretch], plans: Sequence[_Plan], done: int, limit: int
    ) -> Iterator[Block]:
        """The prefetcher runs this, and so takes the one look at the 64-bit arrays."""
        arrays = self._epochs.on_host
        found = []
        if any(plan.resident for plan in plans):
            found = list(map(overflow_in, plans[0].layout.leaf_names, arrays))
        for stretch, (layout, resident) in zip(stretches, plans, strict=True):
            for rows in _in_runs(stretch.numbers, done, limit, layout.capacity):
                if resident is None:
                    yield _host_block(layout, done, arrays, rows)
                else:
                    block = GatheredBlock(layout, done, resident, rows)
                    block.overflows = {leaf: (done, x) for leaf, x in enumerate(found) if x}
                    yield block
                done += len(rows)

    def _send_arrays(self) -> _Resident:
        """A copy of each array on every device. Large ones that are on devices stay as they are."""
        arrays = [
            to_devices(narrowed(leaf), spec_of(spec, self._everywhere))
            if self._all_fit or not isinstance(leaf, jax.Array)
            else leaf
            for leaf, spec in zip(self._epochs.leaves, self._specs, strict=True)
        ]
        return _Resident(arrays)


def _like_a_batch(array: HostOrDevice, rows: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.zeros((), array.dtype), (*rows, *array.shape[1:]))


def _in_runs(
    epochs: Iterator[np.ndarray], start: int, limit: int, most: int
) -> Iterator[np.ndarray]:
    """The row numbers of up to `most` batches at a time. `start` batches came before them."""
    left: list[np.ndarray] = []
    while True:
        wanted = min(most, limit - start) if start < limit else most
        parts = []
        count = 0
        for rows in itertools.chain(left, epochs):
            parts.append(rows[: wanted - count])
            count += len(parts[-1])
            if count == wanted:
                left = [rows[len(parts[-1]) :]]
                break
        if count:
            yield np.concatenate(parts)
        if count < wanted:
            return
        start += count


def _host_block(
    layout: Layout, start: int, arrays: Sequence[np.ndarray], rows: np.ndarray
) -> HostBlock:
    block = HostBlock(layout, start, [array[rows[0]] for array in arrays])
    if len(rows) > 1:
        block.gather(arrays, rows[1:])
    block.seal()
    return block


class GatheredBlock(Block):
    """A block of row numbers into arrays on the devices, where the training thread gathers them."""

    def __init__(self, layout: Layout, start: int, resident: _Resident, rows: np.ndarray) -> None:
        super().__init__(layout, start, start + len(rows), sealed=True)
        self._resident = resident
        self._rows = rows.astype(np.uint32)

    def arrays(self, position: int, count: int) -> Leaves:
        return self._resident.block(self._rows, self.layout)

    def prepare(self) -> None:
        self._resident.block(self._rows, self.layout)

    def row(self, position: int) -> Sequence[HostOrDevice]:
        if self.layout.capacity == 1:
            return self._resident.block(self._rows, self.layout)
        return self._resident.gather_on_host(self._rows[position - self.start])

    def batch(self, position: int) -> PyTree:
        """In arrays of its own, which no later block is written over."""
        rows = self._rows[position - self.start]
        return self.layout.treedef.unflatten(self._resident.gather(rows, self.layout.specs))


@functools.lru_cache(maxsize=16)
def _taker(sharding: Sharding | None) -> jax.stages.Wrapped:
    def take_rows(array: jax.Array, rows: jax.Array, room: jax.Array | None) -> jax.Array:
        """Gathers rows. `room` is not read: it is donated, so that the result takes its memory."""
        wanted = None
        explicit = jax.typeof(array).sharding.mesh.explicit_axes
        if explicit:
            wanted = NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec())
            if isinstance(sharding, NamedSharding) and {*jax.tree.leaves([*sharding.spec])} <= {
                *explicit
            }:
                wanted = sharding
        return array.at[rows].get(mode="promise_in_bounds", out_sharding=wanted)

    return jax.jit(take_rows, out_shardings=sharding, donate_argnums=2, keep_unused=True)
