"""What the hooks that report metrics on a schedule have in common."""

import abc
from collections.abc import Iterable
from typing import Any

from jaxhooks import checks
from jaxhooks.hooks.window import Reduce, Window
from jaxhooks.programs.program import Program
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook, Run
from jaxhooks.protocol.schedule import Schedule


class ReportingHook(Hook, abc.ABC):
    """Reduces the chosen metrics since its last report, without pausing the device."""

    schedule: Schedule

    def __init__(
        self, metrics: str | Iterable[str] | None, reduce: Reduce, schedule: Schedule
    ) -> None:
        self.schedule = schedule
        self._names = None if metrics is None else checks.names("metrics", metrics)
        self._window = Window(reduce)
        self._seen = 0  # the last step in the window, or else the last reported

    @abc.abstractmethod
    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        """Called on the chief only."""

    def on_compile(self, ctx: Context, program: Program) -> None:
        checks.known_metrics(type(self).__name__, self._names or (), program.metrics)

    def after_run(self, ctx: Context, run: Run) -> None:
        first = int(run.steps[0])
        if first != self._seen + 1:  # training went back, so the window is of other steps
            self._window.clear()
        metrics, start = self._chosen(run.metrics), 0
        for step in run.due.tolist():
            self._window.add(metrics, start, step - first + 1)
            if ctx.is_chief:
                self._report(ctx, step, self._chosen(self._window.result()))
            self._window.clear()
            start = step - first + 1
        if start < len(run.steps):
            self._window.add(metrics, start, len(run.steps))
        self._seen = ctx.step

    def end(self, ctx: Context) -> None:
        if self.schedule.at_end and ctx.is_chief:
            values = self._window.result() if self._seen == ctx.step else ctx.metrics
            if values:
                self._report(ctx, ctx.step, self._chosen(values))

    def get_state(self) -> Any:
        return {"seen": self._seen, "window": self._window.get_state()}

    def set_state(self, saved: Any) -> None:
        self._seen = saved["seen"]
        self._window.set_state(saved["window"])

    def _chosen(self, metrics: Any) -> Any:
        if self._names is None:
            return metrics
        return {name: metrics[name] for name in self._names if name in metrics}
