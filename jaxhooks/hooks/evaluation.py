"""Evaluation at pauses in training."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, Unpack

from jaxhooks.evaluation.evaluator import EvalFunction, Evaluator
from jaxhooks.evaluation.scoring import check_arguments, check_name, check_repeatable, report
from jaxhooks.evaluation.totals import Reduce
from jaxhooks.hooks.checkpoint_saver import CheckpointSaverHook
from jaxhooks.hooks.scorers import ScoringHook, check_score, scorer_of
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class EvalHook(ScoringHook):
    """Runs `evaluate` on its schedule, and never changes what training computes.

    The scores go to logs/`name`, to a line of the log, and as `<name>/<metric>` into `ctx.metrics`.
    `eval_fn` also gets those of the job's constants that it names. If a `CheckpointSaverHook` is
    to keep the best by one of the scores, each step that sets a new best is saved.
    """

    _evaluator: Evaluator

    def __init__(
        self,
        eval_fn: EvalFunction,
        batches: Any,
        steps: int | None = None,
        name: str = "eval",
        reduce: Reduce = "mean",
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        check_arguments(eval_fn, steps, reduce)
        check_name(name)
        self.schedule = Schedule(**schedule)
        if self.schedule.every_steps or self.schedule.every_secs:
            check_repeatable(batches, steps)
        self.name = name
        self._eval_fn, self._batches, self._steps, self._reduce = eval_fn, batches, steps, reduce
        self._records: dict[str, float] = {}  # for each `keep_best`; less is better

    def begin(self, ctx: Context) -> None:
        if sum(isinstance(h, ScoringHook) and h.name == self.name for h in ctx.settings.hooks) > 1:
            raise ValueError(
                f"Two EvalHooks are named {self.name!r}, so their scores would mix. "
                "Give each its own name=."
            )
        self._writer = ctx.writer_for(self.name)
        self._evaluator = Evaluator(
            self._eval_fn, self._batches, self._steps, self._reduce, ctx.mesh
        )
        self._evaluator.rehearse(ctx.state, _named_by(self._eval_fn, ctx.constants))

    def at_pause(self, ctx: Context) -> None:
        scores = self._evaluator.run(ctx.state, _named_by(self._eval_fn, ctx.constants)).scores()
        ctx.metrics.update({f"{self.name}/{metric}": value for metric, value in scores.items()})
        if ctx.is_chief:
            report(self._writer, self.name, ctx.step, scores)
        self._save_if_best(ctx)

    def get_state(self) -> Any:
        return self._records

    def set_state(self, saved: Any) -> None:
        self._records = saved

    def _save_if_best(self, ctx: Context) -> None:
        """Only what is saved can be kept, and the saver's own schedule may miss this step."""
        for saver in ctx.settings.hooks:
            if not isinstance(saver, CheckpointSaverHook) or saver.keep_best is None:
                continue
            if scorer_of(ctx, saver.keep_best) is self:
                check_score("CheckpointSaverHook's keep_best", saver.keep_best, ctx)
                goal = f"{saver.best} {saver.keep_best}"
                score = ctx.metrics[saver.keep_best] * (1 if saver.best == "min" else -1)
                if score < self._records.get(goal, math.inf):
                    self._records[goal] = score
                    ctx.request_save()


def _named_by(fn: EvalFunction, constants: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = list(inspect.signature(fn).parameters.values())[2:] if constants else []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return constants
    return {p.name: constants[p.name] for p in parameters if p.name in constants}
