"""Tells a sum over a batch's rows from a mean, by how it grows with their number.

One trace cannot: `x.sum() / 4` is a mean if 4 came from `len(x)`, and a sum if it is fixed. So each
value gets a nominal magnitude, which is then compared with that in a trace for more rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxhooks.jaxprs.interpreting import interpret
from jaxhooks.jaxprs.primitives import MOVES
from jaxhooks.jaxprs.sources import Sources, follow
from jaxhooks.jaxprs.structure import bodies_of, opened, scan_inputs

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_KEEPING = {*MOVES, "neg", "abs", "pvary", "psum", "psum_invariant"}
_LARGEST_OFFSET = 30  # A larger one is a mask, and not the logarithm of a count.
_LARGEST_CONSTANT = 1 << 16  # elements. A larger one is not read.


@dataclass(frozen=True)
class Magnitude:
    """How large an array's elements would be if each input and each activation were 1.

    Attributes:
        terms: the same if each constant were 1 too, which is how many terms it adds up.
        is_constant: no input has gone into it.
        offset: the constant that was added to it, which `exp` turns into a factor.
    """

    value: float = 1.0
    terms: float = 1.0
    is_constant: bool = False
    offset: float = 0.0

    @classmethod
    def of_constant(cls, array: Any) -> "Magnitude":
        """That of a number, of an array that repeats one, or of a shape.

        Any other array is an input. Its floats keep their scale, since they may be shares of 1.
        """
        is_readable = not isinstance(array, jax.core.Tracer | jax.Ref)
        if not is_readable or not getattr(array, "is_fully_addressable", True):
            return cls()
        aval = jax.typeof(array)
        if not jnp.issubdtype(getattr(aval, "dtype", bool), np.number):
            return cls()
        if not 0 < aval.size <= _LARGEST_CONSTANT:
            return cls()
        values = np.abs(np.asarray(array)).astype(float)
        if values.min() == values.max():
            offset = float(np.asarray(array).flat[0].real)
            return cls(float(values.max()), is_constant=True, offset=offset)
        if values.size <= 8 and aval.dtype.kind == "i":
            return cls(float(values.prod() ** (1 / values.size)), is_constant=True)
        has_scale = jnp.issubdtype(aval.dtype, jnp.floating) and np.isfinite(values).all()
        return cls(float(values.mean())) if has_scale else cls()

    def __mul__(self, other: "Magnitude") -> "Magnitude":
        is_constant = self.is_constant and other.is_constant
        return Magnitude(self.value * other.value, self.terms * other.terms, is_constant)

    def __pow__(self, power: float) -> "Magnitude":
        with np.errstate(all="ignore"):
            value, terms = np.power([self.value, self.terms], float(power))
        return Magnitude(float(value), float(terms), self.is_constant)

    def summed(self, count: float) -> "Magnitude":
        """That of the sum of `count` such elements."""
        return Magnitude(self.value * count, self.terms * count, self.is_constant)


def factor_for_whole(part: Magnitude, whole: Magnitude, parts: int) -> float | None:
    """What turns the mean of a value over `parts` parts into its value for the whole batch.

    That is `parts` for a sum over the rows, and None if it is neither that nor a mean. It is 1 for
    a mean, and for what is no linear function of the rows, such as a sum over their pairs.
    """
    growth = whole * part**-1
    # A mean may drift a little, as with stratified times: `(noise + arange(n)) / n`.
    if parts**-0.4 < growth.value < parts**0.4 or not math.isfinite(growth.value):
        return 1
    if _is_near(growth.value, parts) and _is_near(growth.terms, parts):
        return parts
    return None if 1.2 < growth.terms < 1.01 * parts else 1


def factor_for_fixed(part: Magnitude, whole: Magnitude, parts: int) -> float:
    """The same for a value that reads no row, such as a prior that is divided by their number."""
    growth = whole * part**-1
    return next((factor for factor in (parts, 1 / parts) if _is_near(growth.value, factor)), 1)


def regroups_rows(jaxpr: Any, arrays: int, rows: int, groups: int) -> bool:
    """Whether the `rows` of its first `arrays` inputs meet a reshape like `(groups, -1)`."""
    found = False

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> None:
        nonlocal found
        if eqn.primitive.name == "reshape" and sources[0]:
            operand: Any = eqn.invars[0]
            found |= (operand.aval.shape[:1], eqn.params["new_sizes"][:1]) == ((rows,), (groups,))

    follow(jaxpr, [int(place < arrays) for place in range(len(jaxpr.in_avals))], visit)
    return found


def _is_near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=0.01)  # `1 / len(x)` may be in bfloat16


def magnitudes_after(eqn: JaxprEqn, inputs: list[Magnitude]) -> list[Magnitude]:
    """The magnitude of each result of an equation."""
    name, bodies = eqn.primitive.name, bodies_of(eqn)
    if name == "cond":
        branches = [_of_outputs(body, inputs[1:]) for body in bodies]
        return [_largest(cases) for cases in zip(*branches, strict=True)]
    if name == "scan":
        return _after_scan(eqn, inputs)
    if len(bodies) == 1:
        return _of_outputs(bodies[0], inputs)
    return [replace(_after(eqn, inputs), offset=_offset(name, inputs)) for _ in eqn.outvars]


def _offset(name: str, inputs: list[Magnitude]) -> float:
    if name == "add":
        return inputs[0].offset + inputs[1].offset
    if name == "sub":
        return inputs[0].offset - inputs[1].offset
    if name == "neg":
        return -inputs[0].offset
    if name == "log" and inputs[0].is_constant and inputs[0].value > 0:
        return math.log(inputs[0].value)
    return inputs[0].offset if name in ("convert_element_type", "broadcast_in_dim") else 0.0


def _of_outputs(jaxpr: Any, inputs: list[Magnitude]) -> list[Magnitude]:
    return interpret(
        jaxpr,
        inputs,
        lambda _, eqn, operands: magnitudes_after(eqn, operands),
        lambda array, _: Magnitude.of_constant(array),
    )


def _after_scan(eqn: JaxprEqn, inputs: list[Magnitude]) -> list[Magnitude]:
    """A carry that each turn adds to is a sum over the turns."""
    body = opened(eqn.params["jaxpr"])
    operands = [operand for each in body.eqns for operand in each.invars]
    outputs = _of_outputs(eqn.params["jaxpr"], inputs)
    for place, carry in enumerate(scan_inputs(eqn, list(body.invars))[1]):
        if sum(operand is carry for operand in operands) > 1:
            continue  # such as a running mean
        if any(each is body.outvars[place] for each in _sums_with(carry, body)):
            outputs[place] = outputs[place].summed(eqn.params["length"])
    return outputs


def _sums_with(variable: Any, jaxpr: Any) -> list[Any]:
    """The variables that are `variable` plus or minus something else."""
    sums = [variable]
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        operands = eqn.invars if name == "add" else eqn.invars[:1]
        is_sum = name in ("add", "sub", "convert_element_type")
        if is_sum and any(operand is each for operand in operands for each in sums):
            sums.append(eqn.outvars[0])
    return sums[1:]


def _after(eqn: JaxprEqn, inputs: list[Magnitude]) -> Magnitude:
    name = eqn.primitive.name
    size = _size(eqn.outvars[0])
    sizes = list(map(_size, eqn.invars))
    # A sum that is broadcast, as in batch norm, adds no terms to what it meets.
    inputs = [
        replace(each, terms=1.0) if own < size else each
        for each, own in zip(inputs, sizes, strict=True)
    ]
    is_constant = all(each.is_constant for each in inputs)
    if name == "iota":
        return Magnitude(eqn.params["shape"][eqn.params["dimension"]], is_constant=True)
    if name in ("add", "add_any", "sub", "concatenate", "stack"):
        shares = [own / size if name in MOVES else 1 for own in sizes]
        parts = [each.summed(share) for each, share in zip(inputs, shares, strict=True)]
        return Magnitude(sum(x.value for x in parts), sum(x.terms for x in parts), is_constant)
    if name in _KEEPING:
        return inputs[0]
    if name == "mul":
        return replace(inputs[0] * inputs[1], terms=max(each.terms for each in inputs))
    if name == "div":
        return inputs[0] * inputs[1] ** -1
    if name in (*_POWERS, "integer_pow"):
        return inputs[0] ** (_POWERS.get(name) or eqn.params["y"])
    if name == "pow" and isinstance(eqn.invars[1], Literal):
        return inputs[0] ** float(np.real(eqn.invars[1].val))
    if name == "exp" and not is_constant and abs(inputs[0].offset) < _LARGEST_OFFSET:
        return Magnitude(math.exp(inputs[0].offset))
    if name == "reduce_sum":
        return inputs[0].summed(sizes[0] / size)
    if name == "reduce_prod" and is_constant:
        return inputs[0] ** (sizes[0] / size)
    if name == "scatter-add":
        return inputs[2].summed(sizes[2] / size)
    if name == "dot_general":
        return _after_product(eqn, inputs)
    if name in ("select_n", "max", "min", "clamp"):
        return _largest(inputs[1:] if name == "select_n" else inputs)
    is_comparison = getattr(eqn.outvars[0].aval, "dtype", None) == np.bool_
    if is_constant and inputs and not is_comparison:
        return _largest(inputs)
    return Magnitude(is_constant=is_constant)


def _after_product(eqn: JaxprEqn, inputs: list[Magnitude]) -> Magnitude:
    """A product of two matrices is a layer, whose result counts as an activation."""
    (summed, _), (batched, _) = eqn.params["dimension_numbers"]
    operands: list[Any] = list(eqn.invars)
    if all(each.aval.ndim > len(summed) + len(batched) for each in operands):
        return Magnitude()
    return (inputs[0] * inputs[1]).summed(math.prod(operands[0].aval.shape[dim] for dim in summed))


def _largest(cases: Sequence[Magnitude]) -> Magnitude:
    """A constant among the cases, such as the 0 of `where(mask, x, 0)`, is the exception."""
    return max(cases, key=lambda each: (not each.is_constant, each.value))


def _size(variable: Any) -> int:
    return max(1, math.prod(getattr(variable.aval, "shape", ())))
