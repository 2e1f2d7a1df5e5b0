"""A step's programs: what each is before it is compiled, what it is fed, and their cache."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.tree_util import keystr, tree_flatten, tree_unflatten

from jaxhooks.data.blocks import Block
from jaxhooks.data.layouts import BLOCK_BYTES, Layout, stacked
from jaxhooks.devices.transfers import as_argument, put
from jaxhooks.narrowing import (
    Overflow,
    narrowed,
    overflows_in,
    refuse_those_read,
    value_that_overflows,
)
from jaxhooks.programs.compile_cache import CompileCache
from jaxhooks.programs.metrics import Tabling
from jaxhooks.programs.reuse import Compilation, CompilerOptions, Stages, compile_once
from jaxhooks.programs.strategies import Carry, GuardedStep, Guards, Strategy
from jaxhooks.programs.tracing import COUNTER, TracedStep
from jaxhooks.trees import PyTree, describe, is_key, is_traced, spec_of, total_bytes

_NO_GUARDS = Guards()


class StepProgram:
    """A traced step under a strategy. It is built from shapes alone.

    Attributes:
        most_steps: how many steps one call of `Runner.dispatch` may start.
        halts: whether its `Carry` has a flag.
        takes_block: whether a dispatch gets a block and its bounds, or one batch.
        batch_specs, fed_specs: the batches and what hooks feed, as a dispatch takes them.
        options: for the compiler.
    """

    def __init__(
        self,
        traced: TracedStep,
        strategy: Strategy,
        tables: Tabling,
        guards: Guards = _NO_GUARDS,
        options: CompilerOptions | None = None,
    ) -> None:
        self.traced, self.strategy, self.guards = traced, strategy, guards
        self.layout, self._tabling = traced.layout, tables
        self._step = GuardedStep(traced, guards, tables)
        self.tables = self._step.tables
        step_bytes = self.tables.row_bytes + total_bytes(jax.tree.leaves(traced.fed))
        fitting = max(1, BLOCK_BYTES // max(step_bytes, 1))
        self.most_steps = min(self.layout.capacity, strategy.most_steps, fitting)
        self.options = {**strategy.compiler_options(traced.signature.platform), **(options or {})}
        self.halts = strategy.can_halt and bool(guards.halt_on)
        self.takes_block = strategy.takes_block(self.layout)
        self.batch_specs = self.layout.block_specs if self.takes_block else list(self.layout.specs)
        self.fed_specs = traced.fed
        if strategy.is_fused:
            self.fed_specs = jax.tree.map(lambda spec: stacked(spec, self.most_steps), traced.fed)

    def lower(self) -> jax.stages.Lowered:
        signature = self.traced.signature
        number = jax.ShapeDtypeStruct((), COUNTER, sharding=signature.replicated)
        flag = number.update(dtype=jnp.bool_) if self.halts else None
        carry: list[Any] = [list(signature.specs), signature.counter_spec, flag]
        carried = Carry(*jax.tree.map(lambda spec: spec.sharding, carry))
        shardings = carried, NamedSharding(signature.mesh, self.tables.spec), signature.replicated
        function = self.strategy.function(self._step, self.most_steps)
        run = jax.jit(function, donate_argnums=0, out_shardings=shardings)
        inputs = self.batch_specs, signature.constant_specs, self.fed_specs
        bounds = [number for _ in self.strategy.bounds(0, 1)[0] if self.takes_block]
        with jax.set_mesh(signature.mesh):
            return run.lower(Carry(*carry), *inputs, *bounds)

    def look_for(self, cache: CompileCache) -> Compilation:
        """For a job, whose processes agree on whether to compile it."""
        jaxpr, mesh = self.traced.jaxpr, self.traced.signature.mesh
        return Compilation(self.lower, jaxpr, self.form(), mesh, self.options, cache)

    def first_overflow(self, block: Block) -> tuple[int, Overflow] | None:
        """The earliest of the block's that the step reads. Later blocks do not note the others."""
        read = []
        for index, found in block.overflows.items():
            if self.traced.reads.batch[index]:
                read.append(found)
            else:
                block.layout.unread.add(index)
        return min(read, key=lambda found: found[0]) if read else None

    def refuse_overflows(self, block: Block) -> None:
        first = self.first_overflow(block)
        if first is not None:
            raise first[1].error()

    def form(self) -> Hashable:
        """All that `lower` depends on, beside the step's jaxpr."""
        signature = self.traced.signature
        fed, fed_structure = jax.tree.flatten(self.fed_specs)
        inputs = signature.specs, signature.constant_specs, self.batch_specs, fed
        steps = self.strategy, self.most_steps, self.guards
        outputs: tuple[Any, ...] = self._tabling, self.traced.trap, *self.traced.metrics
        return signature.mesh, *map(tuple, inputs), fed_structure, steps, outputs


