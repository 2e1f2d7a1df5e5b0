"""Stops a job, or a member of a population, when its score no longer improves."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.checkpointing.retention import Kept
from jaxhooks.engine.job import job_of
from jaxhooks.escaping import printable
from jaxhooks.goal import Goal
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.hooks.scorers import ScoreFollower, check_score
from jaxhooks.log import logger
from jaxhooks.population.groups import members_in_words
from jaxhooks.population.members import label
from jaxhooks.population.parentage import Parentage
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import ScheduleKeywords
from jaxhooks.protocol.views import Program


@dataclasses.dataclass
class _Progress:
    """The last improvement, and the evaluations since."""

    step: int | None = None
    value: float | None = None
    misses: int = 0


class EarlyStoppingHook(ScoreFollower):
    """Stops, for the reason "early_stopping", after `patience` evaluations with no improvement.

    List it after the `EvalHook` whose metric it names, or after the one callback that adds it, and
    it follows that hook's schedule. For any other metric, give it a schedule. A job that has
    stopped so stays stopped when it is run again, unless `patience` is raised. If the job has a
    `CheckpointSaverHook`, the best step is kept.

    In a population each member has its own patience, and stops by itself. If it is revived, by a
    copy or by a fork that names it in `members`, it has all of its patience.

    An evaluation that happens only because of `at_end` does not count. Another metric or direction
    restarts the count. With a `min_delta`, both `best_step` and the step of the best value are
    kept.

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
        super().__init__(metric, best, schedule)
        if not isinstance(min_delta, int | float | np.number) or not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be a number of at least 0, but is {min_delta!r}.")
        self._counted_for = best  # the direction in which progress has been judged
        self._min_delta = float(min_delta)
        self._patience = checks.whole_number("patience", patience)
        self._job = _Progress()
        self._members = list[_Progress]()

    @property
    def best_step(self) -> Any:
        return [each.step for each in self._members] or self._job.step

    @property
    def best_value(self) -> Any:
        return [each.value for each in self._members] or self._job.value

    def begin(self, ctx: Context) -> None:
        super().begin(ctx)
        # A saver begins later, and its `best` decides whether a job that has stopped stays so.
        of_savers = [saver.best for saver in savers_of(ctx) if saver.keep_best == self._metric]
        ctx.keep_best(self._metric, self._best or next(filter(None, of_savers), None))
        if savers_of(ctx):  # with `min_delta`, a later step may be better and yet not count
            job_of(ctx).checkpointer.add_retention(self._best_steps)
        if self._counted_for is not None:
            self._follow_direction(ctx)
        self._stop_if_out_of_patience(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        super().on_compile(ctx, program)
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

    def _state_for_members(self, saved: Any, parentage: Parentage) -> Any:
        of_parents = (
            saved.get("members") if parentage.parent_count else [[*saved["best"], saved["misses"]]]
        )
        if not of_parents:  # the metric is one of the whole population
            return saved
        members = []
        for parent in parentage.parents:
            step, value, misses = (None, None, 0) if parent is None else of_parents[parent]
            is_revived = parentage.is_chosen and misses >= self._patience
            members.append([step, value, 0 if is_revived else misses])
        if parentage.is_lone:
            return {"goal": saved["goal"], "best": members[0][:2], "misses": members[0][2]}
        return {"goal": saved["goal"], "best": [None, None], "misses": 0, "members": members}

    def _after_copy(self, sources: Mapping[int, int]) -> None:
        for target in sources if self._members else ():
            self._members[target] = _Progress()

    def _best_steps(self, checkpoints: object) -> set[Kept]:
        owners = [(None, self._job), *enumerate(self._members)]
        return {Kept(each.step, member) for member, each in owners if each.step is not None}

    def _stop_if_out_of_patience(self, ctx: Context) -> None:
        if self._job.misses >= self._patience:
            ctx.request_stop("early_stopping")
            self._tell(ctx, "", self._job)
        population = ctx.population
        if population is None:
            return
        stopping = [
            member
            for member, progress in enumerate(self._members)
            if progress.misses >= self._patience and population.alive[member]
        ]
        for member in stopping:
            ctx.request_stop("early_stopping", member=member)
        if stopping:
            first = stopping[0]
            who = (
                members_in_words(stopping)
                if stopping[1:]
                else label(first, population.configs[first])
            )
            # They share their last improvement, unless a resume has lowered the patience.
            is_shared = len({self._members[member].step for member in stopping}) == 1
            self._tell(ctx, f" {who}", self._members[first] if is_shared else _Progress())

    def _tell(self, ctx: Context, who: str, progress: _Progress) -> None:
        if ctx.is_chief:
            since = "" if progress.step is None else f" since step {progress.step}"
            line = "Stopping%s at step %d: %s has not improved%s."
            logger.info(line, who, ctx.step, printable(self._metric), since)
