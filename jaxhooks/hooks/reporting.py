"""The base of all hooks that report on an interval, and the two that report the step's metrics."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Unpack

import numpy as np
from etils import epath

from jaxhooks import checks
from jaxhooks.engine.job import job_of
from jaxhooks.escaping import printable
from jaxhooks.hooks.windows import Extremes, Window, WindowReduce
from jaxhooks.log import VERBATIM, logger
from jaxhooks.population.members import Population, by_member
from jaxhooks.population.parentage import Parentage
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program, Run
from jaxhooks.summaries.curves import MOST_CURVES, curve_names, in_words, write_metrics
from jaxhooks.summaries.json_lines import scalars_at
from jaxhooks.workdir.last_steps import LastSteps, write_last_steps

_CURVES = "jaxhooks.curves"  # in the state of a `SummarySaverHook`, how it reduces steps to points


class IntervalHook(Hook, abc.ABC):
    """Reports from `after_run`, without pausing the device, and with `at_end` on what is left.

    A report whose step a subclass notes in `_reported_at` is not repeated at the end, unless a
    rewind has undone it.
    """

    schedule: Schedule
    _started_at = 0  # the earliest step that this start has been at
    _reported_at: int | None = None

    @abc.abstractmethod
    def _report_at_end(self, ctx: Context) -> None:
        """Reports on the last interval, which the end of training has cut short."""

    def begin(self, ctx: Context) -> None:
        self._started_at = ctx.step
        self._reported_at = None

    def after_rewind(self, ctx: Context) -> None:
        self._started_at = min(self._started_at, ctx.step)
        if self._reported_at is not None and self._reported_at > ctx.step:
            self._reported_at = None

    def end(self, ctx: Context) -> None:
        if self.schedule.at_end and self._reported_at != ctx.step:
            self._report_at_end(ctx)

    def _has_trained(self, ctx: Context) -> bool:
        """Whether it was this start that took the current step."""
        return ctx.step > self._started_at

    def _was_due(self, ctx: Context) -> bool:
        """Whether the schedule picks the current step, which an earlier start may have taken."""
        return bool(ctx.in_steps(self.schedule).steps_in(ctx.step, ctx.step))


def intervals_in(run: Run) -> list[tuple[slice, int | None]]:
    """Cuts a run after each due step. Gives each part's rows, and its due step if it has one."""
    parts: list[tuple[slice, int | None]] = []
    start = 0
    for step in run.due.tolist():
        stop = step - int(run.steps[0]) + 1
        parts.append((slice(start, stop), step))
        start = stop
    if start < len(run.steps):
        parts.append((slice(start, None), None))
    return parts


