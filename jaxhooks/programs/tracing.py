"""Traces the user's step function, once for each layout of batch, and checks what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.data.layout import Layout
from jaxhooks.programs.conformance import conforming_leaves
from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.signature import StepCall
from jaxhooks.programs.state import Constants, primitives_in
from jaxhooks.trees import Skeleton, TreeDef, spec_of, with_weak_type

COUNTER = jnp.uint32


@dataclass(frozen=True)
class StepSignature:
    """A step function, and the form of all that it gets but the batch and what hooks feed."""

    fn: Callable[..., Any]
    skeleton: Skeleton
    specs: Sequence[jax.ShapeDtypeStruct]
    constants: Constants
    seed: int | None
    mesh: Mesh

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def key(self, number: Any) -> jax.Array:
        """The random key of step `number`."""
        assert self.seed is not None
        return jax.random.fold_in(jax.random.key(self.seed), number)

    def call(
        self,
        number: int,
        state: Sequence[Any],
        batch: Any,
        constants: Sequence[Any],
        fed: Mapping[str, Any],
        key: Any,
    ) -> StepCall:
        keywords = self.constants.skeleton.fill(constants)
        for name, value in (*fed.items(), *([] if key is None else [("key", key)])):
            if name in keywords:
                raise ValueError(
                    f"The step would get {name}= twice, from two of seed, constants and the hooks' "
                    "feed. Rename one of them."
                )
            keywords[name] = value
        return StepCall(number, self.fn, self.skeleton.fill(state), batch, keywords, self.mesh)


class TracedStep:
    """The step as a function of flat lists of arrays. Calling it does not run the user's Python.

    Attributes:
        metrics: the shape and dtype of each.
        primitives: the names of the operations in it.
        changes_state: whether any leaf comes out other than it went in.
    """

    def __init__(self, step: StepSignature, layout: Layout, fed: Mapping[str, Any]) -> None:
        def flat(state: Any, batch: Any, constants: Any, fed: Any, number: Any) -> Any:
            key = None if step.seed is None else step.key(number)
            call = step.call(0, state, layout.treedef.unflatten(batch), constants, fed, key)
            returned, metrics = _state_and_metrics(_call(call))
            complaint = "The step function changed the form of the state"
            leaves = conforming_leaves(returned, step.skeleton, step.specs, complaint)
            self.changes_state = any(new is not old for new, old in zip(leaves, state, strict=True))
            if step.mesh.explicit_axes:
                metrics = jax.sharding.reshard(metrics, PartitionSpec())
            return list(map(_typed_like, leaves, state)), metrics

        number = jax.ShapeDtypeStruct((), COUNTER, sharding=step.replicated)
        arguments = list(step.specs), layout.specs, step.constants.specs, fed, number
        with jax.set_mesh(step.mesh):
            self.jaxpr, outputs = jax.make_jaxpr(flat, return_shape=True)(*arguments)
        self._outputs: TreeDef = jax.tree.structure(outputs)
        self.metrics: dict[str, jax.ShapeDtypeStruct] = jax.tree.map(spec_of, outputs[1])
        self.primitives = set(primitives_in(self.jaxpr.jaxpr))

    def __call__(self, *arguments: Any) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        outputs = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        state, metrics = self._outputs.unflatten(map(jnp.asarray, outputs))  # some are literals
        return state, metrics


def _call(call: StepCall) -> Any:
    try:
        return call.fn(call.state, call.batch, **call.keywords)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise ValueError(
            f"The step function needs a pmap axis ({str(error).split('.')[0]}). Here it sees the "
            "whole batch, and the compiler shares out the work: remove pmean, psum and axis_name, "
            "or wrap that part in jax.shard_map."
        ) from error
    except TypeError:
        _check_signature(call)
        raise


def _check_signature(call: StepCall) -> None:
    try:
        signature = inspect.signature(call.fn)
    except ValueError:
        return
    try:
        signature.bind(call.state, call.batch, **call.keywords)
    except TypeError as error:
        given = "".join(f", {name}=..." for name in call.keywords)
        raise TypeError(
            f"The step function takes {signature}, but is called with (state, batch{given}): "
            f"{error}. It gets key= if the job has a seed, and a keyword for each constant and "
            "each value that a hook feeds."
        ) from None


def _state_and_metrics(returned: Any) -> tuple[Any, dict[str, jax.Array]]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        size = f" of {len(returned)}" if isinstance(returned, tuple) else ""
        found = "one array" if isinstance(returned, jax.Array) else type(returned).__name__ + size
        raise TypeError(
            f"The step function must return (state, metrics), but returned {found}. "
            "End it with: return state, {'loss': loss}"
        )
    return returned[0], flatten_metrics(returned[1])


def _typed_like(new: Any, old: jax.Array) -> jax.Array:
    """A loop's state must keep its weak type and its explicit sharding."""
    wanted = jax.typeof(old)
    array = jnp.asarray(new)
    if jax.typeof(array).sharding.spec != wanted.sharding.spec:
        array = jax.sharding.reshard(array, wanted.sharding.spec)
    return with_weak_type(array, wanted.weak_type)
