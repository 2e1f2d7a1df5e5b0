"""Evaluation at pauses in training."""

import inspect
from collections.abc import Mapping
from typing import Any, Unpack

from jaxhooks.engine.context import Context
from jaxhooks.engine.schedule import Schedule, ScheduleKeywords
from jaxhooks.hooks.scoring import ScoringHook
from jaxhooks.storage.summaries import check_log_name
from jaxhooks.training.evaluation import check_arguments, report
from jaxhooks.training.evaluator import EvalFunction, Evaluator
from jaxhooks.training.totals import Reduce


class EvalHook(ScoringHook):
    """Runs `evaluate` on its schedule, and never changes what training computes.

    The scores go to logs/`name`, to a line of the log, and as `<name>/<metric>` into `ctx.metrics`.
    `eval_fn` also gets those of the job's constants that it names.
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
        check_log_name(name)
        self.schedule = Schedule(**schedule)
        self.name = name
        self._eval_fn, self._batches, self._steps, self._reduce = eval_fn, batches, steps, reduce

    def begin(self, ctx: Context) -> None:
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


def _named_by(fn: EvalFunction, constants: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = list(inspect.signature(fn).parameters.values())[2:] if constants else []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return constants
    return {p.name: constants[p.name] for p in parameters if p.name in constants}