class _WindowHook(IntervalHook):
    """Reports the chosen metrics, each reduced over the steps since the last report."""

    def __init__(
        self, metrics: str | Iterable[str] | None, reduce: WindowReduce, schedule: Schedule
    ) -> None:
        self.schedule = schedule
        self._names = None if metrics is None else checks.names("metrics", metrics)
        self._window = Window(reduce)
        self._seen = 0  # the last step in the window, or else the last reported
        self._own: list[str] = []  # the step's metrics, and not those that hooks add

    @abc.abstractmethod
    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        """Writes the reduced metrics. Only the chief calls it."""

    def _unreported(self, ctx: Context, values: dict[str, Any]) -> dict[str, Any]:
        """The values that are still to be reported, given that an earlier start took their step."""
        return values

    def on_compile(self, ctx: Context, program: Program) -> None:
        checks.known_metrics(type(self).__name__, self._names or (), program.metrics)
        self._own = list(program.metrics)

    def after_run(self, ctx: Context, run: Run) -> None:
        last = ctx.step
        if last - len(run.steps) != self._seen:  # a window's steps are consecutive, across resumes
            self._restart_after(last - len(run.steps))
        self._before_adding(run)
        metrics = self._chosen(run.metrics)
        for rows, due in intervals_in(run):
            self._add(metrics, rows)
            if due is not None:
                if ctx.is_chief:
                    self._report(ctx, due, self._chosen(self._window.result()))
                self._clear()
                self._reported_at = due
        self._seen = last

    def _add(self, metrics: Mapping[str, np.ndarray], steps: slice) -> None:
        self._window.add(metrics, steps)

    def _clear(self) -> None:
        self._window.clear()

    def _restart_after(self, step: int) -> None:
        """The window ends at another step than that, as when training has gone back."""
        self._window.clear()

    def _before_adding(self, run: Run) -> None:
        pass

    def _report_at_end(self, ctx: Context) -> None:
        if not ctx.is_chief:
            return
        if self._seen == ctx.step:
            values = self._window.result()
        else:
            self._restart_after(ctx.step)
            own = self._own or ctx.metrics
            values = {name: value for name, value in ctx.metrics.items() if name in own}
        values = self._chosen(values)
        if not self._has_trained(ctx):  # no checkpoint can tell, since this follows the last save
            values = self._unreported(ctx, values)
        elif self._was_due(ctx):  # and so it was reported, before a rewind
            return
        if values:
            self._report(ctx, ctx.step, values)

    def get_state(self) -> Any:
        return {"seen": self._seen, "window": self._window.get_state(), "own": self._own}

    def set_state(self, saved: Any) -> None:
        self._seen = saved["seen"]
        self._own = saved.get("own", [])
        self._window.set_state(saved["window"])

    def _state_for_members(self, saved: Any, parentage: Parentage) -> Any:
        window = saved["window"]
        if parentage.is_fresh.any():  # all members share a window, so it begins at the fork
            return saved | {"window": window | {"held": {}, "counts": {}}}
        held = {
            name: [parentage.rows_of(x[0], axis=1)] if isinstance(x, list) else parentage.rows_of(x)
            for name, x in window["held"].items()
        }
        return saved | {"window": window | {"held": held}}

    def _chosen(self, metrics: Any) -> Any:
        if self._names is None:
            return metrics
        return {name: metrics[name] for name in self._names if name in metrics}


class LoggingTensorHook(_WindowHook):
    """Logs a line of metrics to the `jaxhooks` logger.

    Args:
        metrics: their names. By default, all.
        reduce: over the steps since the last line: "last", "mean", or a function of the rows.
        formatter: makes the whole line from a dict of the values.
    """

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        *,
        reduce: WindowReduce = "last",
        formatter: Callable[[dict[str, Any]], str] | None = None,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        super().__init__(metrics, reduce, Schedule(**schedule))
        if formatter is not None:
            checks.function("formatter", formatter)
        self._formatter = formatter

    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        if self._formatter is not None:
            logger.info("%s", self._formatter(values), extra=VERBATIM)
        else:
            listed = ", ".join(f"{name} = {in_words(value)}" for name, value in values.items())
            logger.info("step %d: %s", step, printable(listed))


