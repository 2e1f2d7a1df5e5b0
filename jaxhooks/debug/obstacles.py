"""Finds the operations of a step that an accelerator cannot do by itself."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.debug.sites import Site
from jaxhooks.devices.assignment import Device
from jaxhooks.programs.signature import StepCall
from jaxhooks.trees import Skeleton

_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print", "buffer_callback")


def operations(call: StepCall) -> list[Site]:
    """Every operation of the step, however deeply nested. `call` may hold shapes alone."""
    skeleton, leaves = Skeleton.split((call.state, call.batch, call.keywords))

    def flat(leaves: list[Any]) -> list[Any]:
        state, batch, keywords = skeleton.fill(leaves)
        return Skeleton.split(call.fn(state, batch, **keywords))[1]

    with jax.set_mesh(call.mesh):
        return list(_within(jax.make_jaxpr(flat)(leaves).jaxpr, None))


def host_callbacks(sites: list[Site]) -> list[Site]:
    return [site for site in sites if site.eqn.primitive.name in _CALLBACKS]


def unsupported(sites: list[Site], device: Device) -> list[Site]:
    """The operations that compile for the CPU but not for `device`, each tried alone."""
    kinds: dict[Any, list[Site]] = {}
    for site in sites:
        dtypes = [str(getattr(var.aval, "dtype", None)) for var in site.eqn.invars]
        kind = (site.eqn.primitive, site.eqn.params.get("target_name"), *dtypes)
        kinds.setdefault(kind, []).append(site)
    cpu = jax.devices("cpu")[0]
    return [
        site
        for alike in kinds.values()
        if not _compiles(alike[0].eqn, device) and _compiles(alike[0].eqn, cpu)
        for site in alike
    ]


def _within(jaxpr: Jaxpr, outer: Site | None) -> Iterator[Site]:
    for eqn in jaxpr.eqns:
        site, bodies = Site(eqn, outer), list(jaxprs_in_params(eqn.params))
        if not bodies or eqn.primitive.name == "pallas_call":
            yield site
        else:
            for body in bodies:
                yield from _within(body, site)


def _compiles(eqn: JaxprEqn, device: Device) -> bool:
    sharding = NamedSharding(Mesh([device], ("alone",)), PartitionSpec())
    try:
        avals: list[Any] = [var.aval for var in eqn.invars]
        specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in avals]
        alone = jax.jit(lambda *args: eqn.primitive.bind(*args, **eqn.params), keep_unused=True)
        alone.lower(*specs).compile()
    except Exception:
        return False
    return True
