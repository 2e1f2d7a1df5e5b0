"""Turns one member's builder, step and evaluation into those of a whole population."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks import checks
from jaxhooks.devices.transfers import moving_data
from jaxhooks.escaping import some_of
from jaxhooks.narrowing import refuse_overflows
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout, as_python_would
from jaxhooks.population.members import MemberConfig
from jaxhooks.population.settings import leaves_built_from, require_exact_settings
from jaxhooks.programs.metrics import Metrics
from jaxhooks.programs.state import split_state
from jaxhooks.programs.tracing import StepCall, StepSignature, outputs_of
from jaxhooks.refs import RefPlaces
from jaxhooks.trees import Leaves, PyTree, Skeleton, is_builder, is_key

# The names of the `vmap`s over the slots of a device, and if there is one, over the devices.
SLOT_AXIS, DEVICE_AXIS = "jaxhooks_slots", "jaxhooks_devices"

T = TypeVar("T")
TracedSettings = Mapping[str, Any]
MemberFunction = Callable[[PyTree, PyTree, TracedSettings], tuple[PyTree, Metrics]]


class MembersBuilder:
    """Builds the state of all members, from one member's builder or from a state for all.

    Attributes:
        used: once it is traced, the settings on which the state depends, each with its leaves.
        of_one: then, the jaxpr of one member's leaves, from the settings that are its `names`.
    """

    of_one: ClosedJaxpr

    def __init__(self, state: PyTree, member_layout: MemberLayout) -> None:
        self.used: dict[str, set[int]] = {}
        self._state, self._member_layout = state, member_layout
        self.names = [
            n for n in member_layout.columns if is_builder(state) and checks.takes(state, n)
        ]
        if is_builder(state):
            _check_keywords(state, self.names, member_layout.population.given[0])

    def __call__(self) -> PyTree:
        skeletons, refs = [], []

        def build(settings: TracedSettings) -> Leaves:
            state = self._state(**settings) if is_builder(self._state) else self._state
            skeleton, leaves = split_state(state)
            skeletons.append(skeleton)
            refs.append(RefPlaces.of(state))
            return leaves

        def one(*values: jax.Array) -> Leaves:
            settings = dict(zip(self.names, values, strict=True))
            return _with_traced(build, settings, self._member_layout.population.configs[0])

        layout = self._member_layout
        columns = [as_python_would(jnp.asarray(layout.columns[name])) for name in self.names]
        self.of_one = jax.make_jaxpr(one)(*(column[0] for column in columns))
        require_exact_settings(self.of_one, self.names, layout)
        self.used = leaves_built_from(self.of_one, self.names)
        leaves = _for_each_member(self.of_one, columns, len(layout.population))
        return refs[0].with_refs(skeletons[0].fill(leaves))

    def scalars(self) -> "BuiltScalars":
        """Once it is traced. The result does not keep the state's builder alive."""
        avals = self.of_one.out_avals
        numbers = {i for i, aval in enumerate(avals) if not aval.shape and not is_key(aval)}
        leaves = {name: indices & numbers for name, indices in self.used.items()}
        return BuiltScalars(self.of_one if any(leaves.values()) else None, self.names, leaves)


class BuiltScalars:
    """The scalar leaves that a builder makes from settings, such as an optimizer's rate.

    Attributes:
        leaves: for each setting on which the initial state depends, the indices of those leaves.
    """

    def __init__(
        self, of_one: ClosedJaxpr | None, names: Sequence[str], leaves: Mapping[str, set[int]]
    ) -> None:
        self.leaves = leaves
        self._names = names
        self._indices = indices = sorted(set[int]().union(*leaves.values()))

        def build(columns: Leaves) -> Leaves:
            assert of_one is not None
            built = _for_each_member(of_one, list(map(as_python_would, columns)), len(columns[0]))
            return [built[index] for index in indices]

        self._build = build

    def values(self, layout: MemberLayout) -> dict[int, np.ndarray]:
        """By leaf, what the builder would give each member for its settings in `layout`."""
        everywhere = NamedSharding(layout.mesh, PartitionSpec())
        with moving_data(), jax.set_mesh(layout.mesh):
            built = jax.jit(self._build, out_shardings=everywhere)(
                [layout.columns[name] for name in self._names]
            )
        return dict(zip(self._indices, jax.device_get(built), strict=True))


def _for_each_member(of_one: ClosedJaxpr, columns: Leaves, count: int) -> Leaves:
    run = jaxpr_as_fun(of_one)
    return cast(Leaves, jax.vmap(lambda row: run(*row), axis_size=count)(columns))


