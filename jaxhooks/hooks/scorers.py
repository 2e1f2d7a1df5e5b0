"""How a hook that acts on a score finds the hook that computes it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxhooks import checks
from jaxhooks.hooks.basic import CallbackHook
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords, recurs
from jaxhooks.protocol.views import Program


class ScoringHook(Hook):
    """Adds metrics called `<name>/...` to `ctx.metrics` whenever its schedule fires."""

    name: str
    schedule: Schedule


class ScoreFollower(Hook):
    """Acts on a metric. With no schedule of its own, it follows that of the hook that adds it."""

    def __init__(self, metric: str, best: str | None, schedule: ScheduleKeywords) -> None:
        if not isinstance(metric, str):
            raise TypeError(f"metric must be the name of a metric, but is {metric!r}.")
        if best is not None:
            checks.one_of("best", best, ("min", "max"))
        self._metric = metric
        self._best = best
        self._own_schedule = Schedule(**schedule) if schedule else None
        self._is_guess = False

    def begin(self, ctx: Context) -> None:
        scorer, name = scorer_of(ctx, self._metric), type(self).__name__
        hooks = list(ctx.settings.hooks)
        if scorer is not None and hooks.index(scorer) > hooks.index(self):
            raise ValueError(
                f"{name} is listed before the {type(scorer).__name__} that computes "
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
                f"{name} would see {self._metric!r} only at the end, when it is too late to act. "
                "Evaluate with every_steps=, every_epochs= or every_secs=."
            )
        # An evaluation at the end of one start is one that an uninterrupted job would not have.
        self.schedule = dataclasses.replace(schedule, at_end=False)

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._is_guess and self._metric in program.metrics:
            raise self._lack_of_schedule()

    def _lack_of_schedule(self) -> ValueError:
        return ValueError(
            f"{type(self).__name__} asks for the metric {self._metric!r}, but no EvalHook has "
            "the name that it begins with. Add one before it, or for a metric of the step or "
            "of another hook, say when to look at it with every_steps=."
        )


def scorer_of(ctx: Context, metric: str | None) -> ScoringHook | None:
    """The job's hook that is to add `metric`, going by its name."""
    scorers = [
        hook
        for hook in ctx.settings.hooks
        if isinstance(hook, ScoringHook) and metric and metric.startswith(f"{hook.name}/")
    ]
    return max(scorers, key=lambda hook: len(hook.name), default=None)


def metric_adders(hooks: Sequence[Hook]) -> list[Hook]:
    """The hooks that run the user's own code at a pause, and so may add a metric of any name."""
    return [
        hook
        for hook in hooks
        if isinstance(hook, CallbackHook) or not hook.at_pause.__module__.startswith("jaxhooks.")
    ]


def scores_in(ctx: Context) -> list[str]:
    """The names in `ctx.metrics` whose value is one number, or one for each member."""
    shapes = [(), (len(ctx.population),)] if ctx.population else [()]
    return sorted(name for name, value in ctx.metrics.items() if np.shape(value) in shapes)


def check_score(asker: str, metric: str, ctx: Context) -> None:
    scalars = scores_in(ctx)
    if metric not in scalars:
        raise ValueError(
            f"{asker} asks for the metric {metric!r}, but the scalar metrics of step {ctx.step} "
            f"are: {', '.join(map(repr, scalars)) or 'none'}. Name one of those."
        )
