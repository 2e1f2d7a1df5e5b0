"""The compiled program that takes steps: many in one loop, or one a dispatch."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxhooks.data.layout import BLOCK_BYTES, Layout, stacked
from jaxhooks.programs.metrics import RowLayout
from jaxhooks.programs.signature import StepCall
from jaxhooks.programs.tracing import COUNTER, StepSignature, TracedStep

SKIPPED = "jaxhooks/skipped"  # travels with the metrics

_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set_row = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


class Carry(NamedTuple):
    """What passes from one dispatch to the next, donated. Unused parts are None."""

    state: list[Any]
    step: Any  # steps done, for the random key
    healthy: Any  # false from a halt on, so that runs already queued do nothing


class Program:
    """The step, for one layout of batch. It is built from shapes alone.

    Attributes:
        metrics: the shape and dtype of each metric, by name.
        fused: whether many steps share a dispatch.
        lowered, compiled: JAX's stages. They exist once every hook's `on_compile` has returned.
    """

    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled

    def __init__(self, step: StepSignature, layout: Layout, fed: Mapping[str, Any]) -> None:
        self.layout = layout
        self.fed = fed
        self._step = step
        self.traced = TracedStep(step, layout, fed)
        self.metrics = self.traced.metrics
        # Decided by the program and the platform, never by a clock: the two ways round differently.
        on_cpu = step.mesh.devices.flat[0].platform == "cpu"
        slow_in_a_loop = on_cpu and "conv_general_dilated" in self.traced.primitives
        self.fused = layout.capacity > 1 and not slow_in_a_loop

    @property
    def call(self) -> StepCall:
        """The step, with a `ShapeDtypeStruct` in the place of each array."""
        step = self._step
        key = None
        if step.seed is not None:
            key = jax.eval_shape(step.key, 0).update(sharding=step.replicated)
        batch = self.layout.treedef.unflatten(self.layout.specs)
        return step.call(0, step.specs, batch, step.constants.specs, self.fed, key)

    def compile(
        self,
        *,
        halt_on: Sequence[str] = (),
        skip_on: Sequence[str] = (),
        unwatched: Collection[int] = (),
        expose_metrics: bool = False,
    ) -> None:
        """`unwatched` leaves may be infinite in a step that is not skipped.

        `expose_metrics` has a single step return its metrics by name too.
        """
        self.halt_on, self._skip_on = halt_on, skip_on
        self._unwatched, self._expose_metrics = unwatched, expose_metrics
        flag = {SKIPPED: jax.ShapeDtypeStruct((), jnp.bool_)} if skip_on else {}
        self.rows = RowLayout(self.metrics | flag)
        fed_bytes = sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(self.fed))
        fitting = BLOCK_BYTES // max(self.rows.row_bytes + fed_bytes, 1)
        self.most_steps = max(1, min(self.layout.capacity, fitting))

        step, replicated = self._step, self._step.replicated
        counter = jax.ShapeDtypeStruct((), COUNTER, sharding=replicated)
        self.counts_steps, self.halts = step.seed is not None, self.fused and bool(halt_on)
        carry = Carry(
            list(step.specs),
            counter if self.counts_steps else None,
            counter.update(dtype=jnp.bool_) if self.halts else None,
        )
        self.fed_specs = self.fed
        if self.fused:
            self.fed_specs = jax.tree.map(lambda spec: stacked(spec, self.most_steps), self.fed)
        bounds = [counter] * (2 if self.fused else int(self.layout.capacity > 1))
        run = jax.jit(
            self.run_steps if self.fused else self.run_step,
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda spec: spec.sharding, carry), replicated, replicated),
        )
        with jax.set_mesh(step.mesh):
            self.lowered = run.lower(
                carry, self.layout.block_specs, step.constants.specs, self.fed_specs, *bounds
            )
            self.compiled = self.lowered.compile()

    def run_steps(
        self, carry: Carry, block: Any, constants: Any, fed: Any, first: Any, count: Any
    ) -> Any:
        """`count` steps from row `first` of the block. Any bounds use the same compiled loop."""

        def going(loop: Any) -> Any:
            carry, done, _ = loop
            return (done < count) & carry.healthy if self.halts else done < count

        def advance(loop: Any) -> Any:
            carry, done, tables = loop
            batch = [_row(leaf, first + done) for leaf in block]
            fed_now = jax.tree.map(lambda leaf: _row(leaf, done), fed)
            carry, metrics = self._take_step(carry, batch, constants, fed_now)
            rows = self.rows.pack(metrics)
            return (
                carry,
                done + 1,
                [_set_row(t, r, done) for t, r in zip(tables, rows, strict=True)],
            )

        start = carry, jnp.zeros((), COUNTER), self.rows.empty(self.most_steps)
        carry, _, tables = lax.while_loop(going, advance, start)
        return carry, tables, None

    def run_step(self, carry: Carry, block: Any, constants: Any, fed: Any, row: Any = None) -> Any:
        """One step. It cannot halt: under `cond` a convolution is as slow as in a loop."""
        batch = block if row is None else [_row(leaf, row) for leaf in block]
        carry, metrics = self._take_step(carry, batch, constants, fed)
        exposed = {name: metrics[name] for name in self.metrics} if self._expose_metrics else None
        return carry, self.rows.pack(metrics), exposed

    def _take_step(self, carry: Carry, batch: Any, constants: Any, fed: Any) -> tuple[Carry, Any]:
        number = carry.step + 1 if self.counts_steps else jnp.zeros((), COUNTER)
        state, metrics = self.traced(carry.state, batch, constants, fed, number)
        if self._skip_on:
            watched = [leaf for i, leaf in enumerate(state) if i not in self._unwatched]
            good = _all_finite([*watched, *(metrics[name] for name in self._skip_on)])
            state = [
                lax.select(good, new, old) for new, old in zip(state, carry.state, strict=True)
            ]
            metrics[SKIPPED] = ~good
        healthy = _all_finite([metrics[name] for name in self.halt_on]) if self.halts else None
        return Carry(state, number if self.counts_steps else None, healthy), metrics


def _all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    flags = [jnp.isfinite(a).all() for a in arrays if jnp.issubdtype(a.dtype, jnp.inexact)]
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)
