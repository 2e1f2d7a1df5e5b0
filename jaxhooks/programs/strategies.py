"""The ways in which steps become a program, and the choice among them.

They round differently, so the choice depends on the step and the platform, and never on a clock."""

import abc
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhooks.data.blocks import Layout
from jaxhooks.devices.transfers import is_on_cpu
from jaxhooks.programs.metrics import SKIPPED, Metrics, Tables
from jaxhooks.programs.tracing import COUNTER, TracedStep
from jaxhooks.trees import Leaves, PyTree

_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set_row = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
_TINY = {"flops": 4e6, "bytes accessed": 1e6}  # below these, a dispatch costs more than its work


@dataclass(frozen=True)
class Guards:
    """The metrics in the hooks' `halt_on` and `skip_on`, and the leaves that may be infinite."""

    halt_on: Sequence[str] = ()
    skip_on: Sequence[str] = ()
    unwatched: Collection[int] = ()


class Carry(NamedTuple):
    """What passes from one dispatch to the next, donated. Unused parts are None."""

    state: Leaves
    step: Array | None  # steps done, for the random key
    healthy: Array | None  # false from a halt on, so that runs already queued do nothing


class GuardedStep:
    """The traced step as a function from one `Carry` to the next, with its metrics."""

    def __init__(self, traced: TracedStep, guards: Guards, tables: type[Tables]) -> None:
        flag = {SKIPPED: jax.ShapeDtypeStruct((), jnp.bool_)} if guards.skip_on else {}
        self.tables = tables(traced.metrics | flag)
        self._traced, self._guards = traced, guards

    def __call__(
        self, carry: Carry, batch: Leaves, constants: Leaves, fed: PyTree
    ) -> tuple[Carry, Metrics]:
        guards = self._guards
        number = jnp.zeros((), COUNTER) if carry.step is None else carry.step + 1
        state, metrics = self._traced(carry.state, batch, constants, fed, number)
        if self._traced.signature.mesh.explicit_axes:
            metrics = self.tables.gathered(metrics)
        if guards.skip_on:
            watched = [leaf for i, leaf in enumerate(state) if i not in guards.unwatched]
            good = _all_finite([*watched, *(metrics[name] for name in guards.skip_on)])
            state = [lax.select(good, *pair) for pair in zip(state, carry.state, strict=True)]
            metrics[SKIPPED] = ~good
        healthy = None
        if carry.healthy is not None:
            healthy = _all_finite([metrics[name] for name in guards.halt_on])
        return Carry(state, None if carry.step is None else number, healthy), metrics


def _all_finite(arrays: Sequence[Array]) -> Array:
    flags = [jnp.isfinite(a).all() for a in arrays if jnp.issubdtype(a.dtype, jnp.inexact)]
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)


class Strategy(abc.ABC):
    """How a block's steps are shared among dispatches.

    Attributes:
        is_fused: several steps share a dispatch, which gets their feeds stacked.
        can_halt: the device stops by itself after a step whose `halt_on` metrics are not finite.
    """

    is_fused: ClassVar[bool]
    can_halt: ClassVar[bool]

    @abc.abstractmethod
    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        """`(carry, block, constants, fed, *bounds) -> (carry, tables, exposed metrics)`."""

    @abc.abstractmethod
    def bounds(self, layout: Layout, row: int, count: int) -> Sequence[tuple[int, ...]]:
        """The last arguments of each dispatch that `count` steps from `row` of a block take."""


class DynamicLoop(Strategy):
    """One loop whose bounds are arguments, so that no length of run compiles it again."""

    is_fused = can_halt = True

    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        def run_steps(
            carry: Carry, block: Leaves, constants: Leaves, fed: PyTree, first: Array, count: Array
        ) -> tuple[Carry, Leaves, None]:
            def going(loop: tuple[Carry, Array, Leaves]) -> Array:
                carry, done, _ = loop
                return done < count if carry.healthy is None else (done < count) & carry.healthy

            def advance(loop: tuple[Carry, Array, Leaves]) -> tuple[Carry, Array, Leaves]:
                carry, done, tables = loop
                batch = [_row(leaf, first + done) for leaf in block]
                fed_now = jax.tree.map(lambda leaf: _row(leaf, done), fed)
                carry, metrics = step(carry, batch, constants, fed_now)
                pairs = zip(tables, step.tables.pack(metrics), strict=True)
                return carry, done + 1, [_set_row(table, row, done) for table, row in pairs]

            start = carry, jnp.zeros((), COUNTER), step.tables.empty(most_steps)
            carry, _, tables = lax.while_loop(going, advance, start)
            return carry, tables, None

        return run_steps

    def bounds(self, layout: Layout, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return ((row, count),)


class SingleSteps(Strategy):
    """A dispatch a step. It cannot halt: under `cond` a convolution is as slow as in a loop."""

    is_fused = can_halt = False

    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        def run_step(
            carry: Carry, block: Leaves, constants: Leaves, fed: PyTree, row: Array | None = None
        ) -> tuple[Carry, Leaves, Metrics | None]:
            batch = block if row is None else [_row(leaf, row) for leaf in block]
            carry, metrics = step(carry, batch, constants, fed)
            return carry, step.tables.pack(metrics), step.tables.exposed(metrics)

        return run_step

    def bounds(self, layout: Layout, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return ((),) if layout.capacity == 1 else [(each,) for each in range(row, row + count)]


class FixedCount(Strategy):
    """A scan over a whole block, for callers that dispatch only full ones."""

    is_fused, can_halt = True, False

    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        def run_block(
            carry: Carry, block: Leaves, constants: Leaves, fed: PyTree
        ) -> tuple[Carry, Leaves, None]:
            def advance(carry: Carry, inputs: tuple[Leaves, PyTree]) -> tuple[Carry, Leaves]:
                carry, metrics = step(carry, inputs[0], constants, inputs[1])
                return carry, [row[0] for row in step.tables.pack(metrics)]

            return *lax.scan(advance, carry, (block, fed)), None

        return run_block

    def bounds(self, layout: Layout, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return ((),)


def choose_strategy(traced: TracedStep) -> Strategy:
    on_cpu = is_on_cpu(traced.signature.replicated)
    if traced.layout.capacity == 1 or (on_cpu and _is_slow_in_a_loop(traced)):
        return SingleSteps()
    return DynamicLoop()


def repays_fixed_count(traced: TracedStep, single: jax.stages.Compiled) -> bool:
    """Whether a step that was compiled by itself is so tiny that a second program is worth it."""
    costs = single.cost_analysis() or {}
    is_tiny = "bytes accessed" in costs and all(costs.get(k, 0) < _TINY[k] for k in _TINY)
    return is_tiny and traced.layout.is_local and not _is_slow_in_a_loop(traced)


def _is_slow_in_a_loop(traced: TracedStep) -> bool:
    return "conv_general_dilated" in traced.primitives
