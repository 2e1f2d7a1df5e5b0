"""What a loss function gets in `compute_dtype`, and how its results get their precision back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxhooks.log import logger
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.trees import PyTree, is_traced, slash_name, spec_of


class Precision:
    """`make_step`'s `compute_dtype` and `keep_float32`. `count` is its `weight`."""

    def __init__(self, dtype: DTypeLike | None, keep: Patterns, count: str | None) -> None:
        _check_dtype(dtype)
        self._dtype, self._keep = dtype, LeafChoice("keep_float32", keep)
        self._count, self._told = count, False

    def cast(
        self, parameters: dict[str, Any], others: Mapping[str, Any], batch: PyTree
    ) -> tuple[dict[str, Any], PyTree]:
        """The parameters, by name, and the batch. A pattern may also name the model's `others`."""
        leaves = [("params", name) for name in (*parameters, *others)]
        leaves += [("batch", slash_name(path)) for path, _ in jax.tree.leaves_with_path(batch)]
        kept = self._keep.among(leaves, "leaf of the batch or the parameters")
        if self._dtype is None:
            return parameters, batch

        def cast(root: str, tree: PyTree) -> Any:
            def one(path: tuple[Any, ...], x: Any) -> Any:
                spared = not is_real_float(x) or (root, slash_name(path)) in kept
                return x if spared else jnp.asarray(x, self._dtype)

            return jax.tree.map_with_path(one, tree)

        return cast("params", parameters), cast("batch", batch)

    def check_count(self, metrics: Mapping[str, jax.Array]) -> None:
        """Gives a notice if the metric that counts tokens is a float too narrow to count."""
        count = None if self._count is None else metrics.get(self._count)
        if count is not None and _is_narrow(count) and not self._told and jax.process_index() == 0:
            self._told = True
            logger.warning(
                "The weight %r is a %s, which cannot hold large counts exactly. Make the "
                "mask a bool or an integer, or name it in keep_float32.",
                self._count,
                count.dtype,
            )


def is_real_float(leaf: Any) -> bool:
    return is_traced(leaf) and bool(jnp.issubdtype(spec_of(leaf).dtype, jnp.floating))


def widen(value: Any) -> jax.Array:
    """`value` in float32 if it is a narrower float, whose sums would lose their small terms."""
    array = jnp.asarray(value)
    return array.astype(jnp.float32) if _is_narrow(array) else array


def _is_narrow(array: jax.Array) -> bool:
    return is_real_float(array) and array.dtype.itemsize < 4


def _check_dtype(dtype: DTypeLike | None) -> None:
    try:
        name = None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in (None, "bfloat16", "float32", "float64"):
        why = " Its gradients underflow without loss scaling." if name == "float16" else ""
        raise ValueError(f"compute_dtype must be bfloat16, float32 or float64, but is {name}.{why}")
