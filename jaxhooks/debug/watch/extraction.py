"""Finds the taps and the operations in a jaxpr, and evaluates it so that chosen ones come out."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxhooks.debug.watch.taps import tap_p
from jaxhooks.jaxprs.control_flow import Collected, Results, stacked_axes
from jaxhooks.jaxprs.interpreting import bind
from jaxhooks.jaxprs.probing import Probe, run_probed
from jaxhooks.jaxprs.sites import Site, operations_in
from jaxhooks.jaxprs.structure import Place
from jaxhooks.trees import as_numbers, is_key


class Tap(NamedTuple):
    """A tap in a jaxpr, or a result of an operation."""

    place: Place  # that of a result ends with its index among the equation's results
    site: Site
    spec: jax.ShapeDtypeStruct  # of the extracted value


Wanted = Mapping[Place, str]


def find_taps(jaxpr: Any) -> Iterator[Tap]:
    """The taps that `extract_taps` can return, in the order of the program."""
    for place, site in operations_in(jaxpr):
        eqn = site.eqn
        if eqn.primitive is tap_p:
            spec = _as_numbers(eqn.invars[0].aval)
            shape = tuple(spec.shape[axis] for axis in _mapped_first(eqn, spec.ndim))
            yield Tap(place, site, jax.ShapeDtypeStruct(_leading_axes(site) + shape, spec.dtype))


def find_operations(jaxpr: Any) -> Iterator[Tap]:
    """The results of all operations, as taps. Calls and loops count by what is in them."""
    for place, site in operations_in(jaxpr):
        for index, var in enumerate(site.eqn.outvars):
            aval: Any = var.aval
            if isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0:
                spec = _as_numbers(aval)
                yield Tap(
                    (*place, index), site, spec.update(shape=_leading_axes(site) + spec.shape)
                )


def _leading_axes(site: Site) -> tuple[int, ...]:
    """The sizes of the axes that the scans and shard_maps around an operation give its values."""
    outermost_first = reversed([*site.outwards()])
    return tuple(size for eqn in outermost_first for size in stacked_axes(eqn))


def _as_numbers(aval: Any) -> jax.ShapeDtypeStruct:
    spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    spec = jax.eval_shape(as_numbers, spec) if is_key(spec) else spec
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype)


def extract_taps(jaxpr: Any, wanted: Wanted, *args: Any) -> Results:
    """Traces `jaxpr` on `args`, less its prints and callbacks, and keeps the `wanted` taps."""
    probes: dict[Place, Probe] = {}
    results: dict[Place, dict[int, str]] = {}
    for place, name in wanted.items():
        if len(place) % 2:  # an equation's, and not a result's
            probes[place] = partial(_keep_tap, name)
        else:
            results.setdefault(place[:-1], {})[place[-1]] = name
    probes |= {place: partial(_keep_results, names) for place, names in results.items()}
    return run_probed(jaxpr, probes, *args)


def _keep_tap(name: str, eqn: JaxprEqn, inputs: list[Any]) -> Results:
    return [], {name: Collected(_tapped_value(eqn, *inputs), None)}


def _keep_results(names: Mapping[int, str], eqn: JaxprEqn, inputs: list[Any]) -> Results:
    outputs = bind(eqn.primitive, eqn.params, inputs)
    kept = {name: as_numbers(jnp.asarray(outputs[position])) for position, name in names.items()}
    return outputs, {name: Collected(value, None) for name, value in kept.items()}


def _tapped_value(eqn: JaxprEqn, x: Any) -> jax.Array:
    value = as_numbers(jnp.asarray(x))
    return value.transpose(_mapped_first(eqn, value.ndim))


def _mapped_first(eqn: JaxprEqn, ndim: int) -> list[int]:
    mapped = eqn.params["mapped_axes"]
    return [*mapped, *(axis for axis in range(ndim) if axis not in mapped)]
