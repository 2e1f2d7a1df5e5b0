"""What the user's step function is called with, its trace, and the checks of what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxhooks.data.blocks import Layout
from jaxhooks.programs.metrics import Metrics, flatten_metrics
from jaxhooks.programs.state import Constants, conforming_leaves, primitives_in
from jaxhooks.trees import Leaves, PyTree, Skeleton, TreeDef, spec_of, with_weak_type

COUNTER = jnp.uint32


@dataclass(frozen=True)
class StepCall:
    """The step that is about to run: `fn(state, batch, **keywords)`, traced under `mesh`.

    The arrays are on the devices, and valid until training goes on.
    """

    step: int
    fn: Callable[..., Any]
    state: PyTree
    batch: PyTree
    keywords: dict[str, PyTree]  # the key, the constants and what hooks feed
    mesh: Mesh


@dataclass(frozen=True)
class StepSignature:
    """A step function, and the form of all that it gets but the batch and what hooks feed."""

    fn: Callable[..., Any]
    skeleton: Skeleton
    specs: Sequence[jax.ShapeDtypeStruct]
    constant_skeleton: Skeleton
    constant_specs: Sequence[jax.ShapeDtypeStruct]
    seed: int | None
    mesh: Mesh

    @classmethod
    def stateless(cls, fn: Callable[..., Any], constants: Constants, mesh: Mesh) -> Self:
        """A step whose state is None, so that nothing is donated."""
        return cls(fn, Skeleton.split(None)[0], [], constants.skeleton, constants.specs, None, mesh)

    @property
    def leaf_names(self) -> list[str]:
        return [f"state{keystr(path)}" for path in self.skeleton.traced_paths]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def key(self, number: ArrayLike) -> jax.Array:
        """The random key of step `number`."""
        assert self.seed is not None
        return jax.random.fold_in(jax.random.key(self.seed), number)

    def call(
        self,
        number: int,
        state: Sequence[object],
        batch: PyTree,
        constants: Sequence[object],
        fed: Mapping[str, PyTree],
        key: object,
    ) -> StepCall:
        keywords = self.constant_skeleton.fill(constants)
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
        fed, metrics: the shape and dtype of each, by name.
        primitives: the names of the operations in it.
        changes_state: whether any leaf comes out other than it went in.
    """

    def __init__(self, signature: StepSignature, layout: Layout, fed: Mapping[str, PyTree]) -> None:
        changed: list[bool] = []

        def flat(
            state: Leaves, batch: Leaves, constants: Leaves, fed: PyTree, number: Array
        ) -> tuple[Leaves, Metrics]:
            key = None if signature.seed is None else signature.key(number)
            call = signature.call(0, state, layout.treedef.unflatten(batch), constants, fed, key)
            returned, metrics = _state_and_metrics(_call(call))
            complaint = "The step function changed the form of the state"
            leaves = conforming_leaves(returned, signature.skeleton, signature.specs, complaint)
            changed.extend(new is not old for new, old in zip(leaves, state, strict=True))
            return list(map(_typed_like, leaves, state)), metrics

        number = jax.ShapeDtypeStruct((), COUNTER, sharding=signature.replicated)
        arguments = list(signature.specs), layout.specs, signature.constant_specs, fed, number
        with jax.set_mesh(signature.mesh):
            self.jaxpr, outputs = jax.make_jaxpr(flat, return_shape=True)(*arguments)
        self.signature, self.layout, self.fed = signature, layout, fed
        self.metrics: dict[str, jax.ShapeDtypeStruct] = jax.tree.map(spec_of, outputs[1])
        self.primitives = set(primitives_in(self.jaxpr.jaxpr))
        self.changes_state = any(changed)
        self._outputs: TreeDef = jax.tree.structure(outputs)

    def __call__(self, *arguments: PyTree) -> tuple[Leaves, Metrics]:
        outputs = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        state, metrics = self._outputs.unflatten(map(jnp.asarray, outputs))  # some are literals
        return state, metrics

    def abstract_call(self) -> StepCall:
        """The step, with a `ShapeDtypeStruct` in the place of each array."""
        signature, key = self.signature, None
        if signature.seed is not None:
            key = jax.eval_shape(signature.key, 0).update(sharding=signature.replicated)
        batch = self.layout.treedef.unflatten(self.layout.specs)
        return signature.call(0, signature.specs, batch, signature.constant_specs, self.fed, key)


def _call(call: StepCall) -> object:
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


def _state_and_metrics(returned: object) -> tuple[PyTree, Metrics]:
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
