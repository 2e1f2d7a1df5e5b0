"""A jaxpr as one graph of values and operations, which can be searched in both directions.

Calls are inlined. The body of a loop, a cond or a shard_map appears once, and these operations,
which JAX does not have, stand at its edges:

| Name | Operands | Result |
|---|---|---|
| `carry` | A loop's first carry, and what its body returns | The carry within the body |
| `item`, `items` | What a scan goes over; what its body returns | One item; all, stacked |
| `branches` | What chooses, and each branch's result or a while loop's carry | The one chosen |
| `shard`, `shards` | A shard_map's operand; what its body returns | One device's part; the whole |

A function of `jax.random` is one operation named `draw`, and `jax.nn.one_hot` one named `one_hot`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.interpreting import interpret
from jaxhooks.jaxprs.primitives import CALLS, DRAWS, REF_WRITES
from jaxhooks.jaxprs.sites import Site
from jaxhooks.jaxprs.structure import Place, bodies_of, primitives_in, scan_inputs, while_inputs

T = TypeVar("T")

_NO_PARAMS: Mapping[str, Any] = {}


@dataclass(eq=False, slots=True)
class Value:
    """An input of the program, a constant, or a result of `node`."""

    aval: Any
    node: "Node | None" = None
    constant: Any = None
    users: list["Node"] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def is_float(self) -> bool:
        return _is_of_kind(self.dtype, jnp.inexact)

    @property
    def is_integer(self) -> bool:
        return _is_of_kind(self.dtype, jnp.integer)

    @property
    def is_key(self) -> bool:
        return _is_of_kind(self.dtype, jax.dtypes.prng_key)

    @property
    def number(self) -> Any:
        """The value, if it is a scalar that is written in the program."""
        if self.constant is None or self.shape or self.is_key:
            return None
        return np.asarray(self.constant).item()

    def is_made_by(self, *names: str) -> bool:
        return self.node is not None and self.node.name in names


@dataclass(eq=False, slots=True)
class Region:
    """One body of a loop, a cond or a shard_map.

    Attributes:
        carries, items: those values within a loop's body.
    """

    site: Site
    carries: list[Value] = field(default_factory=list)
    items: list[Value] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.site.eqn.primitive.name


class Context(NamedTuple):
    """What surrounds an operation.

    Attributes:
        derivatives: how many derivatives are taken of it.
        is_backward: it belongs to a backward pass, if only as what that computes again.
    """

    site: Site | None = None
    regions: tuple[Region, ...] = ()
    derivatives: int = 0
    is_backward: bool = False


@dataclass(eq=False, slots=True)
class Node:
    """An operation. One at the edge of a body has the site and the place of the body's equation."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    site: Site
    place: Place
    context: Context
    order: int

    @property
    def is_backward(self) -> bool:
        return self.context.is_backward

    @property
    def is_forward(self) -> bool:
        """Whether it is a part of a function that is differentiated."""
        return self.context.derivatives > 0 and not self.context.is_backward


