"""Evaluation at pauses in training, and stopping when its score no longer improves."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.data.sources import Batches
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator, check_series, report
from jaxhooks.evaluation.totals import EvalFunction, Reduce
from jaxhooks.goal import Goal
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.hooks.scorers import ScoringHook, check_score, metric_adders, scorer_of
from jaxhooks.log import logger
from jaxhooks.programs.program import StepProgram
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords, recurs
from jaxhooks.protocol.views import Program


class EvalHook(ScoringHook):
    """Runs `evaluate` on its schedule, and never changes what training computes.

    The scores go to logs/`name`, to a line of the log, and as `<name>/<metric>` into `ctx.metrics`.
    `eval_fn` also gets those of the job's constants that it names. Without a `batch_sharding` of
    its own it follows the job's. A signal interrupts it, and the resume evaluates that step again.
    """

    _evaluator: Evaluator

    def __init__(
        self,
        eval_fn: EvalFunction,
        batches: Batches,
        steps: int | None = None,
        name: str = "eval",
        reduce: Reduce = "mean",
        *,
        weight: str | None = None,
        batch_sharding: Any = None,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        self._evaluation = Evaluation(eval_fn, batches, steps, reduce, weight, batch_sharding)
        self.schedule = Schedule(**schedule)
        check_series(name, batches, steps, recurs(self.schedule))
        self.name = name
        self._eval_fn = eval_fn

    def begin(self, ctx: Context) -> None:
        if sum(isinstance(h, ScoringHook) and h.name == self.name for h in ctx.settings.hooks) > 1:
            raise ValueError(
                f"Two EvalHooks are named {self.name!r}, so their scores would mix. "
                "Give each its own name=."
            )
        self._writer = ctx.writer_for(self.name)
        self._evaluator = Evaluator(self._evaluation, ctx.mesh, ctx.settings.batch_sharding)
        self._evaluator.rehearse(ctx.state, _named_by(self._eval_fn, ctx.constants))

    def at_pause(self, ctx: Context) -> None:
        constants = _named_by(self._eval_fn, ctx.constants)
        scores = self._evaluator.run(ctx.state, constants, lambda: ctx.is_signalled).scores()
        ctx.metrics.update({f"{self.name}/{metric}": value for metric, value in scores.items()})
        if ctx.is_chief:
            report(self._writer, self.name, ctx.step, scores)
        for saver in savers_of(ctx):
            if saver.keep_best is not None and scorer_of(ctx, saver.keep_best) is self:
                check_score("CheckpointSaverHook's keep_best", saver.keep_best, ctx)


def first_evaluation(hook: EvalHook, signature: StepSignature, batch_sharding: Any) -> StepProgram:
    """What `hook` would compile first in a job with that step and `batch_sharding`."""
    state = signature.skeleton.fill(signature.specs)
    constants = _named_by(hook._eval_fn, signature.constant_skeleton.fill(signature.constant_specs))
    evaluator = Evaluator(hook._evaluation, signature.mesh, batch_sharding)
    return evaluator.first_program(state, constants)


def _named_by(fn: EvalFunction, constants: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = list(inspect.signature(fn).parameters.values())[2:] if constants else []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return constants
    return {p.name: constants[p.name] for p in parameters if p.name in constants}


class EarlyStoppingHook(Hook):
    """Stops, for the reason "early_stopping", after `patience` evaluations with no improvement.

    List it after the `EvalHook` whose metric it names, or after the one callback that adds it, and
    it follows that hook's schedule. For any other metric, give it a schedule. A job that has
    stopped so stays stopped when it is run again, unless `patience` is raised. If the job has a
    `CheckpointSaverHook`, the best step is kept.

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
        self._goal, self._min_delta = Goal(metric, best), float(min_delta)
        self._patience = checks.whole_number("patience", patience)
        self._own_schedule = Schedule(**schedule) if schedule else None
        self.best_step: int | None = None
        self.best_value: float | None = None
        self._misses = 0

    def begin(self, ctx: Context) -> None:
        self.schedule = self._schedule_in(ctx)
        ctx.keep_best(self._goal.metric, self._goal.best)
        if savers_of(ctx):  # with `min_delta`, a later step may be better and yet not count
            ctx.keep_checkpoints(lambda _: [] if self.best_step is None else [self.best_step])
        self._stop_if_out_of_patience(ctx)

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._is_guess and self._goal.metric in program.metrics:
            raise self._lack_of_schedule()

    def at_pause(self, ctx: Context) -> None:
        check_score("EarlyStoppingHook", self._goal.metric, ctx)
        value = float(ctx.metrics[self._goal.metric])
        if self._goal.improves(value, self.best_value, self._min_delta):
            self.best_step, self.best_value, self._misses = ctx.step, value, 0
            if savers_of(ctx):
                ctx.request_save()
        else:
            self._misses += 1
        self._stop_if_out_of_patience(ctx)

    def get_state(self) -> Any:
        return {
            "goal": [self._goal.best, self._goal.metric],
            "best": [self.best_step, self.best_value],
            "misses": self._misses,
        }

    def set_state(self, saved: Any) -> None:
        same = saved["goal"] == [self._goal.best, self._goal.metric]
        self.best_step, self.best_value = saved["best"] if same else (None, None)
        self._misses = saved["misses"] if same else 0

    def _schedule_in(self, ctx: Context) -> Schedule:
        scorer, hooks = scorer_of(ctx, self._goal.metric), list(ctx.settings.hooks)
        if scorer is not None and hooks.index(scorer) > hooks.index(self):
            raise ValueError(
                f"EarlyStoppingHook is listed before the {type(scorer).__name__} that computes "
                f"{self._goal.metric!r}, so it would never see that metric. List it after."
            )
        # A function of the user's may add any metric, but only a lone one is sure to be meant.
        sources = [scorer] if scorer else metric_adders(hooks[: hooks.index(self)])
        self._is_guess = not (scorer or self._own_schedule)
        schedule = self._own_schedule or (sources[0].schedule if len(sources) == 1 else None)
        if schedule is None:
            raise self._lack_of_schedule()
        if not recurs(schedule):
            raise ValueError(
                f"EarlyStoppingHook would see {self._goal.metric!r} only at the end, when it is "
                "too late to stop. Evaluate with every_steps=, every_epochs= or every_secs=."
            )
        # An evaluation at the end of one start is one that an uninterrupted job would not have.
        return dataclasses.replace(schedule, at_end=False)

    def _lack_of_schedule(self) -> ValueError:
        return ValueError(
            f"EarlyStoppingHook asks for the metric {self._goal.metric!r}, but no EvalHook has "
            "the name that it begins with. Add one before it, or for a metric of the step or "
            "of another hook, say when to look at it with every_steps=."
        )

    def _stop_if_out_of_patience(self, ctx: Context) -> None:
        if self._misses < self._patience:
            return
        ctx.request_stop("early_stopping")
        if ctx.is_chief:
            since = "" if self.best_step is None else f" since step {self.best_step}"
            logger.info(
                "Stopping at step %d: %s has not improved%s.", ctx.step, self._goal.metric, since
            )
