"""Takes the user's state and constants to the devices."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import Mesh
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.devices.sharding import state_shardings
from jaxhooks.trees import Skeleton, is_key, spec_of, with_weak_type


class InitialState:
    """The state that a job starts from: its form at once, and its arrays when they are needed.

    Attributes:
        specs: the shape, dtype and sharding of each traced leaf.
        build: makes the traced leaves, in buffers of their own.
    """

    skeleton: Skeleton
    specs: list[jax.ShapeDtypeStruct]
    build: Callable[[], list[jax.Array]]

    def __init__(self, state: Any, sharding: Any, mesh: Mesh) -> None:
        if callable(state) and jax.tree_util.all_leaves([state]):
            checks.callable_with("state", state, "no arguments")
            self._describe_builder(state, sharding, mesh)
            return
        self.skeleton, leaves = _split(state)
        specs = self.specs = _specs(self.skeleton, list(map(_as_it_is, leaves)), sharding, mesh)
        self.build = lambda: copy_to_devices(leaves, specs)

    def _describe_builder(self, builder: Callable[[], Any], sharding: Any, mesh: Mesh) -> None:
        def build_state() -> list[Any]:
            self.skeleton, leaves = _split(builder())
            return leaves

        def build() -> list[jax.Array]:
            shardings = [spec.sharding for spec in specs]
            with jax.set_mesh(mesh):  # JAX has kept the trace, so the builder does not run again
                return list(jax.jit(build_state, out_shardings=shardings)())

        with jax.set_mesh(mesh):
            traced = jax.jit(build_state).trace()
            found = [spec_of(leaf) for leaf in traced.out_info]
            constrained = "sharding_constraint" in primitives_in(traced.jaxpr.jaxpr)
            if sharding is None and mesh.size > 1 and (constrained or mesh.explicit_axes):
                # Only the compiler knows where annotated initialisers put their arrays.
                found = list(map(spec_of, found, traced.lower().compile().output_shardings))
        specs = self.specs = _specs(self.skeleton, found, sharding, mesh)
        self.build = build


class Constants:
    """Keywords for the step that are never donated, copied or saved."""

    def __init__(self, constants: Mapping[str, Any] | None, mesh: Mesh) -> None:
        self.skeleton, self._given = Skeleton.split(dict(constants or {}))
        self.specs = _specs(self.skeleton, list(map(_as_it_is, self._given)), None, mesh)

    def place(self) -> list[jax.Array]:
        return list(map(_to_devices, self._given, self.specs))


def copy_to_devices(leaves: Sequence[Any], specs: Sequence[jax.ShapeDtypeStruct]) -> list[Any]:
    """Arrays that can be donated without harm to `leaves`, even if one is there twice."""
    return [_to_devices(leaf, spec, copy=True) for leaf, spec in zip(leaves, specs, strict=True)]


def primitives_in(jaxpr: Jaxpr) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from primitives_in(inner)


def _to_devices(leaf: Any, spec: jax.ShapeDtypeStruct, *, copy: bool = False) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{leaf} has a shape but no values, and there is no checkpoint to take them from. "
            "Pass arrays, or a function that builds them."
        )
    if is_key(spec) and not spec.sharding.is_fully_addressable:  # there device_put refuses keys
        data = jax.random.key_data(leaf)
        placed = _to_devices(data, spec_of(data, spec.sharding), copy=copy)
        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(leaf))
    if copy:  # in two steps, since may_alias=False still aliases a shard if the sharding changes
        return jax.device_put(_to_devices(leaf, spec), spec.sharding, may_alias=False)
    if not isinstance(leaf, jax.Array):
        leaf = np.asarray(leaf, spec.dtype)
    elif leaf.committed and leaf.sharding == spec.sharding:
        return with_weak_type(leaf, spec.weak_type)
    local = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable
    if spec.sharding.is_fully_addressable or not local:
        return with_weak_type(jax.device_put(leaf, spec.sharding), spec.weak_type)
    # Between processes device_put would first compare all copies, through the devices.
    host = np.asarray(leaf)
    array = jax.make_array_from_callback(spec.shape, spec.sharding, lambda index: host[index])
    return with_weak_type(array, spec.weak_type)


def _as_it_is(leaf: Any) -> jax.ShapeDtypeStruct:
    return spec_of(leaf, getattr(leaf, "sharding", None))


def _specs(
    skeleton: Skeleton, found: list[jax.ShapeDtypeStruct], sharding: Any, mesh: Mesh
) -> list[jax.ShapeDtypeStruct]:
    return list(map(spec_of, found, state_shardings(skeleton.fill(found), sharding, mesh)))


def _split(state: Any) -> tuple[Skeleton, list[Any]]:
    if "flax.nnx" in sys.modules:  # otherwise the state has none of it, and it is slow to import
        from flax import nnx

        _refuse_shared_variables(state, nnx.Variable)
    skeleton, leaves = Skeleton.split(state)
    for path, leaf in zip(skeleton.traced_paths, leaves, strict=True):
        if type(leaf) is int and abs(leaf) > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
            raise ValueError(
                f"state{keystr(path)} is {leaf}, which is too large for JAX's default integer. "
                "Use a float, or turn on jax_enable_x64."
            )
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if concrete and leaf.is_deleted():
            raise ValueError(
                f"state{keystr(path)} was deleted, as an array is when it is donated. "
                "Use the state that training returned, and copy what you keep of ctx.state."
            )
    return skeleton, leaves


def _refuse_shared_variables(state: Any, variable: type) -> None:
    seen: dict[int, str] = {}
    for path, leaf in jax.tree.leaves_with_path(state, lambda node: isinstance(node, variable)):
        name = f"state{keystr(path)}"
        if isinstance(leaf, variable) and seen.setdefault(id(leaf), name) != name:
            raise ValueError(
                f"{seen[id(leaf)]} and {name} are one NNX variable, which a pytree would silently "
                "turn into two. Train the state that nnx.split gives, and nnx.merge it in the step."
            )
