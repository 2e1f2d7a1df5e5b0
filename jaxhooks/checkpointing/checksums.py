"""A checksum of an array's bits, computed where the array lies. It is part of format 1.

Each word is mixed with its position and the results are added modulo 2**32. Addition has no
order, so every sharding gives the same sum. The mix is one to one, so any change within a single
word changes the sum.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxhooks.devices.reductions import reduce_together
from jaxhooks.devices.transfers import each_queued
from jaxhooks.trees import as_numbers


def start_checksums(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Queues the checksum of each array on its devices. `finish_checksums` reads them."""
    with jax.set_mesh(None):
        return each_queued(_checksum, arrays)


def finish_checksums(pending: list[jax.Array]) -> list[str]:
    return [f"{high:08x}{low:08x}" for high, low in jax.device_get(pending)]


@jax.jit  # one small program a shape compiles far faster than one for a whole state
def _checksum(array: jax.Array) -> jax.Array:
    array = jax.device_put(as_numbers(array), jax.memory.Space.Device)
    # A complex number counts as its two parts, on a further axis. Stacking them would copy it.
    parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
    once = jnp.uint32(0)
    twice = once
    for number, part in enumerate(parts):
        words = _words(part)
        position = _position(words, range(array.ndim), jnp.uint32(0))
        position = position * np.uint32(len(parts)) + np.uint32(number)
        position = _position(words, range(array.ndim, words.ndim), position)
        mixed = _mix(words ^ (position * np.uint32(0x9E3779B1)), 0x85EBCA6B)
        once += mixed
        twice += _mix(mixed, 0xC2B2AE35)
    return jnp.stack(reduce_together([(once, 0, jnp.add), (twice, 0, jnp.add)]))


def _position(words: jax.Array, axes: range, outer: jax.Array) -> jax.Array:
    """Each word's flat index over `axes`, within its index `outer` over the axes before them."""
    # Not a flat `arange`: a reshape would move the data between devices.
    position = outer
    for axis in axes:
        index = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(words.shape[axis] % 2**32) + index
    return position


def _mix(words: jax.Array, odd: int) -> jax.Array:
    product = words * np.uint32(odd)
    return product ^ (product >> 15)


def _words(array: jax.Array) -> jax.Array:
    """The bits of `array` as uint32, with a further axis for elements that need several."""
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)
