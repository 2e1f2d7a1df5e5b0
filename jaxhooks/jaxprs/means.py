"""Finds what each result of a function is a mean over, so that batches can be weighted by that.

A masked loss ends in a division by a sum over the batch, such as its number of tokens. The mean of
several batches' losses is that of all their tokens only if each is weighted by its own number.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.dependence import (
    Addend,
    Count,
    Groups,
    Kind,
    Term,
    Value,
    addends_after,
    addends_of,
    as_total,
    combined,
    elements_of,
    groups_after,
    has_mask,
    is_masked,
    reduced,
    stacked,
    terms_of,
    terms_of_function,
    varying_among,
)
from jaxhooks.jaxprs.interpreting import call_again, can_call_again, interpret, rebind
from jaxhooks.jaxprs.primitives import CALLS, ELEMENTWISE, KEEP_ALL_VALUES, SAME_VALUES
from jaxhooks.jaxprs.structure import bodies_of, opened, scan_inputs
from jaxhooks.jaxprs.sums import Magnitude, magnitudes_after
from jaxhooks.trees import PyTree, is_key

T = TypeVar("T")

_KEEP_ONE_ROW = {
    *KEEP_ALL_VALUES,
    *SAME_VALUES,
    *ELEMENTWISE,
    "neg",
    "abs",
    "max",
    "min",
    "select_n",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COLLECTIVES = ("psum", "psum_invariant", "pvary")


@dataclass(frozen=True)
class Mean:
    """A result, as the sum of `terms`.

    Attributes:
        hides_count: it is some other function of a masked mean, such as its root, so that no
            weights give the value for several batches together. Or it is a masked mean that
            was taken inside a loop or a `shard_map`.
        addends: the scalars that it adds up, whatever they count.
    """

    terms: tuple[Term, ...]
    hides_count: bool
    addends: tuple[Addend, ...]
    magnitude: Magnitude

    @property
    def is_masked(self) -> bool:
        """Whether batches of one shape may count differently."""
        return self.hides_count or any(map(is_masked, self.terms))

    @property
    def is_all_masked(self) -> bool:
        """Whether no term is weighted by the batch's shape."""
        return all(map(is_masked, self.terms))


def with_means(
    fn: Callable[[list[Any], PyTree], tuple[dict[str, Any], T]],
    batch: Sequence[Any],
    row_dims: Sequence[int | None],
    parameters: PyTree = None,
) -> tuple[dict[str, Any], T, dict[str, Mean]]:
    """The results and the rest that `fn(batch, parameters)` returns, and each result as a `Mean`.

    `row_dims` has the dimension of the rows of each array of `batch`, or None if it has none.
    """
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(list(batch), parameters)
    rows = {(dim, x.shape[dim]) for x, dim in zip(batch, row_dims, strict=True) if dim is not None}
    inputs = [_of_batch(x, number) for number, x in enumerate(batch)]
    for number, leaf in enumerate(jax.tree.leaves(parameters)):
        inputs.append(Value(leaf, name=("parameter", number), has_gradient=True))
    outputs = _Follower(rows).run(jaxpr, *inputs)
    structure: Any = jax.tree.structure(shapes)
    results, rest = structure.unflatten([jnp.asarray(output.array) for output in outputs])
    values = structure.unflatten(outputs)[0]
    return results, rest, {name: _mean_of(value) for name, value in values.items()}


def _mean_of(result: "Value") -> Mean:
    shape = jnp.shape(result.array)
    terms = [replace(term, is_summed=jnp.shape(term.value) != shape) for term in terms_of(result)]
    if result.groups and result.groups.are_means:
        terms = [Term(result.array, result.groups.count)]
    return Mean(tuple(terms), result.hides_count, addends_of(result), result.magnitude)


def _of_batch(array: Any, number: int) -> Value:
    value = Value(array, kind=Kind.ROWS, name=("batch", number))
    return value if jnp.ndim(array) or is_key(array) else as_total(value)  # such as `tokens`


