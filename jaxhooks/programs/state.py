"""The form of the user's state and constants, the check that it stays so, and their arrays."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import flatten_one_level, keystr

from jaxhooks import checks
from jaxhooks.devices.host_copy import HostCopy
from jaxhooks.devices.sharding import annotated_specs, state_shardings
from jaxhooks.devices.transfers import to_devices
from jaxhooks.escaping import some_lines
from jaxhooks.jaxprs.structure import primitives_in
from jaxhooks.narrowing import is_narrowed, narrowed, overflows_in, refuse_overflows
from jaxhooks.programs.reuse import compile_once
from jaxhooks.programs.unsaved import refuse_foreign_types
from jaxhooks.refs import RefPlaces, is_ref, on_own_refs, values_of
from jaxhooks.ties import Ties, ties_in, untied
from jaxhooks.trees import (
    KeyPath,
    Leaves,
    PyTree,
    Skeleton,
    children,
    describe,
    is_builder,
    is_traced,
    spec_of,
    with_weak_type,
)


@dataclass(frozen=True)
class InitialState:
    """The state that a job starts from.

    Attributes:
        specs: the shape, dtype and sharding of each traced leaf.
        build: makes the traced leaves, in buffers of their own.
        origin: the leaves as they were given, until `build` is called, or the builder's jaxpr.
        refs: the leaves that the user keeps in `jax.Ref`s. All else here speaks of their values.
    """

    skeleton: Skeleton
    specs: list[jax.ShapeDtypeStruct]
    build: Callable[[], Leaves]
    origin: list[Any] | ClosedJaxpr
    refs: RefPlaces

    @classmethod
    def of(cls, state: PyTree, sharding: Any, mesh: Mesh) -> Self:
        """From a state, or from a function that builds one."""
        if is_builder(state):
            checks.callable_with("state", state, "no arguments")
            return cls._of_builder(state, sharding, mesh)
        skeleton, leaves = split_state(state)
        specs = _specs(skeleton, list(map(_as_it_is, leaves)), sharding, mesh)
        return cls(skeleton, specs, _GivenLeaves(leaves, specs).copy, leaves, RefPlaces.of(state))

    def has_values(self, indices: Collection[int]) -> bool:
        """Whether those leaves were given as more than shapes."""
        given = [self.origin[index] for index in indices] if isinstance(self.origin, list) else []
        return not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in given)

    def build_only(self, indices: Collection[int]) -> dict[int, jax.Array]:
        """Those leaves, in the place of a call of `build`. The others are not computed."""
        if isinstance(self.origin, list):
            return {
                i: to_devices(self.origin[i], self.specs[i], copy=True) for i in sorted(indices)
            }
        if not indices:
            return {}
        jaxpr, wanted = self.origin, tuple(sorted(indices))
        specs = tuple(self.specs[index] for index in wanted)

        def build_some() -> Leaves:
            leaves = jaxpr_as_fun(jaxpr)()
            return [leaves[index] for index in wanted]

        built = _run_builder(build_some, jaxpr, specs, specs[0].sharding.mesh, wanted)
        weak = [with_weak_type(x, spec.weak_type) for x, spec in zip(built, specs, strict=True)]
        return dict(zip(wanted, weak, strict=True))

    @classmethod
    def _of_builder(cls, builder: Callable[[], PyTree], sharding: Any, mesh: Mesh) -> Self:
        skeletons, refs = [], []

        def build_state() -> Leaves:
            state = builder()
            skeleton, leaves = split_state(state)
            skeletons.append(skeleton)
            refs.append(RefPlaces.of(state))
            return leaves

        build_leaves: Callable[[], Leaves] = build_state

        def build() -> Leaves:  # JAX has kept the trace, so the builder does not run again
            return _run_builder(build_leaves, traced.jaxpr, specs, mesh)

        with jax.set_mesh(mesh):
            traced = jax.jit(build_leaves).trace()
            if any(map(is_ref, traced.jaxpr.consts)):
                build_leaves = on_own_refs(traced.jaxpr)
                traced = jax.jit(build_leaves).trace()
            found = [_as_built(aval, mesh) for aval in traced.jaxpr.out_avals]
            constrained = "sharding_constraint" in primitives_in(traced.jaxpr.jaxpr)
            if sharding is None and mesh.size > 1 and (constrained or mesh.explicit_axes):
                # Only the compiler knows where annotated initialisers put their arrays.
                found = list(map(spec_of, found, traced.lower().compile().output_shardings))
        specs = _specs(skeletons[0], found, sharding, mesh)
        return cls(skeletons[0], specs, build, traced.jaxpr, refs[0])


def _run_builder(
    build: Callable[[], Leaves],
    jaxpr: ClosedJaxpr,
    specs: Sequence[jax.ShapeDtypeStruct],
    mesh: Mesh,
    wanted: tuple[int, ...] | None = None,
) -> Leaves:
    """`build` gives the `wanted` results of `jaxpr`, or all of them."""
    placed = jax.jit(build, out_shardings=[spec.sharding for spec in specs])

    def lower() -> jax.stages.Lowered:
        traced = placed.trace()
        # JAX keeps what it traces while lowering, as for random numbers, with the first caller's
        # lines. The step's program would get those, and so another key than on a resume. Another
        # setting, even one without effect, keeps those traces apart.
        with jax.default_device(mesh.local_devices[0]):
            return cast(jax.stages.Lowered, traced.lower())

    with jax.set_mesh(mesh):
        return list(compile_once(lower, jaxpr, (wanted, tuple(specs)), mesh).compiled())


class _GivenLeaves:
    """The arrays that a job was given, which a replay from step 0 needs again.

    One that only this object holds moves to the host as soon as it is copied. So the devices never
    have the state twice, unless the caller keeps it.
    """

    def __init__(self, leaves: list[Any], specs: Sequence[jax.ShapeDtypeStruct]) -> None:
        self._leaves, self._specs = leaves, specs
        self._places: dict[int, list[int]] = defaultdict(list)  # an array may be there twice
        for index, leaf in enumerate(leaves):
            self._places[id(leaf)].append(index)

    def copy(self) -> Leaves:
        copies: dict[int, jax.Array] = {}
        for indices in self._places.values():
            copies |= {index: self._copy_of(index) for index in indices}
            if isinstance(self._leaves[indices[0]], jax.Array):
                elsewhere = weakref.ref(self._leaves[indices[0]])
                for index in indices:
                    self._leaves[index] = None
                for index in indices:
                    self._leaves[index] = (
                        HostCopy(copies[index]) if elsewhere() is None else elsewhere()
                    )
        return [copies[index] for index in range(len(copies))]

    def _copy_of(self, index: int) -> Any:
        leaf = self._leaves[index]
        if isinstance(leaf, HostCopy):
            return leaf.to_devices()
        return to_devices(leaf, self._specs[index], copy=True)


class Constants:
    """Keywords for the step that are never donated, copied or saved.

    Attributes:
        overflows: by traced leaf, the values that 32 bits cannot hold, which the step may not read.
    """

    def __init__(self, constants: Mapping[str, Any] | None, mesh: Mesh) -> None:
        constants = values_of(dict(constants or {}))
        self.skeleton, self._given = Skeleton.split(constants)
        self.overflows = overflows_in(zip(self.skeleton.traced_paths, self._given, strict=True))
        for index in self.overflows:
            self._given[index] = narrowed(self._given[index])
        if all(annotation is None for annotation in annotated_specs(constants)):
            self.specs = [_unannotated_spec(leaf, mesh) for leaf in self._given]
            return
        found = list(map(_as_it_is, self._given))
        # Each evaluation comes here with the job's own arrays, of which all has been said.
        is_new = any(getattr(spec.sharding, "mesh", None) != mesh for spec in found)
        shardings = state_shardings(self.skeleton.fill(found), None, mesh, notify=is_new)
        self.specs = list(map(spec_of, found, shardings))

    def place(self) -> list[jax.Array]:
        return list(map(to_devices, self._given, self.specs))

    def as_arguments(self) -> list[jax.Array]:
        """As `place`, but an array that a program can take where it lies is not put on the mesh."""
        return [
            leaf if _lies_as(leaf, spec) else to_devices(leaf, spec)
            for leaf, spec in zip(self._given, self.specs, strict=True)
        ]


def _unannotated_spec(leaf: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return _spec_on(mesh, aval.shape, aval.dtype, aval.weak_type, getattr(leaf, "sharding", None))


@functools.lru_cache(maxsize=1024)  # each evaluation asks again for every leaf
def _spec_on(
    mesh: Mesh, shape: tuple[int, ...], dtype: Any, weak_type: bool, sharding: Any
) -> jax.ShapeDtypeStruct:
    found = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type)
    return spec_of(found, *state_shardings(found, None, mesh))


def _lies_as(leaf: Any, spec: jax.ShapeDtypeStruct) -> bool:
    is_alike = isinstance(leaf, jax.Array) and leaf.dtype == spec.dtype
    return is_alike and leaf.sharding.is_equivalent_to(spec.sharding, leaf.ndim)


def _as_it_is(leaf: Any) -> jax.ShapeDtypeStruct:
    return spec_of(leaf, getattr(leaf, "sharding", None))


def _as_built(aval: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    on_host = aval.memory_space == jax.memory.Space.Host
    place = NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host") if on_host else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=place, weak_type=aval.weak_type)


def _specs(
    skeleton: Skeleton, found: list[jax.ShapeDtypeStruct], sharding: Any, mesh: Mesh
) -> list[jax.ShapeDtypeStruct]:
    return list(map(spec_of, found, state_shardings(skeleton.fill(found), sharding, mesh)))


def split_state(state: PyTree) -> tuple[Skeleton, list[Any]]:
    state = values_of(state)
    skeleton, leaves = Skeleton.split(state)
    refuse_foreign_types(skeleton)
    for path, leaf in zip(skeleton.traced_paths, leaves, strict=True):
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if concrete and leaf.is_deleted():
            raise ValueError(
                f"state{keystr(path)} was deleted, as an array is when it is donated. "
                "Use the state that training returned, and copy what you keep of ctx.state."
            )
    refuse_overflows("state", state)
    return skeleton, leaves


def conforming_leaves(
    state: PyTree, skeleton: Skeleton, specs: Sequence[jax.ShapeDtypeStruct], complaint: str
) -> list[Any]:
    """The traced leaves of `state`, or an error that starts with `complaint` and lists changes."""
    state = values_of(state)
    refuse_overflows("state", state)
    _require_same_ties(skeleton.ties, ties_in(state), complaint)
    state, old = untied(state, skeleton.ties), untied(skeleton.fill(specs), skeleton.ties)
    leaves, treedef = jax.tree.flatten(state)
    if treedef == skeleton.treedef:
        pairs = zip(skeleton.paths, jax.tree.leaves(old), leaves, strict=True)
        changes = [change for pair in pairs if (change := _leaf_change(*pair))]
    else:
        changes = list(_structure_changes((), old, state)) or ["state: another structure"]
    if not changes:
        return [leaf for leaf in leaves if is_traced(leaf)]
    raise TypeError(
        f"{complaint}:\n{some_lines(changes)}\n"
        "A state keeps its structure, shapes, dtypes and static leaves. Start each leaf in the "
        "form that it will have (an array for a flag), or cast it back."
    )


def _require_same_ties(old: Ties, new: Ties, complaint: str) -> None:
    changes = [
        f"state{keystr(first)} and state{keystr(path)} {how}"
        for ties, others, how in ((old, new, "are no longer"), (new, old, "have become"))
        for path, first in ties
        if (path, first) not in others
    ]
    if changes:
        raise TypeError(
            f"{complaint}: {changes[0]} one NNX variable. jax.tree.map and JAX's transforms make "
            "two of one. Update tied weights in place, as nnx.Optimizer and nnx.update do, or use "
            "jh.make_step. For a copy that is meant to differ, use nnx.clone."
        )


def _leaf_change(path: KeyPath, old: Any, new: Any) -> str | None:
    if is_traced(old) or is_traced(new):
        same = _show(old) == _show(new)
    elif any(isinstance(value, jax.core.Tracer) for value in getattr(new, "__dict__", {}).values()):
        kind = type(new).__name__
        return (
            f"state{keystr(path)}: a {kind} is no pytree, so its arrays cannot be trained. "
            "Register it with jax.tree_util.register_dataclass."
        )
    else:
        same = old is new or bool(old == new)
    if same:
        return None
    why = ", as jax_enable_x64 is off" if is_narrowed(getattr(old, "dtype", None)) else ""
    return f"state{keystr(path)}: was {_show(old)}, is {_show(new)}{why}"


def _structure_changes(path: KeyPath, old: Any, new: Any) -> Iterator[str]:
    name, parts = f"state{keystr(path)}", (children(old), children(new))
    old_children, new_children = (dict(each or ()) for each in parts)
    if parts[0] is parts[1] is None:
        if change := _leaf_change(path, old, new):
            yield change
    elif type(old) is not type(new):
        yield f"{name}: was {_show(old)}, is {_show(new)}"
    elif old_children.keys() != new_children.keys():
        yield from (f"{name}{key}: was removed" for key in old_children if key not in new_children)
        yield from (f"{name}{key}: was added" for key in new_children if key not in old_children)
    elif flatten_one_level(old)[1] != flatten_one_level(new)[1]:
        yield f"{name}: a static field of this {type(old).__name__} changed"
    else:
        for key, child in old_children.items():
            yield from _structure_changes((*path, key), child, new_children[key])


def _show(value: Any) -> str:
    if is_traced(value):
        return describe(spec_of(value))
    if value is None or jax.tree_util.all_leaves([value]):
        return f"the static value {value!r}"
    return f"a {type(value).__name__}"
