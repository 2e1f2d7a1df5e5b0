"""Where in the arrays of `jh.epochs` each batch lies, through changes of their sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple


class EpochEnds(NamedTuple):
    """When epochs end, counted in steps. An epoch may end inside a step's batch.

    Attributes:
        first, every: when the first ends, and the time from each end to the next.
        last: when the rows end, if they do. Those of an unfinished batch are never taken.
        until: only the ends before that time count, since the batch size changes there.
        parts: if the batch size changes, the ends under each size. Those after `first` count.
            `every` is then only a bound, and no whole number, which would mean even spacing.
    """

    first: Fraction
    every: Fraction
    last: Fraction | None = None
    until: float = math.inf
    parts: tuple["EpochEnds", ...] = ()

    @classmethod
    def of_parts(cls, parts: Sequence["EpochEnds"]) -> "EpochEnds":
        earliest = next(part for part in parts if part.first < part.until)
        first = Fraction(earliest._step_of(earliest.first))
        bound = math.ceil(max(part.every for part in parts)) + Fraction(1, 2)
        return cls(first, bound, parts=tuple(parts))

    def later(self, steps: int) -> "EpochEnds":
        last = None if self.last is None else self.last + steps
        parts = tuple(part.later(steps) for part in self.parts)
        return EpochEnds(self.first + steps, self.every, last, self.until + steps, parts)

    def steps_in(self, first: int, last: int) -> list[int]:
        """The steps from `first` to `last` that take the last row that an epoch gives."""
        steps = self._steps_of_parts(first, last) if self.parts else self._steps(first, last)
        return sorted(step for step in steps if first <= step <= last)

    def _steps(self, first: int, last: int) -> set[int]:
        steps = set()
        end = self.first + max(0, (first - 1 - self.first) // self.every) * self.every
        while end < min(last + 1, self.until):
            steps.add(self._step_of(end))
            end += self.every
        return steps

    def _steps_of_parts(self, first: int, last: int) -> set[int]:
        # A hook's first_step may have moved `first` back, and `every` must still bound the wait.
        earliest, *others = self.parts
        missing = max(0, (earliest.first - self.first) // earliest.every)
        earliest = earliest._replace(first=earliest.first - missing * earliest.every)
        steps = {step for part in (earliest, *others) for step in part._steps(first, last)}
        return {int(self.first), *(step for step in steps if step > self.first)}

    def _step_of(self, end: Fraction) -> int:
        return math.floor(end) if end == self.last else math.ceil(end)


@dataclass(frozen=True)
class Cut:
    """How a job cuts `length` rows into batches, and where it began to cut them so.

    Checkpoints hold these fields.

    Attributes:
        batches, rows: how many it had used by then.
        epoch, row: where in the data it was.
        wraps: the rows that do not fill an epoch's last batch begin the next, and are not dropped.
        earlier_lengths: the lengths that the arrays have had during that epoch, before they grew.
        row_shapes, digest: the shape of a row of each array, and a digest of some of the rows.
        changes: each later change of the batch size: after how many batches, and to what.
    """

    length: int
    batch_size: int
    batches: int = 0
    rows: int = 0
    epoch: int = 0
    row: int = 0
    wraps: bool = False
    earlier_lengths: list[int] = field(default_factory=list)
    row_shapes: list[list[int]] | None = None
    digest: int | None = None
    changes: list[list[int]] = field(default_factory=list)

    def parts(self) -> Iterator[tuple["Cut", float]]:
        """Yields a cut without changes for each batch size, and after how many batches it ends."""
        part = replace(self, changes=[])
        for done, size in self.changes:
            yield part, done
            part = part.changed(done, self.length, size, wraps=self.wraps)
        yield part, math.inf

    def place(self, done: int) -> tuple[int, int]:
        """The epoch, and the row of its order, at which the first `done` batches end."""
        if self.changes:
            return self._part_after(done).place(done)
        size = self.batch_size
        row = self.row + (done - self.batches) * size
        if row <= self.length:
            return self.epoch, row
        if self.wraps:
            epochs, last_row = divmod(row - 1, self.length)
            return self.epoch + epochs, last_row + 1
        beyond = done - self.batches - (self.length - self.row) // size
        epochs, last = divmod(beyond - 1, max(1, self.length // size))
        return self.epoch + 1 + epochs, (last + 1) * size

    def count(self, epochs: int) -> int:
        """How many batches there are in that many epochs."""
        for part, until in self.parts():
            end = math.floor(part._end_of(epochs - 1))
            if end < until:
                break
        return end

    def epoch_ends(self, count: int, epochs: int | None) -> EpochEnds:
        """The ends, since it began, of each `count` epochs out of that many `epochs`."""
        parts = []
        for part, until in self.parts():
            first = part._end_of(part.epoch + -(part.epoch + 1) % count)
            last = None if epochs is None else part._end_of(epochs - 1)
            parts.append(EpochEnds(first, count * part._batches_of(self.length), last, until))
        return EpochEnds.of_parts(parts) if self.changes else parts[0]

    def changed(
        self,
        done: int,
        length: int,
        batch_size: int,
        *,
        wraps: bool = False,
        later: Sequence[list[int]] = (),
    ) -> "Cut":
        """The cut that goes on after `done` batches, at the same row, with these sizes.

        The changes that were still to come give way to the `later` ones.
        """
        part = self._part_after(done)
        if (length, batch_size, wraps) == (part.length, part.batch_size, part.wraps):
            past = [change for change in self.changes if change[0] <= done]
            return replace(self, changes=[*past, *later])
        epoch, row = part.place(done)
        lengths = part.earlier_lengths if epoch == part.epoch else []
        if length != part.length and row:
            lengths = [*lengths, part.length]
        return replace(
            part,
            length=length,
            batch_size=batch_size,
            batches=done,
            rows=part.rows + (done - part.batches) * part.batch_size,
            epoch=epoch,
            row=row,
            wraps=wraps,
            earlier_lengths=lengths,
            changes=[*later],
        )

    def _part_after(self, done: int) -> "Cut":
        return next(part for part, until in self.parts() if done < until)

    def _end_of(self, epoch: int) -> Fraction:
        """After how many batches that epoch ends, if the batch size stays."""
        this_one = self.batches + self._batches_of(self.length - self.row)
        return this_one + (epoch - self.epoch) * self._batches_of(self.length)

    def _batches_of(self, rows: int) -> Fraction:
        return Fraction(rows, self.batch_size) if self.wraps else Fraction(rows // self.batch_size)
