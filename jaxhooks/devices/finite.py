"""Finds the leaves of a state that are not finite."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.devices.transfers import each_queued, fetched, unguarded

_SMALL_BYTES = 64 << 10  # the host looks through these as quickly as it could ask the devices to


@jax.jit  # a leaf at a time: one program over a thousand leaves takes seconds to compile
def _is_finite(leaf: jax.Array) -> jax.Array:
    return jnp.isfinite(*fetched([leaf])).all()


class FiniteCheck:
    """Starts at once. Only `spoiled` waits, and the leaves must not be donated before it."""

    def __init__(self, leaves: Sequence[jax.Array], unwatched: Collection[int] = ()) -> None:
        self._small, large = {}, {}
        with unguarded("device_to_host"):
            for index, leaf in enumerate(leaves):
                if index in unwatched or not jnp.issubdtype(leaf.dtype, jnp.inexact):
                    continue
                if leaf.nbytes <= _SMALL_BYTES and leaf.is_fully_replicated:
                    one = leaf if leaf.sharding.num_devices == 1 else leaf.addressable_data(0)
                    one.copy_to_host_async()
                    self._small[index] = one
                else:
                    large[index] = leaf
        self._flags = dict(zip(large, each_queued(_is_finite, large.values()), strict=True))

    def spoiled(self) -> list[int]:
        """The indices of the leaves that hold a NaN or an infinity."""
        finite = jax.device_get(self._flags)
        with unguarded("device_to_host"):  # after device_get, a CPU would not donate the leaf
            finite |= {i: np.isfinite(np.asarray(leaf)).all() for i, leaf in self._small.items()}
        return sorted(index for index in finite if not finite[index])
