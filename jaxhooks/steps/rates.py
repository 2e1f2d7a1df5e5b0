"""Finds the learning rates in an optimizer's state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey

from jaxhooks.trees import KeyPath, PyTree, slash_name

_PLACE = GetAttrKey("hyperparams"), DictKey("learning_rate")  # of `optax.inject_hyperparams`


def learning_rates(opt_state: PyTree) -> dict[str, jax.Array]:
    """Those of the last update. Several are named by their labels in `optax.partition`."""
    entries = jax.tree.leaves_with_path(opt_state)
    rates = {path[:-2]: jnp.asarray(leaf) for path, leaf in entries if path[-2:] == _PLACE}
    if len(rates) == 1:
        return {"learning_rate": rates.popitem()[1]}
    labels: Any = list(map(_label, rates))
    if len(set(labels) - {""}) < len(rates):  # as in a chain
        labels = range(len(rates))
    return {f"learning_rate/{at}": rate for at, rate in zip(labels, rates.values(), strict=True)}


def _label(path: KeyPath) -> str:
    return slash_name(tuple(key for key in path if isinstance(key, DictKey)))
