"""When to save checkpoints, and which to keep."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.checkpointing.retention import DEFAULT_RULE, KeepRule
from jaxhooks.checkpointing.store import CheckpointInfo
from jaxhooks.engine.job import job_of
from jaxhooks.hooks.scorers import scorer_of, scores_in
from jaxhooks.notices import notice
from jaxhooks.population.members import MEDIAN, curve_name
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, UntimedKeywords

_AUTO_SECS = 600


class CheckpointSaverHook(Hook):
    """Saves in the background on its schedule, at a fresh start, and at the stop.

    A checkpoint that none of the rules keeps is deleted once a newer one is durable.

    Until a job has made a save, it guesses from the state's size how long one holds up training. No
    recovery save begins while a save is being written, and a start that makes none deletes the old
    ones at its first save.

    If `keep_best` names a metric of the step, only the steps that are saved anyway compete. Until a
    checkpoint has that metric, nothing is deleted. In a workdir that records no rules, the default
    deletes none of the checkpoints that it finds.

    Args:
        every_secs: as in a `Schedule`, or "auto", which is the default if no schedule is given: a
            checkpoint every 600 s, and between them recovery saves, so that a kill costs little.
        keep: how many of the newest to keep. None keeps all. At its default, what the rules of
            earlier starts have kept stays too. Any other value replaces those rules.
        keep_every: also save at each step that is a multiple of this, and keep those.
        keep_best: also keep the one with the best value of this metric, which may be one that a
            hook adds, such as "eval/loss". Each new best of such a metric is saved. In a population
            it keeps each member's best, of which it may keep only that member's state.
        best: "min" or "max", whichever is better. By default, `Context.direction`.

    Examples:
        >>> def step(count, batch):
        ...     return count + 1, {"loss": 1 / (count + 1)}
        >>> saver = jh.CheckpointSaverHook(every_steps=10, keep=2)
        >>> result = jh.train(step, 0, None, steps=30, workdir="run", hooks=[saver])
        >>> jh.checkpoints("run")
        [20, 30]
    """

    needs_workdir = True

    def __init__(
        self,
        *,
        every_secs: float | Literal["auto"] | None = None,
        keep: int | None = DEFAULT_RULE.count,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best: str | None = None,
        **schedule: Unpack[UntimedKeywords],
    ) -> None:
        intervals = schedule.get("every_steps"), schedule.get("every_epochs")
        has_interval = intervals != (None, None)
        if every_secs is None and not (has_interval or schedule.get("at_end")):
            every_secs = "auto"
        if every_secs == "auto" and has_interval:
            raise ValueError(
                "every_secs='auto' is a whole schedule, but every_steps or every_epochs is given "
                "too. Give one of them, or use two hooks."
            )
        self._is_auto = every_secs == "auto"
        secs = _AUTO_SECS if every_secs == "auto" else every_secs
        self.schedule = Schedule(every_secs=secs, **schedule)
        self._keep = None if keep is None else checks.whole_number("keep", keep)
        self._keep_every = (
            None if keep_every is None else checks.whole_number("keep_every", keep_every)
        )
        if keep_best is not None and not isinstance(keep_best, str):
            raise TypeError(f"keep_best must be the name of a metric, but is {keep_best!r}.")
        if best is not None:
            checks.one_of("best", best, ("min", "max"))
        self.keep_best = keep_best
        self.best = best
        self._metric_seen: str | None = None
        self._saves_without_metric = 0

    def begin(self, ctx: Context) -> None:
        self._saves_without_metric = 0
        ctx.keep_checkpoints(KeepRule("keep", self._keep))
        if self._is_auto:
            job_of(ctx).checkpointer.add_recovery_saves()
        if self._keep_every is not None:
            ctx.keep_checkpoints(KeepRule("keep_every", self._keep_every))
            self._plan_next_multiple(ctx)
        if self.keep_best is not None:
            ctx.keep_checkpoints(self._all_until_scored)
            ctx.keep_best(self.keep_best, self.best)

    def at_pause(self, ctx: Context) -> None:
        ctx.request_save()
        self._plan_next_multiple(ctx)

    def after_rewind(self, ctx: Context) -> None:
        self._plan_next_multiple(ctx)  # the checkpoint may be from a start without `keep_every`

    def before_save(self, ctx: Context) -> None:
        if self.keep_best is None or self.keep_best == self._metric_seen or not ctx.metrics:
            return
        if self.keep_best in scores_in(ctx):
            self._metric_seen = self.keep_best
            return
        if scorer_of(ctx, self.keep_best):  # it will come, or that hook will refuse the name
            return
        if job_of(ctx).checkpointer.is_saving_for_recovery:
            return
        # A hook may add the metric at only some of the saves, so one miss proves nothing.
        self._saves_without_metric += 1
        if self._saves_without_metric == self._keep:
            self._warn_of_missing_metric(ctx)

    def end(self, ctx: Context) -> None:
        if self.keep_best != self._metric_seen and 0 < self._saves_without_metric < (
            self._keep or 0
        ):
            self._warn_of_missing_metric(ctx)

    def get_state(self) -> Any:
        return self._metric_seen

    def set_state(self, saved: Any) -> None:
        self._metric_seen = saved

    def _plan_next_multiple(self, ctx: Context) -> None:
        if self._keep_every is not None:
            ctx.pause_at((ctx.step // self._keep_every + 1) * self._keep_every)

    def _all_until_scored(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        """Keeps all checkpoints while none has the metric, since its name could be misspelt."""
        assert self.keep_best is not None
        names = self.keep_best, curve_name(self.keep_best, MEDIAN)
        scores = [each.metrics.get(name, np.nan) for each in checkpoints for name in names]
        return [each.step for each in checkpoints] if np.isnan(scores).all() else []

    def _warn_of_missing_metric(self, ctx: Context) -> None:
        scalars = scores_in(ctx)
        notice(
            "best-metric-missing",
            f"CheckpointSaverHook(keep_best={self.keep_best!r}) has not seen that metric at any "
            f"save, and deletes nothing until it does. The scalar metrics of step {ctx.step} are: "
            f"{', '.join(map(repr, scalars))}. Name one of those, or save at the steps that "
            "are evaluated.",
        )


def savers_of(ctx: Context) -> list[CheckpointSaverHook]:
    return [hook for hook in ctx.settings.hooks if isinstance(hook, CheckpointSaverHook)]
