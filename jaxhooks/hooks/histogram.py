"""Histograms and norms of the state's arrays."""

import re
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jaxhooks.hooks.spread import spread_of, write_spreads
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.trees import slash_name


class HistogramHook(Hook):
    """Writes `histogram/<name>` and `norm/<name>` for floating-point leaves of the state.

    Both are computed on the devices, so a sharded state is never gathered.

    Args:
        leaves: a regular expression to search for in names such as `params/Dense_0/kernel`.
            The default takes every floating-point leaf, the optimizer's too.
    """

    needs_workdir = True

    def __init__(self, leaves: str = "", **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        wanted = f"leaves must be a regular expression, such as '^params/', but is {leaves!r}"
        if not isinstance(leaves, str):
            raise TypeError(f"{wanted}.")
        try:
            self._pattern = re.compile(leaves)
        except re.error as error:
            raise ValueError(f"{wanted}: {error}.") from None

    def begin(self, ctx: Context) -> None:
        names = list(_floating_leaves(ctx.state))
        if not any(map(self._pattern.search, names)):
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise ValueError(
                f"HistogramHook's leaves={self._pattern.pattern!r} matches no floating-point leaf "
                f"of the state. Those are: {listed or 'none'}."
            )

    def at_pause(self, ctx: Context) -> None:
        leaves = _floating_leaves(ctx.state)
        # Every process takes part in the reductions. Leaves of one shape share a compilation.
        spreads = {name: spread_of(leaves[name]) for name in leaves if self._pattern.search(name)}
        write_spreads(ctx.writer, ctx.step, spreads)


def _floating_leaves(state: Any) -> dict[str, jax.Array]:
    return {
        slash_name(path) or "state": leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
