"""Finds what each result of a function is a mean over, so that batches can be weighted by that.

A masked loss ends in a division by a sum over the batch, such as its number of tokens. The mean of
several batches' losses is that of all their tokens only if each is weighted by its own number.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.interpreting import call_again, can_call_again, interpret, rebind
from jaxhooks.jaxprs.primitives import CALLS, MOVES, SAME_VALUES
from jaxhooks.jaxprs.structure import bodies_of
from jaxhooks.trees import PyTree, is_key

T = TypeVar("T")

_STATIC = {"static": True}  # the values below pass through `jax.jit` as pytrees
_GUARDS = {"max", "min", "clamp", "select_n"}  # keep a divisor away from 0
_LINEAR = {*MOVES, "neg", "add", "add_any", "sub", "mul", "div", "select_n", "reduce_sum"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Count:
    """What a mean divides by.

    Attributes:
        name: the same for counts that are computed in the same way, but for a factor.
        is_size: it is the size of an array, and so the same for all batches of one shape.
        has_gradient: it depends on the parameters, other than through a comparison.
    """

    value: Any
    name: Hashable = field(metadata=_STATIC)
    is_size: bool = field(default=False, metadata=_STATIC)
    has_gradient: bool = field(default=False, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A mean over `count`, or over the batch's rows if that is None.

    Attributes:
        is_summed: the result has the sum of its elements, each of which has its own count.
    """

    value: Any
    count: Count | None
    is_summed: bool = field(default=False, metadata=_STATIC)


@dataclass(frozen=True)
class Mean:
    """A result, as the sum of `terms`.

    Attributes:
        hides_count: it is some other function of a masked mean, such as its root, so that no
            weights give the value for several batches together.
    """

    terms: tuple[Term, ...]
    hides_count: bool

    @property
    def is_masked(self) -> bool:
        """Whether batches of one shape may count differently."""
        return self.hides_count or any(map(_is_masked, self.terms))

    @property
    def is_all_masked(self) -> bool:
        """Whether no term is weighted by the batch's shape."""
        return all(map(_is_masked, self.terms))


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
        inputs.append(_Value(leaf, name=("parameter", number), has_gradient=True))
    outputs = _Follower(rows).run(jaxpr, *inputs)
    structure: Any = jax.tree.structure(shapes)
    results, rest = structure.unflatten([jnp.asarray(output.array) for output in outputs])
    values = structure.unflatten(outputs)[0]
    return results, rest, {name: _mean_of(value) for name, value in values.items()}


def _mean_of(result: "_Value") -> Mean:
    shape = jnp.shape(result.array)
    terms = (replace(term, is_summed=jnp.shape(term.value) != shape) for term in _terms(result))
    return Mean(tuple(terms), result.hides_count)


class _Kind(enum.Enum):
    FIXED = "the same for every batch"
    ROWS = "an array with values for each row"
    SHARE = "divided by a count, and not yet summed over the rows"
    TOTAL = "a sum over the rows"
    MEAN = "a sum of terms, each a total over a count"
    OTHER = "any other function of the whole batch"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Value:
    """An array, and how it depends on the batch.

    Attributes:
        count: of a share, what it was divided by. Of any other, what a division by it counts.
        terms: of a mean.
        name: the same for arrays that are computed in the same way.
        literal: its value, if it is a number written in the program.
        size: of a total, how many elements were summed for each of its own.
        is_mixed: a row's value depends on other rows, so that sums of it do not add up.
    """

    array: Any
    count: Count | None = None
    terms: tuple[Term, ...] = ()
    kind: _Kind = field(default=_Kind.FIXED, metadata=_STATIC)
    name: Hashable = field(default=None, metadata=_STATIC)
    literal: float | None = field(default=None, metadata=_STATIC)
    size: int | None = field(default=None, metadata=_STATIC)
    has_gradient: bool = field(default=False, metadata=_STATIC)
    is_mixed: bool = field(default=False, metadata=_STATIC)
    hides_count: bool = field(default=False, metadata=_STATIC)


def _of_batch(array: Any, number: int) -> _Value:
    value = _Value(array, kind=_Kind.ROWS, name=("batch", number))
    return value if jnp.ndim(array) or is_key(array) else _as_total(value)  # such as `tokens`


