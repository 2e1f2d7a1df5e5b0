"""The ways in which steps become a program, and the choice among them.

They round differently, so the choice depends on the step and the platform, and never on a clock.

The limits of a small step estimate what takes a device about 0.2 ms. No masked step fits a CUDA
graph on ROCm, or if `XLA_FLAGS` takes CONDITIONAL out of `xla_gpu_enable_command_buffer`. For the
masked count, `xla_gpu_graph_min_graph_size` is 1 unless the user sets it.
"""

import abc
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from jaxhooks.data.layouts import Layout
from jaxhooks.devices.cuda_graphs import can_branch_in_a_graph
from jaxhooks.devices.transfers import fetched, shares_host_memory, stored_like
from jaxhooks.jaxprs.cost import bytes_written, product_flops
from jaxhooks.jaxprs.primitives import HOST_CALLS
from jaxhooks.programs.metrics import SKIPPED, Metrics, Tabling
from jaxhooks.programs.reuse import CompilerOptions
from jaxhooks.programs.tracing import COUNTER, TracedStep, next_counter
from jaxhooks.trees import Leaves, PyTree, total_bytes

Fuse = bool | Literal["auto"]
T = TypeVar("T")

_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set_row = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
_TINY = {"flops": 4e6, "bytes accessed": 1e6}  # below these, a dispatch costs more than its work

# Each is about 0.2 ms of a recent accelerator's time. A longer step hides its own dispatch.
_SMALL_FLOPS = 1e10
_SMALL_BYTES = 512 << 20

_LARGE_ARRAY_BYTES = 32 << 10  # to copy more takes longer than to pass an array from the host
_FEWEST_LOOPED = 64  # short runs need no long tables of metrics, but a replay takes more at a time
_MASKED_STEPS = 32  # a dispatch is then a small share, and so are the turns that a pause wastes

# For a GPU, XLA turns these into loops or calls of libraries, which it keeps out of CUDA graphs.
_OUTSIDE_CUDA_GRAPHS = {
    *("while", "scan", "random_gamma", "igamma", "igammac", "igamma_grad_a"),
    *("regularized_incomplete_beta", "conv_general_dilated", "fft", "sort"),
    *("ffi_call", "pallas_call", "custom_partitioning", "geqrf", "geqp3"),
    *HOST_CALLS,
    *(value.name for value in vars(lax.linalg).values() if isinstance(value, Primitive)),
}


@dataclass(frozen=True)
class Guards:
    """The metrics in the hooks' `halt_on` and `skip_on`, and the leaves that may be infinite."""

    halt_on: tuple[str, ...] = ()
    skip_on: tuple[str, ...] = ()
    unwatched: frozenset[int] = frozenset()


class Carry(NamedTuple):
    """What passes from one dispatch to the next, donated. Unused parts are None."""

    state: Leaves
    counter: Array | None  # for the random key: see `StepSignature.counter`
    healthy: Array | None  # false from a halt on, so that runs already queued do nothing


class GuardedStep:
    """The traced step as a function from one `Carry` to the next, with its metrics."""

    def __init__(self, traced: TracedStep, guards: Guards, tables: Tabling) -> None:
        flag = {SKIPPED: jax.ShapeDtypeStruct((), jnp.bool_)} if guards.skip_on else {}
        self.tables = tables(traced.metrics | flag)
        self._traced, self._guards = traced, guards

    def __call__(
        self, carry: Carry, batch: Leaves, constants: Leaves, fed: PyTree
    ) -> tuple[Carry, Metrics]:
        guards = self._guards
        counter = None if carry.counter is None else next_counter(carry.counter)
        state, metrics = self._traced(carry.state, batch, constants, fed, counter)
        if self._traced.signature.mesh.explicit_axes:
            metrics = self.tables.gathered(metrics)
        if guards.skip_on:
            new, old = fetched(state), fetched(carry.state)
            watched = [leaf for i, leaf in enumerate(new) if i not in guards.unwatched]
            good = _all_finite([*watched, *(metrics[name] for name in guards.skip_on)])
            kept = (lax.select(good, *pair) for pair in zip(new, old, strict=True))
            state = list(map(stored_like, kept, state))
            metrics[SKIPPED] = ~good
        healthy = None
        if carry.healthy is not None:
            healthy = _all_finite([metrics[name] for name in guards.halt_on])
        return Carry(state, counter, healthy), metrics


def _all_finite(arrays: Sequence[Array]) -> Array:
    flags = [jnp.isfinite(a).all() for a in arrays if jnp.issubdtype(a.dtype, jnp.inexact)]
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)


@dataclass(frozen=True)
class Strategy(abc.ABC):
    """How a block's steps are shared among dispatches.

    Attributes:
        is_fused: several steps share a dispatch, which gets their feeds stacked.
        can_halt: the device stops by itself after a step whose `halt_on` metrics are not finite.
        most_steps: how many a dispatch can take.
    """

    name: ClassVar[str]
    is_fused: ClassVar[bool]
    can_halt: ClassVar[bool]
    most_steps: int = sys.maxsize

    def compiler_options(self, platform: str) -> CompilerOptions:
        """What it needs of XLA, unless the job says otherwise."""
        return {}

    def takes_block(self, layout: Layout) -> bool:
        """Whether a dispatch gets a whole block. Otherwise it gets one batch, and no bounds."""
        return True

    @abc.abstractmethod
    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        """`(carry, block, constants, fed, *bounds) -> (carry, tables, exposed metrics)`."""

    @abc.abstractmethod
    def bounds(self, row: int, count: int) -> Sequence[tuple[int, ...]]:
        """The last arguments of each dispatch that `count` steps from `row` of a block take."""


