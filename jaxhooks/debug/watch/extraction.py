"""Finds the taps and the operations in a jaxpr, and evaluates it so that chosen ones come out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from jaxhooks.debug.sites import Site
from jaxhooks.debug.watch.taps import tap_p
from jaxhooks.jaxprs.interpreting import bind, choose, interpret
from jaxhooks.jaxprs.structure import CALLS, bodies_of, manual_axes, scan_inputs, while_inputs
from jaxhooks.trees import as_numbers, is_key

# The way to a tap: an equation's index, the index of one of its bodies, an equation's index...
# That to an operation ends with the index of one of its results.
Place = tuple[int, ...]


class Tap(NamedTuple):
    """A tap in a jaxpr, or a result of an operation."""

    place: Place
    site: Site
    spec: jax.ShapeDtypeStruct  # of the extracted value


class Tapped(NamedTuple):
    """A tap's value, with a leading axis for each scan, shard_map and vmap around it."""

    value: jax.Array
    reached: jax.Array | None  # over the leading axes; None: nothing can pass the tap by


Wanted = Mapping[Place, str]
Extracted = tuple[list[Any], dict[str, Tapped]]  # the ordinary outputs, and the taps by name
Body = Callable[..., Extracted]


def find_taps(jaxpr: Any) -> Iterator[Tap]:
    """The taps that `extract_taps` can return, in the order of the program."""
    for place, site, stack in _innermost(jaxpr):
        if (eqn := site.eqn).primitive is tap_p:
            spec = _as_numbers(eqn.invars[0].aval)
            shape = tuple(spec.shape[axis] for axis in _mapped_first(eqn, spec.ndim))
            yield Tap(place, site, jax.ShapeDtypeStruct(stack + shape, spec.dtype))


def find_operations(jaxpr: Any) -> Iterator[Tap]:
    """The same for the results of all operations. Calls and loops count by what is in them."""
    for place, site, stack in _innermost(jaxpr):
        for index, var in enumerate(site.eqn.outvars):
            aval: Any = var.aval
            if isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0:
                spec = _as_numbers(aval)
                yield Tap((*place, index), site, spec.update(shape=stack + spec.shape))


def _innermost(
    jaxpr: Any, place: Place = (), outer: Site | None = None, stack: tuple[int, ...] = ()
) -> Iterator[tuple[Place, Site, tuple[int, ...]]]:
    """The equations that hold no others, each with the axes that the loops around it add."""
    for index, eqn in enumerate(jaxpr.eqns):
        site, bodies = Site(eqn, outer), bodies_of(eqn)
        if not bodies:
            yield (*place, index), site, stack
        for number, body in enumerate(bodies):
            yield from _innermost(body, (*place, index, number), site, stack + _stacked_axes(eqn))


def _as_numbers(aval: Any) -> jax.ShapeDtypeStruct:
    spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    spec = jax.eval_shape(as_numbers, spec) if is_key(spec) else spec
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype)


