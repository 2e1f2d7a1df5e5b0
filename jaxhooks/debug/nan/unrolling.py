"""Lays a step out on a tape.

Calls are inlined and loops unrolled, and only the branches that are taken are laid out.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import keystr

from jaxhooks.debug.nan.elements import can_be_nan, fetch
from jaxhooks.debug.nan.origin import NoOrigin
from jaxhooks.debug.nan.tape import Computed, Given, Operation, Tape, Value
from jaxhooks.debug.workarounds import own_lines_for_custom_vjps
from jaxhooks.devices.transfers import fetched, is_offloaded
from jaxhooks.jaxprs.control_flow import choose
from jaxhooks.jaxprs.cost import bytes_of_results, unrolled_size
from jaxhooks.jaxprs.interpreting import bind, interpret
from jaxhooks.jaxprs.primitives import CALLS
from jaxhooks.jaxprs.sites import Site
from jaxhooks.jaxprs.structure import bodies_of, manual_axes, scan_inputs, while_inputs
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.tracing import StepCall
from jaxhooks.refs import is_ref
from jaxhooks.trees import Skeleton, spec_of

# A loop that would make the tape longer than this stays one operation.
MOST_OPERATIONS = 200_000

_Fn = Callable[..., Sequence[Any]]


@dataclass(eq=False)
class _Cell:
    """A `jax.Ref`. Operations are laid out in order, so it stands for what was last written."""

    value: Value


@dataclass(frozen=True)
class _Shards:
    """The devices of a shard_map. A value in it is one array, with a leading axis over them."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, fn: _Fn, in_specs: Any, out_specs: Any) -> _Fn:
        options = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": set(self.axes)}
        return jax.jit(jax.shard_map(fn, mesh=self.mesh, check_vma=False, **options))


