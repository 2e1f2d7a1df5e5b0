"""Tells where in the arrays of `jh.epochs` the rows of a step's batch came from."""

from collections.abc import Sequence

from jaxhooks.engine.job import job_of
from jaxhooks.protocol.hook import Context

_MOST_LISTED = 8


def in_dataset(
    ctx: Context, step: int, rows: Sequence[int], member: int | None = None
) -> tuple[int, ...]:
    """The place of each of those rows of that step's batch. It is empty for any other source."""
    stepper = job_of(ctx).stepper
    numbers = stepper.batches.rows_in_dataset(step - 1 - stepper.runner.step, member)
    return () if numbers is None else tuple(int(numbers[row]) for row in rows)


def rows_in_words(rows: Sequence[int]) -> str:
    """As "row 3" or "rows 3, 5"."""
    listed = ", ".join(map(str, rows[:_MOST_LISTED]))
    more = f" and {len(rows) - _MOST_LISTED} more" if len(rows) > _MOST_LISTED else ""
    return f"row{'s' * (len(rows) > 1)} {listed}{more}"


def dataset_sentence(rows: Sequence[int]) -> str:
    return f"In the dataset, {'those are' if len(rows) > 1 else 'that is'} {rows_in_words(rows)}."
