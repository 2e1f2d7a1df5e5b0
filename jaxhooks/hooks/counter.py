"""Running totals of metrics, such as tokens or episodes."""

import functools
import math
import operator
from array import array
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.hooks.reporting import IntervalHook, intervals_in
from jaxhooks.notices import notice
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run

_RECENT_STEPS = 1 << 20  # whose amounts are kept, so that a rewind can take them back


class CounterHook(IntervalHook):
    """Writes `total/<name>` and `<name>/sec` for each metric, without pausing the device.

    A total covers every step that counts, through resumes, rollbacks and forks. Integers are
    added exactly, and floats in float64. An array counts with its sum, and what is not finite
    as nothing. By default it writes every 100 steps and at the end.

    `totals` holds the sums so far. In a population they are over all members. A rewind of over a
    million steps may make them NaN.
    """

    def __init__(self, *metrics: str, **schedule: Unpack[ScheduleKeywords]) -> None:
        if not metrics:
            raise ValueError("CounterHook needs a metric to count, as in CounterHook('tokens').")
        if not all(isinstance(name, str) for name in metrics):
            raise TypeError(
                f"CounterHook takes names one by one, but got {[*metrics]}. "
                "Write CounterHook('tokens', 'episodes')."
            )
        self.schedule = Schedule(**schedule) if schedule else Schedule(every_steps=100, at_end=True)
        self._tallies = {name: _Tally(0) for name in checks.names("each metric", metrics)}
        self._uncounted = set(self._tallies)

    @property
    def totals(self) -> dict[str, float]:
        """Each metric's total, up to the last step that hooks have been told of."""
        return {name: tally.total for name, tally in self._tallies.items()}

    def begin(self, ctx: Context) -> None:
        super().begin(ctx)
        self._step = ctx.step
        self._since: tuple[float, dict[str, float]] | None = None  # a time, and the totals then
        if ctx.step and self._uncounted:
            notice(
                "count-incomplete",
                f"CounterHook did not count {sorted(self._uncounted)} in the first {ctx.step} "
                "steps, so its totals leave them out.",
            )

    def on_compile(self, ctx: Context, program: Program) -> None:
        checks.known_metrics(type(self).__name__, self._tallies, program.metrics)
        for name in self._tallies:
            if program.metrics[name].dtype.kind == "c":
                raise TypeError(f"CounterHook cannot count {name!r}, which is complex.")

    def after_run(self, ctx: Context, run: Run) -> None:
        amounts = {name: _amounts(run.metrics[name]) for name in self._tallies}
        for rows, due in intervals_in(run):
            for name, tally in self._tallies.items():
                tally.add(amounts[name][rows])
            if due is not None:
                self._write_totals(ctx, due)
        self._step = ctx.step
        self._time = run.finished_at
        if self._since is None:  # the first run only starts the clock
            self._since = self._time, self.totals
        elif len(run.due):
            self._write_rates(ctx, int(run.due[-1]))

    def after_rewind(self, ctx: Context) -> None:
        super().after_rewind(ctx)
        for tally in self._tallies.values():
            tally.take_back(self._step - ctx.step)
        self._step = ctx.step
        self._since = None

    def _report_at_end(self, ctx: Context) -> None:
        if not self._was_due(ctx):
            self._write_totals(ctx, ctx.step)
            self._write_rates(ctx, ctx.step)

    def get_state(self) -> Any:
        return self.totals

    def set_state(self, saved: Any) -> None:
        self._tallies = {name: _Tally(saved.get(name, 0)) for name in self._tallies}
        self._uncounted = self._tallies.keys() - saved.keys()

    def _write_totals(self, ctx: Context, step: int) -> None:
        ctx.writer.scalars(step, {f"total/{name}": total for name, total in self.totals.items()})
        self._reported_at = step

    def _write_rates(self, ctx: Context, step: int) -> None:
        if self._since is None:
            return
        then, before = self._since
        now = self.totals
        secs = self._time - then
        if secs > 0:
            ctx.writer.scalars(
                step, {f"{name}/sec": (now[name] - before[name]) / secs for name in now}
            )
        self._since = self._time, now


class _Tally:
    """A total that does not depend on how steps were grouped into runs."""

    def __init__(self, total: float) -> None:
        self.total = total
        self._before_recent = total
        self._recent: array[Any] = array("q")

    def add(self, amounts: np.ndarray) -> None:
        if amounts.dtype.kind == "f" and self._recent.typecode == "q":
            self._recent = array("d", self._recent)
        listed = amounts.tolist()
        self._recent.fromlist(listed)
        self.total = _added(self.total, listed)
        if len(self._recent) > 2 * _RECENT_STEPS:
            self._before_recent = _added(self._before_recent, self._recent[:_RECENT_STEPS])
            del self._recent[:_RECENT_STEPS]

    def take_back(self, steps: int) -> None:
        """Undoes the latest steps. After a rollback there are none, as `set_state` has run."""
        if 0 < len(self._recent) < steps:
            notice(
                "count-incomplete",
                f"CounterHook cannot take back {steps} steps, so its totals are NaN.",
            )
            self._before_recent = math.nan
        del self._recent[max(0, len(self._recent) - steps) :]
        self.total = _added(self._before_recent, self._recent)


def _amounts(rows: np.ndarray) -> np.ndarray:
    """The amount that each step adds to a total."""
    rows = rows.reshape(len(rows), -1)
    if rows.dtype.kind in "biu":
        return np.asarray(rows.sum(1, dtype=np.int64))
    return np.asarray(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0).sum(1))


def _added(total: float, amounts: Iterable[float]) -> float:
    # Not `sum`, which since Python 3.12 rounds differently for each grouping.
    return functools.reduce(operator.add, amounts, total)
