"""Replaces equations anywhere in a jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxhooks.jaxprs.interpreting import bind, interpret
from jaxhooks.jaxprs.structure import is_jaxpr, jaxprs_in, opened

Rule = Callable[[JaxprEqn], JaxprEqn | list[JaxprEqn]]


def rewritten(jaxpr: Any, rule: Rule) -> Any:
    """`jaxpr` with the one or more equations that `rule` gives for each, at any depth.

    A part in which `rule` changes nothing stays the same object, so JAX's caches still know it.
    """
    inner = opened(jaxpr)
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
    inner = opened(body)
    inputs = list(inner.invars)
    first = [making(inputs[place]) for place in places]
    for place, equation in zip(places, first, strict=True):
        inputs[place] = equation.invars[0]
    new = inner.replace(invars=inputs, eqns=[*first, *inner.eqns])
    return new if inner is body else body.replace(jaxpr=new)


def without_read_only_refs(closed: Any) -> Any:
    """The jaxpr, with plain values in the place of the refs that it makes and only reads whole."""
    refs = {eqn.outvars[0] for eqn in closed.eqns if eqn.primitive.name == "new_ref"}
    if not refs:
        return closed
    for eqn in closed.eqns:
        if eqn.primitive.name != "get" or eqn.params["tree"].num_nodes > 1:
            refs -= {var for var in eqn.invars if not isinstance(var, Literal)}

    def equation(_: int, eqn: Any, values: list[Any]) -> list[Any]:
        ref = {"new_ref": eqn.outvars, "get": eqn.invars}.get(eqn.primitive.name)
        if ref and ref[0] in refs:
            return values
        with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
            return bind(eqn.primitive, eqn.params, values)

    def run(*inputs: Any) -> list[Any]:
        return interpret(closed, inputs, equation, lambda array, _: array)

    return jax.make_jaxpr(run)(*closed.in_avals)


def _with_rewritten_bodies(equation: JaxprEqn, rule: Rule) -> Any:
    if not jaxprs_in(equation):
        return equation
    old, structure = jax.tree.flatten(equation.params)
    new = [rewritten(param, rule) if is_jaxpr(param) else param for param in old]
    if _are_same(new, old):
        return equation
    return equation.replace(params=jax.tree.unflatten(structure, new))


def _are_same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
