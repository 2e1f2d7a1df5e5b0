"""The runs that are dispatched and not yet read."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhooks.devices.transfers import unguarded
from jaxhooks.programs.program import SKIPPED
from jaxhooks.programs.runner import Leg

_NO_STEPS = np.zeros(0, np.int64)


@dataclass(slots=True)
class Dispatched:
    """A run's legs. They share a program, so their metrics have the same shapes."""

    first: int
    began: float
    legs: list[Leg]
    steps: int = 0
    nbytes: int = 0


@dataclass(slots=True)
class Finished:
    """A run's metrics on the host, up to the step that halted, if one did."""

    first: int
    last: int
    metrics: dict[str, np.ndarray]
    skipped: np.ndarray
    examples: int
    halted_by: list[str]

    def metrics_at(self, step: int) -> dict[str, Any]:
        return {name: values[step - self.first] for name, values in self.metrics.items()}


class Runs:
    """What the device has been given.

    Attributes:
        open: the run that is being dispatched.
        closed: whole runs, oldest first.
    """

    def __init__(self) -> None:
        self.open: Dispatched | None = None
        self.closed: deque[Dispatched] = deque()

    @property
    def in_flight(self) -> bool:
        return self.open is not None or bool(self.closed)

    def add(self, leg: Leg, now: float) -> Dispatched:
        run = self.open
        if run is None:
            run = self.open = Dispatched(leg.first, now, [leg])
        elif leg.program.fused:
            run.legs.append(leg)
        else:  # thousands of legs would keep the garbage collector busy
            run.legs[0].tables += leg.tables
            run.legs[0].steps += leg.steps
        run.steps += leg.steps
        run.nbytes += leg.steps * leg.program.layout.nbytes
        return run

    def close(self) -> None:
        if self.open is not None:
            self.closed.append(self.open)
            self.open = None

    def clear(self) -> None:
        self.open = None
        self.closed.clear()

    def device_is_busy(self) -> bool:
        newest = self.open or (self.closed[-1] if self.closed else None)
        return newest is not None and not newest.legs[-1].tables[-1].is_ready()


def read(legs: list[Leg]) -> Finished:
    """Waits for a run. This is the only wait and the only read between pauses."""
    program, first = legs[0].program, legs[0].first
    with unguarded("device_to_host"):  # device_get costs several times as much
        tables = [np.asarray(table)[: leg.steps] for leg in legs for table in leg.tables]
    if len(tables) > (each := program.rows.tables):
        tables = [np.concatenate(tables[i::each]) for i in range(each)]
    metrics = program.rows.unpack(tables)
    count, halted_by = len(tables[0]), []

    if bad := [name for name in program.halt_on if not _all_finite(metrics[name])]:
        finite = {name: np.isfinite(metrics[name]).reshape(count, -1).all(axis=1) for name in bad}
        count = min(int(rows.argmin()) for rows in finite.values()) + 1
        halted_by = [name for name in bad if not finite[name][count - 1]]
        metrics = {name: values[:count] for name, values in metrics.items()}

    skipped = first + np.flatnonzero(metrics.pop(SKIPPED)) if SKIPPED in metrics else _NO_STEPS
    examples = count * program.layout.rows
    return Finished(first, first + count - 1, metrics, skipped, examples, halted_by)


def _all_finite(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)  # quicker than `all` on few
