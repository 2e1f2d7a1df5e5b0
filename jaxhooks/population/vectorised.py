"""Turns one member's builder, step and evaluation into those of a whole population."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import PartitionSpec

from jaxhooks import checks
from jaxhooks.escaping import some_of
from jaxhooks.narrowing import refuse_overflows
from jaxhooks.population.layout import MEMBER_ARRAYS, MemberLayout, as_python_would
from jaxhooks.population.members import MemberConfig
from jaxhooks.population.settings import leaves_built_from, require_exact_settings
from jaxhooks.programs.metrics import Metrics
from jaxhooks.programs.state import split_state
from jaxhooks.programs.tracing import StepCall, StepSignature, outputs_of
from jaxhooks.refs import RefPlaces
from jaxhooks.trees import Leaves, PyTree, Skeleton, is_builder

T = TypeVar("T")
TracedSettings = Mapping[str, Any]
MemberFunction = Callable[[PyTree, PyTree, TracedSettings], tuple[PyTree, Metrics]]


class MembersBuilder:
    """Builds the state of all members, from one member's builder or from a state for all.

    Attributes:
        used: once it is traced, the settings on which the state depends, each with its leaves.
    """

    def __init__(self, state: PyTree, member_layout: MemberLayout) -> None:
        self.used: dict[str, set[int]] = {}
        self._state, self._member_layout = state, member_layout
        self._names = [
            n for n in member_layout.columns if is_builder(state) and checks.takes(state, n)
        ]
        if is_builder(state):
            _check_keywords(state, self._names, [*member_layout.columns])

    def __call__(self) -> PyTree:
        skeletons, refs = [], []

        def build(settings: TracedSettings) -> Leaves:
            state = self._state(**settings) if is_builder(self._state) else self._state
            skeleton, leaves = split_state(state)
            skeletons.append(skeleton)
            refs.append(RefPlaces.of(state))
            return leaves

        def one(*values: jax.Array) -> Leaves:
            settings = dict(zip(self._names, values, strict=True))
            return _with_traced(build, settings, self._member_layout.population.configs[0])

        columns = [
            as_python_would(jnp.asarray(self._member_layout.columns[n])) for n in self._names
        ]
        jaxpr = jax.make_jaxpr(one)(*(column[0] for column in columns))
        require_exact_settings(jaxpr, self._names, self._member_layout)
        self.used = leaves_built_from(jaxpr, self._names)
        run = jaxpr_as_fun(jaxpr)
        each: Callable[..., Leaves] = jax.vmap(
            lambda row: run(*row), axis_size=len(self._member_layout.population)
        )
        return refs[0].with_refs(skeletons[0].fill(each(columns)))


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
    found: list[tuple[Skeleton, list[int | None]]] = []
    names: list[str] = []  # in their order, since JAX sorts a dict's keys

    def one(leaves: Leaves, arrays: PyTree, common_leaves: Leaves) -> tuple[Leaves, Metrics]:
        def run(settings: TracedSettings) -> tuple[PyTree, Metrics]:
            return fn(own.fill(leaves), common.fill(common_leaves), settings)

        settings = jax.tree.map(as_python_would, arrays["settings"])
        returned, metrics = _with_traced(run, settings, member_layout.population.configs[0])
        refuse_overflows("state", returned)
        skeleton, new = Skeleton.split(returned)
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        found.append((skeleton, [places.get(id(leaf)) for leaf in new]))
        changed = [jnp.asarray(leaf) for leaf in new if id(leaf) not in places]
        names.extend(metrics)
        return changed, {name: _if_active(x, arrays["is_active"]) for name, x in metrics.items()}

    changed, metrics = jax.shard_map(
        jax.vmap(one, in_axes=(0, 0, None)),
        mesh=member_layout.mesh,
        in_specs=(member_layout.spec, member_layout.spec, PartitionSpec()),
        out_specs=member_layout.spec,
        check_vma=False,
    )(leaves, arrays, common_leaves)
    (skeleton, places), new = found[0], iter(changed)
    state = skeleton.fill(next(new) if place is None else leaves[place] for place in places)
    return state, {name: metrics[name] for name in names}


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


def _check_keywords(builder: Callable[..., Any], given: list[str], known: list[str]) -> None:
    try:
        signature = inspect.signature(builder)
        signature.bind(**dict.fromkeys(given))
    except ValueError:
        return  # a built-in whose signature is not known
    except TypeError as error:
        raise TypeError(
            f"state is a function that takes {signature}, but it gets a member's settings as "
            f"keywords, and those are {known}: {error}. Name its arguments after them."
        ) from None