class _Follower:
    """Runs a jaxpr on `_Value`s. `rows` has the dimension and the number of the batch's rows."""

    def __init__(self, rows: set[tuple[int, int]]) -> None:
        self._rows = rows
        self._names: dict[Hashable, int] = {}
        self._constants: list[Any] = []  # so that their ids stay theirs

    def run(self, jaxpr: Any, *inputs: _Value) -> list[_Value]:
        return interpret(jaxpr, inputs, self._equation, self._constant)

    def _constant(self, array: Any, aval: Any) -> _Value:
        if not isinstance(array, jax.Array | jax.Ref) and aval.shape == () and _is_real(aval):
            number = float(np.asarray(array))
            return _Value(array, name=("literal", repr(number)), literal=number)
        self._constants.append(array)
        kind = _Kind.ROWS if is_key(aval) else _Kind.FIXED  # a mask may be drawn at random
        return _Value(array, kind=kind, name=("constant", id(array)))

    def _equation(self, _: int, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        primitive = eqn.primitive.name
        may_reduce = _varying(inputs) and not self._keeps_rows(eqn, inputs)
        if may_reduce and can_call_again(eqn):
            return call_again(eqn, functools.partial(self.run, *bodies_of(eqn)), inputs)
        arrays = rebind(eqn, [each.array for each in inputs])
        outputs = [self._unknown(eqn, inputs, place, x) for place, x in enumerate(arrays)]
        if may_reduce and primitive in (*CALLS, "cond") and not eqn.effects:
            return self._from_bodies(eqn, inputs, outputs)
        if may_reduce and bodies_of(eqn):  # a loop that adds up a loss and its tokens in chunks
            return [x if jnp.ndim(x.array) or is_key(x.array) else _as_total(x) for x in outputs]
        if len(outputs) != 1 or not _is_real(eqn.outvars[0].aval) or not _varying(inputs):
            return outputs
        if self._reduces_rows(eqn, inputs):
            return [_reduced(primitive, inputs, outputs[0])]
        return [_combined(primitive, inputs, outputs[0])]

    def _unknown(self, eqn: JaxprEqn, inputs: list[_Value], place: int, array: Any) -> _Value:
        """What holds for a result of any operation."""
        primitive, aval = eqn.primitive.name, eqn.outvars[place].aval
        is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
        kinds = {each.kind for each in inputs} - {_Kind.FIXED}
        has_rows = bool(kinds & {_Kind.ROWS, _Kind.SHARE}) and bool(getattr(aval, "shape", ()))
        kind = _Kind.ROWS if has_rows or is_key(aval) else _Kind.OTHER if kinds else _Kind.FIXED
        is_cut = primitive == "convert_element_type" and not is_float and inputs[0].has_gradient
        if primitive in SAME_VALUES and len(inputs) == 1 and not is_cut:
            name = inputs[0].name
        else:
            recipe = primitive, place, _hashable(eqn.params), *(each.name for each in inputs)
            name = self._names.setdefault(recipe, len(self._names))
        is_differentiable = is_float and primitive != "stop_gradient"
        return _Value(
            array,
            kind=kind,
            name=name,
            literal=inputs[0].literal if primitive in (*SAME_VALUES, "broadcast_in_dim") else None,
            has_gradient=bool(is_differentiable and any(each.has_gradient for each in inputs)),
            is_mixed=bool(is_float and (kinds - {_Kind.ROWS} or any(x.is_mixed for x in inputs))),
            hides_count=kind is _Kind.OTHER and any(map(_has_mask, inputs)),
        )

    def _from_bodies(
        self, eqn: JaxprEqn, inputs: list[_Value], outputs: list[_Value]
    ) -> list[_Value]:
        """Runs the bodies a second time. The compiler drops that, but for the counts."""
        is_cond = eqn.primitive.name == "cond"
        operands = jax.lax.stop_gradient(inputs[1:] if is_cond else inputs)
        runs = [self.run(body, *operands) for body in bodies_of(eqn)]
        if not is_cond:
            return [replace(x, array=out.array) for x, out in zip(runs[0], outputs, strict=True)]
        return [
            _combined("select_n", [inputs[0], *cases], out)
            for out, *cases in zip(outputs, *runs, strict=True)
        ]

    def _keeps_rows(self, eqn: JaxprEqn, inputs: list[_Value]) -> bool:
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        is_plain = all(each.kind is _Kind.ROWS for each in _varying(inputs))
        return is_plain and all(self._has_rows(shape, range(len(shape))) for shape in shapes)

    def _reduces_rows(self, eqn: JaxprEqn, inputs: list[_Value]) -> bool:
        if not any(each.kind in (_Kind.ROWS, _Kind.SHARE) for each in inputs):
            return False
        is_scalar = getattr(eqn.outvars[0].aval, "shape", None) == ()
        if eqn.primitive.name.startswith(("reduce_", "argm")) and "axes" in eqn.params:
            return is_scalar or self._has_rows(jnp.shape(inputs[0].array), eqn.params["axes"])
        return is_scalar and eqn.primitive.name == "dot_general"

    def _has_rows(self, shape: Sequence[int], dims: Sequence[int]) -> bool:
        return any((dim, shape[dim]) in self._rows for dim in dims)


def _reduced(primitive: str, inputs: list[_Value], result: _Value) -> _Value:
    """The result of an operation that takes away the rows."""
    shares = [each for each in inputs if each.kind is _Kind.SHARE]
    if primitive not in ("reduce_sum", "dot_general") or len(shares) > 1:
        return replace(result, kind=_Kind.OTHER)
    if shares:
        return _as_mean(result, shares[0].count)
    size = jnp.size(inputs[0].array) // max(1, jnp.size(result.array))
    return replace(_as_total(result), size=size)


def _combined(primitive: str, inputs: list[_Value], result: _Value) -> _Value:
    """The result of any other operation."""
    if primitive == "select_n":
        if inputs[0].kind is _Kind.ROWS and result.kind is not _Kind.ROWS:
            return result
        inputs = inputs[1:]
    varying = _varying(inputs)
    kinds = {each.kind for each in varying}
    if primitive == "div" and inputs[1].kind is not _Kind.FIXED:
        return _divided(inputs[0], inputs[1], result)
    if _Kind.SHARE in kinds:
        return _from_share(primitive, varying, result)
    if not varying or _Kind.ROWS in kinds or (primitive == "mul" and len(varying) > 1):
        return result
    if kinds == {_Kind.TOTAL} and primitive in _LINEAR | _GUARDS:
        return _from_totals(primitive, inputs, result)
    if _Kind.MEAN in kinds and primitive in _LINEAR:
        return _from_means(primitive, inputs, result)
    if kinds == {_Kind.MEAN} and primitive in _GUARDS and len(varying) == 1:
        return replace(result, count=varying[0].count)
    return result


def _divided(numerator: _Value, divisor: _Value, result: _Value) -> _Value:
    if divisor.count is None or divisor.kind is _Kind.SHARE:
        return result
    if numerator.kind in (_Kind.FIXED, _Kind.ROWS):
        return replace(result, kind=_Kind.SHARE, count=divisor.count)
    are_totals = numerator.kind is divisor.kind is _Kind.TOTAL
    are_plain_means = numerator.kind is _Kind.MEAN and divisor.kind is not _Kind.TOTAL
    if are_totals or (are_plain_means and not _has_mask(numerator)):
        return _as_mean(result, divisor.count)
    return result


def _from_share(primitive: str, varying: list[_Value], result: _Value) -> _Value:
    shares = [each for each in varying if each.kind is _Kind.SHARE]
    others = {each.kind for each in varying} - {_Kind.SHARE}
    count = shares[0].count
    if primitive == "mul" and others == {_Kind.TOTAL} and result.array.shape == ():
        return _as_mean(result, count)
    if primitive in ("add", "sub"):
        is_share = len({each.count.name for each in shares if each.count}) == 1 and len(shares) == 2
    else:
        is_share = primitive in _LINEAR and len(shares) == 1 and others <= {_Kind.ROWS}
    return replace(result, kind=_Kind.SHARE, count=count) if is_share else result


def _from_totals(primitive: str, inputs: list[_Value], result: _Value) -> _Value:
    total, *others = _varying(inputs)
    if primitive == "div" and total.size and _is_about(inputs[1].literal, total.size):
        size = Count(np.float32(total.size), ("size", total.size), is_size=True)
        return replace(_as_mean(result, size), count=total.count)
    keeps_elements = primitive in (*SAME_VALUES, "broadcast_in_dim")
    result = replace(result, kind=_Kind.TOTAL, size=total.size if keeps_elements else None)
    if any(each.count is None for each in (total, *others)):
        return result
    assert total.count is not None
    if not others and (keeps_elements or primitive in (*_GUARDS, "add")):
        has_gradient = total.count.has_gradient and result.has_gradient
        return replace(result, count=replace(total.count, has_gradient=has_gradient))
    is_scaled = not others and primitive in ("mul", "div")
    name = total.count.name if is_scaled else result.name
    return replace(result, count=Count(result.array, name, has_gradient=result.has_gradient))


def _from_means(primitive: str, inputs: list[_Value], result: _Value) -> _Value:
    varying = _varying(inputs)
    terms = [term for each in varying for term in _terms(each)]
    counts = {term.count and term.count.name for term in terms}
    if any(each.hides_count for each in varying):
        return result
    is_whole = all(jnp.shape(term.value) == jnp.shape(result.array) for term in terms)
    is_elementwise = is_whole and primitive not in MOVES - SAME_VALUES
    count = terms[0].count
    if len(counts) == 1 and count and (is_elementwise or not jnp.ndim(count.value)):
        is_guarded = len(varying) == 1 and primitive in (*SAME_VALUES, "add")
        return replace(_as_mean(result, count), count=varying[0].count if is_guarded else None)
    if (terms_after := _terms_after(primitive, inputs, jnp.shape(result.array))) is None:
        return result
    return replace(result, kind=_Kind.MEAN, terms=terms_after, hides_count=False)


def _terms_after(primitive: str, inputs: list[_Value], shape: Any) -> tuple[Term, ...] | None:
    """For means over several counts. None if the operation cannot be done on each term."""

    def scaled(value: _Value, factor: Any) -> tuple[Term, ...]:
        return tuple(replace(term, value=_wide(term.value) * factor) for term in _terms(value))

    if primitive in SAME_VALUES or (primitive == "reduce_sum" and shape == ()):
        return _terms(inputs[0])
    if any(jnp.shape(each.array) != shape for each in _varying(inputs)):
        return None
    if primitive == "neg":
        return scaled(inputs[0], -1)
    if primitive == "div":
        return scaled(inputs[0], 1 / _wide(inputs[1].array))
    if primitive == "mul":
        mean, factor = inputs if inputs[0].kind is _Kind.MEAN else reversed(inputs)
        return scaled(mean, _wide(factor.array))
    if primitive in ("add", "add_any", "sub") and all(jnp.shape(x.array) == shape for x in inputs):
        return _terms(inputs[0]) + scaled(inputs[1], -1 if primitive == "sub" else 1)
    return None


def _as_total(value: _Value) -> _Value:
    count = Count(value.array, value.name, has_gradient=value.has_gradient)
    return replace(value, kind=_Kind.TOTAL, count=None if value.is_mixed else count)


def _as_mean(value: _Value, count: Count | None) -> _Value:
    if count is None or jnp.shape(count.value) not in ((), jnp.shape(value.array)):
        return replace(value, kind=_Kind.OTHER, hides_count=True)
    return replace(value, kind=_Kind.MEAN, terms=(Term(value.array, count),), hides_count=False)


def _terms(value: _Value) -> tuple[Term, ...]:
    return value.terms or (Term(value.array, None),)


def _varying(inputs: list[_Value]) -> list[_Value]:
    return [each for each in inputs if each.kind is not _Kind.FIXED]


def _is_masked(term: Term) -> bool:
    return term.count is not None and not term.count.is_size


def _has_mask(value: _Value) -> bool:
    return value.hides_count or any(map(_is_masked, value.terms))


def _is_real(aval: Any) -> bool:
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in kinds)


def _is_about(literal: float | None, size: int) -> bool:
    return literal is not None and math.isclose(literal, size, rel_tol=1e-6)


def _wide(array: Any) -> jax.Array:
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))


def _hashable(params: dict[str, Any]) -> Hashable:
    return tuple(x if isinstance(x, Hashable) else id(x) for x in params.values())
