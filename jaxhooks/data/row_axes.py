"""Tells a step, while it is traced, which dimension of each array of its batch has the rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhooks.data.splitting import Split, Splitting
from jaxhooks.trees import KeyPath, PyTree


class _Leaf(NamedTuple):
    path: KeyPath
    shape: tuple[int, ...]
    dim: int | None


def row_dims(entries: Sequence[tuple[Any, Split]]) -> list[int | None]:
    """The dimension that has the rows in each leaf of a batch, or None where a leaf has none.

    Those are what the mesh splits. In a batch of which it splits nothing, they are every axis 0.
    """
    splits = [split for _, split in entries]
    if any(split.dim is not None for split in splits):
        return [split.dim for split in splits]
    firsts = [0 if split.axes and split.axes[0] else None for split in splits]
    return firsts if 0 in firsts else [0 if np.ndim(leaf) else None for leaf, _ in entries]


def telling_of_rows(step_fn: Callable[..., Any], splitting: Splitting) -> Callable[..., Any]:
    """Wraps `step_fn`, so that within it `row_dims_in_job` follows `splitting`."""

    @functools.wraps(step_fn, updated=())
    def told(state: PyTree, batch: PyTree, /, **keywords: Any) -> Any:
        pairs = zip(jax.tree.leaves_with_path(batch), row_dims(splitting.of(batch)), strict=True)
        leaves = tuple(_Leaf(path, np.shape(leaf), dim) for (path, leaf), dim in pairs)
        if all(leaf.dim == 0 for leaf in leaves if leaf.shape):
            return step_fn(state, batch, **keywords)
        with _jobs_batch()(leaves):
            return step_fn(state, batch, **keywords)

    return step_fn if splitting.is_default else told


def row_dims_in_job(batch: PyTree) -> dict[KeyPath, int | None]:
    """The `row_dims`, by path, of the job's batch or of one that the step has made of it."""
    given: tuple[_Leaf, ...] = (_jobs_batch.cache_info().currsize and _jobs_batch().value) or ()
    known = {(leaf.path, leaf.shape): leaf.dim for leaf in given}
    cut = [(leaf.dim, leaf.shape[leaf.dim]) for leaf in given if leaf.dim is not None]

    def dim_of(path: KeyPath, shape: tuple[int, ...]) -> int | None:
        if not cut:
            return 0 if shape else None
        if (path, shape) in known:
            return known[path, shape]
        usual, rows = cut[0]
        fitting = [dim for dim, size in enumerate(shape) if size == rows]
        return usual if usual in fitting else next(iter(fitting), None)

    return {path: dim_of(path, np.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(batch)}


@functools.cache
def _jobs_batch() -> Any:
    """A JAX context that describes the job's batch, by which a jitted step's traces are kept apart.

    Making it outdates all traces that JAX has.
    """
    return jax.make_user_context(default_value=None)
