"""How jaxprs are laid out: their bodies, the operands of their loops, the inputs that they use."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

T = TypeVar("T")

# The step is differentiated already, so remats and custom derivatives are plain calls too.
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
# Arithmetic that can turn finite numbers into NaN or inf, each element of its result by itself.
ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "integer_pow", "square", "sqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "lgamma", "digamma", "erf_inv", "sin", "cos", "tan"),
    *("asin", "acos", "sinh", "cosh", "acosh", "atanh", "rsqrt", "convert_element_type"),
}
# These give their operand again, at most in another dtype or on other devices.
SAME_VALUES = {
    *("copy", "name", "stop_gradient", "convert_element_type"),
    *("sharding_constraint", "reshard", "device_put", "optimization_barrier"),
}
# These only pick, repeat or rearrange elements.
MOVES = {
    *SAME_VALUES,
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "gather"),
    *("concatenate", "stack", "unstack", "split", "rev", "tile", "pad"),
}


def bodies_of(eqn: JaxprEqn) -> Sequence[Any]:
    """The jaxprs of a call, a loop, a cond or a shard_map. Other equations are not opened."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        return params["cond_jaxpr"], params["body_jaxpr"]
    if name == "cond":
        return tuple(params["branches"])
    if name in (*CALLS, "scan", "shard_map"):
        return [params[key] for key in ("jaxpr", "call_jaxpr") if key in params]
    return ()


def scan_inputs(eqn: JaxprEqn, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """A scan's constants, its first carry, and what it scans over."""

    # JAX's versions spell these counts differently, but only what is scanned changes its rank.
    def unscanned(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outside, inside, strict=True))

    end = unscanned(eqn.invars, eqn.params["jaxpr"].in_avals)
    middle = end - unscanned(eqn.outvars, eqn.params["jaxpr"].out_avals)
    return inputs[:middle], inputs[middle:end], inputs[end:]


def while_inputs(eqn: JaxprEqn, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants of a while loop's condition, those of its body, and its first carry."""
    middle = eqn.params["cond_nconsts"]
    end = middle + eqn.params["body_nconsts"]
    return inputs[:middle], inputs[middle:end], inputs[end:]


def manual_axes(eqn: JaxprEqn) -> tuple[str, ...]:
    """The axes that a shard_map maps over, in the order of its mesh."""
    manual = eqn.params["newly_manual_axes"]
    return tuple(axis for axis in eqn.params["mesh"].axis_names if axis in manual)


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Its own, and then those of its bodies, at any depth."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations_in(inner)


def primitives_in(jaxpr: Jaxpr) -> Iterator[str]:
    """The name of each operation, at any depth."""
    return (equation.primitive.name for equation in equations_in(jaxpr))


def operands_in(jaxpr: Jaxpr) -> Iterator[Any]:
    """Each variable or literal that an equation reads or a jaxpr returns, at any depth."""
    yield from jaxpr.outvars
    for equation in jaxpr.eqns:
        yield from equation.invars
    for inner in subjaxprs(jaxpr):
        yield from operands_in(inner)


def used_inputs(closed: ClosedJaxpr) -> list[bool]:
    """For each input, whether an output or an effect depends on it."""
    return list(dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[1])
