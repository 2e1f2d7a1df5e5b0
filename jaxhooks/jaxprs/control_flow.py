"""Traces a call, a loop, a cond or a shard_map again, with other functions as its bodies.

Beside its ordinary outputs, a body may collect values by name. Those are carried out of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from jaxhooks.jaxprs.primitives import CALLS
from jaxhooks.jaxprs.structure import manual_axes, scan_inputs, while_inputs


class Collected(NamedTuple):
    """A value from inside a body, with a leading axis for each scan and shard_map around it."""

    value: jax.Array
    reached: jax.Array | None  # over the leading axes; None if no branch or loop can pass it by


Results = tuple[list[Any], dict[str, Collected]]  # the ordinary outputs, and what was collected
Body = Callable[..., Results]


def with_bodies(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Results:
    """The equation's results, with `bodies` in the place of the jaxprs that `bodies_of` gives.

    A body may be traced more than once. An operand may be a pytree, unless a loop carries it.
    """
    name = eqn.primitive.name
    if name in CALLS:
        return bodies[0](*args)
    return _RULES[name](eqn, bodies, args)


def stacked_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    """The sizes of the leading axes that the equation adds to what its bodies collect."""
    if eqn.primitive.name == "shard_map":
        return tuple(eqn.params["mesh"].shape[axis] for axis in manual_axes(eqn))
    return (eqn.params["length"],) if eqn.primitive.name == "scan" else ()


def has_lanes(loop: JaxprEqn) -> bool:
    """Whether a while loop is under vmap, so that each lane has a condition of its own."""
    return bool(loop.params["cond_jaxpr"].out_avals[0].shape)


def choose(mask: Any, new: Any, old: Any) -> Any:
    """`new` where `mask`, which covers the leading axes, is set. Elsewhere `old`."""
    return jnp.where(jnp.expand_dims(mask, range(jnp.ndim(mask), jnp.ndim(new))), new, old)


def _flagged(body: Body, *args: Any) -> Results:
    """What `body` returns, with each collected value saying whether it was reached."""
    outputs, collected = body(*args)
    return outputs, {
        name: Collected(value, jnp.array(True) if reached is None else reached)
        for name, (value, reached) in collected.items()
    }


def _unreached(body: Body, *args: Any) -> dict[str, Collected]:
    """Values of the types that `body` gives, all marked as not reached."""
    traced, shapes = jax.make_jaxpr(lambda: _flagged(body, *args)[1], return_shape=True)()
    zeros = map(zeros_like_aval, traced.out_avals)
    collected: dict[str, Collected] = jax.tree.unflatten(jax.tree.structure(shapes), zeros)
    return collected


def _scan(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Results:
    consts, first, xs = scan_inputs(eqn, args)

    def iterate(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
        outputs, collected = bodies[0](*consts, *carry, *x)
        return outputs[: len(carry)], (outputs[len(carry) :], collected)

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    options["length"] = None if xs else eqn.params["length"]  # JAX refuses to be told a free one
    last, (ys, collected) = jax.lax.scan(iterate, first, xs, **options)
    return last + ys, collected


def _cond(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Results:
    index, *operands = args
    blanks = {name: blank for body in bodies for name, blank in _unreached(body, *operands).items()}

    def branch(body: Body) -> Results:
        outputs, collected = _flagged(body, *operands)
        return outputs, blanks | collected

    result: Results = jax.lax.switch(index, [partial(branch, body) for body in bodies])
    return result


def _while(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Results:
    test_consts, body_consts, start = while_inputs(eqn, args)
    test = partial(bodies[0], *test_consts)
    body = partial(bodies[1], *body_consts)

    def goes_on(carry: Sequence[Any]) -> Any:
        return test(*carry)[0][0]

    def iterate(before: Results) -> Results:
        carry, collected = _flagged(body, *before[0])
        if has_lanes(eqn):  # those that are done stand still
            carry = list(map(partial(choose, goes_on(before[0])), carry, before[0]))
        return carry, {
            name: jax.tree.map(partial(choose, new.reached), new, before[1][name])
            for name, new in collected.items()
        }

    first = start, _unreached(body, *start)
    last, collected = jax.lax.while_loop(lambda now: jnp.any(goes_on(now[0])), iterate, first)
    if _unreached(test, *last):  # the condition collects too, and its last call counts
        collected = test(*last)[1] | collected
    return last, collected


def _shard_map(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Results:
    axes = manual_axes(eqn)

    def on_shard(*shards: Any) -> Results:
        outputs, collected = bodies[0](*shards)
        return outputs, jax.tree.map(lambda x: jnp.expand_dims(x, range(len(axes))), collected)

    result: Results = jax.shard_map(
        on_shard,
        mesh=eqn.params["mesh"],
        axis_names=frozenset(axes),
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=(list(eqn.params["out_specs"]), jax.P(*axes)),
        check_vma=eqn.params["check_vma"],
    )(*args)
    return result


_RULES = {"scan": _scan, "cond": _cond, "while": _while, "shard_map": _shard_map}
