"""The blocks around the data position: those to train on next, and those kept for a replay."""

import bisect
import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jaxhooks.data.block import Block
from jaxhooks.data.layout import Layout, Layouts
from jaxhooks.data.prefetch import Prefetcher
from jaxhooks.data.sources import Position, Source
from jaxhooks.engine.planner import NEVER
from jaxhooks.errors import ReplayError
from jaxhooks.log import logger

_FILL_SECS = 0.02  # how long a block may take to fill before training starts on a part of it
_POLL_SECS = 0.002
_CLOSE_SECS = 10.0
_PUSHED_BYTES = 1 << 20  # in one block
_START = attrgetter("start")


class EndOfData(Exception):
    pass


class Tape:
    """Blocks come from a feeder on `source`, or without one from `push`."""

    def __init__(self, source: Source | None, layouts: Layouts) -> None:
        self._source = source
        self._layouts = layouts
        self._base = Position()  # where the first block starts
        self._blocks: list[Block] = []
        self._feeder: Prefetcher | None = None
        self._pushing = source is None

    @property
    def seekable(self) -> bool:
        return self._source is not None and self._source.seekable

    @property
    def end(self) -> int:
        return self._blocks[-1].end if self._blocks else self._base.batches

    def start_at(self, position: Position) -> None:
        self._base = position

    def push(self, batch: Any, state: Sequence[Any]) -> Block:
        """Leaves of `state` in the batch are copied, since the step will donate them."""
        last = self._blocks[-1] if self._blocks else None
        roomy = last if last and last.end - last.start < last.room else None
        if roomy and not roomy.fill([batch]):
            return roomy
        leaves, layout = self._layouts.inspect(batch)
        on_host = set(map(type, leaves)) <= {np.ndarray}
        if roomy and on_host and roomy.layout is layout:
            roomy.add(leaves)
            return roomy
        if not on_host:
            donated = set(map(id, state))
            leaves = [jax.device_put(x, may_alias=False) if id(x) in donated else x for x in leaves]
        block = Block(layout, self.end, leaves, _room_after(last, layout) if on_host else 1)
        if not (on_host or block.is_intact()):
            raise ValueError(
                f"An array of the batch ({layout.name}) was deleted, as those of loop.state are by "
                "the next advance. Read loop.state again, or copy what you keep of it."
            )
        self._append(block)
        return block

    def stop_pushing(self) -> None:
        self._pushing = False

    def next_block(
        self, position: int, limit: int = NEVER, on_wait: Callable[[], None] = lambda: None
    ) -> Block | None:
        """The block with the batch after `position`, or None if that takes over a moment to come.

        Raises `EndOfData` at the end of the data, and the source's error in its place.
        Nothing past `limit` batches is read. `on_wait` is called every few milliseconds of waiting.
        """
        if self._source is None:
            block = self._find(position)
            if block is None and not self._pushing:
                raise EndOfData
            return block
        if self._feeder is None:
            self._feeder = Prefetcher(
                self._source.open(self._base), self._layouts, self._base, limit
            )
        elif limit != self._feeder.limit:
            self._feeder.set_limit(limit)
        return self._await_block(self._feeder, position, on_wait)

    def position(self, batches: int) -> Position:
        """What it takes to go on after that many batches, from a checkpoint."""
        block = self._find(batches - 1)
        if block is not None:
            return Position(batches, block.bookmark)
        return self._source.origin if self._source and self._base == Position() else self._base

    def holds(self, batches: int) -> bool:
        return self._base.batches <= batches <= self.end

    def seek(self, position: Position) -> None:
        """Makes the batches after `position` available again."""
        if self.holds(position.batches):
            return
        if not self.seekable or not self.close(_CLOSE_SECS):
            raise ReplayError(
                "the batches are gone. To have them read again, pass a sequence, jh.epochs, a "
                "Grain dataset or a function of the number of batches done"
            )
        self.start_at(position)

    def drop_before(self, batches: int) -> None:
        """Frees the blocks that end at or before that position."""
        count = bisect.bisect_right(self._blocks, batches, key=_START) - 1
        if count > 0:
            last = self._blocks[count - 1]
            self._base = Position(last.end, last.bookmark)
            del self._blocks[:count]

    def close(self, patience: float) -> bool:
        """Whether the feeder has ended."""
        feeder, self._feeder = self._feeder, None
        self._blocks.clear()
        ended = feeder is None or feeder.close(patience)
        if not ended and patience:
            logger.warning("`batches` has not answered for %g s, and is left waiting.", patience)
        return ended

    def _await_block(
        self, feeder: Prefetcher, position: int, on_wait: Callable[[], None]
    ) -> Block | None:
        block = self._find(position)
        if block is not None and block.sealed:
            return block
        give_up = time.monotonic() + _FILL_SECS
        while True:
            feeder.progress.clear()
            finished = feeder.finished
            block = self._find(position)
            if block is None and self._take(feeder):
                continue
            if block is not None and (block.sealed or finished):
                return block
            if finished:
                raise feeder.error or EndOfData
            if time.monotonic() > give_up:
                return block
            on_wait()
            feeder.progress.wait(_POLL_SECS)

    def _take(self, feeder: Prefetcher) -> bool:
        block = feeder.take()
        if block is not None:
            self._append(block)
        return block is not None

    def _append(self, block: Block) -> None:
        if len(self._blocks) > 1 and not self.seekable:
            self._blocks[-2].shelve()
        self._blocks.append(block)

    def _find(self, position: int) -> Block | None:
        index = bisect.bisect_right(self._blocks, position, key=_START) - 1
        return self._blocks[index] if index >= 0 and position < self._blocks[index].end else None


def _room_after(last: Block | None, layout: Layout) -> int:
    """For pushed batches. A block for each would cost more than a small step, so blocks grow."""
    if last is None or last.layout is not layout or not layout.is_local:
        return 1
    return max(1, min(2 * (last.end - last.start), _PUSHED_BYTES // max(layout.nbytes, 1024)))
