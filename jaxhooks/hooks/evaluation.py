"""Evaluation at pauses in training."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.data.sources import Batches
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.engine.job import Job, job_of
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator, check_series_name, report
from jaxhooks.evaluation.held_out import HeldOut
from jaxhooks.evaluation.log_claims import claim_for_hook
from jaxhooks.evaluation.totals import EvalFunction, Reduce, Scores
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.hooks.scorers import ScoringHook, check_score, scorer_of
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout
from jaxhooks.population.runner import PopulationRunner
from jaxhooks.programs.callbacks import CallbackError
from jaxhooks.programs.program import StepProgram
from jaxhooks.protocol.hook import Context, state_as_values
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords, recurs


class EvalHook(ScoringHook):
    """Runs `evaluate` on its schedule, and never changes what training computes.

    The scores go to logs/`name`, to a line of the log, and as `<name>/<metric>` into `ctx.metrics`.
    `eval_fn` also gets those of the job's constants that it names. Without a `batch_sharding` of
    its own it follows the job's. A signal interrupts it, and the resume evaluates that step again.

    In a population it scores each member that is alive. `eval_fn` is one member's, and may take
    `member`. If it takes `key`, all members get the same. One in which it raises fails alone.

    Each evaluation reads `batches` from the beginning. Of an iterator or a shuffled `DataLoader` it
    keeps the first `steps` batches, up to 2 GiB, and scores those every time. Without `steps` it
    refuses an iterator, unless it fires only at the end. An empty source is an error. With a list,
    `jh.epochs` or None, that and any mistake in `eval_fn` are raised before the first step.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": 1 / (count + 1)}
        >>> def eval_fn(count, batch):
        ...     return {"error": abs(batch - count).mean()}
        >>> hook = jh.EvalHook(eval_fn, [np.full(8, 25.0)], every_steps=10)
        >>> float(jh.train(step, 0, None, steps=20, hooks=[hook]).metrics["eval/error"])
        5.0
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
        self.schedule = Schedule(**schedule)
        held_out = HeldOut(batches, steps, recurs=recurs(self.schedule))
        self._evaluation = Evaluation(eval_fn, held_out, reduce, weight, batch_sharding)
        check_series_name(name)
        self.name = name
        self._eval_fn = eval_fn
        self._shows_settings = checks.takes(eval_fn, "member")

    def begin(self, ctx: Context) -> None:
        if sum(isinstance(h, ScoringHook) and h.name == self.name for h in ctx.settings.hooks) > 1:
            raise ValueError(
                f"Two EvalHooks are named {self.name!r}, so their scores would mix. "
                "Give each its own name=."
            )
        if ctx.is_chief and ctx.workdir is not None and ctx.owns_workdir:
            claim_for_hook(ctx.workdir, self.name)
        self._writer = ctx.writer_for(self.name)
        state, refs = state_as_values(ctx)
        evaluation = self._evaluation.with_refs(refs, in_job=True)
        self._evaluator = Evaluator.of(evaluation, ctx.mesh, ctx.settings.batch_sharding)
        if self._take_members(ctx):
            self._evaluator.rehearse(state, checks.taken_by(self._eval_fn, ctx.constants))

    def at_pause(self, ctx: Context) -> None:
        scores = self._scores(ctx)
        if scores is None:
            return
        ctx.metrics.update({f"{self.name}/{metric}": value for metric, value in scores.items()})
        if ctx.is_chief:
            alive = ctx.population.alive if ctx.population else None
            report(self._writer, self.name, ctx.step, scores, alive)
        for saver in savers_of(ctx):
            if saver.keep_best is not None and scorer_of(ctx, saver.keep_best) is self:
                check_score("CheckpointSaverHook's keep_best", saver.keep_best, ctx)

    def _scores(self, ctx: Context) -> Scores | None:
        """None if no member is left to be scored."""
        constants = checks.taken_by(self._eval_fn, ctx.constants)
        state, _ = state_as_values(ctx)
        run = functools.partial(self._evaluator.run, state, constants, lambda: ctx.is_signalled)
        while self._take_members(ctx):
            try:
                return run().scores()
            except CallbackError:
                if not (ctx.population and self._retire_those_that_raise(job_of(ctx), run)):
                    raise
        return None

    def _retire_those_that_raise(self, job: Job, run: Callable[[], object]) -> bool:
        """Returns whether there are any, unless they are all."""
        runner = job.runner
        assert isinstance(runner, PopulationRunner)

        def error_of_evaluation() -> str | None:
            self._evaluator.set_members(runner.member_layout)
            try:
                run()
            except CallbackError as error:
                return error.headline
            return None

        errors = job.status.members_with(error_of_evaluation)
        if errors:
            job.hooks.let_finish()
            failures = job.status.failures_for(errors, job.step, "its evaluation")
            job.halts.retire_or_raise(failures, is_handled=True)
        return bool(errors)

    def _take_members(self, ctx: Context) -> bool:
        """Returns whether there is anything to evaluate."""
        population = ctx.population
        self._evaluator.set_members(MemberLayout(population, ctx.mesh) if population else None)
        return population is None or bool(population.alive.any())


def first_evaluation(hook: EvalHook, job: Blueprint) -> StepProgram:
    """What `hook` would compile first in that job."""
    signature = job.saved_signature
    state = signature.skeleton.fill(signature.specs)
    constants = signature.constant_skeleton.fill(signature.constant_specs)
    constants.pop(MEMBER_ARRAYS, None)
    evaluation = hook._evaluation.with_refs(signature.refs)
    evaluator = Evaluator.of(evaluation, signature.mesh, job.settings.batch_sharding)
    evaluator.set_members(job.member_layout)
    return evaluator.first_program(state, checks.taken_by(hook._eval_fn, constants))
