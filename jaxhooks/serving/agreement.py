"""Whether a SavedModel gives what the JAX function gives, but for rounding."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import Exported
from jax.tree_util import keystr

from jaxhooks.serving.calibration import MASK
from jaxhooks.trees import describe

Batches = Sequence[Sequence[np.ndarray]]


class _Tolerance(NamedTuple):
    """How far two compilers may differ.

    Attributes:
        error: of a float, as a share of the largest value in its array.
        floats, integers: the shares of those that may differ by more, since rounding decides a
            near tie, as in an `argmax`.
    """

    error: float
    floats: float
    integers: float


_EXACT = _Tolerance(error=0, floats=0, integers=0)
_FINE = _Tolerance(error=1e-3, floats=0, integers=0.01)
_COARSE = _Tolerance(error=5e-2, floats=0.01, integers=0.1)
_LEAST_SCALE = 1e-2  # a result near zero may be all that is left of larger terms
_FLOAT_TYPE = re.compile(r"[<x](?:bf16|f\d+\w*)>")
_COARSE_TYPE = re.compile(r"[<x](?:bf16|f16|f[468]E\w+|i8)>")


def require_agreement(
    label: str, program: Exported, batches: Batches, expected: Batches, found: Batches
) -> None:
    """Raises unless TensorFlow has `found`, for each of the batches, what JAX `expected`."""
    tolerance = _tolerance_of(program.mlir_module())
    outputs = jax.tree.unflatten(program.out_tree, program.out_avals)
    names = [f"result{keystr(path)}" for path, _ in jax.tree.leaves_with_path(outputs)]
    for batch, ours, theirs in zip(batches, expected, found, strict=True):
        for name, wanted, given in zip(names, ours, theirs, strict=True):
            difference = _difference(wanted, given, tolerance)
            if difference:
                raise ValueError(
                    f"The SavedModel differs from {label}, so it is not kept. On a batch of "
                    f"{', '.join(map(describe, batch))}, {name} {difference}. A function must not "
                    "branch on a free size, as `if x.shape[0] == 1` does, or draw from NumPy. If "
                    "rounding has decided a near tie, give another example batch."
                )


def _tolerance_of(module: str) -> _Tolerance:
    """The tolerance for the least precise numbers in a program's text."""
    if not _FLOAT_TYPE.search(module):
        return _EXACT
    return _COARSE if _COARSE_TYPE.search(module) else _FINE


def _difference(wanted: np.ndarray, given: np.ndarray, tolerance: _Tolerance) -> str | None:
    """Says how two arrays differ, if they do by more than the tolerance."""
    if wanted.shape != given.shape:
        return f"has the shape {given.shape}, and in JAX {wanted.shape}"
    if jnp.issubdtype(wanted.dtype, jnp.inexact):
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        wanted = wanted.astype(wide)
        given = given.astype(wide)
        is_mask = (wanted == given) & (abs(wanted) >= MASK)
        scale = np.max(abs(wanted), where=np.isfinite(wanted) & ~is_mask, initial=_LEAST_SCALE)
        is_off = ~np.isclose(given, wanted, rtol=0, atol=tolerance.error * scale, equal_nan=True)
        share = tolerance.floats
    else:
        is_off = wanted != given
        share = tolerance.integers
    if is_off.sum() <= share * wanted.size:
        return None
    first = np.argmax(is_off)
    return (
        f"differs in {is_off.sum()} of {wanted.size} values, such as {given.flat[first]:.6g} where "
        f"JAX gives {wanted.flat[first]:.6g}"
    )
