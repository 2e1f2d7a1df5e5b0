"""Replaces equations anywhere in a jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

Rule = Callable[[JaxprEqn], JaxprEqn | list[JaxprEqn]]


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """`jaxpr` with the one or more equations that `rule` gives for each, at any depth.

    A part in which `rule` changes nothing stays the same object, so JAX's caches still know it.
    """
    if not hasattr(jaxpr, "eqns"):  # open or closed: newer JAX has one class for both
        return jaxpr
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner is not jaxpr:
        new = rewritten(inner, rule)
        return jaxpr if new is inner else jaxpr.replace(jaxpr=new)
    equations = []
    for equation in jaxpr.eqns:
        replacement = rule(_with_rewritten_bodies(equation, rule))
        equations += replacement if isinstance(replacement, list) else [replacement]
    return jaxpr if _are_same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def with_first(body: Any, places: Sequence[int], making: Callable[[Any], JaxprEqn]) -> Any:
    """`body` with other inputs at `places`: the operand of the equation `making(old input)`."""
    inner = getattr(body, "jaxpr", body)
    inputs = list(inner.invars)
    first = [making(inputs[place]) for place in places]
    for place, equation in zip(places, first, strict=True):
        inputs[place] = equation.invars[0]
    new = inner.replace(invars=inputs, eqns=[*first, *inner.eqns])
    return new if inner is body else body.replace(jaxpr=new)


def _with_rewritten_bodies(equation: JaxprEqn, rule: Rule) -> Any:
    old, structure = jax.tree.flatten(equation.params)
    new = [rewritten(param, rule) for param in old]
    if _are_same(new, old):
        return equation
    return equation.replace(params=jax.tree.unflatten(structure, new))


def _are_same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
