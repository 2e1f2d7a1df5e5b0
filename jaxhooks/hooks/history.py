from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.programs.program import Program
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook, Run
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class HistoryHook(Hook):
    """Keeps this start's metrics in memory, for every step unless it is given a schedule.

    Attributes:
        steps: a list of step numbers.
        metrics: by name, a list with the value at each of `steps`.
    """

    schedule: Schedule

    def __init__(
        self, metrics: str | Iterable[str] | None = None, **schedule: Unpack[ScheduleKeywords]
    ) -> None:
        self.schedule = Schedule(**schedule) if schedule else Schedule(every_steps=1)
        self._names = None if metrics is None else checks.names("metrics", metrics)
        self.steps: list[int] = []
        self.metrics: dict[str, list[Any]] = {}

    def begin(self, ctx: Context) -> None:
        self.steps, self.metrics = [], {}

    def on_compile(self, ctx: Context, program: Program) -> None:
        checks.known_metrics(type(self).__name__, self._names or (), program.metrics)
        for name in program.metrics if self._names is None else self._names:
            self.metrics.setdefault(name, [np.nan] * len(self.steps))

    def after_run(self, ctx: Context, run: Run) -> None:
        self._forget_after(run.steps[0] - 1)
        self.steps += run.due.tolist()
        picked = run.due - run.steps[0]
        for name, values in self.metrics.items():
            missing = name not in run.metrics  # a batch of another shape may give other metrics
            rows = np.full(len(run.due), np.nan) if missing else run.metrics[name][picked]
            values += rows.tolist() if rows.ndim == 1 else list(rows)

    def end(self, ctx: Context) -> None:
        self._forget_after(ctx.step)
        if self.schedule.at_end and self.metrics and self.steps[-1:] != [ctx.step]:
            self.steps.append(ctx.step)
            for name, values in self.metrics.items():
                value = ctx.metrics.get(name, np.nan)
                values.append(value if np.ndim(value) else np.asarray(value).item())

    def _forget_after(self, step: int) -> None:
        while self.steps and self.steps[-1] > step:  # they were rolled back
            self.steps.pop()
            for values in self.metrics.values():
                values.pop()
