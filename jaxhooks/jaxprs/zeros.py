"""Follows one number through a jaxpr, to see where it turns an update into zero.

A value is known if all of its elements are the same, and it is then held as a vector with an entry
for each sample of that number. All else is unknown, so a zero may be missed but is never made up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.interpreting import bind, interpret
from jaxhooks.jaxprs.primitives import CALLS, ELEMENTWISE, KEEP_ALL_VALUES
from jaxhooks.jaxprs.structure import bodies_of, scan_inputs

_Value = np.ndarray | int | None  # samples, the number of an input as it came, or unknown

_COMPUTED = ELEMENTWISE | {
    *("abs", "and", "ceil", "clamp", "eq", "floor", "ge", "gt", "le", "logistic", "lt", "max"),
    *("min", "ne", "neg", "not", "or", "round", "select_n", "sign", "tanh"),
}


def inputs_that_gain_zero(jaxpr: Any, samples: Mapping[int, np.ndarray]) -> set[int]:
    """The inputs to which zero is added, whichever of their `samples` some other inputs have."""
    size = max(map(len, samples.values()), default=1)
    search = _ZeroSearch(size)
    with jax.set_mesh(None), jax.transfer_guard("allow"), jax.debug_nans(False):
        search.run(jaxpr, [samples.get(index, index) for index in range(len(jaxpr.in_avals))])
    return search.found


class _ZeroSearch:
    def __init__(self, size: int) -> None:
        self.found: set[int] = set()
        self._size = size

    def run(self, jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        return interpret(jaxpr, inputs, self._equation, self._constant)

    def _constant(self, value: Any, aval: Any) -> _Value:
        is_number = getattr(aval, "shape", None) == () and isinstance(aval.dtype, np.dtype)
        return np.full(self._size, np.asarray(value), aval.dtype) if is_number else None

    def _equation(self, _: int, eqn: JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
        name, bodies = eqn.primitive.name, bodies_of(eqn)
        if bodies and name in (*CALLS, "shard_map"):
            return self.run(bodies[0], inputs)
        if name == "cond":
            branches = [self.run(body, inputs[1:]) for body in bodies]
            return [
                each[0] if all(map(_is_zero, each)) else None
                for each in zip(*branches, strict=True)
            ]
        if name == "scan":  # its first turn
            constants, carry, scanned = scan_inputs(eqn, inputs)
            self.run(bodies[0], [*constants, *carry, *[None] * len(scanned)])
        elif len(eqn.outvars) == 1:
            return [self._result(eqn, inputs)]
        return [None] * len(eqn.outvars)

    def _result(self, eqn: JaxprEqn, inputs: list[_Value]) -> _Value:
        name, dtype = eqn.primitive.name, getattr(eqn.outvars[0].aval, "dtype", None)
        first = inputs[0] if inputs else None
        if name in KEEP_ALL_VALUES:
            return first
        if name == "convert_element_type":
            return first.astype(dtype) if isinstance(first, np.ndarray) else first
        if (name == "mul" and any(map(_is_zero, inputs))) or (name == "div" and _is_zero(first)):
            return np.zeros(self._size, dtype)
        if name == "select_n" and all(map(_is_zero, inputs[1:])):
            return inputs[1]
        if name in _COMPUTED and all(isinstance(value, np.ndarray) for value in inputs):
            return np.asarray(bind(eqn.primitive, eqn.params, inputs)[0])
        if name in ("add", "sub") and any(map(_is_zero, inputs)):
            self.found.update(value for value in inputs if isinstance(value, int))
        return None


def _is_zero(value: _Value) -> bool:
    return isinstance(value, np.ndarray) and not value.any()