class ProgramCache:
    """One step's programs, by the layout of their batches.

    Attributes:
        ready: those that can be dispatched.
        lowered, compiled: JAX's stages of each, as far as it has come.
        bounds: the numbers of rows and of steps that their dispatches have taken, on the devices.
    """

    def __init__(self) -> None:
        self.ready: dict[Layout, StepProgram] = {}
        self.lowered: dict[Layout, jax.stages.Lowered] = {}
        self.compiled: dict[Layout, jax.stages.Compiled] = {}
        self.bounds: dict[int, jax.Array] = {}

    def compile(self, program: StepProgram) -> None:
        traced = program.traced
        mesh = traced.signature.mesh
        stages = compile_once(program.lower, traced.jaxpr, program.form(), mesh, program.options)
        self.add(program, stages)

    def add(self, program: StepProgram, stages: Stages) -> None:
        self.lowered[program.layout] = stages.lowered
        self.compiled[program.layout] = stages.compiled
        self.ready[program.layout] = program


class Feeds:
    """The keywords that `feed(step)` gives each step."""

    def __init__(self, feed: Callable[[int], Mapping[str, PyTree]]) -> None:
        self._feed = feed
        self._accepted: dict[TracedStep, Any] = {}  # the form that has last passed the check

    def specs(self, step: int, sharding: Sharding) -> PyTree:
        """The form of that step's feed, which all later ones must have."""
        fed = jax.tree.map(narrowed, self._feed(step))
        for path, leaf in jax.tree.leaves_with_path(fed):
            if is_key(leaf) or not (is_traced(leaf) or isinstance(leaf, bool)):
                raise TypeError(
                    f"A hook feeds {keystr(path)} = {leaf!r}, but may feed only arrays and "
                    "numbers. Give the job a seed for random keys, and constants for anything else."
                )
        return jax.tree.map(lambda leaf: spec_of(leaf, sharding), fed)

    def of_step(self, traced: TracedStep, step: int) -> PyTree:
        specs, structure = tree_flatten(traced.fed)
        return tree_unflatten(structure, map(put, self._copied(traced, step, specs), specs))

    def of_dispatches(self, program: StepProgram, first: int, count: int) -> list[PyTree]:
        """For `count` steps, as each dispatch of `program` takes it."""
        specs, structure = tree_flatten(program.fed_specs)
        steps = range(first, first + count)
        if program.strategy.is_fused:
            columns = [np.zeros(spec.shape, spec.dtype) for spec in specs]
            for row, step in enumerate(steps):
                for column, leaf in zip(columns, self._leaves(program.traced, step)):  # noqa: B905
                    column[row] = leaf
            dispatches = [columns]
        else:
            dispatches = [self._copied(program.traced, step, specs) for step in steps]
        return [tree_unflatten(structure, map(as_argument, each, specs)) for each in dispatches]

    def _copied(
        self, traced: TracedStep, step: int, specs: list[jax.ShapeDtypeStruct]
    ) -> list[np.ndarray]:
        pairs = zip(self._leaves(traced, step), specs, strict=True)
        return [np.array(leaf, spec.dtype) for leaf, spec in pairs]

    def _leaves(self, traced: TracedStep, step: int) -> list[Any]:
        """A full check takes longer than a small step, so it is made only if anything is new."""
        fed = self._feed(step)
        leaves, structure = tree_flatten(fed)
        form = [structure]
        fits = True
        for leaf in leaves:
            form.append((leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf))
            fits = fits and value_that_overflows(leaf) is None
        if not fits or form != self._accepted.get(traced):
            leaves = _checked(fed, traced, step)
            self._accepted[traced] = form
        return leaves


def _checked(fed: PyTree, traced: TracedStep, step: int) -> list[Any]:
    """The leaves of that step's feed, with stand-ins for unread ones that overflow."""
    overflows = overflows_in(jax.tree.leaves_with_path(fed))
    if overflows:
        fed = jax.tree.map(narrowed, fed)
    found, wanted = _described(fed), _described(traced.fed)
    if found != wanted:
        raise TypeError(
            f"Hooks feed {found} for step {step}, but fed {wanted} before. "
            "Feed the same names, shapes and dtypes at every step."
        )
    if overflows:
        refuse_those_read(overflows, traced.reads.fed)
    return jax.tree.leaves(jax.tree.map(lambda leaf, _: leaf, fed, traced.fed))  # same structure


def _described(tree: PyTree) -> dict[str, str]:
    return {keystr(path): describe(spec_of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}
