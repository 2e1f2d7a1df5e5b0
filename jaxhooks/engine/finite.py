"""Finds the leaves of a state that are not finite."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp


@jax.jit  # a leaf at a time: one program over a thousand leaves takes seconds to compile
def _is_finite(leaf: jax.Array) -> jax.Array:
    return jnp.isfinite(leaf).all()


def may_deadlock(sharding: Any) -> bool:
    """Several CPU devices do, when dozens of programs that communicate are queued at once."""
    devices = sharding.device_set
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)


class FiniteCheck:
    """Starts on the devices at once. Only `spoiled` waits."""

    def __init__(self, leaves: Sequence[jax.Array], unwatched: Collection[int] = ()) -> None:
        self._flags = {}
        for index, leaf in enumerate(leaves):
            if index not in unwatched and jnp.issubdtype(leaf.dtype, jnp.inexact):
                self._flags[index] = _is_finite(leaf)
                if not leaf.is_fully_replicated and may_deadlock(leaf.sharding):
                    self._flags[index].block_until_ready()

    def spoiled(self) -> list[int]:
        """The positions of the leaves that hold a NaN or an infinity."""
        return [index for index, finite in jax.device_get(self._flags).items() if not finite]
