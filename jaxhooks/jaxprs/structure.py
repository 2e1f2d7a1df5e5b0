"""How jaxprs are laid out: their bodies, the operands of their loops, the inputs that they use."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxhooks.jaxprs.primitives import CALLS

T = TypeVar("T")

# The way to an equation: an equation's index, that of one of its bodies, an equation's index...
Place = tuple[int, ...]


def is_jaxpr(value: object) -> bool:
    """Whether the value is a jaxpr, open or closed."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Any) -> Any:
    """The jaxpr without its constants. Newer JAX has one class for open and closed ones."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Any) -> Sequence[Any]:
    """The values that a closed jaxpr holds for its constant variables."""
    return getattr(jaxpr, "consts", ())


def jaxprs_in(eqn: JaxprEqn) -> list[Any]:
    """Every jaxpr among an equation's parameters, a kernel's and a scatter's included."""
    found: list[Any] = []
    for param in eqn.params.values():
        parts = param if isinstance(param, tuple | list) else [param]
        found.extend(filter(is_jaxpr, parts))
    return found


def bodies_of(eqn: JaxprEqn) -> Sequence[Any]:
    """The jaxprs that an interpreter can enter: those of a call, a loop, a cond or a shard_map."""
    name = eqn.primitive.name
    if name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    return jaxprs_in(eqn) if name in (*CALLS, "scan", "cond", "shard_map") else ()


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


def equations_in(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, at any depth."""
    for each in _nested(jaxpr):
        yield from opened(each).eqns


def primitives_in(jaxpr: Any) -> Iterator[str]:
    """The name of each operation, at any depth."""
    return (equation.primitive.name for equation in equations_in(jaxpr))


def operands_in(jaxpr: Any) -> Iterator[Any]:
    """Each variable or literal that an equation reads or a jaxpr returns, at any depth."""
    for each in map(opened, _nested(jaxpr)):
        yield from each.outvars
        for equation in each.eqns:
            yield from equation.invars


def constants_in(jaxpr: Any) -> Iterator[Any]:
    """The arrays and numbers that would be compiled into the program."""
    for each in _nested(jaxpr):
        yield from consts_of(each)
        for equation in opened(each).eqns:
            yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))


def _nested(jaxpr: Any) -> Iterator[Any]:
    """The jaxpr itself, and then those inside it."""
    yield jaxpr
    for equation in opened(jaxpr).eqns:
        for inner in jaxprs_in(equation):
            yield from _nested(inner)


def pruned(closed: ClosedJaxpr, kept: Sequence[bool] | bool = False) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr without its dead code, and which inputs remain. Those that are `kept` do."""
    jaxpr, remaining = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=kept)
    return jaxpr, list(remaining)


def used_inputs(closed: ClosedJaxpr) -> list[bool]:
    """For each input, whether an output or an effect depends on it."""
    return pruned(closed)[1]
