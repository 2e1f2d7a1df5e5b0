"""Compares the leaves of two trees, and the metrics of two runs, on the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxhooks.debug.nan.elements import fetch
from jaxhooks.devices.transfers import moving_data, unguarded
from jaxhooks.trees import PyTree, Skeleton, as_numbers, describe, is_key, slash_name


@dataclass(frozen=True)
class Unequal:
    """A leaf that differs.

    Attributes:
        names: each job's, such as `state['w']`. A job that lacks it has the other's.
        how: in words.
    """

    names: tuple[str, str]
    how: str


def named_leaves(root: str, tree: PyTree) -> dict[str, tuple[str, Any]]:
    """By a name that is the same for a dict's key and a class's field, its own name and it."""
    skeleton, leaves = Skeleton.split(tree)
    pairs = zip(skeleton.traced_paths, leaves, strict=True)
    return {slash_name(path): (root + keystr(path), leaf) for path, leaf in pairs}


def unequal_leaves(
    a: Mapping[str, tuple[str, Any]], b: Mapping[str, tuple[str, Any]], rtol: float
) -> Iterator[Unequal]:
    """Of what `named_leaves` gives, one leaf at a time."""
    for key in {**a, **b}:
        if key not in a or key not in b:
            name = (a.get(key) or b[key])[0]
            yield Unequal((name, name), f"only job {'a' if key in a else 'b'} has it")
        elif how := _how_unequal(a[key][1], b[key][1], rtol):
            yield Unequal((a[key][0], b[key][0]), how)


def unequal_steps(a: np.ndarray, b: np.ndarray, rtol: float) -> np.ndarray:
    """For a metric with a row a step, whether each row differs."""
    if a.shape != b.shape:
        return np.ones(len(a), bool)
    return np.asarray(_distances(a.reshape(len(a), -1), b.reshape(len(b), -1)) > rtol)


def _how_unequal(one: Any, other: Any, rtol: float) -> str:
    if np.shape(one) != np.shape(other) or is_key(one) != is_key(other):
        return f"it is a {describe(one)} in job a, and a {describe(other)} in job b"
    a, b = _on_host(one), _on_host(other)
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return ""
    distance = float(_distances(a.reshape(1, -1), b.reshape(1, -1))[0])
    if distance <= (rtol if jnp.issubdtype(a.dtype, jnp.inexact) else 0):
        return ""
    if a.size == 1:
        return f"it is {_in_full(a)} in job a, and {_in_full(b)} in job b"
    unequal = (a != b) & ((a == a) | (b == b))
    place = np.unravel_index(unequal.argmax(), a.shape)
    return (
        f"{unequal.sum():,} of its {a.size:,} elements differ, by {distance:.2g} of its norm. "
        f"The first is at {list(map(int, place))}: {_in_full(a[place])} and {_in_full(b[place])}"
    )


def _in_full(number: Any) -> str:
    """Nine digits tell any two float32s apart, but not whole numbers or float64s."""
    is_narrow = jnp.issubdtype(number.dtype, jnp.floating) and number.dtype.itemsize <= 4
    return format(number.item(), ".9g" if is_narrow else "")


def _on_host(leaf: Any) -> np.ndarray:
    # Parts that other processes hold are gathered on the leaf's own mesh.
    mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
    with moving_data(), unguarded("device_to_host"), jax.set_mesh(mesh):
        return fetch(as_numbers(leaf))


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row, the norm of the difference over the greater norm. A NaN equals a NaN."""
    are_equal = (a == b) | ((a != a) & (b != b))
    wide = np.complex128 if np.iscomplexobj(a) or np.iscomplexobj(b) else np.float64
    a, b = a.astype(wide), b.astype(wide)
    with np.errstate(all="ignore"):
        gaps = np.linalg.norm(np.where(are_equal, 0, a - b), axis=1)
        norms = [np.linalg.norm(np.where(np.isfinite(x), x, 0), axis=1) for x in (a, b)]
        distances = np.nan_to_num(gaps / np.maximum(*norms), nan=np.inf, posinf=np.inf)
    return np.where(are_equal.all(axis=1), 0, np.maximum(distances, np.finfo(float).tiny))
