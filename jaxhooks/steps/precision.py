"""What a loss function gets in `compute_dtype`, and how its results get their precision back."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxhooks.jaxprs.mixed_precision import (
    Operand,
    reaching_products,
    run_on_exact_data,
    with_exact_numbers,
    with_products_of,
    with_wide_sums,
)
from jaxhooks.patterns import LeafChoice, Patterns
from jaxhooks.trees import PyTree, Skeleton, is_traced, slash_name, spec_of

T = TypeVar("T")


class Precision:
    """`make_step`'s `compute_dtype` and `keep_float32`."""

    def __init__(self, dtype: DTypeLike | None, keep: Patterns) -> None:
        _check_dtype(dtype)
        self._dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        self._keep = LeafChoice("keep_float32", keep)

    def call(
        self,
        fn: Callable[[dict[str, Any], PyTree], T],
        parameters: dict[str, Any],
        others: Mapping[str, Any],
        batch: PyTree,
    ) -> T:
        """`fn(parameters, batch)` in this precision. A pattern may also name one of `others`."""
        all_names = [("params", name) for name in (*parameters, *others)]
        all_names += [("batch", slash_name(path)) for path, _ in jax.tree.leaves_with_path(batch)]
        kept = self._keep.among(all_names, "leaf of the batch or the parameters")
        if self._dtype is None:
            return fn(parameters, batch)

        skeleton, leaves = Skeleton.split((parameters, batch))
        names = [
            ("batch" if path[0].idx else "params", slash_name(path[1:]))
            for path in skeleton.traced_paths
        ]
        cast = [
            jnp.asarray(leaf, self._dtype) if is_real_float(leaf) and name not in kept else leaf
            for name, leaf in zip(names, leaves, strict=True)
        ]
        if self._dtype != jnp.bfloat16:
            return fn(*skeleton.fill(cast))
        return _rounding_little(lambda *given: fn(*skeleton.fill(given)), names, leaves, cast)


def _rounding_little(
    fn: Callable[..., T], names: list[tuple[str, str]], leaves: list[Any], rounded: list[Any]
) -> T:
    """`fn` of the `rounded` leaves that reach a product, and of the others as they are."""
    trace = jax.make_jaxpr(fn, return_shape=True)
    jaxpr, shapes = trace(*rounded)
    reaching = reaching_products(jaxpr)
    sparing = [new if it else old for old, new, it in zip(leaves, rounded, reaching, strict=True)]

    def try_trace(candidate: list[Any]) -> tuple[Any, Any]:
        try:
            return trace(*candidate)
        except Exception:  # such as an assertion about dtypes
            return None, None

    # A loop or a `lax` function may refuse a product's result beside a leaf that is not rounded.
    # Then no leaf is. If `fn` refuses that too, all are.
    given = rounded
    if _dtypes(sparing) != _dtypes(rounded):
        for candidate in (sparing, leaves):
            wider, wider_shapes = try_trace(candidate)
            if wider is not None:
                jaxpr = with_products_of(jaxpr, wider)
                shapes = wider_shapes
                given = candidate
                break

    operands = []
    for (root, _), old, new in zip(names, leaves, given, strict=True):
        is_rounded = root == "batch" and spec_of(old).dtype != spec_of(new).dtype
        exact = jnp.asarray(old, jnp.float32) if is_rounded else None
        operands.append(Operand(new, exact, is_data=root == "batch"))
    is_data = [operand.is_data for operand in operands]
    jaxpr = with_exact_numbers(jaxpr, is_data, lambda: try_trace(leaves)[0])
    jaxpr = with_wide_sums(jaxpr, is_data)
    outputs = map(jnp.asarray, run_on_exact_data(jaxpr, operands))
    results: T = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return results


def _dtypes(leaves: list[Any]) -> list[Any]:
    return [spec_of(leaf).dtype for leaf in leaves]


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
