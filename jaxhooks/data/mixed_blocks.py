"""Blocks of batches whose shape keeps changing, as that of bucketed sequences does.

A program takes a whole stack of its layout, however few of the rows it uses. So a stack for each
change of shape would cost many times more than a small step. Here the batches of each layout share
one stack, whatever lies between them.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.layouts import Layout
from jaxhooks.data.positions import Sizes
from jaxhooks.devices.transfers import HostOrDevice
from jaxhooks.trees import PyTree

_MOST_LAYOUTS = 8  # each takes a whole stack's memory on the devices


class MixedBlock(Block):
    """Consecutive batches of a few layouts. Its own `layout` is that of the newest.

    One thread may add batches while another trains on those added so far. A stack goes to the
    devices only when it is first used, so that blocks which wait take no memory there.

    Attributes:
        room: how many it can hold, which is the least capacity of its layouts.
        stacks: by layout, a block of those batches alone, whose positions count from 0.
    """

    def __init__(self, layout: Layout, start: int, leaves: Sequence[HostOrDevice]) -> None:
        super().__init__(layout, start, start, sealed=False)
        self.room = layout.capacity
        self.stacks: dict[Layout, HostBlock] = {}
        self._order: list[HostBlock] = []  # the stack of each batch
        self._changes: list[int] = []  # the positions at which another layout begins
        self._rows: list[int] = []  # the row in its stack at which it does
        self.add(leaves, layout)

    def takes(self, layout: Layout) -> bool:
        if layout in self.stacks:
            return True
        return len(self.stacks) < _MOST_LAYOUTS and self.end - self.start < layout.capacity

    def add(self, leaves: Sequence[Any], layout: Layout) -> None:
        stack = self.stacks.get(layout)
        if stack is None:
            stack = HostBlock(layout, 0, leaves)
            self.stacks[layout] = stack
            self.room = min(self.room, layout.capacity)
        else:
            stack.add(leaves)
        self._order.append(stack)
        if layout is not self.layout or not self._changes:
            self.layout = layout
            self._rows.append(stack.end - 1)
            self._changes.append(self.end)
        self.end += 1

    def fill(self, batches: Iterable[PyTree]) -> list[PyTree]:
        """As `HostBlock.fill`, for batches that are like the newest."""
        stack = self.stacks[self.layout]
        for batch in batches:
            if stack.fill([batch]):
                return [batch]
            self._order.append(stack)
            self.end += 1
        return []

    def seal(self) -> None:
        for stack in self.stacks.values():
            stack.sealed = True
        self.sealed = True

    def part_at(self, position: int) -> Block:
        sealed = self.sealed  # read before `end`, and that before the changes, as all may grow
        end = self.end
        after = bisect.bisect_right(self._changes, position)
        if after < len(self._changes):
            end = self._changes[after]
        stack = self._order[position - self.start]
        return _Part(stack, self._rows[after - 1], self._changes[after - 1], end, sealed=sealed)

    def arrays(self, position: int, count: int) -> Sequence[HostOrDevice]:
        return self.part_at(position).arrays(position, count)

    def row(self, position: int) -> Sequence[HostOrDevice]:
        return self.part_at(position).row(position)

    def digests(self, position: int, count: int) -> np.ndarray:
        first = position - self.start
        order = self._order[: first + count]
        each = {
            stack: iter(stack.digests(0, rows).tolist()) for stack, rows in Counter(order).items()
        }
        return np.array([next(each[stack]) for stack in order], np.uint64)[first:]

    def unstage(self) -> None:
        for stack in list(self.stacks.values()):
            stack.unstage()

    def shrink(self) -> None:
        for stack in self.stacks.values():
            stack.shrink()

    def _sizes_after(self, sizes: Sizes, batches: int) -> Sizes:
        sizes_in_order = (stack.layout.rows for stack in self._order[: batches - self.start])
        for rows, alike in itertools.groupby(sizes_in_order):
            sizes = sizes.after(rows, len(list(alike)))
        return sizes


class _Part(Block):
    """The batches between two changes of layout, which lie in `stack` from `row` on."""

    def __init__(self, stack: HostBlock, row: int, start: int, end: int, *, sealed: bool) -> None:
        super().__init__(stack.layout, start, end, sealed=sealed)
        self.first_row = row
        self._stack = stack
        self._offset = start - row
        if stack.overflows:
            self.overflows = {
                leaf: (at + self._offset, found) for leaf, (at, found) in stack.overflows.items()
            }

    @property
    def bytes_a_batch(self) -> int:
        return self._stack.bytes_a_batch

    def arrays(self, position: int, count: int) -> Sequence[HostOrDevice]:
        return self._stack.arrays(position - self._offset, count)

    def row(self, position: int) -> Sequence[HostOrDevice]:
        return self._stack.row(position - self._offset)

    def digests(self, position: int, count: int) -> np.ndarray:
        return self._stack.digests(position - self._offset, count)
