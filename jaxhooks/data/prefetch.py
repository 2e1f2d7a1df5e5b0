"""The thread that reads batches ahead and stages them as blocks."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax

from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.layouts import BLOCK_BYTES, Layout, Layouts
from jaxhooks.data.readers import Reader
from jaxhooks.data.sources import Bookmark, Position, warn_of_short_source
from jaxhooks.log import warn

_BLOCKS_AHEAD = 2
_SINGLE_BATCHES_AHEAD = 32  # where batches cannot be stacked, and are small
_END = object()


class Prefetcher:
    """Reads from `position`, never past `limit` batches in all, and a bounded way ahead.

    A block is handed over when it is begun, so that a slow source holds no batch back. A
    reader may also give blocks that are complete.

    Attributes:
        progress: set when a block is sealed or the thread has finished.
        finished: all blocks are handed over. `error` is then what the source raised, if anything.
    """

    def __init__(self, reader: Reader, layouts: Layouts, position: Position, limit: int) -> None:
        self.progress = threading.Event()
        self.finished = False
        self.error: BaseException | None = None
        self.limit = limit
        self._reader = reader
        self._layouts = layouts
        self._opened_at = position
        self._rows: set[int] = set()
        self._rows_before = position.bookmark and position.bookmark.rows  # until it is compared
        self._filling: HostBlock | None = None
        self._queue: deque[Block] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(
            target=self._run,
            args=(jax.config.values["jax_enable_x64"],),
            name="jaxhooks-prefetch",
            daemon=True,
        )
        self._thread.start()

    def take(self) -> Block | None:
        if not self._queue:
            return None
        with self._changed:
            self._changed.notify()
            return self._queue.popleft()

    def set_limit(self, limit: int) -> None:
        with self._changed:
            self.limit = limit
            self._changed.notify()

    def close(self, patience: float) -> bool:
        """Whether the thread ended within `patience` seconds: a source cannot be interrupted."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _run(self, x64: bool) -> None:
        try:
            with jax.enable_x64(x64):  # a context manager may have set it for the caller's thread
                try:
                    if self._skip():
                        self._read()
                finally:
                    self._layouts.wide_values.finish()
                    self._seal()
                    self._reader.close()
        except BaseException as error:
            self.error = error
        self.finished = True
        self.progress.set()

    def _skip(self) -> bool:
        done = self._opened_at.batches
        for position in range(done - self._reader.skip, done):
            if self._closed:
                return False
            if next(self._reader.iterator, _END) is _END:
                warn_of_short_source(position, done)
                return False
        return True

    def _read(self) -> None:
        position = self._opened_at.batches
        odd: list[Any] = []  # what `fill` has read and could not take
        while self._may_read(position):
            batch = odd.pop() if odd else next(self._reader.iterator, _END)
            if batch is _END:
                if position == 0:
                    raise ValueError(
                        "`batches` is empty, so there is nothing to train on. If it is an iterator "
                        "or a generator, something may have used it up: pass a new one."
                    )
                return
            if isinstance(batch, Block):
                self._hand_over(batch)
                position = batch.end
                continue
            leaves, layout = self._layouts.inspect(batch)
            block = self._filling
            if block is not None and block.layout is layout:
                block.add(leaves)
            else:
                self._seal()
                block = HostBlock(layout, position, leaves)
                if block.sealed:
                    block.seal()
                else:
                    self._filling = block
                self._hand_over(block)
                odd = [] if block.sealed else block.fill(self._batches_for(block))
            if block.end - block.start == layout.capacity:
                self._seal()
            position = block.end
            self._compare_rows(layout.rows, position)

    def _may_read(self, position: int) -> bool:
        """Waits at the limit, which a rollback can raise."""
        if position >= self.limit:
            self._seal()
            with self._changed:
                self._changed.wait_for(lambda: position < self.limit or self._closed)
        return not self._closed

    def _batches_for(self, block: Block) -> Iterator[Any]:
        full = block.start + block.layout.capacity
        while block.end < full and block.end < self.limit and not self._closed:
            yield next(self._reader.iterator, _END)

    def _hand_over(self, block: Block) -> None:
        layout = block.layout
        if self._reader.get_state:
            block.bookmark = Bookmark(
                block.end, self._reader.get_state(), self._steady_rows(layout)
            )
        ahead = _BLOCKS_AHEAD
        if layout.capacity == 1:
            ahead = max(ahead, min(BLOCK_BYTES // max(layout.nbytes, 1), _SINGLE_BATCHES_AHEAD))
        with self._changed:
            self._queue.append(block)
            if block.sealed:
                self.progress.set()
            self._changed.wait_for(lambda: len(self._queue) <= ahead or self._closed)

    def _seal(self) -> None:
        block, self._filling = self._filling, None
        if block is not None and not self._closed:
            block.seal()
            self.progress.set()

    def _steady_rows(self, layout: Layout) -> int | None:
        self._rows.add(layout.rows)
        may_be_short = layout.rows < (self._rows_before or 0)
        return layout.rows if len(self._rows) == 1 and not may_be_short else None

    def _compare_rows(self, rows: int, position: int) -> None:
        # Grain's state is only an index, which a pipeline with another batch size takes silently.
        before, is_first = self._rows_before, position == self._opened_at.batches + 1
        if not before or (rows < before and is_first and position < self.limit):
            return  # an epoch's last batch may be short, which the next will tell
        self._rows_before = None
        if rows and rows != before and self._rows == {rows}:
            warn(
                f"The checkpoint's batches had {before} rows, and these have {rows}. "
                "If the batch size was changed, the iterator's saved position now points at other "
                "examples. Change it back to resume exactly."
            )
