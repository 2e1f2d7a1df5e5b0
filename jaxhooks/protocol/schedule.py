"""When a periodic hook fires."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import TypedDict

from jaxhooks import checks
from jaxhooks.data.cuts import EpochEnds

_INTERVALS = ("every_steps", "every_epochs", "every_secs")


class UntimedKeywords(TypedDict, total=False):
    every_steps: int | None
    every_epochs: int | None
    first_step: int | None
    at_end: bool


class ScheduleKeywords(UntimedKeywords, total=False):
    every_secs: float | None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a hook fires. Give one of the `every_` keywords, or `at_end` alone.

    Batches that a rollback skips do not move the steps of `every_epochs`. The time of a hook's own
    pause does not count for `every_secs`.

    Attributes:
        every_steps: fire at steps N, 2N, 3N, whatever the run length and wherever a job resumes.
        every_epochs: fire at the step that takes the last row of every Nth epoch. The batches must
            tell how long one is.
        every_secs: fire at the first end of a run this long after the start or the last firing.
        first_step: fire at F, F+N, F+2N instead. With 0, a fresh job pauses before it trains.
        at_end: also fire at an orderly stop, unless it has just fired there.
    """

    every_steps: int | None = None
    every_epochs: int | None = None
    every_secs: float | None = None
    first_step: int | None = None
    at_end: bool = False

    def __post_init__(self) -> None:
        given = [f"{name}={value!r}" for name, value in self._intervals.items()]
        if len(given) > 1:
            raise ValueError(
                f"Both {given[0]} and {given[1]} are given. Give one of them, or use two hooks."
            )
        if not (given or self.at_end):
            raise ValueError(
                "Neither every_steps nor every_secs nor every_epochs is given, so the hook would "
                "never fire. Give one of them, or at_end=True."
            )
        if not isinstance(self.at_end, bool):
            raise TypeError(f"at_end must be True or False, but is {self.at_end!r}.")
        if self.every_secs is not None:
            checks.seconds("every_secs", self.every_secs)
        if self.every_steps is not None:
            checks.whole_number("every_steps", self.every_steps)
        if self.every_epochs is not None:
            checks.whole_number("every_epochs", self.every_epochs)
        if self.first_step is not None:
            checks.whole_number("first_step", self.first_step, minimum=0)
            if self.every_steps is None and self.every_epochs is None:
                raise ValueError(
                    f"first_step={self.first_step} has no every_steps to count from it. "
                    "Give every_steps, or leave first_step out."
                )

    def __repr__(self) -> str:
        """Checkpoints hold it, so it names `every_epochs` only if that is given."""
        names = ["every_steps", "every_secs", "first_step", "at_end"]
        names += ["every_epochs"] if self.every_epochs else []
        return f"Schedule({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def _intervals(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in _INTERVALS}
        return {name: value for name, value in values.items() if value is not None}

    def steps_in(self, first: int, last: int) -> Sequence[int]:
        """The steps from `first` to `last`, both included, that `every_steps` picks."""
        if self.every_steps is None:
            return range(0)
        origin = self.every_steps if self.first_step is None else self.first_step
        start = max(origin, first + (origin - first) % self.every_steps)
        return range(start, last + 1, self.every_steps)


@dataclass(frozen=True, kw_only=True, repr=False)
class _UnevenEpochs(Schedule):
    """For epochs that end inside a batch. Its `every_steps` is the longest wait between two."""

    ends: EpochEnds

    def steps_in(self, first: int, last: int) -> Sequence[int]:
        return self.ends.steps_in(first, last)


def next_step(schedule: Schedule, first: int) -> int | None:
    """The first step from `first` on that the schedule picks, if it picks steps."""
    if schedule.every_steps is None:
        return None
    latest = max(first, schedule.first_step or 0) + schedule.every_steps + 1
    return schedule.steps_in(first, latest)[0]


def recurs(schedule: Schedule) -> bool:
    """Whether it fires before the end."""
    return bool(schedule._intervals)


def in_steps(schedule: Schedule, epoch_ends: EpochEnds | None) -> Schedule:
    """`epoch_ends` are those that its `every_epochs` picks."""
    if epoch_ends is None:
        raise ValueError(
            f"A hook has every_epochs={schedule.every_epochs}, but the batches do not tell how "
            "many make an epoch. Use jh.epochs, or a loader that has a len(), alone or in "
            "jh.repeat. Otherwise, and in a Loop, give every_steps."
        )
    if schedule.first_step is not None:
        epoch_ends = epoch_ends._replace(first=Fraction(schedule.first_step))
    first, every = math.ceil(epoch_ends.first), math.ceil(epoch_ends.every)
    even = replace(schedule, every_epochs=None, every_steps=every, first_step=first)
    if epoch_ends.first == first and epoch_ends.every == every:
        return even
    return _UnevenEpochs(**asdict(even), ends=epoch_ends)
