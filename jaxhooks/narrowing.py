"""Finds the values that do not survive JAX's narrowing of 64-bit numbers.

Such a value is an error only if a function reads it. So it is noted as an `Overflow` where it is
narrowed, and refused where the function's trace is known.
"""

import contextvars
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

from jaxhooks.trees import KeyPath, PyTree

_NARROWED = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}
_WIDE_NAMES = frozenset(map(str, _NARROWED))
_WIDE_NUMBERS = frozenset({int, float, np.int64, np.float64})
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity
_LIMITS = {"i": (-(2**31), 2**31 - 1), "u": (0, 2**32 - 1)}
_FEW_ELEMENTS = 4096  # below this, argmax is several times quicker than max

# NumPy keeps its error state in a context variable. To enter `np.errstate` takes a microsecond.
_RAISING_ON_OVERFLOW = contextvars.Context()
_RAISING_ON_OVERFLOW.run(np.seterr, all="ignore", over="raise")


class Overflow(NamedTuple):
    """A leaf that holds a `value` which is out of the range of the dtype that JAX gives it."""

    name: str
    value: int | float
    leaf: Any

    def error(self) -> ValueError:
        wide = _dtype_of(self.leaf)
        narrow = _NARROWED[wide]
        if isinstance(self.value, int):
            least = int(np.iinfo(narrow).min)
            becomes: float = (self.value - least) % 2**32 + least
            cure = (
                "use floats, subtract an offset, renumber the values or split them into two "
                "32-bit halves"
            )
        else:
            becomes, cure = math.copysign(math.inf, self.value), "scale the values down"
        return ValueError(
            f"{self.name} holds the {wide} value {self.value}, which would become {becomes}: "
            f"JAX narrows {wide} to {narrow}. Call jax.config.update('jax_enable_x64', True) "
            f"first, or {cure}."
        )


def overflow_in(name: str, leaf: Any) -> Overflow | None:
    value = value_that_overflows(leaf)
    return None if value is None else Overflow(name, value, leaf)


def overflows_in(
    entries: Iterable[tuple[KeyPath, Any]], root: str | None = None
) -> dict[int, Overflow]:
    """By position among a tree's leaves with their paths. With no `root`, it is one of keywords."""
    found = {}
    for index, (path, leaf) in enumerate(entries):
        value = value_that_overflows(leaf)
        if value is not None:
            name = path[0].key + keystr(path[1:]) if root is None else root + keystr(path)
            found[index] = Overflow(name, value, leaf)
    return found


def refuse_overflows(root: str, tree: PyTree) -> None:
    """For a tree of which every leaf counts, as a state's does."""
    for overflow in overflows_in(jax.tree.leaves_with_path(tree), root).values():
        raise overflow.error()


def refuse_those_read(overflows: Mapping[int, Overflow], is_read: Sequence[bool]) -> None:
    for index, overflow in overflows.items():
        if is_read[index]:
            raise overflow.error()


def narrowed(leaf: Any) -> Any:
    """A stand-in of the same type for a leaf that overflows, which JAX takes without complaint."""
    if isinstance(leaf, jax.Array) or value_that_overflows(leaf) is None:
        return leaf
    if type(leaf) in (int, float):
        return 0 if type(leaf) is int else math.copysign(math.inf, leaf)
    with np.errstate(over="ignore"):
        return leaf.astype(_NARROWED[leaf.dtype])


def copy_narrowing(target: np.ndarray, place: Any, wide: np.ndarray) -> bool:
    """Sets `target[place] = wide`, and returns whether all values fit. It is for inner loops."""
    limits = _LIMITS.get(wide.dtype.kind)
    if limits is None:
        try:
            _RAISING_ON_OVERFLOW.copy().run(target.__setitem__, place, wide)
        except FloatingPointError:  # which NumPy raises once it has copied all
            return False
        return True
    target[place] = wide
    if not wide.size:
        return True
    if wide.size < _FEW_ELEMENTS:
        return bool(limits[0] <= wide.item(wide.argmin()) and wide.item(wide.argmax()) <= limits[1])
    return bool(limits[0] <= wide.min() and wide.max() <= limits[1])


def is_narrowed(dtype: object) -> bool:
    """Whether JAX now computes in 32 bits with arrays of this dtype, or of the one of this name."""
    return str(dtype) in _WIDE_NAMES and not getattr(jax.config, "jax_enable_x64", False)


def value_that_overflows(leaf: Any) -> int | float | None:
    """A value of `leaf` that is out of the range of the dtype that JAX gives it, or None.

    Rounding does not count, nor does a value that is infinite or NaN already.
    """
    if type(leaf) in _WIDE_NUMBERS and -(2**31) <= leaf < 2**31:  # hooks feed these at every step
        return None
    dtype = _dtype_of(leaf)
    if dtype not in _NARROWED or getattr(jax.config, "jax_enable_x64", False):
        return None
    for values in _real_parts(leaf):
        if values.size and (value := _out_of_range(values, _NARROWED[dtype])) is not None:
            return value
    return None


def _dtype_of(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return None if isinstance(leaf, jax.core.Tracer) else leaf.dtype
    return np.dtype(type(leaf)) if type(leaf) in (int, float) else None


def _real_parts(leaf: Any) -> Iterable[np.ndarray]:
    # A device holds 64 bits if the array was made, or restored, while jax_enable_x64 was on.
    parts = [x.data for x in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
    for values in map(np.asarray, parts):
        yield from (values.real, values.imag) if values.dtype.kind == "c" else (values,)


def _out_of_range(values: np.ndarray, narrow: np.dtype) -> int | float | None:
    least, most = values.min(), values.max()
    if narrow.kind in "iu":
        limits = np.iinfo(narrow)
        return int(most) if most > limits.max else int(least) if least < limits.min else None
    if least > -_FLOAT32_OVERFLOW and most < _FLOAT32_OVERFLOW:
        return None
    large = values[np.isfinite(values) & (np.abs(values) >= _FLOAT32_OVERFLOW)]
    return float(large[0]) if large.size else None