@dataclass(frozen=True)
class MembersStep:
    """The step of all members.

    With `has_own_seeds` its `key` is only the step's number, from which each member makes its own.
    With `has_own_batches` its batch has a row for each slot, as its state has.
    """

    fn: Callable[..., Any]
    member_layout: MemberLayout
    has_own_seeds: bool
    has_own_batches: bool = False

    def __call__(self, state: PyTree, batch: PyTree, **keywords: Any) -> tuple[PyTree, Metrics]:
        arrays = keywords.pop(MEMBER_ARRAYS)

        def one(own: PyTree, shared: PyTree, member: TracedSettings) -> tuple[PyTree, Metrics]:
            state, batch = own if self.has_own_batches else (own, shared[0])
            call = StepCall(0, self.fn, state, batch, shared[1], self.member_layout.mesh)
            return outputs_of(self._own(call, member))

        if self.has_own_batches:
            return over_members(one, self.member_layout, arrays, (state, batch), (None, keywords))
        return over_members(one, self.member_layout, arrays, state, (batch, keywords))

    def alone(self, call: StepCall, member: int) -> StepCall:
        """That member's part of a step of all, as a job of its own would take it."""
        keywords = dict(call.keywords)
        skeleton, leaves = Skeleton.split((call.state, keywords.pop(MEMBER_ARRAYS)["settings"]))
        state, settings = skeleton.fill(self.member_layout.row_of(leaves, member))
        if self.has_own_batches:
            skeleton, leaves = Skeleton.split(call.batch)
            call = replace(call, batch=skeleton.fill(self.member_layout.row_of(leaves, member)))
        with jax.transfer_guard("allow"):
            settings = jax.tree.map(as_python_would, settings)
            return self._own(replace(call, fn=self.fn, state=state, keywords=keywords), settings)

    def _own(self, call: StepCall, member: TracedSettings) -> StepCall:
        keywords = with_member(self.fn, call.keywords, member)
        if self.has_own_seeds:
            keywords["key"] = jax.random.fold_in(jax.random.key(member["seed"]), keywords["key"])
        return replace(call, keywords=keywords)


