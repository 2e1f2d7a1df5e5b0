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
    array = as_numbers(array)
    words = _words(jax.device_put(array, jax.memory.Space.Device))
    # Not a flat `arange`: a reshape would move the data between devices.
    position = jnp.uint32(0)
    for axis, length in enumerate(words.shape):
        index = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(length % 2**32) + index
    once = _mix(words ^ (position * np.uint32(0x9E3779B1)), 0x85EBCA6B)
    twice = _mix(once, 0xC2B2AE35)
    # On a CPU, two sums in one reduction are fused with the mixing. A lone sum would first write
    # out a copy of the array, and take ten times as long.
    zero, axes = np.uint32(0), range(words.ndim)
    sums = lax.reduce((once, twice), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
    return jnp.stack(sums)


def _mix(words: jax.Array, odd: int) -> jax.Array:
    product = words * np.uint32(odd)
    return product ^ (product >> 15)


def _words(array: jax.Array) -> jax.Array:
    """The bits of `array` as uint32, with a further axis for elements that need several."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)
