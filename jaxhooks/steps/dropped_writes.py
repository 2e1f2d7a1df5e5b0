"""Refuses a loss function whose changes to the model the step would drop."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxhooks.jaxprs.primitives import MOVES, REF_WRITES
from jaxhooks.jaxprs.sources import Sources, follow, one_each
from jaxhooks.jaxprs.structure import operands_in
from jaxhooks.trees import PyTree

# From the model's leaves by name, and the batch's, to those leaves afterwards, and all else.
Loss = Callable[[dict[str, Any], list[Any]], tuple[dict[str, Any], PyTree]]

_CARRYING = {*MOVES, "select_n", "new_ref", "ref", "get"}  # all that `nnx.scan` and its like do


def refuse_dropped_writes(
    loss: Loss,
    leaves: Mapping[str, Any],
    batch: list[Any],
    *,
    parameters: set[str],
    statistics: set[str],
) -> None:
    """Raises if `loss` writes to one of `parameters`, or discards a new one of `statistics`."""
    jaxpr = jax.make_jaxpr(loss)(dict(leaves), batch)
    names = sorted(leaves)
    if written := _written(jaxpr, names) & parameters:
        raise ValueError(
            f"loss_fn writes to the parameter {min(written)!r}, but only the optimizer changes "
            "parameters, so the write would be dropped. To constrain it, do so in the optimizer. "
            "To change it for this call alone, write to a copy, such as nnx.clone(model)."
        )
    if discarded := _discarded(jaxpr, names) & statistics:
        raise ValueError(
            f"loss_fn computes a new {min(discarded)!r} and does not return it, so it would keep "
            "its initial value. End loss_fn with: return loss, metrics, updates. If it is meant "
            "to stay as it is, name it in make_state(frozen=...)."
        )


def _written(jaxpr: Any, names: list[str]) -> set[str]:
    """The leaves that come out other than they went in, or whose refs are written to."""
    *own, other = one_each(len(names) + 1)
    through_refs = 0

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> Sources:
        nonlocal through_refs
        if eqn.primitive.name in REF_WRITES and not sources[0] & other:
            through_refs |= sources[0]
        return 0 if eqn.primitive.name in _CARRYING else other

    inputs = own + [other] * (len(jaxpr.in_avals) - len(own))
    outputs = follow(jaxpr, inputs, visit, constants=other, floats_only=True)
    triples = zip(names, own, outputs, strict=False)
    return {name for name, before, after in triples if after != before or before & through_refs}


def _discarded(jaxpr: Any, names: list[str]) -> set[str]:
    """The leaves that go, with the batch, into an unused array of their own shape."""
    *own, batch = one_each(len(names) + 1)
    used = set(map(id, operands_in(jaxpr.jaxpr)))
    by_shape: dict[tuple[int, ...], Sources] = {}

    def made(variable: Any, sources: Sources) -> None:
        if id(variable) not in used and sources & batch and hasattr(variable.aval, "shape"):
            by_shape[variable.aval.shape] = by_shape.get(variable.aval.shape, 0) | sources

    inputs = own + [batch] * (len(jaxpr.in_avals) - len(own))
    follow(jaxpr, inputs, lambda *_: None, made=made)
    triples = zip(names, own, jaxpr.in_avals, strict=False)
    return {name for name, bit, aval in triples if bit & by_shape.get(aval.shape, 0)}
