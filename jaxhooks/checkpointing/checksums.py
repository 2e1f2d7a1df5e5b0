"""A checksum of an array's bits, which is part of format 1. A large array is summed where it lies.

Each word is mixed with its position and the results are added modulo 2**32. Addition has no
order, so every sharding gives the same sum. The mix is one to one, so any change within a single
word changes the sum.
"""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxhooks.devices.reductions import are_quicker_on_host, reduce_together
from jaxhooks.devices.transfers import each_queued, one_replica, send_to_host, unguarded
from jaxhooks.trees import as_numbers

Words = TypeVar("Words", jax.Array, np.ndarray)
Pending = jax.Array | np.ndarray  # the sums on the devices, or the values for the host to sum
_WORDS_AT_ONCE = 2**16  # on the host, so that the terms stay in the processor's cache


def start_checksums(arrays: Iterable[jax.Array], *, of_each_replica: bool = False) -> list[Pending]:
    """Queues the checksum of each array, or takes it to the host. `finish_checksums` reads them.

    With `of_each_replica`, each device of an array that is on several comes to its own sums.
    """
    arrays = list(arrays)
    small, large = {}, {}
    with jax.set_mesh(None), unguarded("device_to_host"):
        for index, is_small in enumerate(are_quicker_on_host(arrays)):
            array = arrays[index]
            is_compared = of_each_replica and array.sharding.num_devices > 1
            if is_small and array.is_fully_replicated and not is_compared:
                small[index] = one_replica(as_numbers(array))
            else:
                large[index] = array
        send_to_host(small.values())
        pending: dict[int, Pending] = {}
        pending.update(zip(large, queue_checksums(large.values()), strict=True))
        pending.update((index, np.asarray(array)) for index, array in small.items())
    return [pending[index] for index in range(len(arrays))]


def queue_checksums(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """As `start_checksums`, with all of them on the devices."""
    with jax.set_mesh(None):
        return each_queued(_checksum, arrays)


def finish_checksums(pending: list[Pending]) -> list[str]:
    sums = [_host_checksum(each) if isinstance(each, np.ndarray) else each for each in pending]
    return [f"{high:08x}{low:08x}" for high, low in jax.device_get(sums)]


def _host_checksum(array: np.ndarray) -> list[np.uint32]:
    bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
    flat = array.ravel().view(f"<u{min(array.itemsize, 4)}")
    sums = np.zeros(2, np.uint32)
    for start in range(0, flat.size, _WORDS_AT_ONCE):
        words = flat[start : start + _WORDS_AT_ONCE].astype(np.uint32, copy=False)
        if bits < 8 and array.dtype != bool:
            words &= 2**bits - 1
        position = np.arange(words.size, dtype=np.uint32) + np.uint32(start % 2**32)
        sums += np.array([each.sum(dtype=np.uint32) for each in _terms(words, position)])
    return list(sums)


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
        terms = _terms(words, position)
        once += terms[0]
        twice += terms[1]
    return jnp.stack(reduce_together([(once, 0, jnp.add), (twice, 0, jnp.add)]))


def _position(words: jax.Array, axes: range, outer: jax.Array) -> jax.Array:
    """Each word's flat index over `axes`, within its index `outer` over the axes before them."""
    # Not a flat `arange`: a reshape would move the data between devices.
    position = outer
    for axis in axes:
        index = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(words.shape[axis] % 2**32) + index
    return position


def _terms(words: Words, position: Words) -> tuple[Words, Words]:
    """What each word adds to the two sums."""
    mixed = _mix(words ^ (position * np.uint32(0x9E3779B1)), 0x85EBCA6B)
    return mixed, _mix(mixed, 0xC2B2AE35)


def _mix(words: Words, odd: int) -> Words:
    product = words * np.uint32(odd)
    mixed: Words = product ^ (product >> 15)
    return mixed


def _words(array: jax.Array) -> jax.Array:
    """The bits of `array` as uint32, with a further axis for elements that need several."""
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)