class SummarySaverHook(_WindowHook):
    """Writes metrics to `ctx.writer`: each number as a curve, and arrays as histograms too.

    Each point also has the least and the greatest value since the one before, for `Series.lows`
    and `Series.highs`. In a population each member gets its own curves, such as `loss/member_3`,
    beside `loss/member_median`.

    With a function as `reduce`, every step's value is held until the next point, also in
    checkpoints. TensorBoard stores float32, and the other logs float64 and exact integers.

    Args:
        metrics: their names. By default, all.
        reduce: over the steps since the last point: "last", "mean", or a function of the rows.
    """

    needs_workdir: bool | Literal["or_writers"] = "or_writers"

    def __init__(
        self,
        metrics: str | Iterable[str] | None = None,
        *,
        reduce: WindowReduce = "last",
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        super().__init__(metrics, reduce, Schedule(**schedule))
        self._extremes = Extremes(MOST_CURVES)
        self._unended: Context | None = None

    def begin(self, ctx: Context) -> None:
        super().begin(ctx)
        self._extremes.most_values = MOST_CURVES * max(1, len(ctx.population or ()))
        self._unended = ctx

    def end(self, ctx: Context) -> None:
        self._unended = None
        super().end(ctx)

    def close(self) -> None:
        ctx = self._unended
        self._unended = None
        if ctx and ctx.is_chief and ctx.workdir and not ctx.population:
            with contextlib.suppress(Exception):  # failing storage is reported by saves
                self._keep_last_steps(ctx, ctx.workdir)
        self._extremes.set_state(self._extremes.get_state())  # which lets go of the runs

    def _keep_last_steps(self, ctx: Context, workdir: epath.Path) -> None:
        """Up to the step that has halted the job, which may have gone back before that."""
        step = min(self._seen, max([ctx.step, *job_of(ctx).timeline.halted_at[-1:]]))
        values = self._chosen(self._extremes.go_back(step))
        curves = {
            name: (float(values[name]), float(rows[0]), float(rows[1]))
            for name, rows in self._extremes.get_state().items()
            if name in values and rows.ndim == 1
        }
        if curves and ctx.owns_workdir:
            write_last_steps(workdir, LastSteps(step, curves))

    def get_state(self) -> Any:
        own = {_CURVES: self._window.kind, "extremes": self._extremes.get_state()}
        return super().get_state() | own

    def set_state(self, saved: Any) -> None:
        super().set_state(saved)
        self._extremes.set_state(saved.get("extremes", {}))

    def _state_for_members(self, saved: Any, parentage: Parentage) -> Any:
        extremes = {} if parentage.is_fresh.any() else saved.get("extremes", {})
        inherited = {name: parentage.rows_of(rows, axis=1) for name, rows in extremes.items()}
        return super()._state_for_members(saved, parentage) | {"extremes": inherited}

    def _add(self, metrics: Mapping[str, np.ndarray], steps: slice) -> None:
        super()._add(metrics, steps)
        self._extremes.add(metrics, steps)

    def _clear(self) -> None:
        super()._clear()
        self._extremes.clear()

    def _restart_after(self, step: int) -> None:
        super()._restart_after(step)
        self._extremes.go_back(step)

    def _before_adding(self, run: Run) -> None:
        self._extremes.note(run)

    def _report(self, ctx: Context, step: int, values: dict[str, Any]) -> None:
        population = ctx.population
        took = None
        if population:
            took = population.took(step)
            alive = took.sum() - sum(at == step for at in population.failed_at.values())
            values = by_member(values, took) | {"members/alive": alive}
        self._write(ctx, step, values, took)

    def _write(
        self, ctx: Context, step: int, values: dict[str, Any], members: np.ndarray | None
    ) -> None:
        """Writes the points with their ranges. `members` says which have one, if there are any."""
        extremes = self._extremes.get_state()
        pairs = {name: rows.tolist() if rows.ndim == 1 else rows for name, rows in extremes.items()}
        lows = {name: pair[0] for name, pair in pairs.items()}
        highs = {name: pair[1] for name, pair in pairs.items()}
        if members is not None:
            lows = by_member(lows, members, with_median=False)
            highs = by_member(highs, members, with_median=False)
        write_metrics(ctx.writer, step, values, lows, highs)

    def after_run(self, ctx: Context, run: Run) -> None:
        population = ctx.population
        if population and population.stopped_at and self.schedule.at_end and ctx.is_chief:
            self._report_stopped(ctx, population, int(run.steps[0]) - 1)
        super().after_run(ctx, run)

    def _report_stopped(self, ctx: Context, population: Population, step: int) -> None:
        """Writes the last point of the members that have stopped at that step."""
        if step == self._seen and step in population.stopped_at.values():
            stopped = np.array(
                [population.stopped_at.get(m) == step for m in range(len(population))]
            )
            values = by_member(self._chosen(self._window.result()), stopped, with_median=False)
            self._write(ctx, step, values, stopped)

    def _unreported(self, ctx: Context, values: dict[str, Any]) -> dict[str, Any]:
        """A signal or a kill can come between the last step and its point, so the log is asked."""
        logged = scalars_at(ctx.workdir / "logs/train", ctx.step).keys() if ctx.workdir else set()
        took = ctx.population.took(ctx.step) if ctx.population else np.zeros(0, bool)
        return {n: v for n, v in values.items() if curve_names(by_member({n: v}, took)) - logged}


def reductions_in(states: Mapping[str, Any]) -> set[str]:
    """How a job's curves reduce the steps between points, as its hooks' saved states tell."""
    dicts = {key: state for key, state in states.items() if isinstance(state, dict)}
    declared = {state[_CURVES] for state in dicts.values() if _CURVES in state}
    if declared:
        return declared
    # In the records of release 0.1.0, only the form of a window tells.
    windows = [s.get("window") for k, s in dicts.items() if not k.startswith("LoggingTensorHook/")]
    form = {"reduce", "held", "counts"}
    return {each["reduce"] for each in windows if isinstance(each, dict) and each.keys() == form}
