"""How a hook that acts on a score finds the hook that computes it."""

from collections.abc import Sequence

import numpy as np

from jaxhooks.hooks.basic import CallbackHook
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.schedule import Schedule


class ScoringHook(Hook):
    """Adds metrics called `<name>/...` to `ctx.metrics` whenever its schedule fires."""

    name: str
    schedule: Schedule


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
