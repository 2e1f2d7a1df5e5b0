"""Refuses a step that needs an NNX model in its constants to change, as dropout does."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.tree_util import keystr

from jaxhooks.extras import loaded
from jaxhooks.ties import variables_in
from jaxhooks.trees import KeyPath, PyTree, Skeleton

# What a value is computed from: the paths of NNX keys in the constants, and `_VARYING`.
_Sources = frozenset[KeyPath]
_VARYING: KeyPath = ()  # anything that can differ from step to step
_DRAWS = ("random_bits", "random_gamma")


def refuse_fixed_draws(jaxpr: Jaxpr, constants: Skeleton, first: int) -> None:
    """Raises if the step draws random numbers that depend on a stream in its constants alone.

    The constants' traced leaves are the inputs of `jaxpr` from the position `first`.
    """
    paths = constants.traced_paths
    keys = _variables(constants.fill([0] * len(paths)), "RngKey")
    if not keys:
        return
    inputs = [frozenset([_VARYING])] * len(jaxpr.invars)
    inputs[first : first + len(paths)] = [frozenset({path[:-1]} & keys.keys()) for path in paths]
    fixed: list[KeyPath] = []
    _follow(jaxpr, inputs, fixed)
    if fixed:
        raise ValueError(
            f"The step draws random numbers from constants{keystr(fixed[0])}. Constants never "
            "change, so every step would get the same numbers, such as one dropout mask. "
            + _cure(fixed[0], keys[fixed[0]])
        )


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
    name, stream = path[0].key, getattr(variable, "tag", None)
    other = "keep the model in the state, with make_state(frozen=...)"
    if stream is not None:
        other = (
            f"give the job a seed and start the step with {name} = nnx.clone({name}); "
            f"nnx.reseed({name}, {stream}=key)"
        )
    return f"Call the model's eval() before training. To keep its training mode, {other}."


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Sources], fixed: list[KeyPath]) -> list[_Sources]:
    """The sources of each output. Adds to `fixed` the keys of the draws that cannot vary."""
    sources = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Sources:
        return frozenset() if isinstance(atom, Literal) else sources.get(atom, frozenset())

    for eqn in jaxpr.eqns:
        outputs = _through(eqn, list(map(read, eqn.invars)), fixed)
        sources.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _through(eqn: JaxprEqn, inputs: list[_Sources], fixed: list[KeyPath]) -> list[_Sources]:
    name, merged = eqn.primitive.name, frozenset[KeyPath]().union(*inputs)
    if name in _DRAWS and _VARYING not in inputs[0]:
        fixed.extend(inputs[0])
    # A cond's first input picks the branch. A loop's first pass stands for all of them.
    picker, operands = (inputs[0], inputs[1:]) if name == "cond" else (frozenset(), inputs)
    results = [
        _follow(body, operands, fixed)
        for body in jaxprs_in_params(eqn.params)
        if (len(body.invars), len(body.outvars)) == (len(operands), len(eqn.outvars))
    ]
    if not results or name == "while":
        return [merged] * len(eqn.outvars)
    return [picker.union(*each) for each in zip(*results, strict=True)]
