"""Runs a jaxpr one equation at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive

from jaxhooks.jaxprs.structure import consts_of, opened

T = TypeVar("T")


@functools.cache
def trace_variant() -> Any:
    """Within `trace_variant()(name)`, JAX caches traces apart from all others.

    The first call outdates what its caches hold, which is why that is not done on import.
    """
    return jax.make_user_context(default_value=None)


def interpret(
    jaxpr: Any,
    inputs: Sequence[T],
    equation: Callable[[int, JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T],
) -> list[T]:
    """The outputs of a jaxpr, open or closed.

    `equation(index, eqn, inputs)` gives an equation's outputs, and `constant(array, aval)` a value.
    """
    consts = consts_of(jaxpr)
    jaxpr = opened(jaxpr)
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> T:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for index, eqn in enumerate(jaxpr.eqns):
        outputs = equation(index, eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(primitive: Primitive, params: dict[str, Any], args: Sequence[Any]) -> list[Any]:
    """The results of an equation with these `params`."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """What is traced in here has the equation's source line, scopes and mesh."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
    with source, eqn.ctx.manager:
        yield


def rebind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """The results of the equation for other operands."""
    with in_place_of(eqn):
        return bind(eqn.primitive, eqn.params, args)


def can_call_again(eqn: JaxprEqn) -> bool:
    """Whether it is a remat, or a jit that sets no sharding."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name == "remat2"
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def call_again(eqn: JaxprEqn, fn: Callable[..., list[T]], inputs: Sequence[T]) -> list[T]:
    """`fn(*inputs)` under the jit or remat that `eqn` is. The inputs may be pytrees."""

    def body(*inputs: T) -> list[T]:
        return fn(*inputs)

    if eqn.primitive.name == "jit":
        body.__name__ = body.__qualname__ = eqn.params["name"]
        wrapped: Callable[..., list[T]] = jax.jit(body)
    else:
        prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
        wrapped = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])
    with in_place_of(eqn):
        return wrapped(*inputs)
