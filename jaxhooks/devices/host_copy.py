"""Keeps an array's values in host memory, for a state that the devices cannot hold twice."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxhooks.devices.transfers import (
    is_offloaded,
    is_on_cpu,
    moving_data,
    send_to_host,
    to_devices,
    unguarded,
)
from jaxhooks.trees import Leaves, as_numbers, is_key, spec_of, with_weak_type


def kept_on_host(leaves: Leaves) -> Callable[[], Leaves]:
    """A function that makes `leaves` again, each time as new arrays."""
    send_to_host(leaf for leaf in leaves if not is_key(leaf))
    copies = list(map(HostCopy, leaves))
    return lambda: [copy.to_devices() for copy in copies]


def row_through_host(leaf: jax.Array, row: int) -> jax.Array:
    """Bound to no device, so that it can go to any. It compiles nothing, and meets no process."""
    with moving_data(), unguarded("device_to_host"):
        found = jax.device_put(np.array(np.asarray(as_numbers(leaf))[row]))
        if is_key(leaf):
            return cast(jax.Array, jax.random.wrap_key_data(found, impl=jax.random.key_impl(leaf)))
        return with_weak_type(found, jax.typeof(leaf).weak_type)


class HostCopy:
    """This process's parts of an array, each once however many devices have it."""

    def __init__(self, array: jax.Array) -> None:
        self._spec = spec_of(array, array.sharding)
        self._key = to_devices(array, self._spec, copy=True) if is_key(array) else None
        shards = [] if is_key(array) else array.addressable_shards
        # A view of memory that is the host's already would keep the array from being donated.
        read = np.array if is_on_cpu(array.sharding) or is_offloaded(array) else np.asarray
        with unguarded("device_to_host"):
            distinct = {repr(shard.index): shard.data for shard in shards}
            self._parts = {index: read(data) for index, data in distinct.items()}

    def to_devices(self) -> jax.Array:
        """A new array, which may be donated."""
        spec, array = self._spec, self._key
        if array is None:
            with unguarded("host_to_device"):
                array = jax.make_array_from_callback(
                    spec.shape, spec.sharding, lambda index: self._parts[repr(index)]
                )
        copy: jax.Array = to_devices(array, spec, copy=True)
        return copy
