"""Evaluation at pauses in training."""

from typing import Any, Unpack

from jaxhooks import checks
from jaxhooks.data.sources import Batches
from jaxhooks.engine.blueprint import Blueprint
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator, check_series_name, report
from jaxhooks.evaluation.held_out import HeldOut
from jaxhooks.evaluation.log_claims import claim_for_hook
from jaxhooks.evaluation.totals import EvalFunction, Reduce
from jaxhooks.hooks.checkpoint_saver import savers_of
from jaxhooks.hooks.scorers import ScoringHook, check_score, scorer_of
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout
from jaxhooks.programs.program import StepProgram
from jaxhooks.protocol.hook import Context, state_as_values
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords, recurs


class EvalHook(ScoringHook):
    """Runs `evaluate` on its schedule, and never changes what training computes.

    The scores go to logs/`name`, to a line of the log, and as `<name>/<metric>` into `ctx.metrics`.
    `eval_fn` also gets those of the job's constants that it names. Without a `batch_sharding` of
    its own it follows the job's. A signal interrupts it, and the resume evaluates that step again.

    In a population it scores each member that is alive. `eval_fn` is one member's, and may take
    `member`. If it takes `key`, all members get the same.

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
        if not self._take_members(ctx):
            return
        constants = checks.taken_by(self._eval_fn, ctx.constants)
        state, _ = state_as_values(ctx)
        scores = self._evaluator.run(state, constants, lambda: ctx.is_signalled).scores()
        ctx.metrics.update({f"{self.name}/{metric}": value for metric, value in scores.items()})
        if ctx.is_chief:
            alive = ctx.population.alive if ctx.population else None
            report(self._writer, self.name, ctx.step, scores, alive)
        for saver in savers_of(ctx):
            if saver.keep_best is not None and scorer_of(ctx, saver.keep_best) is self:
                check_score("CheckpointSaverHook's keep_best", saver.keep_best, ctx)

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
