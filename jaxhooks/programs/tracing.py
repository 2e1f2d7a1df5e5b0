"""What the user's step function is called with, its trace, and the checks of what it returns."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.data.layouts import Layout
from jaxhooks.devices.mesh import explain_explicit_axes
from jaxhooks.devices.transfers import fetched, is_offloaded, stored_like
from jaxhooks.jaxprs.primitives import CALLBACKS
from jaxhooks.jaxprs.structure import primitives_in, used_inputs
from jaxhooks.narrowing import Overflow, refuse_those_read
from jaxhooks.programs.callbacks import CallbackTrap
from jaxhooks.programs.frozen_models import explain_mutation, refuse_fixed_draws
from jaxhooks.programs.metrics import Metrics, flatten_metrics
from jaxhooks.programs.state import Constants, conforming_leaves
from jaxhooks.programs.unsaved import refusing_static_changes
from jaxhooks.refs import Refs
from jaxhooks.trees import (
    Leaves,
    PyTree,
    Skeleton,
    TreeDef,
    describe,
    is_key,
    promoted,
    spec_of,
    with_weak_type,
)

COUNTER = jnp.uint32
_CLOSED_OVER = (
    "The function uses a value that was traced earlier, and that is not among its arguments. That "
    "happens if the state's builder closes a function over a member's setting or an array, as in "
    "TrainState.create(tx=optax.sgd(rate)). Keep the value in the state: write "
    "tx=optax.inject_hyperparams(optax.sgd)(rate). Or in a population, read it from `member`."
)


@dataclass(frozen=True)
class StepCall:
    """The step that is about to run: `fn(state, batch, **keywords)`, traced under `mesh`.

    The arrays are on the devices, and valid until training goes on.

    In a population they are as the devices have them: with spare rows, and with a live member in
    the rows of those that have failed or stopped. A tap there has two leading axes: the devices,
    and the rows on each.
    """

    step: int
    fn: Callable[..., Any]
    state: PyTree
    batch: PyTree
    keywords: dict[str, PyTree]  # the key, the constants and what hooks feed
    mesh: Mesh


def _key_of(counter: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(counter[1:]), counter[0])


@dataclass(frozen=True)
class StepSignature:
    """A step function, and the form of all that it gets but the batch and what hooks feed.

    Attributes:
        key_of: makes its `key` from a step's `counter`, if it has a seed.
        refs: where the user has `jax.Ref`s. `fn` takes their values.
        overflows: those of the constants.
    """

    fn: Callable[..., Any]
    skeleton: Skeleton
    specs: Sequence[jax.ShapeDtypeStruct]
    constant_skeleton: Skeleton
    constant_specs: Sequence[jax.ShapeDtypeStruct]
    seed: int | None
    mesh: Mesh
    key_of: Callable[[Array], Array] = _key_of
    refs: Refs = field(default_factory=Refs)
    overflows: Mapping[int, Overflow] = field(default_factory=dict, compare=False)

    @classmethod
    def stateless(cls, fn: Callable[..., Any], constants: Constants, mesh: Mesh) -> Self:
        """A step whose state is None, so that nothing is donated."""
        forms = constants.skeleton, constants.specs
        no_state, _ = Skeleton.split(None)
        return cls(fn, no_state, [], *forms, None, mesh, overflows=constants.overflows)

    @property
    def leaf_names(self) -> list[str]:
        return self.skeleton.names("state")

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def has_offloaded(self) -> bool:
        return any(map(is_offloaded, [*self.specs, *self.constant_specs]))

    def leaves_of(self, state: PyTree, complaint: str) -> list[Any]:
        """The traced leaves of a new state. If it has another form, raises with `complaint`."""
        return conforming_leaves(state, self.skeleton, self.specs, complaint)

    def promoted_by(self, leaves: Sequence[Any]) -> Self:
        """With each weakly typed leaf in the dtype that its fellow in `leaves` promotes it to."""
        specs = [
            promoted(spec, _dtype_of(leaf)) if spec.weak_type else spec
            for spec, leaf in zip(self.specs, leaves, strict=True)
        ]
        is_same = all(new is old for new, old in zip(specs, self.specs, strict=True))
        return self if is_same else replace(self, specs=specs)

    def counter(self, step: int) -> np.ndarray:
        """`step`, then the seed's key. That is an argument, so that all seeds share a program."""
        return np.array([step % 2**32, *self._seed_key], COUNTER)  # as it wraps on the device

    @functools.cached_property
    def _seed_key(self) -> np.ndarray:
        assert self.seed is not None
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            return np.asarray(jax.random.key_data(jax.random.key(self.seed)))

    @property
    def counter_spec(self) -> jax.ShapeDtypeStruct | None:
        return None if self.seed is None else spec_of(self.counter(0), self.replicated)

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


