"""The data position, and the blocks around it: those to use next, and those kept for a replay."""

import abc
import bisect
import contextlib
import functools
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from fractions import Fraction
from operator import attrgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxhooks.cluster import slurm
from jaxhooks.cluster.peers import Peers, Span
from jaxhooks.data.blocks import Block, HostBlock
from jaxhooks.data.cuts import EpochEnds
from jaxhooks.data.digests import UsedBatches
from jaxhooks.data.epochs import Epochs
from jaxhooks.data.foreign import plain
from jaxhooks.data.gathering import Gatherer
from jaxhooks.data.layouts import Layout, Layouts
from jaxhooks.data.orders import current_order, keep_order
from jaxhooks.data.positions import RESTART, Position, Sizes
from jaxhooks.data.prefetch import Prefetcher
from jaxhooks.data.readers import Reader
from jaxhooks.data.repeating import epoch_length
from jaxhooks.data.resuming import ResumeCheck, position_for
from jaxhooks.data.rows import shard_over
from jaxhooks.data.share_checks import FEWEST_ROWS_IN_COMMON, Identify, ShareCheck
from jaxhooks.data.sources import Source
from jaxhooks.data.splitting import require_same_values
from jaxhooks.errors import ReplayError
from jaxhooks.exact_json import Json
from jaxhooks.log import logger
from jaxhooks.notices import notice
from jaxhooks.trees import PyTree

_FILL_SECS = 0.02  # how long a block may take to fill before training starts on a part of it
_POLL_SECS = 0.002
_CLOSE_SECS = 10.0
_PEEK_SECS = 10.0
_PUSHED_BYTES = 1 << 20  # in one block
_COMPARED_BATCHES = 16  # of the processes' shares, at a time
# Two shares may have a few small rows in common by chance, and that must not stop a restart.
_ROWS_IN_COMMON_AT_A_RESUME = 32
_START = attrgetter("start")
_NO_DRAWS = contextlib.nullcontext()


class Offer(NamedTuple):
    """The block with the next batch, if one has come, and how many of its batches are ready."""

    block: Block | None = None
    ready: int = 0
    has_ended: bool = False

    @property
    def numbers(self) -> tuple[int, int, int]:
        """The numbers that processes agree on. The last stands for the form of the batches."""
        layout = self.block and self.block.layout
        form = zlib.crc32(f"{layout.name}{layout.checksums}".encode()) if layout else 0
        return self.has_ended, self.ready, form

    def in_common(self, span: Span, peers: Peers, step: int) -> "Offer":
        """What every process has ready after `step`. Raises if their batches are unlike."""
        (all_ended, ready, form), (any_ended, _, other_form) = span
        if all_ended != any_ended or (ready and form != other_form):
            self._compare(peers, step, all_have_one=ready > 0)
        return Offer(self.block, ready, bool(any_ended))

    def _compare(self, peers: Peers, step: int, *, all_have_one: bool) -> None:
        layout = self.block and self.block.layout
        mine = [self.has_ended, layout and layout.name, layout and layout.checksums]
        ends, layouts, checksums = zip(*peers.exchange(mine), strict=True)
        if any(ends) and peers.is_chief:
            logger.info("The batches of process %d end at step %d.", ends.index(True), step)
        if all_have_one and len(set(layouts)) > 1:
            found = tuple(dict.fromkeys(layouts))
            raise ValueError(
                f"The processes have different batches for step {step + 1}: {found}. "
                "Give all the same shapes, and drop or pad a short last batch."
            )
        if all_have_one:
            require_same_values(checksums)


NO_OFFER = Offer()