def with_users_step(
    signature: StepSignature, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> StepSignature:
    """With the step of one member, or of a lone job, wrapped. The same object if it stays."""
    step = signature.fn
    own = step.fn if isinstance(step, MembersStep) else step
    wrapped = wrap(own)
    if wrapped is own:
        return signature
    return replace(signature, fn=wrapped if own is step else replace(cast(Any, step), fn=wrapped))


def step_number(counter: jax.Array) -> jax.Array:
    return counter[0]


def with_member(
    fn: Callable[..., Any], keywords: Mapping[str, Any], member: TracedSettings
) -> dict[str, Any]:
    if "member" in keywords:
        raise ValueError(
            "A constant or a fed value is named 'member', as the members' settings are. Rename it."
        )
    return {**keywords, "member": dict(member)} if checks.takes(fn, "member") else dict(keywords)


def over_members(
    fn: MemberFunction, member_layout: MemberLayout, arrays: PyTree, state: PyTree, shared: PyTree
) -> tuple[PyTree, Metrics]:
    """`fn(state, shared, settings)` for each row of `state`, on the device that has the row.

    The metrics of a row that is not active are NaN, or 0 in a dtype that has none.
    """
    (own, leaves), (common, common_leaves) = Skeleton.split(state), Skeleton.split(shared)
    found: list[tuple[Skeleton, list[int | None], list[str]]] = []

    def one(
        leaves: Leaves, arrays: PyTree, common_leaves: Leaves, *, explains: bool
    ) -> tuple[Leaves, Metrics]:
        def run(settings: TracedSettings) -> tuple[PyTree, Metrics]:
            return fn(own.fill(leaves), common.fill(common_leaves), settings)

        settings = jax.tree.map(as_python_would, arrays["settings"])
        config = member_layout.population.configs[0]
        returned, metrics = _with_traced(run, settings, config) if explains else run(settings)
        refuse_overflows("state", returned)
        skeleton, new = Skeleton.split(returned)
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        # The metrics' names are kept in their order, since JAX sorts a dict's keys.
        found.append((skeleton, [places.get(id(leaf)) for leaf in new], [*metrics]))
        changed = [jnp.asarray(leaf) for leaf in new if id(leaf) not in places]
        return changed, {name: _if_active(x, arrays["is_active"]) for name, x in metrics.items()}

    def each(*, explains: bool) -> Callable[..., Any]:
        explaining = functools.partial(one, explains=explains)
        return jax.vmap(explaining, in_axes=(0, 0, None), axis_name=SLOT_AXIS)

    mesh, spec, results = member_layout.mesh, member_layout.spec, None
    with contextlib.suppress(Exception):  # if the fault is the function's own, it recurs below
        results = jax.shard_map(
            each(explains=False),
            mesh=mesh,
            in_specs=(spec, spec, PartitionSpec()),
            out_specs=spec,
            check_vma=False,
        )(leaves, arrays, common_leaves)
    if results is None:
        results = _over_devices(each(explains=True), member_layout, leaves, arrays, common_leaves)
    changed, metrics = results
    (skeleton, places, names), new = found[-1], iter(changed)
    state = skeleton.fill(next(new) if place is None else leaves[place] for place in places)
    return state, {name: metrics[name] for name in names}


def _over_devices(
    fn: Callable[..., Any], layout: MemberLayout, leaves: Leaves, arrays: PyTree, common: Leaves
) -> PyTree:
    """Does with a `vmap` what `shard_map` would, and leaves the splitting to the compiler.

    JAX's `shard_map` refuses a function that computes while it is traced, as Diffrax does.
    """
    devices = layout.mesh.size
    parts = jax.tree.map(
        lambda x: x.reshape(devices, len(x) // devices, *x.shape[1:]), (leaves, arrays)
    )
    results = jax.vmap(fn, in_axes=(0, 0, None), axis_name=DEVICE_AXIS)(*parts, common)
    rows = jax.tree.map(lambda x: x.reshape(layout.rows, *x.shape[2:]), results)
    return jax.lax.with_sharding_constraint(rows, NamedSharding(layout.mesh, layout.spec))


def _if_active(metric: jax.Array, is_active: jax.Array) -> jax.Array:
    blank = jnp.nan if jnp.issubdtype(metric.dtype, jnp.inexact) else 0
    return jnp.where(is_active, metric, jnp.full_like(metric, blank))


def _with_traced(
    fn: Callable[[TracedSettings], T], settings: TracedSettings, config: MemberConfig
) -> T:
    """`fn(settings)`. If only their being traced makes it fail, the error names those to blame."""

    def works_with(*traced: str) -> bool:
        mixed = {
            name: value if name in traced else config[name] for name, value in settings.items()
        }
        try:
            jax.eval_shape(lambda: fn(mixed) and None)
        except Exception:
            return False
        return True

    try:
        return fn(settings)
    except Exception as error:
        name = next(iter(error.args), None) if isinstance(error, KeyError) else None
        if isinstance(name, str) and isinstance(config.get(name), str):
            error.add_note(_about_label(name))
            raise
        if works_with(*settings):  # the same, but for one member
            error.add_note(
                "A population runs one member's function under jax.vmap, and only there does it "
                "raise this. Change it so that it can be vmapped, or train each member alone."
            )
            raise
        if not settings or not works_with():
            raise
        blamed = [name for name in settings if not works_with(name)] or [*settings]
        fix = "Use jnp.where or a mask, or train a population for each value."
        if blamed == ["seed"]:
            fix = "Make a key of it: jax.random.key(seed) or nnx.Rngs(jax.random.key(seed))."
        raise TypeError(
            f"The members' setting {some_of(blamed)} is used where a Python number is needed: as "
            "a shape, in `if` or `range`, or by NumPy. All members share one program, in which "
            f"settings are traced. {fix}"
        ) from error


def _about_label(name: str) -> str:
    return (
        f"The members' {name!r} is a string, and so only a label. All members share one program, "
        "which gets only numbers. Add a setting that numbers the choices, and pick with "
        "jax.lax.switch, or train a population for each."
    )


def _check_keywords(builder: Callable[..., Any], given: list[str], config: MemberConfig) -> None:
    try:
        signature = inspect.signature(builder)
    except ValueError:
        return  # a built-in whose signature is not known
    for name in signature.parameters:
        if isinstance(config.get(name), str):
            raise TypeError(f"state is a function that takes {name}. {_about_label(name)}")
    try:
        signature.bind(**dict.fromkeys(given))
    except TypeError as error:
        raise TypeError(
            f"state is a function that takes {signature}, but it gets a member's settings as "
            f"keywords, and those are {[*config]}: {error}. Name its arguments after them."
        ) from None
