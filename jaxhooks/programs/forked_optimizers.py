"""Refuses a step whose optimizer would not train as meant from the state that a fork gave it."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxhooks.checkpointing.inheriting import Births
from jaxhooks.checkpointing.loading import leaf_name
from jaxhooks.checkpointing.manifest import Address, addresses, outline_of
from jaxhooks.checkpointing.optax_states import Counter, OptaxStates
from jaxhooks.devices.transfers import fetched
from jaxhooks.escaping import some_of
from jaxhooks.exact_json import Json
from jaxhooks.jaxprs.zeros import inputs_that_gain_zero
from jaxhooks.programs.ages import StepWithAges
from jaxhooks.programs.digests import on_its_way_to_host
from jaxhooks.programs.tracing import StepSignature, TracedStep
from jaxhooks.trees import Leaves

_LARGEST_COUNT = 2**31 - 1
_LATER = np.concatenate([np.arange(1024), np.geomspace(1024, _LARGEST_COUNT, 3072)])
_ADAMS_DECAY = 0.999  # the usual one, since a state does not hold its optimizer's
_HARMLESS_EXCESS = 1.02  # of an update's size


class ForkedOptimizers:
    """The optimizers of a job that goes on from a checkpoint, its own or a parent's.

    Args:
        course: as the job's record has it.
        new_schedules: the counts that this start has set to the number of updates done. None if
            it does not fork, and so must go on even with a schedule that has ended.
    """

    def __init__(
        self, signature: StepSignature, course: Json, new_schedules: Collection[Address] | None
    ) -> None:
        like = signature.skeleton.fill(signature.specs)
        self._places = addresses(outline_of(like))
        self._specs = {address: signature.specs[index] for address, index in self._places.items()}
        self._states = OptaxStates.of(like, self._specs)
        self._born_at: Births = (course or {}).get("born_at", {})
        self._new_schedules = new_schedules
        self._step = StepWithAges(self._born_at, self._states)

    def with_ages(self, step_fn: Callable[..., Any]) -> Callable[..., Any]:
        """The step, told which weights have joined late, if any has."""
        return self._step.wrap(step_fn) if self._born_at else step_fn

    def check(self, traced: TracedStep, leaves: Callable[[], Leaves]) -> None:
        """Before the first step, for which the state has those leaves."""
        if self._born_at:
            self._refuse_uncorrected_moments(traced, leaves())
        if self._new_schedules is not None and self._states.counters:
            self._refuse_ended_schedules(traced, leaves(), self._new_schedules)

    def _refuse_uncorrected_moments(self, traced: TracedStep, leaves: Leaves) -> None:
        jaxpr = traced.jaxpr.jaxpr
        names: dict[str, int] = {}
        patterns = []
        for counter in self._states.counters.values():
            name, index = leaf_name(counter.count), self._places[counter.count]
            is_updated = jaxpr.outvars[index] is not jaxpr.invars[index]
            if name in self._born_at and is_updated and not self._step.has_heeded(name):
                count = int(self._count(counter, leaves).max())
                births = self._born_at[name]
                late = {weight: at for weight, at in births.items() if _needs_its_age(at, count)}
                if late:
                    names |= late
                    patterns.append(f"^{re.escape(leaf_name(counter.address))}/")
        if patterns:
            where = "" if self._new_schedules is not None else ", and fork into a new workdir"
            raise ValueError(
                f"The fork gives {some_of(names, 4)} new moments, in an optimizer that has counted "
                f"{max(names.values())} updates of other weights. It would take them for as old, "
                "and so move those weights several times too far. Start all of its moments afresh, "
                f"which leaves its schedules where they are: add {patterns} to the patterns in "
                f"jh.Fork(..., reset=[...]){where}. Or use jh.make_step, which corrects each for "
                "its age."
            )

    def _refuse_ended_schedules(
        self, traced: TracedStep, leaves: Leaves, new: Collection[Address]
    ) -> None:
        schedules = [each for each in self._states.counters.values() if each.is_schedule]
        if not schedules:
            return
        ended, anyway = {}, inputs_that_gain_zero(traced.jaxpr, {})
        for counter in schedules:
            count, dtype = self._count(counter, leaves), self._specs[counter.count].dtype
            first = int(count.min())
            later = np.minimum(first + _LATER, _LARGEST_COUNT).astype(dtype)
            if inputs_that_gain_zero(traced.jaxpr, {self._places[counter.count]: later}) - anyway:
                ended[counter.count] = first
        # The parent's schedule for some of the weights may be meant to end before the others'.
        trains_all = len(self._states.roots) == 1 and not any(s.is_for_one_group for s in schedules)
        for address, first in ended.items():
            if trains_all or address in new:
                pattern = f"^{re.escape(leaf_name(address))}$"
                raise ValueError(
                    f"The schedule whose count is {leaf_name(address)!r} is 0 for good after "
                    f"{first} updates, which is where this fork starts, so its weights would never "
                    "change. Give a schedule that counts the parent's updates too, or start it "
                    f"from its beginning with jh.Fork(..., reset={pattern!r})."
                )

    def _count(self, counter: Counter, leaves: Leaves) -> np.ndarray:
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            (leaf,) = fetched([leaves[self._places[counter.count]]])
            return np.array(on_its_way_to_host(leaf, self._specs[counter.count]))


def _needs_its_age(born_at: int, count: int) -> bool:
    """Whether moments that began at the count `born_at` would make too large an update."""
    if count <= born_at:  # a lower count is that of an optimizer that has been started again
        return count == born_at
    excess = math.sqrt((1 - _ADAMS_DECAY**count) / (1 - _ADAMS_DECAY ** (count - born_at)))
    return excess > _HARMLESS_EXCESS
