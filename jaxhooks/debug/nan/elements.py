"""Finds, reads and replaces single elements of arrays, however they are sharded or deferred."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.debug.nan.deferred import Deferred, fused
from jaxhooks.devices.reductions import reduce_together

# Up to this size NumPy is done long before XLA would have compiled.
_HOST_ELEMENTS = 2**18
EVERY = 2**32 - 1  # an index beyond every element


class Kind(enum.IntEnum):
    NAN = 0
    POS_INF = 1
    NEG_INF = 2
    ZERO = 3
    OTHER = 4


NOT_FINITE = (Kind.NAN, Kind.POS_INF, Kind.NEG_INF)


def can_be_nan(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def fetch(x: Any) -> np.ndarray:
    """A small array on the host, also if other processes hold parts of it."""
    if isinstance(x, Deferred) or (isinstance(x, jax.Array) and not x.is_fully_addressable):
        x = _on_device(_itself)(x)
    return np.asarray(x)


def first_of_each_kind(x: Any) -> dict[Kind, int]:
    """The kinds that `x` holds, and the flat index of the first element of each."""
    if not can_be_nan(x) or not x.size:
        return {}
    firsts = _read(_firsts, x)
    return {kind: int(firsts[kind]) for kind in Kind if firsts[kind] != EVERY}


def element(x: Any, index: int) -> Any:
    """The element at a flat index."""
    return _read(_element, x, np.uint32(index))[0]


def kind_at(x: Any, index: int) -> Kind:
    return Kind(int(_kinds(np, element(x, index))))


def non_finite_rows(x: Any) -> tuple[int, ...]:
    """The indices on axis 0 that hold an element that is not finite."""
    return tuple(np.flatnonzero(_read(_rows, x)).tolist()) if x.ndim else ()


def with_ones(x: Any, limits: list[int], spared: int) -> Any:
    """`x` with 1 for each element of kind k from flat index `limits[k]` on, but for `spared`."""
    args = np.array(limits, np.uint32), np.uint32(spared)
    if not _is_for_host(x):
        return Deferred((x, *args), _with_ones_on_device, x.shape, x.dtype)
    replaced = _with_ones(np, np.asarray(x), *args)
    # The operation that gets it has been compiled for the sharding of `x`.
    return jax.device_put(replaced, x.sharding) if isinstance(x, jax.Array) else replaced


def _with_ones_on_device(x: Any, limits: Any, spared: Any) -> list[Any]:
    return [_with_ones(jnp, x, limits, spared)]


def _is_for_host(x: Any) -> bool:
    if isinstance(x, Deferred):
        return False
    return not isinstance(x, jax.Array) or (x.is_fully_addressable and x.size <= _HOST_ELEMENTS)


def _read(fn: Callable[..., Any], x: Any, *args: Any) -> Any:
    if _is_for_host(x):
        return fn(np, np.asarray(x), *args)
    return jax.device_get(_on_device(fn)(x, *args))


@functools.cache
def _on_device(fn: Callable[..., Any]) -> Any:
    return fused(functools.partial(fn, jnp), replicated=True)


# The rest is written for `xp`, which is NumPy or JAX's NumPy. JAX's arrays are neither reshaped nor
# indexed, since Explicit mesh axes refuse both.


def _itself(xp: Any, x: Any) -> Any:
    return x


def _kinds(xp: Any, x: Any) -> Any:
    infinite = xp.where(xp.real(x) < 0, int(Kind.NEG_INF), int(Kind.POS_INF))
    finite = xp.where(x == 0, int(Kind.ZERO), int(Kind.OTHER))
    return xp.where(xp.isnan(x), int(Kind.NAN), xp.where(xp.isinf(x), infinite, finite))


def _indices(xp: Any, x: Any) -> Any:
    return xp.arange(x.size, dtype=np.uint32).reshape(x.shape)


def _firsts(xp: Any, x: Any) -> Any:
    kinds, indices = _kinds(xp, x), _indices(xp, x)
    places = [xp.where(kinds == int(kind), indices, np.uint32(EVERY)) for kind in Kind]
    if xp is np:
        return [each.min() for each in places]
    return reduce_together([(each, EVERY, jnp.minimum) for each in places])


def _element(xp: Any, x: Any, index: Any) -> Any:
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    if xp is np:
        return [wide.flat[index]]
    is_it = _indices(xp, x) == index
    # The second reduction only keeps a CPU from storing the operand of the first.
    return reduce_together([(xp.where(is_it, wide, 0), 0, jnp.add), (is_it, 0, jnp.maximum)])


def _rows(xp: Any, x: Any) -> Any:
    return (~xp.isfinite(x)).any(axis=tuple(range(1, x.ndim)))


def _with_ones(xp: Any, x: Any, limits: Any, spared: Any) -> Any:
    kinds, indices = _kinds(xp, x), _indices(xp, x)
    kept = indices == spared
    for kind in map(int, Kind):
        kept = kept | ((kinds == kind) & (indices < limits[kind]))
    return xp.where(kept, x, xp.ones((), x.dtype))