class DynamicLoop(Strategy):
    """One loop whose bounds are arguments, so that no length of run compiles it again."""

    name = "dynamic loop"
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
            carry, _, tables = self._loop(going, advance, start, most_steps)
            return carry, tables, None

        return run_steps

    def bounds(self, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return ((row, count),)

    def _loop(self, going: Callable[[T], Array], advance: Callable[[T], T], start: T, _: int) -> T:
        return lax.while_loop(going, advance, start)


class MaskedCount(DynamicLoop):
    """A fixed number of turns, each of which takes a step only if one is left to take.

    A GPU's host waits for the device at each turn of a loop of unknown length. Here it only queues
    a CUDA graph for each turn, and the device decides whether to take the step.
    """

    name = "masked fixed count"

    def compiler_options(self, platform: str) -> CompilerOptions:
        # XLA makes no graph of fewer than five kernels, and the host would then pick the branch.
        return {"xla_gpu_graph_min_graph_size": 1} if platform == "gpu" else {}

    def _loop(
        self, going: Callable[[T], Array], advance: Callable[[T], T], start: T, turns: int
    ) -> T:
        def turn(loop: T, _: None) -> tuple[T, None]:
            # With the branches the other way round, XLA copies every leaf at every step.
            return lax.cond(~going(loop), lambda same: same, advance, loop), None

        return lax.scan(turn, start, length=turns)[0]


class SingleSteps(Strategy):
    """A dispatch a step. It cannot halt: under `cond` a convolution is as slow as in a loop."""

    name = "single steps"
    is_fused = can_halt = False

    def function(self, step: GuardedStep, most_steps: int) -> Callable[..., Any]:
        def run_step(
            carry: Carry, block: Leaves, constants: Leaves, fed: PyTree, row: Array | None = None
        ) -> tuple[Carry, Leaves, Metrics | None]:
            batch = block if row is None else [_row(leaf, row) for leaf in block]
            carry, metrics = step(carry, batch, constants, fed)
            return carry, step.tables.pack(metrics), step.tables.exposed(metrics)

        return run_step

    def bounds(self, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return [(each,) for each in range(row, row + count)]

    def takes_block(self, layout: Layout) -> bool:
        """To pick its row, a program copies it. A lone CPU device can read it where it lies."""
        is_large = layout.nbytes > _LARGE_ARRAY_BYTES * len(layout.specs)
        is_free = is_large and shares_host_memory(layout.specs[0].sharding.mesh)
        return layout.capacity > 1 and not is_free


class FixedCount(Strategy):
    """A scan over a whole block, for callers that dispatch only full ones."""

    name = "fixed count"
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

    def bounds(self, row: int, count: int) -> Sequence[tuple[int, ...]]:
        return ((),)


def choose_strategy(
    traced: TracedStep, fuse: Fuse = "auto", steps_per_run: int | None = None
) -> Strategy:
    if traced.layout.capacity == 1 or not (_repays_fusing(traced) if fuse == "auto" else fuse):
        return SingleSteps()
    if traced.signature.platform == "gpu" and _fits_a_cuda_graph(traced):
        return MaskedCount(min(_MASKED_STEPS, steps_per_run or _MASKED_STEPS))
    return DynamicLoop(max(steps_per_run, _FEWEST_LOOPED) if steps_per_run else sys.maxsize)


def _repays_fusing(traced: TracedStep) -> bool:
    signature = traced.signature
    if signature.platform == "cpu":
        return not _is_slow_in_a_loop(traced)
    if signature.platform == "gpu" and not _fits_a_cuda_graph(traced):
        return False
    # XLA takes casts and gathers of all that a loop leaves unchanged out of it, and keeps them all.
    # So the arguments count whole, however they are split, and none may be meant for host memory.
    jaxpr, devices = traced.jaxpr.jaxpr, signature.mesh.size
    arguments = [*signature.specs, *signature.constant_specs]
    return (
        not signature.has_offloaded
        and product_flops(jaxpr) / devices < _SMALL_FLOPS
        and total_bytes(arguments) + bytes_written(jaxpr) / devices < _SMALL_BYTES
    )


def _fits_a_cuda_graph(traced: TracedStep) -> bool:
    """Whether a graph can hold the step, and the branch that masks it. It holds one GPU."""
    mesh = traced.signature.mesh
    if mesh.size > 1 or traced.primitives & _OUTSIDE_CUDA_GRAPHS:
        return False
    return can_branch_in_a_graph(mesh.devices.flat[0])


def repays_fixed_count(traced: TracedStep, single: jax.stages.Compiled) -> bool:
    """Whether a step that was compiled by itself is so tiny that a second program is worth it."""
    costs = single.cost_analysis() or {}
    is_tiny = "bytes accessed" in costs and all(costs.get(k, 0) < _TINY[k] for k in _TINY)
    return is_tiny and traced.layout.is_local and not _is_slow_in_a_loop(traced)


def _is_slow_in_a_loop(traced: TracedStep) -> bool:
    return "conv_general_dilated" in traced.primitives
