"""Keeps programs that communicate from deadlocking CPU devices."""

from collections.abc import Callable, Iterable

import jax


def is_on_cpu(sharding: jax.sharding.Sharding) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)  # type: ignore[attr-defined]


def may_deadlock(sharding: jax.sharding.Sharding) -> bool:
    """Several CPU devices do, when dozens of programs that communicate are queued at once."""
    return sharding.num_devices > 1 and is_on_cpu(sharding)


def each_queued(
    reduce: Callable[[jax.Array], jax.Array], arrays: Iterable[jax.Array]
) -> list[jax.Array]:
    """`reduce` of each array, waited for only where that is needed."""
    results = []
    for array in arrays:
        results.append(reduce(array))
        if not array.is_fully_replicated and may_deadlock(array.sharding):
            results[-1].block_until_ready()
    return results
