"""Finds where a jaxpr's integer arithmetic on known inputs differs from Python's.

Each such input has a value for each of several cases. Every element of the array has that value, so
shapes do not matter, and the jaxpr may be vmapped over the cases.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.interpreting import interpret
from jaxhooks.jaxprs.primitives import CALLS
from jaxhooks.jaxprs.structure import bodies_of, scan_inputs, while_inputs

_MOST_BITS = 64
_POWER_BITS = 6  # jnp.power halves an integer exponent this many times, and ignores what is left
_NOWHERE = np.zeros(1, bool)


class Whole(NamedTuple):
    """What is known of a variable. An array has an element for each case, or one for all.

    Attributes:
        names: the inputs from which it is computed. Empty for a constant.
        values: Python's integers, if they are known.
        is_wrong: where JAX computes something else.
        halvings: how many logical shifts to the right in a row have made it.
    """

    names: frozenset[str] = frozenset()
    values: np.ndarray | None = None
    is_wrong: np.ndarray = _NOWHERE
    halvings: int = 0

    @classmethod
    def given(cls, name: str, values: Sequence[int]) -> "Whole":
        return cls(frozenset([name]), np.array(list(map(int, values)), object))


UNKNOWN = Whole()


def _quotient(a: int, b: int) -> int | None:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None


def _remainder(a: int, b: int) -> int | None:
    return abs(a) % abs(b) * (1 if a >= 0 else -1) if b else None


# What each primitive should give, or None where JAX's answer is not Python's.
_EXACT: dict[str, Callable[..., int | None]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient"), int),
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "div": _quotient,
    "rem": _remainder,
    "square": lambda a: a * a,
    "sign": lambda a: (a > 0) - (a < 0),
    "shift_left": lambda a, b: a << min(b, _MOST_BITS) if b >= 0 else None,
    "shift_right_arithmetic": lambda a, b: a >> b if b >= 0 else None,
    "shift_right_logical": lambda a, b: a >> b if min(a, b) >= 0 else None,  # a negative power
}


def wrong_results(jaxpr: Any, inputs: Sequence[Whole]) -> Whole:
    """The cases in which a wrong integer reaches an output or an effect, and its inputs' names."""
    effects: list[Whole] = []
    outputs = _outputs(jaxpr, inputs, effects)
    return _spoiled_by([*outputs, *effects])


def _outputs(jaxpr: Any, inputs: Sequence[Whole], effects: list[Whole]) -> list[Whole]:
    def equation(_: int, eqn: JaxprEqn, operands: list[Whole]) -> list[Whole]:
        name, bodies = eqn.primitive.name, bodies_of(eqn)
        if bodies and any(operand.names for operand in operands):
            if name in (*CALLS, "shard_map"):
                return _outputs(bodies[0], operands, effects)
            for body, given in zip(bodies, _inputs_of_bodies(eqn, operands), strict=True):
                operands = [*operands, *_outputs(body, given, effects)]
        elif name == "select_n" and operands[0].values is not None:
            return [_selected(*operands)]
        elif all(operand.values is not None for operand in operands):
            exact = _exact_form(eqn)
            if exact is not None:
                return [_computed(eqn, exact, operands)]
        if eqn.effects:
            effects.append(_spoiled_by(operands))
        return [_spoiled_by(operands)] * len(eqn.outvars)

    return interpret(jaxpr, inputs, equation, _constant)


def _inputs_of_bodies(eqn: JaxprEqn, operands: list[Whole]) -> list[list[Whole]]:
    """What a loop carries changes, so only its constants are known."""
    if eqn.primitive.name == "cond":
        return [operands[1:]] * len(eqn.params["branches"])
    if eqn.primitive.name == "scan":
        constants, carry, scanned = scan_inputs(eqn, operands)
        return [constants + [UNKNOWN] * len(carry + scanned)]
    of_condition, of_body, carry = while_inputs(eqn, operands)
    return [constants + [UNKNOWN] * len(carry) for constants in (of_condition, of_body)]


def _constant(array: Any, aval: Any) -> Whole:
    is_number = isinstance(array, int | np.generic | np.ndarray) or hasattr(array, "val")
    if is_number and _kind(aval) in "biu" and not aval.shape:
        return Whole(values=np.array([int(np.asarray(array))], object))
    return UNKNOWN


def _kind(aval: Any) -> str:
    return getattr(getattr(aval, "dtype", None), "kind", "?")


def _exact_form(eqn: JaxprEqn) -> Callable[..., int | None] | None:
    name = eqn.primitive.name
    if name == "convert_element_type":  # a cast to an unsigned type asks for wrapping, as in a hash
        return {"b": bool, "i": int}.get(_kind(eqn.outvars[0].aval))
    if name == "not" and _kind(eqn.outvars[0].aval) == "b":
        return operator.not_
    if name == "integer_pow":
        return lambda a: a ** eqn.params["y"]
    return _EXACT.get(name)


def _computed(eqn: JaxprEqn, exact: Callable[..., int | None], operands: list[Whole]) -> Whole:
    aval: Any = eqn.outvars[0].aval
    dtype, values = aval.dtype, [each.values for each in operands if each.values is not None]
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    halvings = operands[0].halvings + 1 if eqn.primitive.name == "shift_right_logical" else 0
    if halvings == _POWER_BITS - 1:
        most = 1
    results = list(map(exact, *np.broadcast_arrays(*values)))
    is_wrong = np.array([result is None or not least <= result <= most for result in results])
    kept = np.where(is_wrong, 0, np.array([int(result or 0) for result in results], object))
    is_wrong = functools.reduce(np.logical_or, (each.is_wrong for each in operands), is_wrong)
    return Whole(_names_of(operands), kept, is_wrong, halvings)


def _selected(which: Whole, *choices: Whole) -> Whole:
    """A wrong value that is not chosen does no harm."""
    assert which.values is not None
    index = which.values.astype(int)
    is_wrong = which.is_wrong | np.choose(index, [each.is_wrong for each in choices], mode="clip")
    known = [each.values for each in choices if each.values is not None]
    values = np.choose(index, known, mode="clip") if len(known) == len(choices) else None
    return Whole(_names_of([which, *choices]), values, is_wrong)


def _spoiled_by(operands: Sequence[Whole]) -> Whole:
    """An unknown value. Arithmetic on constants alone does not count: any program has that."""
    wrong = [each for each in operands if each.names and each.is_wrong.any()]
    is_wrong = functools.reduce(np.logical_or, (each.is_wrong for each in wrong), _NOWHERE)
    return Whole(_names_of(wrong), None, is_wrong)


def _names_of(operands: Sequence[Whole]) -> frozenset[str]:
    return frozenset().union(*(operand.names for operand in operands))
