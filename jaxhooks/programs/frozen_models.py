"""Refuses a step that needs an NNX model in its constants to change, as dropout does."""

import traceback
from collections.abc import Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.tree_util import keystr

from jaxhooks.extras import loaded
from jaxhooks.jaxprs.primitives import DRAWS
from jaxhooks.jaxprs.sources import Sources, follow, one_each
from jaxhooks.ties import variables_in
from jaxhooks.trees import KeyPath, PyTree, Skeleton


def refuse_fixed_draws(jaxpr: ClosedJaxpr, constants: Skeleton, first: int) -> None:
    """Raises if the step draws random numbers that depend on a stream in its constants alone.

    The constants' traced leaves are the inputs of `jaxpr` from the position `first`.
    """
    paths = constants.traced_paths
    keys = _variables(constants.fill([0] * len(paths)), "RngKey")
    if not keys:
        return
    *streams, varying = one_each(len(keys) + 1)  # the last is all that can differ between steps
    stream_at = dict(zip(keys, streams, strict=True))
    inputs = [varying] * len(jaxpr.in_avals)
    inputs[first : first + len(paths)] = [stream_at.get(path[:-1], 0) for path in paths]

    def visit(eqn: JaxprEqn, sources: list[Sources]) -> None:
        if eqn.primitive.name not in DRAWS or sources[0] & varying:
            return
        for path, stream in stream_at.items():
            if sources[0] & stream:
                raise ValueError(
                    f"The step draws random numbers from constants{keystr(path)}. Constants never "
                    "change, so every step would get the same numbers, such as one dropout mask. "
                    + _cure(path, keys[path])
                )

    follow(jaxpr, inputs, visit)


def explain_mutation(error: Exception, constants: Mapping[str, PyTree]) -> None:
    """If `error` is Flax's refusal to change a variable of the constants, raises a clearer one."""
    if type(error).__name__ != "TraceContextError":
        return
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    for path, variable in _variables(constants, "Variable").items():
        if variable is frame.f_locals.get("self"):
            raise ValueError(
                f"The step changes constants{keystr(path)}, a {type(variable).__name__}, but "
                f"constants never change. {_cure(path, variable)}"
            ) from error


def _variables(tree: PyTree, kind: str) -> dict[KeyPath, Any]:
    nodes = variables_in(tree).items()
    return {path: v for path, v in nodes if isinstance(v, loaded("flax.nnx", kind))}


def _cure(path: KeyPath, variable: Any) -> str:
    name = path[0].key
    stream = getattr(variable, "tag", None)
    other = "keep the model in the state, with make_state(frozen=...)"
    if stream is not None:
        other = (
            f"give the job a seed and start the step with {name} = nnx.clone({name}); "
            f"nnx.reseed({name}, {stream}=key)"
        )
    return f"Call the model's eval() before training. To keep its training mode, {other}."
