"""When a periodic hook fires."""

from dataclasses import dataclass
from typing import TypedDict

from jaxhooks import checks


class ScheduleKeywords(TypedDict, total=False):
    every_steps: int | None
    every_secs: float | None
    first_step: int | None
    at_end: bool


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a hook fires. Give one of `every_steps` and `every_secs`, or `at_end` alone.

    Attributes:
        every_steps: fire at steps N, 2N, 3N, whatever the run length and wherever a job resumes.
        every_secs: fire at the first end of a run this long after the start or the last firing.
        first_step: fire at F, F+N, F+2N instead. With 0, a fresh job pauses before it trains.
        at_end: also fire at an orderly stop, unless it has just fired there.
    """

    every_steps: int | None = None
    every_secs: float | None = None
    first_step: int | None = None
    at_end: bool = False

    def __post_init__(self) -> None:
        if self.every_steps is not None and self.every_secs is not None:
            raise ValueError(
                f"Both every_steps={self.every_steps!r} and every_secs={self.every_secs!r} are "
                "given. Give one of them, or use two hooks."
            )
        if self.every_steps is None and self.every_secs is None and not self.at_end:
            raise ValueError(
                "Neither every_steps nor every_secs is given, so the hook would never fire. "
                "Give one of them, or at_end=True."
            )
        if not isinstance(self.at_end, bool):
            raise TypeError(f"at_end must be True or False, but is {self.at_end!r}.")
        if self.every_secs is not None:
            checks.seconds("every_secs", self.every_secs)
        if self.every_steps is not None:
            checks.whole_number("every_steps", self.every_steps)
        if self.first_step is not None:
            checks.whole_number("first_step", self.first_step, minimum=0)
            if self.every_steps is None:
                raise ValueError(
                    f"first_step={self.first_step} has no every_steps to count from it. "
                    "Give every_steps, or leave first_step out."
                )

    def steps_in(self, first: int, last: int) -> range:
        """The steps from `first` to `last`, both included, that `every_steps` picks."""
        if self.every_steps is None:
            return range(0)
        origin = self.every_steps if self.first_step is None else self.first_step
        start = max(origin, first + (origin - first) % self.every_steps)
        return range(start, last + 1, self.every_steps)