class BatchStream(abc.ABC):
    """Blocks of batches, in order.

    Attributes:
        position: how many batches are used up, by steps and by rollbacks.
        bytes_used: the size of all batches that were dispatched.
        ends_at: the position at which some process has no more batches, once that is known.
    """

    _reads_ahead = False  # whether more batches come without being pushed

    def __init__(self, layouts: Layouts, identify: Identify = lambda: None) -> None:
        self.position = 0
        self.bytes_used = 0
        self.ends_at: int | None = None
        self._layouts = layouts
        self._base = Position(most_permuted=current_order())  # where the first block starts
        self._blocks: list[Block] = []
        self._offered: Block | None = None  # the block that is in use
        self._offered_from = 0  # the position at which that use began
        self._identify = identify
        self._shares = ShareCheck(identify, FEWEST_ROWS_IN_COMMON)

    @abc.abstractmethod
    def offer(self, most: int | None = None, on_wait: Callable[[], None] = lambda: None) -> Offer:
        """What is ready within a moment. Raises the source's error in the place of its batch.

        No more than `most` further batches are read. `on_wait` is called often during a wait.
        """

    @property
    def is_seekable(self) -> bool:
        """Whether batches that were dropped can be read again."""
        return False

    @property
    def received(self) -> int:
        return self._blocks[-1].end if self._blocks else self._base.batches

    def epoch_ends(self, count: int) -> EpochEnds | None:
        """When each `count` epochs end, if the batches tell."""
        return None

    def rows_in_dataset(self, ahead: int = 0, member: int | None = None) -> np.ndarray | None:
        """Which rows of `jh.epochs`' arrays the next batch has, or one that many further on."""
        return None

    def require_resumable(self) -> None:  # noqa: B027
        """Raises if it is known that no checkpoint could hold the position."""

    def take_over(self, saved: Sequence[Json]) -> None:
        """Starts where the processes of an earlier start were, from their positions as dicts."""
        position = Position.from_json(saved[0])
        self._start_at(
            Position(
                position.batches,
                cut=position.cut,
                first_step=position.first_step,
                most_permuted=position.most_permuted,
            )
        )

    def in_common(self, offer: Offer, span: Span, peers: Peers, step: int) -> Offer:
        """Returns `Offer.in_common`, and raises if the processes' shares do not fit the mesh."""
        offer = offer.in_common(span, peers, step)
        block = offer.block
        if block and offer.ready and not (self._shares.is_over or block.layout.is_local):
            positions = range(self.position, self.position + min(offer.ready, _COMPARED_BATCHES))
            rows = [block.row_digests(position) for position in positions]
            share = shard_over(self._layouts.splitting.mesh, block.layout.share_axes)
            self._shares.judge(peers.exchange(self._shares.report(share, rows)))
        return offer

    def peek(self, count: int, layout: Layout) -> list[Callable[[], PyTree]]:
        """Those of the next `count` batches that have that layout. The position stays.

        An error of the source ends the list, and is raised again when training gets there. A long
        wait ends it too, since the source may be waiting for a step.
        """
        found: list[Callable[[], PyTree]] = []
        start = self.resume_point()
        end = self.position + count
        give_up = time.monotonic() + _PEEK_SECS
        with contextlib.suppress(Exception):
            while self.position < end and (self.position < self.received or self._reads_ahead):
                block, _, has_ended = self.offer(end - self.position)
                if has_ended or (block is None and time.monotonic() > give_up):
                    break
                if block:
                    if block.layout is layout:
                        found.append(functools.partial(block.batch, self.position))
                    self.position += 1
        self.seek(start)
        return found

    def next_part(self) -> Block | None:
        """What an offer would give, if that lies in the same sealed block as the last."""
        block = self._offered
        if block is None or not block.sealed or self.position >= block.end:
            return None
        return block.part_at(self.position)

    def held(self, patience: float) -> AbstractContextManager[None]:
        """A block in which random numbers can be drawn without changing those of the batches."""
        return _NO_DRAWS

    def stop_pushing(self) -> None:  # noqa: B027
        """A caller that gives it the batches has no more."""

    def remember_batches(self) -> None:  # noqa: B027
        """Has it note what the batches hold, for `are_others`."""

    def are_others(self, block: Block, count: int) -> bool:
        """Whether the next `count` batches are not those that were used at this position before."""
        return False

    def advance(self, block: Block, count: int) -> None:
        self.position += count
        self.bytes_used += count * block.layout.nbytes

    def end_here(self) -> None:
        self.ends_at = self.position

    def resume_point(self, steps_ago: int = 0) -> Position:
        """What it takes to go on from here, or from that many batches earlier."""
        batches = self.position - steps_ago
        block = self._find(batches - 1)
        return self._base if block is None else block.position_after(batches)

    def began_otherwise(self) -> bool:
        """Whether the batches, which have ended, are known not to be the earlier start's."""
        return False

    def holds(self, position: Position) -> bool:
        return self._base.batches <= position.batches <= self.received

    def seek(self, position: Position) -> None:
        self._leave_block()
        if not self.holds(position):
            if not self.is_seekable or not self.close(_CLOSE_SECS):
                raise ReplayError(
                    "the batches are gone. To have them read again, pass a sequence, jh.epochs, a "
                    "Grain dataset or a function of the number of batches done"
                )
            self._base = position
        self.position = position.batches

    def drop_before(self, position: int) -> None:
        """Frees the blocks that end at or before that position."""
        count = bisect.bisect_right(self._blocks, position, key=_START) - 1
        if count > 0:
            last = self._blocks[count - 1]
            self._base = last.position_after(last.end)
            del self._blocks[:count]

    def close(self, patience: float) -> bool:
        """Whether the source was let go of within `patience` seconds."""
        self._leave_block()
        self._blocks.clear()
        return True

    def _start_at(self, position: Position) -> None:
        self._base = position
        self.position = position.batches
        keep_order(position.most_permuted)
        if position.batches:
            self._shares = ShareCheck(self._identify, _ROWS_IN_COMMON_AT_A_RESUME)

    def _offer_of(self, block: Block | None) -> Offer:
        if block is None:
            return NO_OFFER
        if block is not self._offered:
            self._leave_block()
            self._offered = block
            self._offered_from = self.position
        part = block.part_at(self.position)
        return Offer(part, part.end - self.position)

    def _leave_block(self) -> None:
        if self._offered:
            self._offered.unstage()  # the steps in flight hold what they need of it
        self._offered = None

    def _append(self, block: Block) -> None:
        if len(self._blocks) > 1 and not self.is_seekable:
            self._blocks[-2].shrink()
        self._blocks.append(block)

    def _find(self, position: int) -> Block | None:
        index = bisect.bisect_right(self._blocks, position, key=_START) - 1
        return self._blocks[index] if index >= 0 and position < self._blocks[index].end else None