def next_counter(counter: Array) -> Array:
    return jnp.add(counter, (np.arange(len(counter)) == 0).astype(COUNTER))


class Reads(NamedTuple):
    """For each leaf of a step's arguments, whether a result or an effect depends on it."""

    batch: list[bool]
    constants: list[bool]
    fed: list[bool]


class TracedStep:
    """The step as a function of flat lists of arrays. Calling it does not run the user's Python.

    Leaves in host memory go back there after the step. It gets them as they are, to fetch when it
    likes, unless JAX refuses what it then does with them.

    Attributes:
        signature: the one given, unless the step promotes a weakly typed leaf, as in `lax.scan`.
        trap: catches what its host callbacks raise. None if it has none.
        fed, metrics: the shape and dtype of each, by name.
        primitives: the names of the operations in it.
        changes_state: whether any leaf comes out other than it went in.
    """

    def __init__(self, signature: StepSignature, layout: Layout, fed: Mapping[str, PyTree]) -> None:
        self.signature, self.layout, self.fed = signature, layout, fed
        self._fetches_all = False
        try:
            traced = self._trace_until_settled()
        except (TypeError, ValueError):
            if not signature.has_offloaded:
                raise
            self._fetches_all = True
            traced = self._trace_until_settled()
        self.jaxpr, outputs, self.changes_state = traced
        if any(isinstance(value, jax.core.Tracer) for value in self.jaxpr.consts):
            raise TypeError(_CLOSED_OVER)
        if signature.overflows:
            refuse_those_read(signature.overflows, self.reads.constants)
        if signature.specs:  # an evaluation has none, and may well repeat its draws
            first = len(signature.specs) + len(layout.specs)
            refuse_fixed_draws(self.jaxpr, signature.constant_skeleton, first)
        self.metrics: dict[str, jax.ShapeDtypeStruct] = jax.tree.map(spec_of, outputs[1])
        self.primitives = set(primitives_in(self.jaxpr.jaxpr))
        self.trap = CallbackTrap() if self.primitives & CALLBACKS else None
        self._to_run = self.trap.set_in(self.jaxpr) if self.trap else self._as_one_call
        self._outputs: TreeDef = jax.tree.structure(outputs)

    def __call__(self, *arguments: PyTree) -> tuple[Leaves, Metrics]:
        outputs = jaxpr_as_fun(self._to_run)(*jax.tree.leaves(arguments))
        state, metrics = self._outputs.unflatten(map(jnp.asarray, outputs))  # some are literals
        return state, metrics

    @functools.cached_property
    def reads(self) -> Reads:
        used = used_inputs(self.jaxpr)[len(self.signature.specs) :]
        batch_end = len(self.layout.specs)
        constants_end = batch_end + len(self.signature.constant_specs)
        return Reads(used[:batch_end], used[batch_end:constants_end], used[constants_end:])

    def abstract_call(self) -> StepCall:
        """The step, with a `ShapeDtypeStruct` in the place of each array."""
        signature, key = self.signature, None
        if signature.seed is not None:
            key = jax.eval_shape(signature.key_of, signature.counter(0))
            key = key.update(sharding=signature.replicated)
        batch = self.layout.treedef.unflatten(self.layout.specs)
        state, constants = self.as_given(signature.specs), self.as_given(signature.constant_specs)
        return signature.call(0, state, batch, constants, self.fed, key)

    def as_given(self, leaves: Sequence[Any]) -> list[Any]:
        """As the step gets them. Keys are always fetched, since JAX refuses those only later."""
        return [fetched([x])[0] if self._fetches_all or is_key(x) else x for x in leaves]

    def _trace_until_settled(self) -> tuple[ClosedJaxpr, PyTree, bool]:
        while True:
            try:
                return self._trace()
            except _Promotion as promotion:
                (self.signature,) = promotion.args

    def _trace(self) -> tuple[ClosedJaxpr, PyTree, bool]:
        signature, layout = self.signature, self.layout
        changed: list[bool] = []

        def flat(
            state: Leaves, batch: Leaves, constants: Leaves, fed: PyTree, counter: Array | None
        ) -> tuple[Leaves, Metrics]:
            key = None if counter is None else signature.key_of(counter)
            given, constants = self.as_given(state), self.as_given(constants)
            call = signature.call(0, given, layout.treedef.unflatten(batch), constants, fed, key)
            returned, metrics = outputs_of(call)
            _require_settled(signature, returned)
            leaves = signature.leaves_of(
                returned, "The step function changed the form of the state"
            )
            changes = [new is not old for new, old in zip(leaves, given, strict=True)]
            changed.extend(changes)
            triples = zip(leaves, state, changes, strict=True)
            leaves = [_typed_like(new, old) if is_new else old for new, old, is_new in triples]
            return leaves, dict(zip(metrics, fetched(metrics.values()), strict=True))

        arguments = list(signature.specs), layout.specs, signature.constant_specs, self.fed
        trace = jax.make_jaxpr(flat, return_shape=True)
        with jax.set_mesh(signature.mesh), refusing_static_changes(signature.skeleton):
            jaxpr, outputs = trace(*arguments, signature.counter_spec)
            # JAX has kept that trace. A program can take it whole, and not operation by operation.
            self._as_one_call = jax.make_jaxpr(jax.jit(flat))(*arguments, signature.counter_spec)
        return jaxpr, outputs, any(changed)