@dataclass(frozen=True)
class Unroller:
    tape: Tape
    site: Site | None = None  # of the equation being laid out
    shards: _Shards | None = None

    def jaxpr(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Appends the operations of a jaxpr, open or closed, and returns its outputs."""

        def equation(_: int, eqn: Any, inputs: list[Value]) -> list[Value]:
            return replace(self, site=Site(eqn, self.site))._equation(eqn, inputs)

        return interpret(jaxpr, inputs, equation, self._constant)

    def _equation(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in ("new_ref", "empty_ref", "freeze", "get", "swap"):
            return self._of_ref(eqn, inputs)
        if name in CALLS:
            return self.jaxpr(bodies_of(eqn)[0], inputs)
        if name == "cond" and (index := self._decision(inputs[0])) is not None:
            return self.jaxpr(eqn.params["branches"][index], inputs[1:])
        if name == "scan" and eqn.params["length"] and self._fits(eqn):
            return self._scan(eqn, inputs)
        if name == "while":
            return self._while(eqn, inputs)
        if name == "shard_map" and not self.shards:
            return self._shard_map(eqn, inputs)
        return self._whole(eqn, inputs)

    def _of_ref(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        """A whole value goes in and out of a ref without any operation."""
        name = eqn.primitive.name
        if name == "new_ref":
            return [_Cell(inputs[0])]
        if name == "empty_ref":
            aval = eqn.outvars[0].aval.inner_aval
            return [_Cell(self._constant(jnp.zeros(aval.shape, aval.dtype), aval))]
        if name != "freeze" and eqn.params["tree"].num_nodes > 1:  # it has an index
            return self._whole(eqn, inputs)
        old = inputs[0].value
        if name == "swap":
            inputs[0].value = inputs[1]
        return [old]

    def _whole(self, eqn: Any, inputs: Sequence[Any]) -> list[Value]:
        """One operation. It takes the values of its refs, and returns their new ones last."""
        name, count = eqn.primitive.name, len(eqn.outvars)
        refs = tuple(i for i, each in enumerate(inputs) if isinstance(each, _Cell))
        written = () if name == "get" else refs
        params = tuple(eqn.params.items())
        fn = _compiled(eqn.primitive, params, eqn.ctx, self.shards, refs, written)
        outputs = self._add(fn, list(map(_value_in, inputs)), name, count + len(written))
        for position, new in zip(written, outputs[count:], strict=True):
            inputs[position].value = new
        return outputs[:count]

    def _scan(self, eqn: Any, inputs: list[Any]) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        consts, carry, xs = scan_inputs(eqn, inputs)
        if any(isinstance(x, _Cell) for x in xs):
            return self._whole(eqn, inputs)
        rows: list[list[Value]] = [[] for _ in range(length)]
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            outputs = self.jaxpr(body, [*consts, *carry, *(self._row(x, i) for x in xs)])
            carry, rows[i] = outputs[: len(carry)], outputs[len(carry) :]
        stack = _stack(bool(self.shards))
        return carry + [self._add(stack, column)[0] for column in zip(*rows, strict=True)]

    def _row(self, value: Value, index: int) -> Value:
        axis = bool(self.shards)
        if isinstance(value, Computed) and value.operation.fn is _stack(axis):
            return value.operation.inputs[index]
        return self._add(_take(axis), [value, Given(np.int32(index))])[0]

    def _while(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        test_consts, body_consts, carry = while_inputs(eqn, inputs)
        while self._fits(eqn):
            (condition,) = self.jaxpr(eqn.params["cond_jaxpr"], test_consts + carry)
            goes_on = self._decision(condition)
            if goes_on == 0:
                return carry
            new = self.jaxpr(eqn.params["body_jaxpr"], body_consts + carry)
            if goes_on is None:
                pairs = zip(new, carry, strict=True)
                new = [self._add(_choose, [condition, *pair])[0] for pair in pairs]
            carry = new
        return self._whole(eqn, test_consts + body_consts + carry)

    def _shard_map(self, eqn: Any, inputs: list[Any]) -> list[Value]:
        params = eqn.params
        shards = _Shards(params["mesh"], manual_axes(eqn))
        entered: list[Any] = []
        for outer, spec in zip(inputs, params["in_specs"], strict=True):
            (value,) = self._add(_enter(shards, spec), [_value_in(outer)])
            entered.append(_Cell(value) if isinstance(outer, _Cell) else value)
        outputs = replace(self, shards=shards).jaxpr(params["jaxpr"], entered)
        for outer, inner, spec in zip(inputs, entered, params["in_specs"], strict=True):
            if isinstance(outer, _Cell):
                (outer.value,) = self._add(_leave(shards, spec), [inner.value])
        return [
            self._add(_leave(shards, spec), [value])[0]
            for value, spec in zip(outputs, params["out_specs"], strict=True)
        ]

    def _constant(self, array: Any, aval: Any) -> Any:
        if is_ref(array):
            return _Cell(self._constant(array[...], aval))
        array = array if isinstance(array, jax.Array) else np.asarray(array, aval.dtype)
        if self.shards:
            return self._add(_enter(self.shards, PartitionSpec()), [Given(array)])[0]
        return Given(array)

    def _decision(self, value: Value) -> int | None:
        """A branch's index or a loop's condition. None if it differs by shard or under vmap."""
        choices = np.unique(fetch(self.tape.read([value])[0]))
        return int(choices[0]) if len(choices) == 1 else None

    def _fits(self, eqn: Any) -> bool:
        return len(self.tape.operations) + unrolled_size(eqn) <= MOST_OPERATIONS

    def _add(
        self, fn: _Fn, inputs: Sequence[Value], name: str | None = None, count: int = 1
    ) -> list[Value]:
        assert self.site
        operation = Operation(
            number=len(self.tape.operations),
            name=name,
            fn=fn,
            inputs=inputs,
            site=self.site,
            per_shard=bool(self.shards),
            nbytes=bytes_of_results(self.site.eqn) * (self.shards.count if self.shards else 1),
        )
        self.tape.operations.append(operation)
        return [Computed(operation, position) for position in range(count)]


def lay_out(call: StepCall, tape: Tape) -> tuple[list[Given], dict[str, Value]]:
    """Lays the step out on `tape`. Returns its inputs, and its outputs by name."""
    skeleton, arrays = Skeleton.split((call.state, call.batch, call.keywords))
    # What lies in host memory stays there, and each operation fetches what it needs.
    specs = fetched(spec_of(x, x.sharding) if is_offloaded(x) else x for x in arrays)
    output_names: list[str] = []

    def flat_step(*arrays: Any) -> list[Any]:
        state, batch, keywords = skeleton.fill(arrays)
        state, metrics = call.fn(state, batch, **keywords)
        new, leaves = Skeleton.split(state)
        metrics = flatten_metrics(metrics)
        output_names.extend(new.names("state"))
        output_names.extend(f"the metric {name!r}" for name in metrics)
        return [*leaves, *metrics.values()]

    with own_lines_for_custom_vjps():
        jaxpr = jax.make_jaxpr(flat_step)(*specs)
    inputs = [
        Given(array if isinstance(array, jax.Array) else np.asarray(array, aval.dtype), _name(path))
        for array, aval, path in zip(arrays, jaxpr.in_avals, skeleton.traced_paths, strict=True)
    ]
    return inputs, dict(zip(output_names, Unroller(tape).jaxpr(jaxpr, inputs), strict=True))


def _value_in(each: Value | _Cell) -> Value:
    return each.value if isinstance(each, _Cell) else each


def _name(path: Any) -> str:
    if path[0].idx == 2:
        return f"{path[1].key}{keystr(path[2:])}"
    return ("state", "batch")[path[0].idx] + keystr(path[1:])


@functools.lru_cache(maxsize=4096)
def _compiled(
    primitive: Any,
    params: Any,
    context: Any,
    shards: _Shards | None,
    refs: tuple[int, ...],
    written: tuple[int, ...],
) -> _Fn:
    """The inputs at the positions `refs` are refs. Those at `written` are further results."""

    def apply(*arrays: Any) -> Sequence[Any]:
        if primitive.name == "io_callback":
            raise NoOrigin("it depends on an io_callback, which may not be called again")
        with context.manager:
            inputs: list[Any] = [jax.new_ref(x) if i in refs else x for i, x in enumerate(arrays)]
            results = bind(primitive, dict(params), inputs)
            return results + [inputs[position][...] for position in written]

    def apply_to_shard(*arrays: Any) -> Sequence[Any]:
        # Here no value is known to be the same on all shards, which these two insist on.
        if primitive.name == "pvary":
            return arrays
        if primitive.name == "psum_invariant":
            return [jax.lax.psum(array, dict(params)["axes"]) for array in arrays]
        return [result[None] for result in apply(*(array[0] for array in arrays))]

    return shards.map(apply_to_shard, shards.spec, shards.spec) if shards else jax.jit(apply)


@jax.jit
def _choose(goes_on: Any, new: Any, old: Any) -> Sequence[Any]:
    return [choose(goes_on, new, old)]


@functools.cache
def _stack(axis: int) -> _Fn:
    return jax.jit(lambda *rows: [jnp.stack(rows, int(axis))])


@functools.cache
def _take(axis: int) -> _Fn:
    return jax.jit(lambda x, i: [jax.lax.dynamic_index_in_dim(x, i, int(axis), keepdims=False)])


@functools.cache
def _enter(shards: _Shards, spec: PartitionSpec) -> _Fn:
    return shards.map(lambda x: [x[None]], spec, shards.spec)


@functools.cache
def _leave(shards: _Shards, spec: PartitionSpec) -> _Fn:
    copies = tuple(axis for axis in shards.axes if axis not in jax.tree.leaves(tuple(spec)))

    def leave(x: Any) -> Sequence[Any]:
        # The search changes single shards. Copies must stay equal, or processes would disagree.
        if copies and can_be_nan(x):
            x = jax.lax.psum(jnp.where(jax.lax.axis_index(copies) == 0, x, 0), copies)
        return [x[0]]

    return shards.map(leave, shards.spec, spec)
