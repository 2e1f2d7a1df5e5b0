"""Goes through a batch in micro-batches, and adds up what the whole batch would give."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxhooks.steps.objective import Aux, widen
from jaxhooks.trees import Skeleton, describe, spec_of

# (mutable, batch, keywords) -> (means over the batch, such as the loss and its gradients; Aux)
Measure = Callable[[dict[str, Any], Any, dict[str, Any]], tuple[Any, Aux]]


def in_micro_batches(measure: Measure, count: int, weight: str | None, like: Any) -> Measure:
    """`measure`, with the memory of one micro-batch.

    It returns `(loss, gradients)`, where the gradients are shaped as `like`. Each micro-batch
    counts as much as its metric `weight` says, or all count the same.
    """

    def accumulated(
        mutable: dict[str, Any], batch: Any, keywords: dict[str, Any]
    ) -> tuple[Any, Aux]:
        skeleton, parts = _split(batch, count)
        keys = {"key": jax.random.split(keywords["key"], count)} if "key" in keywords else {}

        def add(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (total, mutable), (rows, key) = carry, inputs
            (loss, grads), aux = measure(mutable, skeleton.fill(rows), keywords | key)
            share = None if weight is None else aux.metrics[weight]
            total = jax.tree.map(lambda sum_, grad: sum_ + _scale(grad, share), total, grads)
            return (total, aux.mutable), (loss, aux.metrics)

        zeros = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), like)
        (total, mutable), (losses, rows) = jax.lax.scan(add, (zeros, mutable), (parts, keys))

        shares = None if weight is None else rows[weight]
        whole = count if shares is None else jnp.where(shares.sum() == 0, 1, shares.sum())

        def combine(values: jax.Array) -> jax.Array:
            if jnp.issubdtype(values.dtype, jnp.inexact):
                return jax.vmap(_scale)(values, shares).sum(0) / whole
            return values.any(0) if values.dtype == bool else values.sum(0)

        metrics = {name: x.sum(0) if name == weight else combine(x) for name, x in rows.items()}
        grads = jax.tree.map(lambda sum_, x: (sum_ / whole).astype(x.dtype), total, like)
        return (combine(losses), grads), Aux(metrics, mutable)

    return accumulated


def _split(batch: Any, count: int) -> tuple[Skeleton, list[jax.Array]]:
    skeleton, leaves = Skeleton.split(batch)
    if not leaves:
        raise ValueError(f"micro_batches={count} needs a batch of arrays, but it is {batch!r}.")
    for path, leaf in zip(skeleton.traced_paths, leaves, strict=True):
        if not jnp.ndim(leaf) or len(leaf) % count:
            raise ValueError(
                f"batch{keystr(path)} is {describe(spec_of(leaf))}, whose rows {count} "
                f"micro-batches cannot share equally. Use a batch size that is a multiple of "
                f"{count}, and drop or pad the last batch."
            )
    # Micro-batch i takes every count-th row from row i, so that each device keeps its own rows.
    return skeleton, [
        jnp.swapaxes(x.reshape(len(x) // count, count, *x.shape[1:]), 0, 1) for x in leaves
    ]


def _scale(value: jax.Array, share: jax.Array | None) -> jax.Array:
    value = widen(value)
    # The mean over a micro-batch that is all padding is 0 / 0.
    return value if share is None else jnp.where(share == 0, 0, value * share)
