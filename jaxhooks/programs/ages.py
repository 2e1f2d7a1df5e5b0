"""Tells a step from `make_step` which weights have joined their optimizer late.

Adam and its kin correct each moment for its age, which they take from one count for all weights.
The moments that a fork adds are younger than that. The job records at which count each joined, and
the step gets this as a static part of its state, which is there only while it is traced. So the
state keeps its form, and takes no more memory.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxhooks.checkpointing.inheriting import Births
from jaxhooks.checkpointing.optax_states import OptaxStates
from jaxhooks.ties import tied, ties_in
from jaxhooks.trees import KeyPath, PyTree, slash_name


@dataclass(frozen=True, eq=False)
class Ages:
    """Those of one optimizer. Each is unlike any other, so `jax.jit` traces a step anew for it.

    Attributes:
        born_at: with the counts named as within the optimizer's state.
        weights: the names of all that have moments.
        heeded: a step adds the name of each count that it has corrected.
    """

    born_at: Births
    weights: frozenset[str]
    heeded: set[str]


class StepWithAges:
    """Gives `Ages` to each part of the state that has a method `_with_ages`."""

    def __init__(self, born_at: Births, optimizers: OptaxStates) -> None:
        self._born_at, self._optimizers = born_at, optimizers
        self._ages: dict[str, Ages] = {}  # by what the names of the optimizer's leaves begin with

    def has_heeded(self, count: str) -> bool:
        """Whether a trace of the step has corrected the count of that name."""
        return any(count == start + name for start, x in self._ages.items() for name in x.heeded)

    def wrap(self, step_fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step_fn, updated=())
        def with_ages(state: PyTree, batch: PyTree, /, **keywords: Any) -> Any:
            returned = step_fn(_with(self._ages_at, state), batch, **keywords)
            if isinstance(returned, tuple) and len(returned) == 2:
                return _with(lambda _: None, returned[0]), returned[1]
            return returned  # whose caller says what is wrong with it

        return with_ages

    def _ages_at(self, path: KeyPath) -> Ages | None:
        start = f"{slash_name(path)}/opt_state/" if path else "opt_state/"
        if start not in self._ages:
            counters = self._optimizers.counters.values()
            moments = _below(start, {"/".join(each.count): each.moments for each in counters})
            weights = frozenset("/".join(weight) for each in moments.values() for weight in each)
            self._ages[start] = Ages(_below(start, self._born_at), weights, set())
        return self._ages[start] if self._ages[start].born_at else None


def _below(start: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(start): x for name, x in named.items() if name.startswith(start)}


def _with(ages_at: Callable[[KeyPath], Ages | None], state: PyTree) -> PyTree:
    def takes_ages(node: Any) -> bool:
        return hasattr(type(node), "_with_ages")

    def give(path: KeyPath, node: Any) -> Any:
        return node._with_ages(ages_at(path)) if takes_ages(node) else node

    return tied(jax.tree.map_with_path(give, state, is_leaf=takes_ages), ties_in(state))
