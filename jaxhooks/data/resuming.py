"""Decides whether a saved position points at the same row of the batches that a job has today."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxhooks.data.positions import RESTART, Position, Sizes, fits_sample, sample_of
from jaxhooks.data.readers import Reader, ResumeMethod
from jaxhooks.data.rows import DataShard
from jaxhooks.data.splitting import Splitting
from jaxhooks.exact_json import Json
from jaxhooks.trees import PyTree

_MOST_COMPARED = 64  # of the batches that are read again, beside the last
_LOOKED_UP = 8  # of a sequence's first batches
_PEEKED = 2  # of the batches that follow a short one


def position_for(saved: Sequence[Json], share: DataShard, *, is_global: bool) -> Position:
    """This process's position, from that of each process of an earlier start.

    If the data was shared out in another way then, the position keeps its earlier `share`.
    """
    positions = [Position.from_json(entry) for entry in saved]
    candidates = positions
    if len(saved) == jax.process_count() and not is_global:
        candidates = [positions[jax.process_index()], *positions]
    for position in candidates:
        is_unrecorded = position.share is None and len(saved) == jax.process_count()
        if position.share == [*share] or is_unrecorded:
            return replace(position, share=[*share])
    if not positions[0].batches:  # the beginning is the same place in any share
        return replace(positions[0], bookmark=None)
    if any(each.bookmark and not each.bookmark.is_portable for each in positions):
        before = positions[0].share[1] if positions[0].share else len(saved)
        raise ValueError(
            f"The checkpoint holds the iterator states of {len(saved)} processes with {before} "
            f"shares of the data, which {jax.process_count()} with {share.count} cannot take over. "
            "Resume on as many as before. A job whose batches are jh.global_batches(...) resumes "
            f"on any number. {RESTART}"
        )
    first_rows = sample_of([row for each in positions for row in each.first_rows])
    by_column = zip(*(each.first_columns for each in positions), strict=False)
    first_columns = [sample_of([row for part in parts for row in part]) for parts in by_column]
    position = positions[share.index % len(positions)]
    return replace(position, first_rows=first_rows, first_columns=first_columns)


class ResumeCheck:
    """Compares batches that a job has trained on with those that its source gives in their place.

    A source that merely gives other values passes: only the number of rows, and the way in which
    processes share them, decide where a position points.
    """

    def __init__(self, saved: Position, splitting: Splitting, *, is_reshared: bool) -> None:
        self._saved = saved
        self._splitting = splitting
        self._is_reshared = is_reshared
        self._sizes = Sizes()
        self._last_rows: int | None = None  # stays so if the source ends before the place

    def see(self, reader: Reader, batch: PyTree, position: int) -> None:
        """Checks a batch that `reader` has given again, after `position` others, in a resume."""
        if position == 0 and reader.resumes is not ResumeMethod.BY_READING:
            self._compare_first(reader, batch)
        if position - (self._saved.batches - reader.skip) < _MOST_COMPARED:
            self._sizes = self._sizes.after(self._splitting.global_rows(batch))
        if position == self._saved.batches - 1:
            self._last_rows = self._splitting.global_rows(batch)

    def conclude(self, reader: Reader) -> None:
        """Raises if the batches of `reader` are cut in another way than those that are done."""
        before = self._saved.sizes
        now = self._sizes
        if reader.resumes is ResumeMethod.BY_INDEX:
            now = self._sizes_of_sequence(reader)
        if before is None or not before.usual or reader.resumes is ResumeMethod.BY_ITSELF:
            return
        last_rows = self._last_rows
        if reader.resumes is ResumeMethod.EXACTLY and last_rows:
            if last_rows > before.usual:
                raise other_batch_size(self._saved.batches, before.usual, last_rows)
            if last_rows < before.usual == before.last:  # one short batch proves nothing
                for batch in reader.peek(_PEEKED):
                    now = now.after(self._splitting.global_rows(batch))
        # Batches that are random in size may look steady for a moment.
        enough = 3 if reader.resumes is ResumeMethod.BY_READING else 2
        if now.usual not in (0, before.usual) and now.count >= enough:
            raise other_batch_size(self._saved.batches, before.usual, now.usual)
        has_ended = last_rows is None
        if reader.resumes is ResumeMethod.BY_INDEX:
            has_ended = reader.index >= len(reader.source)
        if has_ended and now.usual > before.usual:  # larger batches are fewer, maybe only one
            raise other_batch_size(self._saved.batches, before.usual, now.usual)

    def _sizes_of_sequence(self, reader: Reader) -> Sizes:
        """The sizes of a sequence's first batches, which are read only if the next gives cause."""
        batches = reader.source
        done = reader.index
        rows_of = self._splitting.global_rows
        if self._is_reshared and len(batches):
            self._compare_first(reader, reader.look_up(0))
        sizes = Sizes()
        before = self._saved.sizes
        if before is None or not before.usual:
            return sizes
        if done + 1 < len(batches) and rows_of(reader.look_up(done)) == before.usual:
            return sizes
        for index in range(min(len(batches), _LOOKED_UP)):
            sizes = sizes.after(rows_of(reader.look_up(index)))
        return sizes

    def _compare_first(self, reader: Reader, batch: PyTree) -> None:
        sample = self._saved.first_rows
        if not (self._is_reshared and sample) or reader.is_shared_by_turns:
            return
        if not (fits_sample(self._splitting.row_digests(batch), sample) or self._has_ids(batch)):
            raise ValueError(
                f"The job has trained on {self._saved.batches} batches with the data shared out "
                "over another number of processes, and its first batch had other rows then. So "
                "some rows would be skipped and others repeated. Resume on as many processes as "
                "before. A job whose batches are jh.global_batches(...) resumes on any number. "
                + RESTART
            )

    def _has_ids(self, batch: PyTree) -> bool:
        """Whether an array that tells its rows apart is as it was. The others may hold noise."""
        columns = self._splitting.column_digests(batch)
        return any(
            len(sample) > 1 and 0 < len(rows) == len(np.unique(rows)) and fits_sample(rows, sample)
            for rows, sample in zip(columns, self._saved.first_columns, strict=False)
        )


def other_batch_size(done: int, before: int, now: int) -> ValueError:
    return ValueError(
        f"The job has trained on {done} batches that had {before} rows, and these have {now}, so "
        "its saved position would skip or repeat rows. Change the batch size back. To change it in "
        "the middle of a job, pass jh.epochs, or a function from the number of batches done to the "
        f"batches that follow. {RESTART}"
    )
