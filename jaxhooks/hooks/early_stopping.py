"""Stops training when a score no longer improves."""

import dataclasses
import math
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.hooks.scorers import check_score, scorer_of
from jaxhooks.log import logger
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class EarlyStoppingHook(Hook):
    """Stops, for the reason "early_stopping", after `patience` evaluations with no improvement.

    List it after the `EvalHook` whose metric it names, and it follows that hook's schedule. For any
    other metric, give it a schedule. A job that has stopped so stays stopped when it is run again,
    unless `patience` is raised.

    Args:
        best: "min" or "max", whichever is better. NaN is never better.
        min_delta: how much better than the best so far a value must be to count.

    Attributes:
        best_step, best_value: of the last improvement, or None.
    """

    def __init__(
        self,
        metric: str = "eval/loss",
        *,
        patience: int = 3,
        best: str = "min",
        min_delta: float = 0.0,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        if not isinstance(metric, str):
            raise TypeError(f"metric must be the name of a metric, but is {metric!r}.")
        checks.one_of("best", best, ("min", "max"))
        if not isinstance(min_delta, int | float | np.number) or not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be a number of at least 0, but is {min_delta!r}.")
        self._metric, self._best, self._min_delta = metric, best, float(min_delta)
        self._patience = checks.whole_number("patience", patience)
        self._own_schedule = Schedule(**schedule) if schedule else None
        self.best_step: int | None = None
        self.best_value: float | None = None
        self._misses = 0

    def begin(self, ctx: Context) -> None:
        self.schedule = self._schedule_in(ctx)
        self._stop_if_out_of_patience(ctx)

    def at_pause(self, ctx: Context) -> None:
        check_score("EarlyStoppingHook", self._metric, ctx)
        value, sign = float(ctx.metrics[self._metric]), 1 if self._best == "min" else -1
        bar = math.inf if self.best_value is None else sign * self.best_value - self._min_delta
        if sign * value < bar:
            self.best_step, self.best_value, self._misses = ctx.step, value, 0
        else:
            self._misses += 1
        self._stop_if_out_of_patience(ctx)

    def get_state(self) -> Any:
        return {
            "goal": [self._best, self._metric],
            "best": [self.best_step, self.best_value],
            "misses": self._misses,
        }

    def set_state(self, saved: Any) -> None:
        same = saved["goal"] == [self._best, self._metric]
        self.best_step, self.best_value = saved["best"] if same else (None, None)
        self._misses = saved["misses"] if same else 0

    def _schedule_in(self, ctx: Context) -> Schedule:
        scorer, hooks = scorer_of(ctx, self._metric), list(ctx.settings.hooks)
        if scorer is not None and hooks.index(scorer) > hooks.index(self):
            raise ValueError(
                f"EarlyStoppingHook is listed before the {type(scorer).__name__} that computes "
                f"{self._metric!r}, so it would never see that metric. List it after."
            )
        schedule = self._own_schedule or (scorer.schedule if scorer else None)
        if schedule is None:
            raise ValueError(
                f"EarlyStoppingHook asks for the metric {self._metric!r}, but no EvalHook has the "
                "name that it begins with. Add one before it, or for a metric of the step or of "
                "another hook, say when to look at it with every_steps=."
            )
        if schedule.every_steps is None and schedule.every_secs is None:
            raise ValueError(
                f"EarlyStoppingHook would see {self._metric!r} only at the end, when it is too "
                "late to stop. Evaluate with every_steps= or every_secs=."
            )
        # An evaluation at the end of one start is one that an uninterrupted job would not have.
        return dataclasses.replace(schedule, at_end=False)

    def _stop_if_out_of_patience(self, ctx: Context) -> None:
        if self._misses < self._patience:
            return
        ctx.request_stop("early_stopping")
        if ctx.is_chief:
            since = "" if self.best_step is None else f" since step {self.best_step}"
            logger.info(
                "Stopping at step %d: %s has not improved%s.", ctx.step, self._metric, since
            )
