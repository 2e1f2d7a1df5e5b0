"""Population-based training: the best members replace the worst, with slightly other settings."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np

from jaxhooks import checks
from jaxhooks.engine.job import Job, job_of
from jaxhooks.escaping import printable
from jaxhooks.goal import Goal
from jaxhooks.hooks.scorers import ScoreFollower, check_score
from jaxhooks.log import logger
from jaxhooks.population.parentage import Parentage
from jaxhooks.protocol.hook import Context
from jaxhooks.protocol.schedule import ScheduleKeywords
from jaxhooks.protocol.views import Program


class EvolutionHook(ScoreFollower):
    """Copies the best members over the worst, and multiplies their settings by random factors.

    List it after the `EvalHook` whose metric it names, and it follows that hook's schedule. For any
    other metric, give it a schedule. A member that has failed counts as the worst, and the copy
    revives it. Nothing is copied after the job's last step, unless a later start trains on.

    A member that has stopped is ranked by its last score. A name in `perturb` that cannot change
    the training is refused before step 1.

    Args:
        perturb: by the name of a setting, or of a scalar leaf as for `Context.set`, the factors of
            which each copy gets one. A whole number stays whole.
        fraction: of the members, how many are replaced each time. That is at least one.
        best: "min" or "max", whichever is better. By default, `Context.direction`.

    Examples:
        >>> def step(x, batch, member):
        ...     return x + member["speed"], {"loss": -x}
        >>> hook = jh.EvolutionHook("loss", perturb={"speed": [2]}, every_steps=5)
        >>> members = jh.grid(speed=[1.0, 3.0])
        >>> result = jh.train(step, 0.0, None, steps=10, members=members, hooks=[hook])
        >>> result.best("loss").lineage
        (Change(step=5, member=0, source=1, config={'speed': 6.0}, leaves={}),)
    """

    def __init__(
        self,
        metric: str,
        perturb: Mapping[str, Iterable[float]] | None = None,
        fraction: float = 0.25,
        best: str | None = None,
        **schedule: Unpack[ScheduleKeywords],
    ) -> None:
        super().__init__(metric, best, schedule)
        self._factors = _checked_factors({} if perturb is None else perturb)
        self._fraction = checks.positive_number("fraction", fraction, "above 0 and at most 0.5")
        if self._fraction > 0.5:
            raise ValueError(
                f"fraction must be at most 0.5, or the best and the worst members would overlap, "
                f"but is {fraction!r}."
            )
        self._put_off_at: int | None = None  # the last step of a start, if it was due there

    def begin(self, ctx: Context) -> None:
        if len(ctx.population or ()) < 2:
            raise ValueError(
                "EvolutionHook copies members over others, so it needs at least two. Give the job "
                "members=jh.grid(seed=range(16), rate=[1e-3])."
            )
        super().begin(ctx)
        job_of(ctx).checkpointer.bests.declare(self._metric, self._best)

    def on_compile(self, ctx: Context, program: Program) -> None:
        super().on_compile(ctx, program)
        job = job_of(ctx)
        if job.runner.programs.ready:
            return
        self._goal(ctx)
        for name in self._factors:
            _require_number(name, job.member_values.of(name)[0])
            job.member_values.require_effect(name, program._traced)
        if self._put_off_at == ctx.step and self._metric in ctx.metrics:
            self._evolve(ctx)
        self._put_off_at = None

    def at_pause(self, ctx: Context) -> None:
        job = job_of(ctx)
        assert ctx.population is not None
        if not ctx.population.alive.any():
            return
        check_score("EvolutionHook", self._metric, ctx)
        if np.ndim(ctx.metrics[self._metric]) == 0:
            raise ValueError(
                f"EvolutionHook ranks the members by {self._metric!r}, but that is one number for "
                "the whole job. Give it a value for each member."
            )
        if job.stepper.ends_in_order:  # a copy that never trains would only confuse the result
            self._put_off_at = ctx.step
        else:
            self._evolve(ctx)

    def get_state(self) -> Any:
        return {"put_off_at": self._put_off_at}

    def set_state(self, saved: Any) -> None:
        self._put_off_at = saved["put_off_at"]

    def _state_for_members(self, saved: Any, parentage: Parentage) -> Any:
        return {"put_off_at": None}  # whoever chose the fork's members has done the choosing

    def _goal(self, ctx: Context) -> Goal:
        return Goal(self._metric, self._best or ctx.direction(self._metric))

    def _evolve(self, ctx: Context) -> None:
        job = job_of(ctx)
        costs = _costs(job, self._goal(ctx))
        order = np.argsort(costs, kind="stable").tolist()
        count = max(1, int(self._fraction * len(order) + 1e-9))
        best = [member for member in order[:count] if costs[member] < math.inf]
        if not best:
            return
        worst = order[::-1][:count]
        sources = {target: best[place % len(best)] for place, target in enumerate(worst)}
        job.copy_members(sources)

        # Only `random` is promised to give the same numbers in every version of Python.
        draw = random.Random(f"{ctx.settings.seed} {ctx.step}").random
        values: dict[int, dict[str, Any]] = {target: {} for target in sources}
        for name, factors in self._factors.items():
            old, is_whole = job.member_values.of(name), job.member_values.is_whole(name)
            for target in sources:
                factor = factors[int(draw() * len(factors))]
                values[target][name] = _multiplied(old[target], factor, is_whole=is_whole)
        job.set_members(values)
        if ctx.is_chief:
            score = self._goal(ctx).cost(costs[best[0]])
            line = "After step %d the best members replace the %d worst. The best %s is %.6g."
            logger.info(line, ctx.step, count, printable(self._metric), score)


def _costs(job: Job, goal: Goal) -> np.ndarray:
    """By member, a number that is least for the best, and infinite if it must not be copied.

    A state that is not finite counts as failed, whether or not a save has happened to find it.
    """
    population = job.population
    assert population is not None
    scores = job.status.last_values(goal.metric, job.metrics)
    costs = goal.cost(1.0) * scores.astype(np.float64)
    costs[~np.isfinite(costs)] = math.inf
    costs[[*population.failed_at, *job.runner.check_finite().non_finite_rows()]] = math.inf
    return costs


def _multiplied(value: Any, factor: float, *, is_whole: bool) -> float:
    """A whole number is rounded away from where it was, or it could never move, but not to 0."""
    product = float(f"{value * factor:.12g}")
    if not is_whole:
        return product
    size = math.ceil(abs(product)) if factor > 1 else max(math.floor(abs(product)), 1)
    return int(np.sign(value)) * size


def _require_number(name: str, value: object) -> None:
    if isinstance(value, bool | str):
        raise TypeError(f"perturb multiplies {name!r}, which is {value!r}. Name only numbers.")


def _checked_factors(perturb: object) -> dict[str, list[float]]:
    example = "such as {'rate': (0.8, 1.25)}"
    if not isinstance(perturb, Mapping) or not all(isinstance(name, str) for name in perturb):
        raise TypeError(f"perturb must be a dict of factors, {example}, but is {perturb!r:.80}.")
    checked = {}
    for name, factors in perturb.items():
        listed = list(factors) if isinstance(factors, Iterable) else []
        if not listed:
            raise TypeError(f"perturb must list factors, {example}, but {name!r} has {factors!r}.")
        whose = f"A factor of {name!r}"
        checked[name] = [checks.positive_number(whose, x, "a positive number") for x in listed]
    return checked
