"""Stops a job, or a member of a population, when its score no longer improves."""

import dataclasses
import math
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.escaping import printable
from jaxhooks.goal import Goal
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.hooks.scorers import check_score, metric_adders, scorer_of
from jaxhooks.log import logger
from jaxhooks.population.lineage import Lineage
from jaxhooks.population.members import label
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords, recurs
from jaxhooks.protocol.views import Program


@dataclasses.dataclass
class _Progress:
    """The last improvement, and the evaluations since."""

    step: int | None = None
    value: float | None = None
    misses: int = 0


class EarlyStoppingHook(Hook):
    """Stops, for the reason "early_stopping", after `patience` evaluations with no improvement.

    List it after the `EvalHook` whose metric it names, or after the one callback that adds it, and
    it follows that hook's schedule. For any other metric, give it a schedule. A job that has
    stopped so stays stopped when it is run again, unless `patience` is raised. If the job has a
    `CheckpointSaverHook`, the best step is kept.

    In a population each member has its own patience, and stops by itself. Only a fork that names it
    in `members` has it train on, with all of its patience.

    Args:
        best: "min" or "max", whichever is better. By default, `Context.direction`. NaN is never
            better.
        min_delta: how much better than the best so far a value must be to count.

    Attributes:
        best_step: that of the last improvement, or None. For members, a list of those.
        best_value: the metric's value at `best_step`.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": abs(count + 1.0 - 20)}
        >>> hook = jh.EarlyStoppingHook("loss", patience=2, every_steps=10)
        >>> result = jh.train(step, 0, None, steps=100, hooks=[hook])
        >>> result.step, result.stop_reason, hook.best_step
        (40, 'early_stopping', 20)
    """

    def __init__(
        self,
        metric: str = "eval/loss",
        *,
        patience: int = 3,
        best: str | None = None,
        min_delta: float = 0.0,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        if not isinstance(metric, str):
            raise TypeError(f"metric must be the name of a metric, but is {metric!r}.")
        if best is not None:
            checks.one_of("best", best, ("min", "max"))
        if not isinstance(min_delta, int | float | np.number) or not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be a number of at least 0, but is {min_delta!r}.")
        self._metric = metric
        self._best = best
        self._counted_for = best  # the direction in which progress has been judged
        self._min_delta = float(min_delta)
        self._patience = checks.whole_number("patience", patience)
        self._own_schedule = Schedule(**schedule) if schedule else None
        self._job = _Progress()
        self._members = list[_Progress]()

    @property
    def best_step(self) -> Any:
        return [each.step for each in self._members] or self._job.step

    @property
    def best_value(self) -> Any:
        return [each.value for each in self._members] or self._job.value

    def begin(self, ctx: Context) -> None:
        self.schedule = self._schedule_in(ctx)
        # A saver begins later, and its `best` decides whether a job that has stopped stays so.
        of_savers = [saver.best for saver in savers_of(ctx) if saver.keep_best == self._metric]
        ctx.keep_best(self._metric, self._best or next(filter(None, of_savers), None))
        if savers_of(ctx):  # with `min_delta`, a later step may be better and yet not count
            ctx.keep_checkpoints(self._best_steps)
        if self._counted_for is not None:
            self._follow_direction(ctx)
        self._stop_if_out_of_patience(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._is_guess and self._metric in program.metrics:
            raise self._lack_of_schedule()
        self._follow_direction(ctx)

    def at_pause(self, ctx: Context) -> None:
        population = ctx.population
        if population and not population.alive.any():
            return
        check_score("EarlyStoppingHook", self._metric, ctx)
        values = np.asarray(ctx.metrics[self._metric], np.float64)
        goal = self._follow_direction(ctx)
        scored = [(self._job, values)]
        if population and values.ndim:
            self._members = self._members or [_Progress() for _ in values]
            scored = [(self._members[m], values[m]) for m in np.flatnonzero(population.alive)]
        for progress, value in scored:
            if goal.improves(float(value), progress.value, self._min_delta):
                progress.step = ctx.step
                progress.value = float(value)
                progress.misses = 0
            else:
                progress.misses += 1
        if savers_of(ctx) and any(progress.misses == 0 for progress, _ in scored):
            ctx.request_save()
        self._stop_if_out_of_patience(ctx)

    def get_state(self) -> Any:
        job = self._job
        members = [[*dataclasses.astuple(each)] for each in self._members]
        state = {"goal": [self._counted_for, self._metric], "best": [job.step, job.value]}
        return state | {"misses": job.misses} | ({"members": members} if members else {})

    def set_state(self, saved: Any) -> None:
        self._job = _Progress()
        self._members = []
        self._counted_for = None
        best, metric = saved["goal"]
        if metric == self._metric:
            self._counted_for = best
            self._job = _Progress(*[*saved["best"], saved["misses"]])
            self._members = [_Progress(*each) for each in saved.get("members", ())]

    def _follow_direction(self, ctx: Context) -> Goal:
        """Returns the goal. The count starts again if its direction has changed."""
        best = self._best or ctx.direction(self._metric)
        if best != self._counted_for:
            self._job = _Progress()
            self._members = []
            self._counted_for = best
        return Goal(self._metric, best)

    def _state_for_members(self, saved: Any, lineage: Lineage) -> Any:
        of_parents = (
            saved.get("members") if lineage.parent_count else [[*saved["best"], saved["misses"]]]
        )
        if not of_parents:  # the metric is one of the whole population
            return saved
        members = []
        for parent in lineage.parents:
            step, value, misses = (None, None, 0) if parent is None else of_parents[parent]
            is_revived = lineage.is_chosen and misses >= self._patience
            members.append([step, value, 0 if is_revived else misses])
        if lineage.is_lone:
            return {"goal": saved["goal"], "best": members[0][:2], "misses": members[0][2]}
        return {"goal": saved["goal"], "best": [None, None], "misses": 0, "members": members}

    def _best_steps(self, checkpoints: object) -> set[int]:
        return {each.step for each in [self._job, *self._members] if each.step is not None}

    def _schedule_in(self, ctx: Context) -> Schedule:
        scorer = scorer_of(ctx, self._metric)
        hooks = list(ctx.settings.hooks)
        if scorer is not None and hooks.index(scorer) > hooks.index(self):
            raise ValueError(
                f"EarlyStoppingHook is listed before the {type(scorer).__name__} that computes "
                f"{self._metric!r}, so it would never see that metric. List it after."
            )
        # A function of the user's may add any metric, but only a lone one is sure to be meant.
        sources = [scorer] if scorer else metric_adders(hooks[: hooks.index(self)])
        self._is_guess = not (scorer or self._own_schedule)
        schedule = self._own_schedule or (sources[0].schedule if len(sources) == 1 else None)
        if schedule is None:
            raise self._lack_of_schedule()
        if not recurs(schedule):
            raise ValueError(
                f"EarlyStoppingHook would see {self._metric!r} only at the end, when it is "
                "too late to stop. Evaluate with every_steps=, every_epochs= or every_secs=."
            )
        # An evaluation at the end of one start is one that an uninterrupted job would not have.
        return dataclasses.replace(schedule, at_end=False)

    def _lack_of_schedule(self) -> ValueError:
        return ValueError(
            f"EarlyStoppingHook asks for the metric {self._metric!r}, but no EvalHook has "
            "the name that it begins with. Add one before it, or for a metric of the step or "
            "of another hook, say when to look at it with every_steps=."
        )

    def _stop_if_out_of_patience(self, ctx: Context) -> None:
        if self._job.misses >= self._patience:
            ctx.request_stop("early_stopping")
            self._tell(ctx, "", self._job)
        for member, progress in enumerate(self._members):
            assert ctx.population is not None
            if progress.misses >= self._patience and ctx.population.alive[member]:
                ctx.request_stop("early_stopping", member=member)
                self._tell(ctx, f" {label(member, ctx.population.configs[member])}", progress)

    def _tell(self, ctx: Context, who: str, progress: _Progress) -> None:
        if ctx.is_chief:
            since = "" if progress.step is None else f" since step {progress.step}"
            line = "Stopping%s at step %d: %s has not improved%s."
            logger.info(line, who, ctx.step, printable(self._metric), since)
