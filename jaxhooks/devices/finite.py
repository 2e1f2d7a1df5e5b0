"""Finds the leaves of a state that are not finite."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks.devices.reductions import are_quicker_on_host
from jaxhooks.devices.transfers import each_queued, fetched, one_replica, unguarded


@jax.jit  # a leaf at a time: one program over a thousand leaves takes seconds to compile
def _is_finite(leaf: jax.Array) -> jax.Array:
    return jnp.isfinite(*fetched([leaf])).all()


def _finite_rows(leaf: Any) -> Any:
    return leaf.__array_namespace__().isfinite(leaf).all(axis=tuple(range(1, leaf.ndim)))


def _finite_rows_everywhere(leaf: jax.Array) -> jax.Array:
    assert isinstance(leaf.sharding, NamedSharding)
    everywhere = NamedSharding(leaf.sharding.mesh, PartitionSpec())
    return jax.jit(_finite_rows, out_shardings=everywhere)(leaf)  # type: ignore[no-any-return]


class FiniteCheck:
    """Starts at once. Only its methods wait, and the leaves must not be donated before them.

    With `rows`, only those of each leaf count.
    """

    def __init__(
        self,
        leaves: Sequence[jax.Array],
        unwatched: Collection[int] = (),
        rows: Collection[int] | None = None,
    ) -> None:
        self._rows, self._small, large = rows, {}, {}
        are_small = are_quicker_on_host(leaves)
        with unguarded("device_to_host"):
            for index, leaf in enumerate(leaves):
                if index in unwatched or not jnp.issubdtype(leaf.dtype, jnp.inexact):
                    continue
                if are_small[index] and leaf.is_fully_replicated:
                    self._small[index] = one_replica(leaf)
                    self._small[index].copy_to_host_async()
                else:
                    large[index] = leaf
        reduce = _is_finite if rows is None else _finite_rows_everywhere
        self._flags = dict(zip(large, each_queued(reduce, large.values()), strict=True))

    def non_finite(self) -> list[int]:
        """The indices of the leaves that hold a NaN or an infinity."""
        rows = ... if self._rows is None else [*self._rows]
        return [index for index, finite in self._finite() if not finite[rows].all()]

    def non_finite_rows(self) -> dict[int, list[int]]:
        """The same for each row that has any."""
        found: dict[int, list[int]] = {}
        for index, finite in self._finite():
            for row in np.intersect1d(np.flatnonzero(~finite), [*(self._rows or ())]).tolist():
                found.setdefault(row, []).append(index)
        return found

    def _finite(self) -> list[tuple[int, Any]]:
        finite = jax.device_get(self._flags)
        with unguarded("device_to_host"):  # after device_get, a CPU would not donate the leaf
            for index, leaf in self._small.items():
                host = np.asarray(leaf)
                finite[index] = (
                    np.isfinite(host).all() if self._rows is None else _finite_rows(host)
                )
        return sorted(finite.items())
