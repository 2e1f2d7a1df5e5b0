"""Replaces equations anywhere in a jaxpr."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn


def rewritten(jaxpr: Any, rule: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """`jaxpr` with `rule(equation)` for each equation, at any depth.

    A part in which `rule` changes nothing stays the same object, so JAX's caches still know it.
    """
    if not hasattr(jaxpr, "eqns"):  # open or closed: newer JAX has one class for both
        return jaxpr
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner is not jaxpr:
        new = rewritten(inner, rule)
        return jaxpr if new is inner else jaxpr.replace(jaxpr=new)
    equations = [rule(_with_rewritten_bodies(equation, rule)) for equation in jaxpr.eqns]
    return jaxpr if _are_same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _with_rewritten_bodies(equation: JaxprEqn, rule: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    old, structure = jax.tree.flatten(equation.params)
    new = [rewritten(param, rule) for param in old]
    if _are_same(new, old):
        return equation
    return equation.replace(params=jax.tree.unflatten(structure, new))


def _are_same(new: list[Any], old: list[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
