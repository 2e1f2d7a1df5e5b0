"""How a hook that acts on a score finds the hook that computes it."""

from jaxhooks.engine.context import Context
from jaxhooks.engine.hook import Hook
from jaxhooks.engine.schedule import Schedule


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
