"""A checksum of an array's bits, computed where the array lies. It is part of format 1.

Each word is mixed with its position and the results are added modulo 2**32. Addition has no
order, so every sharding gives the same sum. The mix is one to one, so any change within a single
word changes the sum.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.jit
def checksum(array: jax.Array) -> jax.Array:
    """A uint32 for one array. One small program a shape compiles faster than one for a state."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    words = _words(jax.device_put(array, jax.memory.Space.Device))
    # Not a flat `arange`: a reshape would move the data between devices.
    position = jnp.uint32(0)
    for axis, length in enumerate(words.shape):
        index = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(length % 2**32) + index
    mixed = (words ^ (position * np.uint32(0x9E3779B1))) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)


def _words(array: jax.Array) -> jax.Array:
    """The bits of `array` as uint32, with a further axis for elements that need several."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)