class _Follower:
    """Runs a jaxpr on `Value`s. `rows` has the dimension and the number of the batch's rows."""

    def __init__(self, rows: set[tuple[int, int]]) -> None:
        self._rows = rows
        self._names: dict[Hashable, int] = {}
        self._constants: list[Any] = []  # so that their ids stay theirs

    def run(self, jaxpr: Any, *inputs: Value) -> list[Value]:
        return interpret(jaxpr, inputs, self._equation, self._constant)

    def _constant(self, array: Any, aval: Any) -> Value:
        magnitude = Magnitude.of_constant(array)
        if not isinstance(array, jax.Array | jax.Ref) and aval.shape == () and _is_real(aval):
            number = float(np.asarray(array))
            return Value(array, name=("literal", repr(number)), literal=number, magnitude=magnitude)
        self._constants.append(array)
        kind = Kind.ROWS if is_key(aval) else Kind.FIXED  # a mask may be drawn at random
        return Value(array, kind=kind, name=("constant", id(array)), magnitude=magnitude)

    def _bind(self, eqn: JaxprEqn, arrays: list[Any]) -> list[Any]:
        return rebind(eqn, arrays)

    def _call(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        return call_again(eqn, functools.partial(self.run, *bodies_of(eqn)), inputs)

    def _primitive(self, eqn: JaxprEqn) -> str:
        is_reciprocal = eqn.primitive.name == "integer_pow" and eqn.params["y"] == -1
        return "reciprocal" if is_reciprocal else eqn.primitive.name

    def _equation(self, _: int, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        primitive = self._primitive(eqn)
        is_varying = bool(varying_among(inputs))
        may_reduce = is_varying and not self._keeps_rows(eqn, inputs)
        if may_reduce and can_call_again(eqn):
            return self._call(eqn, inputs)
        arrays = self._bind(eqn, [each.array for each in inputs])
        magnitudes = magnitudes_after(eqn, [each.magnitude for each in inputs])
        outputs = [
            replace(self._unknown(eqn, inputs, place, array), magnitude=magnitudes[place])
            for place, array in enumerate(arrays)
        ]
        if may_reduce and primitive in (*CALLS, "cond") and not eqn.effects:
            return self._from_bodies(eqn, inputs, outputs)
        if may_reduce and bodies_of(eqn):  # a loop that adds up a loss and its tokens in chunks
            outputs = [x if jnp.ndim(x.array) or is_key(x.array) else as_total(x) for x in outputs]
        if is_varying and primitive in ("scan", "shard_map"):
            return self._with_hidden_counts(eqn, inputs, outputs)
        if bodies_of(eqn) and may_reduce:
            return outputs
        if len(outputs) != 1 or not _is_real(eqn.outvars[0].aval) or not is_varying:
            return outputs
        return [self._result(eqn, inputs, outputs[0])]

    def _result(self, eqn: JaxprEqn, inputs: list[Value], unknown: Value) -> Value:
        """The result of an operation that has one, and no body."""
        primitive = self._primitive(eqn)
        if self._reduces_rows(eqn, inputs):
            return reduced(primitive, inputs, unknown)
        result = combined(primitive, inputs, unknown)
        if primitive in ("concatenate", "stack") and result.hides_count:
            rows = max((number for _, number in self._rows), default=1)
            return stacked(inputs, result, lambda arrays: self._bind(eqn, arrays)[0], rows)
        if not jnp.ndim(result.array):
            are_scalars = not any(jnp.ndim(each.array) for each in inputs)
            return replace(result, addends=addends_after(primitive, inputs) if are_scalars else ())
        if self._sums_by_group(eqn, inputs):
            return replace(result, groups=Groups(Count(result.array, result.name)))
        return replace(result, groups=groups_after(primitive, inputs, result))

    def _unknown(self, eqn: JaxprEqn, inputs: list[Value], place: int, array: Any) -> Value:
        """What holds for a result of any operation."""
        primitive, aval = eqn.primitive.name, eqn.outvars[place].aval
        is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
        kinds = {each.kind for each in inputs} - {Kind.FIXED}
        # A batch of one row may be squeezed to scalars.
        is_one_row = any(number == 1 for _, number in self._rows)
        is_squeezed = is_one_row and kinds == {Kind.ROWS} and primitive in _KEEP_ONE_ROW
        is_array = bool(getattr(aval, "shape", ()))
        has_rows = bool(kinds & {Kind.ROWS, Kind.SHARE}) and (is_array or is_squeezed)
        kind = Kind.ROWS if has_rows or is_key(aval) else Kind.OTHER if kinds else Kind.FIXED
        is_cut = primitive == "convert_element_type" and not is_float and inputs[0].has_gradient
        if primitive in SAME_VALUES and len(inputs) == 1 and not is_cut:
            name = inputs[0].name
        else:
            recipe = primitive, place, _hashable(eqn.params), *(each.name for each in inputs)
            name = self._names.setdefault(recipe, len(self._names))
        is_differentiable = is_float and primitive != "stop_gradient"
        hides_count = kind is Kind.OTHER and any(map(has_mask, inputs))
        return Value(
            array,
            terms=terms_of_function(inputs, array) if hides_count and _is_real(aval) else (),
            kind=kind,
            name=name,
            elements=name if is_cut else self._elements(eqn, inputs, name),
            literal=inputs[0].literal if primitive in (*SAME_VALUES, "broadcast_in_dim") else None,
            has_gradient=bool(is_differentiable and any(each.has_gradient for each in inputs)),
            is_mixed=bool(is_float and (kinds - {Kind.ROWS} or any(x.is_mixed for x in inputs))),
            hides_count=hides_count,
        )

    def _elements(self, eqn: JaxprEqn, inputs: list[Value], name: Hashable) -> Hashable:
        """A name that `mask > 0` shares with `mask[..., None] > 0`, whose sum is in proportion."""
        primitive = eqn.primitive.name
        if primitive in (*KEEP_ALL_VALUES, *SAME_VALUES):
            return elements_of(inputs[0])
        if primitive in _COMPARISONS and any(not jnp.ndim(each.array) for each in inputs):
            recipe = "elements", primitive, *map(elements_of, inputs)
            return self._names.setdefault(recipe, len(self._names))
        return name

    def _from_bodies(self, eqn: JaxprEqn, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        """Runs the bodies a second time. The compiler drops that, but for the counts."""
        is_cond = eqn.primitive.name == "cond"
        operands = jax.lax.stop_gradient(inputs[1:] if is_cond else inputs)
        runs = [self.run(body, *operands) for body in bodies_of(eqn)]
        if not is_cond:
            pairs = zip(runs[0], outputs, strict=True)
            return [replace(x, array=out.array, addends=()) for x, out in pairs]
        return [
            combined("select_n", [inputs[0], *cases], out)
            for out, *cases in zip(outputs, *runs, strict=True)
        ]

    def _with_hidden_counts(
        self, eqn: JaxprEqn, inputs: list[Value], outputs: list[Value]
    ) -> list[Value]:
        """Marks the results of a scan or a `shard_map` whose body takes a masked mean."""
        (body,) = bodies_of(eqn)
        if eqn.primitive.name == "scan" and (0, eqn.params["length"]) in self._rows:
            scanned = scan_inputs(eqn, inputs)[2]
            if any(each.kind is Kind.ROWS for each in scanned):
                return outputs  # each turn has one row
        are_numbers = [_is_real(aval) and aval.size == 1 for aval in _avals(opened(body).outvars)]
        if not any(are_numbers):
            return outputs
        are_masked: list[bool] = []

        def sketch() -> None:
            arrays = map(_zeros, _avals(opened(body).invars))
            operands = [replace(x, array=array) for x, array in zip(inputs, arrays, strict=True)]
            are_masked.extend(map(has_mask, _Sketcher(self).run(body, *operands)))

        jax.eval_shape(sketch)
        hidden = functools.partial(replace, kind=Kind.OTHER, count=None, terms=(), hides_count=True)
        return [
            hidden(output) if is_number and is_hidden else output
            for output, is_number, is_hidden in zip(outputs, are_numbers, are_masked, strict=True)
        ]

    def _sums_by_group(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        if eqn.primitive.name == "scatter-add":
            return inputs[0].kind is Kind.FIXED and inputs[1].kind is Kind.ROWS
        if eqn.primitive.name != "dot_general":
            return False
        operands = zip(inputs, eqn.params["dimension_numbers"][0], strict=True)
        return any(x.kind is Kind.ROWS and self._has_rows(x.array.shape, at) for x, at in operands)

    def _keeps_rows(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        is_plain = all(each.kind is Kind.ROWS and not each.groups for each in varying_among(inputs))
        return is_plain and all(self._has_rows(shape, range(len(shape))) for shape in shapes)

    def _reduces_rows(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        if not any(each.kind in (Kind.ROWS, Kind.SHARE) for each in inputs):
            return False
        is_scalar = getattr(eqn.outvars[0].aval, "shape", None) == ()
        if eqn.primitive.name.startswith(("reduce_", "argm")) and "axes" in eqn.params:
            return is_scalar or self._has_rows(jnp.shape(inputs[0].array), eqn.params["axes"])
        return is_scalar and eqn.primitive.name == "dot_general"

    def _has_rows(self, shape: Sequence[int], dims: Sequence[int]) -> bool:
        return any((dim, shape[dim]) in self._rows for dim in dims)


class _Sketcher(_Follower):
    """Follows a body without running it, which a `shard_map`'s allows only on its devices."""

    def __init__(self, outer: _Follower) -> None:
        super().__init__(outer._rows)
        self._names = outer._names
        self._constants = outer._constants

    def _bind(self, eqn: JaxprEqn, arrays: list[Any]) -> list[Any]:
        return list(map(_zeros, _avals(eqn.outvars)))

    def _call(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        return self.run(*bodies_of(eqn), *inputs)

    def _primitive(self, eqn: JaxprEqn) -> str:
        return "copy" if eqn.primitive.name in _COLLECTIVES else super()._primitive(eqn)


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [each.aval for each in variables]


def _zeros(aval: Any) -> jax.Array:
    return jnp.zeros(getattr(aval, "shape", ()), aval.dtype if _is_real(aval) else float)


def _is_real(aval: Any) -> bool:
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _hashable(params: dict[str, Any]) -> Hashable:
    def key(value: Any) -> Hashable:
        try:
            hash(value)
        except TypeError:  # such as a tuple of lists
            return id(value)
        return cast(Hashable, value)

    return tuple(map(key, params.values()))