class PrefetchedStream(BatchStream):
    """A thread reads `source` ahead, from the first offer on. With a `gatherer`, it reads that."""

    _reads_ahead = True

    def __init__(self, source: Source, layouts: Layouts, gatherer: Gatherer | None = None) -> None:
        super().__init__(layouts, source.identify)
        self._source = source
        self._gatherer = gatherer
        self._prefetcher: Prefetcher | None = None
        self._check: ResumeCheck | None = None  # until the source is first opened
        self._used: UsedBatches | None = None
        self._started_at = 0
        self._waited_for = 0  # the end of the batches that had come by the end of the last wait
        self._first_rows: list[int] = []  # of the earlier start, if it had the same share
        self._start_at(source.taking_over(replace(self._base, sizes=Sizes())))

    @property
    def is_seekable(self) -> bool:
        return self._source.seekable

    def epoch_ends(self, count: int) -> EpochEnds | None:
        given = self._source.given
        base = self._base
        if isinstance(given, Epochs):
            return given.epoch_ends(base, count)
        length = epoch_length(given)
        if not length:
            return None
        return EpochEnds(Fraction(count * length), Fraction(count * length)).later(base.first_step)

    def rows_in_dataset(self, ahead: int = 0, member: int | None = None) -> np.ndarray | None:
        given = self._source.given
        if not isinstance(given, Epochs):
            return None
        return given.rows_after(replace(self._base, batches=self.position + ahead), member)

    def require_resumable(self) -> None:
        self._source.require_resumable()

    def take_over(self, saved: Sequence[Json]) -> None:
        source = self._source
        position = position_for(saved, source.share, is_global=source.is_global)
        is_reshared = position.share != [*source.share]
        if position.batches:
            self._check = ResumeCheck(position, self._layouts.splitting, is_reshared=is_reshared)
        else:
            position = replace(position, sizes=Sizes())
        self._start_at(source.taking_over(position))
        self._started_at = position.batches
        self._first_rows = [] if is_reshared else position.first_rows
        if is_reshared:
            self._shares = ShareCheck(self._identify, FEWEST_ROWS_IN_COMMON)

    def held(self, patience: float) -> AbstractContextManager[None]:
        draws = self._source.draws
        return draws.held(patience) if draws else _NO_DRAWS

    def remember_batches(self) -> None:
        if self._used is None and self._source.may_vary:
            self._used = UsedBatches()

    def are_others(self, block: Block, count: int) -> bool:
        if self._used is None or not self.is_seekable:
            return False
        return self._used.contradict(self.position, block.digests(self.position, count))

    def began_otherwise(self) -> bool:
        return self.close(_CLOSE_SECS) and self._source.begins_otherwise(self._first_rows)

    def end_here(self) -> None:
        is_used_up = self.ends_at is None and 0 < self._started_at == self.position
        if is_used_up:
            notice(
                "data-used-up",
                f"The checkpoint has trained on {self.position} batches, and `batches` has none "
                "after that place, so this start does no step. A resumed job keeps its place in "
                "the data, even with another dataset. To train on, give more epochs or batches. "
                f"{RESTART}",
            )
        super().end_here()

    def offer(self, most: int | None = None, on_wait: Callable[[], None] = lambda: None) -> Offer:
        limit = sys.maxsize if most is None else self.position + most
        if self._prefetcher and self._gatherer and self._gatherer.is_outdated:
            self._drop_blocks()
        if self._prefetcher is None:
            with slurm.sparing_workers():
                self._prefetcher = self._open(limit)
        elif limit != self._prefetcher.limit:
            self._prefetcher.set_limit(limit)
        block = self._find(self.position)
        if block is not None and (block.sealed or self.position < self._waited_for):
            return self._offer_of(block)
        with self._released():
            return self._wait_for_block(self._prefetcher, on_wait)

    def resume_point(self, steps_ago: int = 0) -> Position:
        point = super().resume_point(steps_ago)
        return point if point.bookmark else replace(point, bookmark=self._source.origin)

    def seek(self, position: Position) -> None:
        super().seek(position)
        self._waited_for = 0
        if self._gatherer:
            self._gatherer.forget_block()

    def close(self, patience: float) -> bool:
        prefetcher = self._prefetcher
        self._prefetcher = None
        super().close(patience)
        with self._released():
            has_ended = prefetcher is None or prefetcher.close(patience)
        if prefetcher and has_ended:
            self._source.close()
        if not has_ended and patience:
            notice(
                "data-stuck",
                f"`batches` has not answered for {patience:g} s, and is left waiting.",
                on_every_process=True,
            )
        return has_ended

    def _leave_block(self) -> None:
        """Notes the batches that were used of it. That is soon enough, as a replay seeks first."""
        if self._offered and self._used is not None and self.is_seekable:
            first = self._offered_from
            self._used.note(first, self._offered.digests(first, self.position - first))
        super()._leave_block()

    def _drop_blocks(self) -> None:
        """Has the batches from here on made anew."""
        self._base = self.resume_point()
        self.close(_CLOSE_SECS)
        self._waited_for = 0

    def _open(self, limit: int) -> Prefetcher:
        if self._gatherer:
            reader = Reader(self._gatherer.blocks(self._base, limit))
        else:
            with self._released():
                reader = self._source.open(self._base)
        check = self._check
        self._check = None
        digests = self._used is not None and self.is_seekable
        return Prefetcher(reader, self._layouts, self._base, limit, check, digests=digests)

    def _released(self) -> AbstractContextManager[None]:
        draws = self._source.draws
        return draws.released() if draws else _NO_DRAWS

    def _wait_for_block(self, prefetcher: Prefetcher, on_wait: Callable[[], None]) -> Offer:
        give_up = time.monotonic() + _FILL_SECS
        while True:
            prefetcher.progress.clear()
            finished = prefetcher.finished
            block = self._find(self.position)
            if block is None and (taken := prefetcher.take()):
                self._append(taken)
                continue
            if block is None and finished:
                if prefetcher.error:
                    raise prefetcher.error
                return Offer(has_ended=True)
            if finished or (block and block.sealed) or time.monotonic() > give_up:
                self._waited_for = self.received
                return self._offer_of(block)
            on_wait()
            prefetcher.progress.wait(_POLL_SECS)


