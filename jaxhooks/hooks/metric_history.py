"""Keeps metrics in memory, as lists."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.hooks.reporting import IntervalHook
from jaxhooks.hooks.scorers import metric_adders, scorer_of
from jaxhooks.notices import notice
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run


class HistoryHook(IntervalHook):
    """Keeps this start's metrics in memory, for every step unless it is given a schedule.

    `metrics` are by default the step's own. One that another hook adds, such as "eval/loss", is
    kept at each step that has it, whatever the schedule.

    Attributes:
        steps: a list of step numbers.
        metrics: by name, a list with the value at each of `steps`, or NaN where it has none.
    """

    def __init__(
        self, metrics: str | Iterable[str] | None = None, **schedule: Unpack[ScheduleKeywords]
    ) -> None:
        self.schedule = Schedule(**schedule) if schedule else Schedule(every_steps=1)
        self._names = None if metrics is None else checks.names("metrics", metrics)
        self.steps: list[int] = []
        self.metrics: dict[str, list[Any]] = {}

    def begin(self, ctx: Context) -> None:
        super().begin(ctx)
        self.steps = []
        self.metrics = {name: [] for name in self._names or ()}
        self._added = set(self.metrics)  # by other hooks, once the step's own are taken out
        self._unseen = set(self.metrics)

    def on_compile(self, ctx: Context, program: Program) -> None:
        self._added -= program.metrics.keys()
        if not metric_adders(ctx.settings.hooks):
            own = [name for name in self._names or () if not scorer_of(ctx, name)]
            checks.known_metrics(type(self).__name__, own, program.metrics)
        if self._names is None:
            for name in program.metrics:
                self.metrics.setdefault(name, [np.nan] * len(self.steps))

    def after_run(self, ctx: Context, run: Run) -> None:
        if self._holds_only_added:
            return
        self.steps += run.due.tolist()
        picked = run.due - run.steps[0]
        for name, values in self.metrics.items():
            missing = name not in run.metrics  # a batch of another shape may give other metrics
            rows = np.full(len(run.due), np.nan) if missing else run.metrics[name][picked]
            values += rows.tolist() if rows.ndim == 1 else list(rows)

    def after_pause(self, ctx: Context) -> None:
        found = self._added & ctx.metrics.keys()
        if found:
            self._unseen -= found
            self._keep(ctx.step, ctx.metrics)

    def _report_at_end(self, ctx: Context) -> None:
        if self.metrics and self.steps[-1:] != [ctx.step] and not self._holds_only_added:
            self._keep(ctx.step, ctx.metrics)

    def end(self, ctx: Context) -> None:
        super().end(ctx)
        unseen = self._added & self._unseen - ctx.metrics.keys()
        if unseen:
            notice(
                "metric-left-out",
                f"HistoryHook has no value of {sorted(unseen)}, which no step of this start had. "
                f"The last has {sorted(ctx.metrics)}.",
            )

    def after_rewind(self, ctx: Context) -> None:
        super().after_rewind(ctx)
        while self.steps and self.steps[-1] > ctx.step:
            self._drop_last()

    @property
    def _holds_only_added(self) -> bool:
        return bool(self._added) and len(self._added) == len(self.metrics)

    def _keep(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self.steps[-1:] == [step]:
            self._drop_last()
        self.steps.append(step)
        for name, values in self.metrics.items():
            value = metrics.get(name, np.nan)
            values.append(value if np.ndim(value) else np.asarray(value).item())

    def _drop_last(self) -> None:
        self.steps.pop()
        for values in self.metrics.values():
            values.pop()
