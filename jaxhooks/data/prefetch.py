"""The thread that reads batches ahead and stages them as blocks."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.layouts import BLOCK_BYTES, Layout, Layouts
from jaxhooks.data.mixed_blocks import MixedBlock
from jaxhooks.data.positions import Bookmark, Position, sample_of
from jaxhooks.data.ragged import Ragged
from jaxhooks.data.readers import Reader, ResumeMethod
from jaxhooks.data.resuming import ResumeCheck
from jaxhooks.notices import for_this_job, notice

_BLOCKS_AHEAD = 2
_SINGLE_BATCHES_AHEAD = 32  # where batches cannot be stacked, and are small
_END = object()

_Growing = HostBlock | MixedBlock


class Prefetcher:
    """Reads from `position`, never past `limit` batches in all, and a bounded way ahead.

    A block is handed over when it is begun, so that a slow source holds no batch back. A
    reader may also give blocks that are complete. `check` sees the batches that are read again on
    the way to `position`. With `digests`, those of each block are computed on this thread.

    Attributes:
        progress: set when a block is sealed or the thread has finished.
        finished: all blocks are handed over. `error` is then what the source raised, if anything.
    """

    def __init__(
        self,
        reader: Reader,
        layouts: Layouts,
        position: Position,
        limit: int,
        check: ResumeCheck | None = None,
        *,
        digests: bool = False,
    ) -> None:
        self.progress = threading.Event()
        self.finished = False
        self.error: BaseException | None = None
        self.limit = limit
        self._reader = reader
        self._layouts = layouts
        self._opened_at = position
        self._check = check
        self._makes_digests = digests
        self._newest: Block | None = None
        self._filling: _Growing | None = None
        self._queue: deque[Block] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(
            target=for_this_job(self._run),
            args=(jax.enable_x64.value,),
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
                    self._seal()
                    self._newest = None
                    self._reader.close()
        except BaseException as error:
            self.error = error
        self.finished = True
        self.progress.set()

    def _skip(self) -> bool:
        """Returns whether the source has as many batches as are done."""
        reader = self._reader
        done = self._opened_at.batches
        reached = done - reader.skip
        while reached < done and not self._closed:
            batch = next(reader.iterator, _END)
            if batch is _END:
                break
            if self._check:
                self._check.see(reader, batch, reached)
            reached += 1
        if self._closed:
            return False
        if self._check:
            self._check.conclude(reader)
        if reader.resumes is ResumeMethod.BY_INDEX and reader.index == done:
            reached = min(reached, len(reader.source))
        if reached < done:
            notice(
                "data-too-short",
                f"The checkpoint has trained on {done} batches, but `batches` has only {reached}, "
                "so there is nothing to train on. Pass the batches from their beginning, or use a "
                "new workdir.",
                on_every_process=True,
            )
        return reached == done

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
            block = self._add(batch, position)
            if not block.sealed:
                odd = block.fill(self._batches_for(block))
            if block.end - block.start == block.room:
                self._seal()
            position = block.end

    def _add(self, batch: Any, position: int) -> _Growing:
        """Puts the batch into the block that is being filled, or begins one. Returns that block."""
        leaves, layout = self._layouts.inspect(batch)
        block = self._filling
        if isinstance(block, HostBlock) and block.layout is layout:
            block.add(leaves)
            return block
        if isinstance(block, MixedBlock) and block.takes(layout):
            block.add(leaves, layout)
            return block
        self._seal()
        kind = MixedBlock if self._expects_changes(layout) else HostBlock
        block = kind(layout, position, leaves)
        if position == 0 and not isinstance(batch, Ragged):
            self._note_first(batch)
        if block.sealed:
            self._finish(block)
        else:
            self._filling = block
        self._hand_over(block)
        return block

    def _expects_changes(self, layout: Layout) -> bool:
        """Whether the last block had another layout than this, which can share a block with others.

        Between processes a change of layout takes an exchange, beside which a block costs little.
        """
        last = self._newest
        if last is None or layout.capacity == 1 or not layout.is_local:
            return False
        return last.layout is not layout or (isinstance(last, MixedBlock) and len(last.stacks) > 1)

    def _note_first(self, batch: Any) -> None:
        splitting = self._layouts.splitting
        rows = sample_of(splitting.row_digests(batch))
        columns = [sample_of(column) for column in splitting.column_digests(batch)]
        self._opened_at = replace(self._opened_at, first_rows=rows, first_columns=columns)

    def _may_read(self, position: int) -> bool:
        """Waits at the limit, which a rollback can raise."""
        if position >= self.limit:
            self._seal()
            with self._changed:
                self._changed.wait_for(lambda: position < self.limit or self._closed)
        return not self._closed

    def _batches_for(self, block: _Growing) -> Iterator[Any]:
        full = block.start + block.room
        while block.end < full and block.end < self.limit and not self._closed:
            yield next(self._reader.iterator, _END)

    def _hand_over(self, block: Block) -> None:
        layout = block.layout
        newest = self._newest
        reader = self._reader
        block.before = self._opened_at
        if newest:
            block.before = replace(newest.position_after(newest.end), bookmark=newest.bookmark)
        if reader.get_state:
            block.bookmark = Bookmark(block.end, reader.get_state(), reader.is_portable)
        self._newest = block
        ahead = _BLOCKS_AHEAD
        if layout.capacity == 1:
            ahead = max(ahead, min(BLOCK_BYTES // max(layout.nbytes, 1), _SINGLE_BATCHES_AHEAD))
        with self._changed:
            self._queue.append(block)
            if block.sealed:
                self.progress.set()
            self._changed.wait_for(lambda: len(self._queue) <= ahead or self._closed)

    def _seal(self) -> None:
        block = self._filling
        self._filling = None
        if block is not None and not self._closed:
            self._finish(block)
            self.progress.set()

    def _finish(self, block: _Growing) -> None:
        if self._makes_digests:
            block.digests(block.start, block.end - block.start)
        block.seal()