def _dtype_of(leaf: Any) -> Any:
    return jax.typeof(0 if type(leaf) is int else leaf).dtype  # which refuses a large one


class _Promotion(Exception):
    """The step must be traced again, with the signature that is its argument."""


def _require_settled(signature: StepSignature, returned: PyTree) -> None:
    skeleton, leaves = Skeleton.split(returned)
    is_alike = (skeleton.treedef, len(leaves)) == (signature.skeleton.treedef, len(signature.specs))
    if is_alike and (settled := signature.promoted_by(leaves)) is not signature:
        raise _Promotion(settled)


def outputs_of(call: StepCall) -> tuple[PyTree, Metrics]:
    """Calls the step, and explains the usual mistakes."""
    return _state_and_metrics(_call(call))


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
    except jax.errors.UnexpectedTracerError as error:
        error.add_note(_CLOSED_OVER)
        raise
    except Exception as error:
        if isinstance(error, TypeError):
            _check_signature(call)
        _explain_columns(error, call.batch)
        explain_mutation(error, call.keywords)
        explain_explicit_axes(error, call.mesh)
        raise


def _explain_columns(error: Exception, batch: PyTree) -> None:
    by_name = isinstance(error, TypeError | IndexError) and "string index" in str(error)
    by_attribute = isinstance(error, AttributeError) and error.obj is batch
    is_noted = hasattr(error, "__notes__")  # a population's step calls a member's
    if isinstance(batch, jax.Array) and (by_name or by_attribute) and not is_noted:
        error.add_note(
            f"The batch is one array, a {describe(batch)}, and has no named parts. jh.epochs takes "
            "a DataFrame as one matrix: for its columns by name, give it dict(frame)."
        )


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
    """A loop's state must keep its weak type, its explicit sharding and its kind of memory."""
    wanted = jax.typeof(old)
    array = jnp.asarray(new)
    if jax.typeof(array).sharding.spec != wanted.sharding.spec:
        array = jax.sharding.reshard(array, wanted.sharding.spec)
    return stored_like(with_weak_type(array, wanted.weak_type), old)