class PushedStream(BatchStream):
    """The caller gives it one batch at a time."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__(layouts)
        self._is_open = True
        self._last: HostBlock | None = None
        self._start_at(self._base)

    def offer(self, most: int | None = None, on_wait: Callable[[], None] = lambda: None) -> Offer:
        block = self._find(self.position)
        return self._offer_of(block) if block or self._is_open else Offer(has_ended=True)

    def push(self, batch: PyTree, state: Sequence[jax.Array]) -> Block:
        """Leaves of `state` in the batch are copied, since the step will donate them."""
        last = self._last
        roomy = last if last and last.end - last.start < last.room else None
        if roomy and not roomy.fill([batch]):
            return roomy
        leaves, layout = self._layouts.inspect(plain(batch))
        on_host = set(map(type, leaves)) <= {np.ndarray}
        if roomy and on_host and roomy.layout is layout:
            roomy.add(leaves)
            return roomy
        if not on_host:
            donated = set(map(id, state))
            leaves = [jax.device_put(x, may_alias=False) if id(x) in donated else x for x in leaves]
        room = _room_after(last, layout) if on_host else 1
        block = HostBlock(layout, self.received, leaves, room)
        if not (on_host or block.is_intact()):
            raise ValueError(
                f"An array of the batch ({layout.name}) was deleted, as those of loop.state are by "
                "the next advance. Read loop.state again, or copy what you keep of it."
            )
        block.before = self._base
        self._append(block)
        self._last = block
        return block

    def close(self, patience: float) -> bool:
        self._last = None
        return super().close(patience)

    def stop_pushing(self) -> None:
        self._is_open = False


def _room_after(last: Block | None, layout: Layout) -> int:
    """A block for each batch would cost more than a small step, so blocks grow."""
    if last is None or last.layout is not layout or not layout.is_local:
        return 1
    return max(1, min(2 * (last.end - last.start), _PUSHED_BYTES // max(layout.nbytes, 1024)))
