"""Follows each input of a jaxpr to the values that are computed from it."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.interpreting import interpret
from jaxhooks.jaxprs.structure import bodies_of, scan_inputs, while_inputs

Sources = int  # a set, with a bit for each source that the caller tells apart
Visit = Callable[[JaxprEqn, list[Sources]], Sources | None]


def follow(
    jaxpr: Any,
    inputs: Sequence[Sources],
    visit: Visit,
    *,
    constants: Sources = 0,
    floats_only: bool = False,
    made: Callable[[Any, Sources], None] = lambda variable, sources: None,
) -> list[Sources]:
    """The sources of each output, given those of each input and of all constants.

    `visit(equation, sources)` sees each equation that has no body, at any depth, with the sources
    of its operands. Its results have all of those, and any that `visit` returns. In a loop it is
    seen until its sources stop growing. With `floats_only`, no other value has a source.
    `made(variable, sources)` sees each result of any equation.
    """

    def run(body: Any, inputs: Sequence[Sources]) -> list[Sources]:
        return interpret(body, inputs, equation, lambda _, aval: kept(constants, aval))

    def kept(sources: Sources, aval: Any) -> Sources:
        is_float = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
        return sources if is_float or not floats_only else 0

    def loop(body: Any, fixed: list[Sources], carry: list[Sources], xs: list[Sources]) -> Any:
        while True:
            outputs = run(body, [*fixed, *carry, *xs])
            grown = list(map(operator.or_, carry, outputs))
            if grown == carry:
                return carry + outputs[len(carry) :]
            carry = grown

    def equation(_: int, eqn: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
        name, bodies = eqn.primitive.name, bodies_of(eqn)
        if not bodies:
            outputs = [union(inputs) | (visit(eqn, inputs) or 0)] * len(eqn.outvars)
        elif name == "scan":
            outputs = loop(bodies[0], *scan_inputs(eqn, inputs))
        elif name == "while":
            of_test, of_body, carry = while_inputs(eqn, inputs)
            carry = loop(bodies[1], of_body, carry, [])
            (test,) = run(bodies[0], [*of_test, *carry])
            outputs = [each | test for each in carry]
        elif name == "cond":
            branches = [run(body, inputs[1:]) for body in bodies]
            outputs = [union([inputs[0], *each]) for each in zip(*branches, strict=True)]
        else:
            outputs = run(bodies[0], inputs)
        outputs = [kept(each, var.aval) for each, var in zip(outputs, eqn.outvars, strict=True)]
        for variable, sources in zip(eqn.outvars, outputs, strict=True):
            made(variable, sources)
        return outputs

    return run(jaxpr, inputs)


def one_each(count: int) -> list[Sources]:
    return [1 << number for number in range(count)]


def union(sources: Iterable[Sources]) -> Sources:
    return functools.reduce(operator.or_, sources, 0)
