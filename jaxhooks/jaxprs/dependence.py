"""How an array depends on the batch, and what each operation makes of that."""

import enum
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.jaxprs.primitives import MOVES, SAME_VALUES
from jaxhooks.jaxprs.sums import Magnitude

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Addend:
    """One of the scalars that a scalar adds up, such as a loss's weight decay.

    Attributes:
        is_fixed: it is the same for every batch of one shape.
    """

    value: Any
    magnitude: Magnitude = field(metadata=_STATIC)
    is_fixed: bool = field(default=False, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """Marks an array with an element for each group of rows, as `segment_sum` gives.

    The groups may be classes, which all batches share, or the batch's own graphs or sequences. So
    their count weights a result only if that has an element for each group.

    Attributes:
        count: of sums, what a division by them counts. Of means, what they were divided by.
    """

    count: Count
    are_means: bool = field(default=False, metadata=_STATIC)


class Kind(enum.Enum):
    FIXED = "the same for every batch"
    ROWS = "an array with values for each row"
    SHARE = "divided by a count, and not yet summed over the rows"
    TOTAL = "a sum over the rows"
    MEAN = "a sum of terms, each a total over a count"
    OTHER = "any other function of the whole batch"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Value:
    """An array, and how it depends on the batch.

    Attributes:
        count: of a share, what it was divided by. Of any other, what a division by it counts.
        terms: of a mean. A function of one masked mean has one, with that mean's count.
        addends: of a scalar, if it has several.
        name: the same for arrays that are computed in the same way.
        elements: the same for arrays that only repeat or reshape the same elements.
        literal: its value, if it is a number written in the program.
        size: of a total, how many elements were summed for each of its own.
        is_mixed: a row's value depends on other rows, so that sums of it do not add up.
    """

    array: Any
    count: Count | None = None
    terms: tuple[Term, ...] = ()
    addends: tuple[Addend, ...] = ()
    groups: Groups | None = None
    magnitude: Magnitude = field(default=Magnitude(), metadata=_STATIC)
    kind: Kind = field(default=Kind.FIXED, metadata=_STATIC)
    name: Hashable = field(default=None, metadata=_STATIC)
    elements: Hashable = field(default=None, metadata=_STATIC)
    literal: float | None = field(default=None, metadata=_STATIC)
    size: int | None = field(default=None, metadata=_STATIC)
    has_gradient: bool = field(default=False, metadata=_STATIC)
    is_mixed: bool = field(default=False, metadata=_STATIC)
    hides_count: bool = field(default=False, metadata=_STATIC)


def reduced(primitive: str, inputs: list[Value], result: Value) -> Value:
    """The result of an operation that takes away the rows."""
    shares = [each for each in inputs if each.kind is Kind.SHARE]
    if primitive not in ("reduce_sum", "dot_general") or len(shares) > 1:
        return replace(result, kind=Kind.OTHER)
    if shares:
        return _as_mean(result, shares[0].count)
    size = jnp.size(inputs[0].array) // max(1, jnp.size(result.array))
    total = replace(as_total(result), size=size)
    if total.count and primitive == "reduce_sum" and not jnp.ndim(result.array):
        name = "sum", elements_of(inputs[0])
        return replace(total, count=replace(total.count, name=name))
    return total


def combined(primitive: str, inputs: list[Value], result: Value) -> Value:
    """The result of any other operation."""
    if primitive == "select_n":
        if inputs[0].kind is Kind.ROWS and result.kind is not Kind.ROWS:
            return result
        inputs = inputs[1:]
    varying = varying_among(inputs)
    kinds = {each.kind for each in varying}
    if primitive == "mul" and not jnp.ndim(result.array) and any(x.literal == 0 for x in inputs):
        return replace(result, kind=Kind.FIXED, terms=(), hides_count=False)
    if primitive == "reciprocal":
        return _divided(Value(1.0), inputs[0], result)
    if primitive == "div" and inputs[1].kind is not Kind.FIXED:
        return _divided(inputs[0], inputs[1], result)
    if Kind.SHARE in kinds:
        return _from_share(primitive, varying, result)
    if not varying or Kind.ROWS in kinds or (primitive == "mul" and len(varying) > 1):
        return result
    if kinds == {Kind.TOTAL} and primitive in _LINEAR | _GUARDS:
        return _from_totals(primitive, inputs, result)
    if Kind.MEAN in kinds and primitive in _LINEAR:
        return _from_means(primitive, inputs, result)
    if kinds == {Kind.MEAN} and primitive in _GUARDS and len(varying) == 1:
        return replace(result, count=varying[0].count)
    return result


def _divided(numerator: Value, divisor: Value, result: Value) -> Value:
    if divisor.count is None or divisor.kind is Kind.SHARE:
        return result
    if numerator.kind in (Kind.FIXED, Kind.ROWS):
        return replace(result, kind=Kind.SHARE, count=divisor.count)
    are_totals = numerator.kind is divisor.kind is Kind.TOTAL
    are_plain_means = numerator.kind is Kind.MEAN and divisor.kind is not Kind.TOTAL
    if are_totals or (are_plain_means and not has_mask(numerator)):
        return _as_mean(result, divisor.count)
    return result


def _from_share(primitive: str, varying: list[Value], result: Value) -> Value:
    shares = [each for each in varying if each.kind is Kind.SHARE]
    others = {each.kind for each in varying} - {Kind.SHARE}
    count = shares[0].count
    if primitive == "mul" and others == {Kind.TOTAL} and result.array.shape == ():
        return _as_mean(result, count)
    if primitive in ("add", "sub"):
        is_share = len({each.count.name for each in shares if each.count}) == 1 and len(shares) == 2
    else:
        is_share = primitive in _LINEAR and len(shares) == 1 and others <= {Kind.ROWS}
    return replace(result, kind=Kind.SHARE, count=count) if is_share else result


def _from_totals(primitive: str, inputs: list[Value], result: Value) -> Value:
    total, *others = varying_among(inputs)
    if primitive == "div" and total.size and _is_about(inputs[1].literal, total.size):
        size = Count(np.float32(total.size), ("size", total.size), is_size=True)
        return replace(_as_mean(result, size), count=total.count)
    keeps_elements = primitive in (*SAME_VALUES, "broadcast_in_dim")
    result = replace(result, kind=Kind.TOTAL, size=total.size if keeps_elements else None)
    if any(each.count is None for each in (total, *others)):
        return result
    assert total.count is not None
    if not others and (keeps_elements or primitive in (*_GUARDS, "add")):
        has_gradient = total.count.has_gradient and result.has_gradient
        return replace(result, count=replace(total.count, has_gradient=has_gradient))
    is_scaled = not others and primitive in ("mul", "div")
    name = total.count.name if is_scaled else result.name
    return replace(result, count=Count(result.array, name, has_gradient=result.has_gradient))


def _from_means(primitive: str, inputs: list[Value], result: Value) -> Value:
    varying = varying_among(inputs)
    terms = [term for each in varying for term in terms_of(each)]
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
    return replace(result, kind=Kind.MEAN, terms=terms_after, hides_count=False)


def _terms_after(primitive: str, inputs: list[Value], shape: Any) -> tuple[Term, ...] | None:
    """For means over several counts. None if the operation cannot be done on each term."""

    def scaled(value: Value, factor: Any) -> tuple[Term, ...]:
        return tuple(replace(term, value=_wide(term.value) * factor) for term in terms_of(value))

    if primitive in SAME_VALUES or (primitive == "reduce_sum" and shape == ()):
        return terms_of(inputs[0])
    if any(jnp.shape(each.array) != shape for each in varying_among(inputs)):
        return None
    if primitive == "neg":
        return scaled(inputs[0], -1)
    if primitive == "div":
        return scaled(inputs[0], 1 / _wide(inputs[1].array))
    if primitive == "mul":
        mean, factor = inputs if inputs[0].kind is Kind.MEAN else reversed(inputs)
        return scaled(mean, _wide(factor.array))
    if primitive in ("add", "add_any", "sub") and all(jnp.shape(x.array) == shape for x in inputs):
        return terms_of(inputs[0]) + scaled(inputs[1], -1 if primitive == "sub" else 1)
    return None


def stacked(
    inputs: list[Value], result: Value, join: Callable[[list[Any]], Any], rows: int
) -> Value:
    """Means over different counts, side by side. `join` does to any arrays what made `result`."""
    terms = list(map(terms_of, inputs))
    counts = []
    for each, (term, *others) in zip(inputs, terms, strict=True):
        if others or each.hides_count or jnp.shape(term.value) != jnp.shape(each.array):
            return result
        count = rows if term.count is None else term.count.value
        counts.append(jnp.broadcast_to(_wide(count), jnp.shape(each.array)))
    return _as_mean(result, Count(join(counts), result.name))


def terms_of_function(inputs: list[Value], array: Any) -> tuple[Term, ...]:
    """The one term of a function of masked means that share a count, or else none."""
    counts = [term.count for each in varying_among(inputs) for term in terms_of(each)]
    if len({count and count.name for count in counts}) != 1:
        return ()
    return (Term(array, counts[0]),) if counts[0] and not jnp.ndim(counts[0].value) else ()


def groups_after(primitive: str, inputs: list[Value], result: Value) -> Groups | None:
    """Follows sums by group through guards against 0, a division, and a change of scale."""
    varying = varying_among(inputs[1:] if primitive == "select_n" else inputs)
    if not varying or any(jnp.shape(x.array) != jnp.shape(result.array) for x in varying):
        return None
    groups = varying[0].groups
    if primitive == "div" and inputs[1].kind is not Kind.FIXED:
        sums, counts = map(_count_of_sums, inputs)
        is_new = result.kind is not Kind.MEAN
        return Groups(counts, are_means=True) if is_new and sums and counts else None
    if groups is None or len(varying) > 1:
        return None
    keeping = *SAME_VALUES, *_GUARDS, "add", "mul", "div"
    return groups if primitive in keeping or (groups.are_means and primitive == "sub") else None


def _count_of_sums(value: Value) -> Count | None:
    if value.groups:
        return None if value.groups.are_means else value.groups.count
    return value.count if value.kind is Kind.TOTAL else None


def addends_after(primitive: str, inputs: list[Value]) -> tuple[Addend, ...]:
    """The addends of an operation on scalars, or none if it is not linear."""

    def scaled(value: Value, factor: Any, by: Magnitude) -> tuple[Addend, ...]:
        return tuple(
            replace(each, value=_wide(each.value) * factor, magnitude=each.magnitude * by)
            for each in addends_of(value)
        )

    if primitive in ("add", "add_any"):
        return addends_of(inputs[0]) + addends_of(inputs[1])
    if primitive == "sub":
        return addends_of(inputs[0]) + scaled(inputs[1], -1, Magnitude())
    if not any(each.addends for each in inputs):
        return ()
    if primitive == "neg":
        return scaled(inputs[0], -1, Magnitude())
    if primitive == "div" and inputs[1].kind is Kind.FIXED:
        return scaled(inputs[0], 1 / _wide(inputs[1].array), inputs[1].magnitude ** -1)
    if primitive == "mul" and len(varying_among(inputs)) == 1:
        factor, value = inputs if inputs[0].kind is Kind.FIXED else reversed(inputs)
        return scaled(value, _wide(factor.array), factor.magnitude)
    return inputs[0].addends if primitive in SAME_VALUES - {"stop_gradient"} else ()


def addends_of(value: Value) -> tuple[Addend, ...]:
    return value.addends or (Addend(value.array, value.magnitude, value.kind is Kind.FIXED),)


def as_total(value: Value) -> Value:
    count = Count(value.array, value.name, has_gradient=value.has_gradient)
    return replace(value, kind=Kind.TOTAL, count=None if value.is_mixed else count)


def _as_mean(value: Value, count: Count | None) -> Value:
    if count and jnp.ndim(count.value) and jnp.size(count.value) == 1:  # after `keepdims=True`
        count = replace(count, value=jnp.reshape(count.value, ()))
    if count is None or jnp.shape(count.value) not in ((), jnp.shape(value.array)):
        return replace(value, kind=Kind.OTHER, terms=(), hides_count=True)
    return replace(value, kind=Kind.MEAN, terms=(Term(value.array, count),), hides_count=False)


def terms_of(value: Value) -> tuple[Term, ...]:
    return value.terms or (Term(value.array, None),)


def elements_of(value: Value) -> Hashable:
    return value.name if value.elements is None else value.elements


def varying_among(inputs: list[Value]) -> list[Value]:
    return [each for each in inputs if each.kind is not Kind.FIXED]


def is_masked(term: Term) -> bool:
    return term.count is not None and not term.count.is_size


def has_mask(value: Value) -> bool:
    return value.hides_count or any(map(is_masked, value.terms))


def _is_about(literal: float | None, size: int) -> bool:
    return literal is not None and math.isclose(literal, size, rel_tol=1e-6)


def _wide(array: Any) -> jax.Array:
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))