class Graph:
    """The data flow of a closed jaxpr.

    Attributes:
        nodes: in the order of the program. Only a `carry` reads a later result.
        loops: the bodies of all scans and while loops.
        unfollowed: the writes to a ref within a loop, which the graph does not carry round.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.nodes: list[Node] = []
        self.loops: list[Region] = []
        self.unfollowed: list[Node] = []
        self._contents: dict[Value, Value] = {}  # of each ref, at this point of the program
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.outputs = self._enter(jaxpr, self.inputs, (), Context())
        self._by_name: dict[str, list[Node]] = {}
        for node in self.nodes:
            self._by_name.setdefault(node.name, []).append(node)

    def named(self, *names: str) -> list[Node]:
        """The operations with any of those names, in order."""
        return in_order(node for name in names for node in self._by_name.get(name, ()))

    def spread(self, known: dict[Value, T], rule: Callable[[Node], Iterable[T]]) -> dict[Value, T]:
        """Adds to `known` what `rule` says of each node's results, unless that is empty.

        The rule reads `known`. A loop's body is gone through until its carries stop changing, so
        what the rule says must only ever grow.
        """
        carries = self.named("carry")
        start = 0
        while True:
            for node in self.nodes[start:]:
                for output, fact in zip(node.outputs, rule(node), strict=False):
                    if fact:
                        known[output] = fact
            outdated = (
                carry
                for carry in carries
                for fact in rule(carry)
                if fact and fact != known.get(carry.outputs[0])
            )
            first = next(outdated, None)
            if first is None:
                return known
            start = first.order

    def close(self) -> None:
        """Cuts its cycles, which would set off a full garbage collection before they are freed."""
        for node in self.nodes:
            for value in node.inputs:
                value.users.clear()
            node.inputs.clear()
            node.outputs.clear()
        for loop in self.loops:
            loop.carries.clear()
            loop.items.clear()

    def _enter(
        self, jaxpr: Any, inputs: Sequence[Value], place: Place, outer: Context
    ) -> list[Value]:
        contexts: dict[Any, Context] = {}

        def equation(index: int, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
            scopes = eqn.source_info.name_stack
            if scopes not in contexts:
                text = str(scopes)
                contexts[scopes] = outer._replace(
                    derivatives=outer.derivatives + text.count("jvp("),
                    is_backward=outer.is_backward or "transpose(" in text,
                )
            site = Site(eqn, outer.site)
            return self._equation(_At(site, (*place, index), contexts[scopes]), operands)

        return interpret(jaxpr, inputs, equation, lambda array, aval: Value(aval, None, array))

    def _equation(self, at: "_At", operands: list[Value]) -> list[Value]:
        eqn = at.site.eqn
        name = eqn.primitive.name
        if name in CALLS:
            name = _known_function(eqn, operands) or name
        elif name in DRAWS:
            name = "draw"
        if name in CALLS:
            return self._body(at, 0, operands, None)
        if name in ("scan", "while", "cond", "shard_map"):
            enter = getattr(self, f"_{name}")
            return enter(at, operands)  # type: ignore[no-any-return]
        avals = [var.aval for var in eqn.outvars]
        if name == "new_ref" or (self._contents and not self._contents.keys().isdisjoint(operands)):
            return self._on_refs(at, operands, avals)
        return self._add(name, at, operands, avals, eqn.params)

    def _add(
        self,
        name: str,
        at: "_At",
        inputs: list[Value],
        avals: Sequence[Any],
        params: Mapping[str, Any] = _NO_PARAMS,
    ) -> list[Value]:
        node = Node(name, params, inputs, [], at.site, at.place, at.context, len(self.nodes))
        node.outputs += [Value(aval, node) for aval in avals]
        for value in inputs:
            value.users.append(node)
        self.nodes.append(node)
        return node.outputs

    def _body(
        self, at: "_At", number: int, inputs: Sequence[Value], region: Region | None
    ) -> list[Value]:
        regions = (*at.context.regions, region) if region else at.context.regions
        inside = at.context._replace(site=at.site, regions=regions)
        return self._enter(bodies_of(at.site.eqn)[number], inputs, (*at.place, number), inside)

    def _scan(self, at: "_At", operands: list[Value]) -> list[Value]:
        eqn = at.site.eqn
        constants, first, scanned = scan_inputs(eqn, operands)
        loop = self._loop(at, first)
        item_avals = bodies_of(eqn)[0].in_avals[len(constants) + len(first) :]
        for value, aval in zip(scanned, item_avals, strict=True):
            loop.items += self._add("item", at, [value], [aval])
        results = self._body(at, 0, [*constants, *loop.carries, *loop.items], loop)
        _close(loop, results)
        stacked = zip(results[len(first) :], eqn.outvars[len(first) :], strict=True)
        return loop.carries + [self._add("items", at, [y], [var.aval])[0] for y, var in stacked]

    def _while(self, at: "_At", operands: list[Value]) -> list[Value]:
        of_test, of_body, first = while_inputs(at.site.eqn, operands)
        loop = self._loop(at, first)
        (goes_on,) = self._body(at, 0, [*of_test, *loop.carries], loop)
        _close(loop, self._body(at, 1, [*of_body, *loop.carries], loop))
        return [self._add("branches", at, [goes_on, x], [x.aval])[0] for x in loop.carries]

    def _loop(self, at: "_At", first: list[Value]) -> Region:
        loop = Region(at.site, [self._add("carry", at, [x], [x.aval])[0] for x in first])
        self.loops.append(loop)
        return loop

    def _cond(self, at: "_At", operands: list[Value]) -> list[Value]:
        index, *inputs = operands
        numbers = range(len(bodies_of(at.site.eqn)))
        branches = [self._body(at, number, inputs, Region(at.site)) for number in numbers]
        return [
            self._add("branches", at, [index, *results], [results[0].aval])[0]
            for results in zip(*branches, strict=True)
        ]

    def _shard_map(self, at: "_At", operands: list[Value]) -> list[Value]:
        eqn = at.site.eqn
        inputs = zip(operands, bodies_of(eqn)[0].invars, eqn.params["in_specs"], strict=True)
        parts = [
            x if x in self._contents else self._add("shard", at, [x], [var.aval], {"spec": spec})[0]
            for x, var, spec in inputs
        ]
        results = self._body(at, 0, parts, Region(at.site))
        return [
            self._add("shards", at, [x], [var.aval], {"spec": spec})[0]
            for x, var, spec in zip(results, eqn.outvars, eqn.params["out_specs"], strict=True)
        ]

    def _on_refs(self, at: "_At", operands: list[Value], avals: list[Any]) -> list[Value]:
        """A read gives what was last written."""
        eqn, contents = at.site.eqn, self._contents
        name = eqn.primitive.name
        if name == "new_ref":
            ref = Value(avals[0])
            contents[ref] = operands[0]
            return [ref]
        inputs = [contents.get(value, value) for value in operands]
        is_whole = "tree" not in eqn.params or eqn.params["tree"].num_nodes == 1
        kinds = {region.kind for region in at.context.regions}
        if name in ("get", "freeze"):
            return inputs[:1] if is_whole else self._add(name, at, inputs, avals, eqn.params)
        if name == "swap" and is_whole and not kinds:
            contents[operands[0]] = inputs[1]
            return inputs[:1]
        written = operands[:1] if name in REF_WRITES else [x for x in operands if x in contents]
        new = [contents[ref].aval for ref in written]
        results = self._add(name, at, inputs, avals + new, eqn.params)
        contents.update(zip(written, results[len(avals) :], strict=True))
        if kinds & {"scan", "while"}:
            self.unfollowed.append(self.nodes[-1])
        return results[: len(avals)]


class _At(NamedTuple):
    site: Site
    place: Place
    context: Context


def _close(loop: Region, results: list[Value]) -> None:
    for carry, result in zip(loop.carries, results, strict=False):
        assert carry.node is not None
        carry.node.inputs.append(result)
        result.users.append(carry.node)


def _known_function(eqn: JaxprEqn, operands: list[Value]) -> str | None:
    """JAX jits these under their own names, behind an underscore."""
    name = eqn.params.get("name", "")
    if name == "_one_hot" and len(operands) == len(eqn.outvars) == 1:
        return "one_hot"
    is_random = name == "_shuffle" or (name.startswith("_") and name[1:] in vars(jax.random))
    if is_random and any(value.is_key for value in operands):
        return None if set(DRAWS).isdisjoint(primitives_in(bodies_of(eqn)[0])) else "draw"
    return None


@functools.cache
def _is_of_kind(dtype: Any, kind: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, kind))


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.order)


def ancestors(values: Iterable[Value], through: Callable[[Node], bool] | None = None) -> set[Value]:
    """Those values and all that they are computed from, by operations that pass `through`."""
    found = set(values)
    pending = list(found)
    while pending:
        node = pending.pop().node
        if node is not None and (through is None or through(node)):
            for value in node.inputs:
                if value not in found:
                    found.add(value)
                    pending.append(value)
    return found


def descendants(values: Iterable[Value], through: Callable[[Node], bool]) -> set[Value]:
    """Those values and all that is computed from them, by operations that pass `through`."""
    found = set(values)
    pending = list(found)
    while pending:
        for node in pending.pop().users:
            if not found.issuperset(node.outputs) and through(node):
                pending += [value for value in node.outputs if value not in found]
                found.update(node.outputs)
    return found


def users_of(values: Iterable[Value]) -> list[Node]:
    return in_order({node for value in values for node in value.users})


def makers_of(values: Iterable[Value]) -> list[Node]:
    return in_order({value.node for value in values if value.node is not None})


def back_from(value: Value, names: Iterable[str]) -> Iterator[Value]:
    """The value, and then the first operand of its operation for as long as that is named."""
    yield value
    while value.node is not None and value.node.name in names:
        value = value.node.inputs[0]
        yield value


def origin(value: Value, names: Iterable[str]) -> Value:
    """What the value was before any operations of those names."""
    *_, first = back_from(value, names)
    return first
