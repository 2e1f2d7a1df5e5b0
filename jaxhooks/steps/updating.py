"""Calls an optimizer so that each weight's moments are corrected for their own age."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxhooks.programs.ages import Ages
from jaxhooks.trees import KeyPath, PyTree, slash_name


def optimizer_update(
    optimizer: optax.GradientTransformation,
    ages: Ages | None,
    grads: PyTree,
    opt_state: PyTree,
    params: PyTree,
    **extras: Any,
) -> tuple[PyTree, PyTree]:
    """`optimizer.update`, with each late weight updated as by an optimizer that began with it.

    That takes one more call for each age, with younger counts. The compiler drops all that a call
    computes for the other weights, so each is still updated once.
    """
    result: tuple[PyTree, PyTree] = optimizer.update(grads, opt_state, params, **extras)
    if ages is None:
        return result
    ages.heeded.update(ages.born_at)
    for births, weights in _cohorts(ages).items():
        younger = optimizer.update(grads, _aged(opt_state, dict(births)), params, **extras)
        updates = _chosen(younger[0], result[0], weights, ages)
        result = updates, _chosen(younger[1], result[1], weights, ages)
    return result


def _cohorts(ages: Ages) -> dict[tuple[tuple[str, int], ...], set[str]]:
    """The late weights, grouped by the names and values of the counts as they joined."""
    births = defaultdict(list)
    for count, weights in sorted(ages.born_at.items()):
        for weight, value in weights.items():
            births[weight].append((count, value))
    cohorts = defaultdict(set)
    for weight, found in sorted(births.items()):
        cohorts[tuple(found)].add(weight)
    return cohorts


def _aged(opt_state: PyTree, births: Mapping[str, int]) -> PyTree:
    def age(path: KeyPath, leaf: Any) -> Any:
        birth = births.get(slash_name(path))
        # A count below its birth is that of an optimizer that has been started again since.
        return leaf if birth is None else jnp.where(leaf >= birth, leaf - birth, leaf)

    return jax.tree.map_with_path(age, opt_state)


def _chosen(younger: PyTree, older: PyTree, weights: Collection[str], ages: Ages) -> PyTree:
    """`younger`'s leaves for those weights, and `older`'s for all else."""

    def choose(path: KeyPath, young: Any, old: Any) -> Any:
        endings = [slash_name(path[start:]) for start in range(len(path))]
        weight = next((name for name in endings if name in ages.weights), None)
        return young if weight in weights and slash_name(path) not in ages.born_at else old

    return jax.tree.map_with_path(choose, younger, older)
