"""A step's programs: what each is before it is compiled, what it is fed, and their cache."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import NamedSharding, Sharding
from jax.tree_util import keystr

from jaxhooks.data.blocks import BLOCK_BYTES, Layout, stacked
from jaxhooks.devices.transfers import put, unguarded
from jaxhooks.programs.metrics import Tables
from jaxhooks.programs.strategies import Carry, GuardedStep, Guards, Strategy
from jaxhooks.programs.tracing import COUNTER, TracedStep
from jaxhooks.trees import PyTree, as_numbers, describe, is_key, is_traced, spec_of, total_bytes

_NO_GUARDS = Guards()
_MOST_PROGRAMS = 16
_WITH_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}

_reusable: dict[Hashable, jax.stages.Compiled] = {}  # the most recently used last


class StepProgram:
    """A traced step under a strategy. It is built from shapes alone.

    Attributes:
        most_steps: how many steps one call of `Runner.dispatch` may start.
        counts_steps, halts: whether its `Carry` has a step, and a flag.
        fed_specs: what hooks feed, as a dispatch takes it.
    """

    def __init__(
        self,
        traced: TracedStep,
        strategy: Strategy,
        tables: type[Tables],
        guards: Guards = _NO_GUARDS,
    ) -> None:
        self.traced, self.strategy, self.guards = traced, strategy, guards
        self.layout = traced.layout
        self._step = GuardedStep(traced, guards, tables)
        self.tables = self._step.tables
        step_bytes = self.tables.row_bytes + total_bytes(jax.tree.leaves(traced.fed))
        self.most_steps = max(1, min(self.layout.capacity, BLOCK_BYTES // max(step_bytes, 1)))
        self.counts_steps = traced.signature.seed is not None
        self.halts = strategy.can_halt and bool(guards.halt_on)
        self.fed_specs = traced.fed
        if strategy.is_fused:
            self.fed_specs = jax.tree.map(lambda spec: stacked(spec, self.most_steps), traced.fed)

    def lower(self) -> jax.stages.Lowered:
        signature = self.traced.signature
        counter = jax.ShapeDtypeStruct((), COUNTER, sharding=signature.replicated)
        carry: list[Any] = [
            list(signature.specs),
            counter if self.counts_steps else None,
            counter.update(dtype=jnp.bool_) if self.halts else None,
        ]
        carried = Carry(*jax.tree.map(lambda spec: spec.sharding, carry))
        shardings = carried, NamedSharding(signature.mesh, self.tables.spec), signature.replicated
        function = self.strategy.function(self._step, self.most_steps)
        run = jax.jit(function, donate_argnums=0, out_shardings=shardings)
        inputs = self.layout.block_specs, signature.constant_specs, self.fed_specs
        bounds = [counter for _ in self.strategy.bounds(self.layout, 0, 1)[0]]
        with jax.set_mesh(signature.mesh):
            return run.lower(Carry(*carry), *inputs, *bounds)


class ProgramCache:
    """One step's programs, by the layout of their batches.

    Attributes:
        ready: those that can be dispatched.
        lowered, compiled: JAX's stages of each, as far as it has come.
    """

    def __init__(self) -> None:
        self.ready: dict[Layout, StepProgram] = {}
        self.lowered: dict[Layout, jax.stages.Lowered] = {}
        self.compiled: dict[Layout, jax.stages.Compiled] = {}

    def compile(self, program: StepProgram) -> None:
        layout = program.layout
        self.lowered[layout] = program.lower()
        self.compiled[layout] = self.lowered[layout].compile()
        self.ready[layout] = program

    def compile_or_reuse(self, program: StepProgram) -> None:
        """Spares a stateless step its compilation, if an earlier one computed the same.

        It is known by its jaxpr. The function's identity, on which `jax.jit` relies, would miss a
        change to a variable that it closes over.
        """
        layout, traced = program.layout, program.traced
        inputs = traced.signature.mesh, tuple(traced.signature.constant_specs), layout.specs
        form = tuple(traced.metrics), layout.capacity, type(program.strategy), type(program.tables)
        key: Any = _content(traced.jaxpr), inputs, form
        try:
            hash(key)
        except TypeError:  # a library's own primitive, with a parameter that cannot be hashed
            self.compile(program)
            return
        if (known := _reusable.pop(key, None)) is None:
            self.compile(program)
        else:
            self.compiled[layout], self.ready[layout] = known, program
        _reusable[key] = self.compiled[layout]
        while len(_reusable) > _MOST_PROGRAMS:
            _reusable.pop(next(iter(_reusable)), None)


def _content(part: Any) -> Hashable:
    """Equal for jaxprs that compute the same. Their text is slow to make, and leaves out values."""
    if isinstance(part, list | tuple):
        return tuple(map(_content, part))
    if not hasattr(part, "eqns"):  # a jaxpr, open or closed: newer JAX has one class for both
        return part  # type: ignore[no-any-return]
    jaxpr: Any = getattr(part, "jaxpr", part)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _digest(atom.val)
        if atom in numbers:
            return numbers[atom]
        numbers[atom] = len(numbers)
        return atom.aval  # type: ignore[no-any-return]

    content: list[Hashable] = [tuple(map(_digest, getattr(part, "consts", ())))]
    content.append(tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])))
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in _WITH_DERIVATIVES:  # their rules are new, and never run
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        content.append((equation.primitive, atoms, *params, *map(_content, params.values())))
    return *content, tuple(map(name, jaxpr.outvars))


def _digest(value: Any) -> bytes:
    with unguarded("device_to_host"):
        array = np.asarray(as_numbers(value))
    return hashlib.sha256(array.tobytes()).digest()


class Feeds:
    """The keywords that `feed(step)` gives each step."""

    def __init__(self, feed: Callable[[int], Mapping[str, PyTree]]) -> None:
        self._feed = feed

    def specs(self, step: int, sharding: Sharding) -> PyTree:
        """The form of that step's feed, which all later ones must have."""
        fed = self._feed(step)
        for path, leaf in jax.tree.leaves_with_path(fed):
            if is_key(leaf) or not (is_traced(leaf) or isinstance(leaf, bool)):
                raise TypeError(
                    f"A hook feeds {keystr(path)} = {leaf!r}, but may feed only arrays and "
                    "numbers. Give the job a seed for random keys, and constants for anything else."
                )
        return jax.tree.map(lambda leaf: spec_of(leaf, sharding), fed)

    def of_step(self, program: StepProgram, step: int) -> PyTree:
        return jax.tree.map(put, self._checked(program, step), program.traced.fed)

    def of_dispatches(self, program: StepProgram, first: int, count: int) -> list[PyTree]:
        """For `count` steps, as each dispatch of `program` takes it."""
        rows = [self._checked(program, step) for step in range(first, first + count)]
        if program.strategy.is_fused:
            rows += rows[-1:] * (program.most_steps - count)
            rows = [jax.tree.map(lambda *values: np.stack(values), *rows)]
        return [jax.tree.map(put, row, program.fed_specs) for row in rows]

    def _checked(self, program: StepProgram, step: int) -> PyTree:
        fed, specs = self._feed(step), program.traced.fed
        found, wanted = _described(fed), _described(specs)
        if found != wanted:
            raise TypeError(
                f"Hooks feed {found} for step {step}, but fed {wanted} before. "
                "Feed the same names, shapes and dtypes at every step."
            )
        return jax.tree.map(lambda leaf, spec: np.array(leaf, spec.dtype), fed, specs)


def _described(tree: PyTree) -> dict[str, str]:
    return {keystr(path): describe(spec_of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}
