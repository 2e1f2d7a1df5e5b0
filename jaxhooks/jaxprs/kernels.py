"""Adapts a function's Pallas kernels to a machine that lacks their platform."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractDevice

from jaxhooks.jaxprs.rewriting import rewritten

_H100 = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")


def with_kernels(change: Callable[[JaxprEqn], Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with `change(equation)` in the place of each call of a kernel."""

    def rule(equation: JaxprEqn) -> Any:
        return change(equation) if equation.primitive.name == "pallas_call" else equation

    def changed(*arguments: Any) -> Any:
        traced, outputs = jax.make_jaxpr(fn, return_shape=True)(*arguments)
        traced = rewritten(traced, rule)
        results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return changed


def interpreted(kernel: JaxprEqn) -> Any:
    """The kernel as ordinary operations, which any platform can run."""
    return kernel.replace(params=kernel.params | {"interpret": True})


def for_an_h100(kernel: JaxprEqn) -> Any:
    """Newer JAX lowers Triton's kernels only for a named GPU. Older JAX assumes this one."""
    with kernel.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(mesh.update(abstract_device=_H100)):
            (any_equation,) = jax.make_jaxpr(jax.lax.neg)(1.0).eqns
    return kernel.replace(ctx=any_equation.ctx)