def extract_taps(jaxpr: Any, wanted: Wanted, *args: Any) -> Extracted:
    """Traces `jaxpr` on `args`, less its prints and callbacks, and keeps the `wanted` taps."""
    tapped: dict[str, Tapped] = {}
    by_equation = _by_first_index(wanted)

    def equation(index: int, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, inside = eqn.primitive.name, by_equation.get(index, {})
        with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
            if name in _ONLY_EFFECTS and not eqn.outvars:
                tapped.update(
                    {n: Tapped(_tapped_value(eqn, *inputs), None) for n in inside.values()}
                )
                return []
            if not bodies_of(eqn) or not (eqn.effects or inside):
                outputs = bind(eqn.primitive, eqn.params, inputs)
                for (position,), result in inside.items():
                    tapped[result] = Tapped(as_numbers(jnp.asarray(outputs[position])), None)
                return outputs
            by_body = _by_first_index(inside)
            bodies = [
                partial(extract_taps, body, by_body.get(number, {}))
                for number, body in enumerate(bodies_of(eqn))
            ]
            outputs, found = _RULES[name](eqn, bodies, inputs)
        tapped.update(found)
        return outputs

    return interpret(jaxpr, args, equation, lambda array, _: array), tapped


def _by_first_index(wanted: Wanted) -> Mapping[int, Wanted]:
    groups: dict[int, dict[Place, str]] = {}
    for place, name in wanted.items():
        groups.setdefault(place[0], {})[place[1:]] = name
    return groups


def _tapped_value(eqn: JaxprEqn, x: Any) -> jax.Array:
    value = as_numbers(jnp.asarray(x))
    return value.transpose(_mapped_first(eqn, value.ndim))


def _mapped_first(eqn: JaxprEqn, ndim: int) -> list[int]:
    mapped = eqn.params["mapped_axes"]
    return [*mapped, *(axis for axis in range(ndim) if axis not in mapped)]


def _stacked_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    if eqn.primitive.name == "shard_map":
        return tuple(eqn.params["mesh"].shape[axis] for axis in manual_axes(eqn))
    return (eqn.params["length"],) if eqn.primitive.name == "scan" else ()


def _flagged(body: Body, *args: Any) -> Extracted:
    """What `body` returns, with every tap saying whether it was reached."""
    outputs, tapped = body(*args)
    return outputs, {
        name: Tapped(value, jnp.array(True) if reached is None else reached)
        for name, (value, reached) in tapped.items()
    }


def _unreached(body: Body, *args: Any) -> dict[str, Tapped]:
    """Values of the types that `body` gives, all marked as not reached."""
    traced, shapes = jax.make_jaxpr(lambda: _flagged(body, *args)[1], return_shape=True)()
    zeros = map(zeros_like_aval, traced.out_avals)
    tapped: dict[str, Tapped] = jax.tree.unflatten(jax.tree.structure(shapes), zeros)
    return tapped


def _call(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Extracted:
    return bodies[0](*args)


def _scan(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Extracted:
    consts, first, xs = scan_inputs(eqn, args)

    def iterate(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
        outputs, tapped = bodies[0](*consts, *carry, *x)
        return outputs[: len(carry)], (outputs[len(carry) :], tapped)

    last, (ys, tapped) = jax.lax.scan(
        iterate, first, xs, length=eqn.params["length"], reverse=eqn.params["reverse"]
    )
    return last + ys, tapped


def _cond(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Extracted:
    index, *operands = args
    blanks = {name: tap for body in bodies for name, tap in _unreached(body, *operands).items()}

    def branch(body: Body) -> Extracted:
        outputs, tapped = _flagged(body, *operands)
        return outputs, blanks | tapped

    result: Extracted = jax.lax.switch(index, [partial(branch, body) for body in bodies])
    return result


def _while(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Extracted:
    test_consts, body_consts, start = while_inputs(eqn, args)
    test, body = partial(bodies[0], *test_consts), partial(bodies[1], *body_consts)

    def goes_on(carry: Sequence[Any]) -> Any:
        return test(*carry)[0][0]

    def iterate(before: Extracted) -> Extracted:
        carry, tapped = _flagged(body, *before[0])
        # Under vmap the condition has a value for each lane, and lanes that are done stand still.
        if jnp.ndim(lanes := goes_on(before[0])):
            carry = list(map(partial(choose, lanes), carry, before[0]))
        return carry, {
            name: jax.tree.map(partial(choose, tap.reached), tap, before[1][name])
            for name, tap in tapped.items()
        }

    first = start, _unreached(body, *start)
    last, tapped = jax.lax.while_loop(lambda now: jnp.any(goes_on(now[0])), iterate, first)
    return last, test(*last)[1] | tapped


def _shard_map(eqn: JaxprEqn, bodies: Sequence[Body], args: list[Any]) -> Extracted:
    axes = manual_axes(eqn)

    def on_shard(*shards: Any) -> Extracted:
        outputs, tapped = bodies[0](*shards)
        return outputs, jax.tree.map(lambda x: jnp.expand_dims(x, range(len(axes))), tapped)

    result: Extracted = jax.shard_map(
        on_shard,
        mesh=eqn.params["mesh"],
        axis_names=frozenset(axes),
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=(list(eqn.params["out_specs"]), jax.P(*axes)),
        check_vma=eqn.params["check_vma"],
    )(*args)
    return result


_ONLY_EFFECTS = ("tap", "debug_print", "debug_callback", "io_callback")
_RULES = dict.fromkeys(CALLS, _call) | {
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "shard_map": _shard_map,
}
