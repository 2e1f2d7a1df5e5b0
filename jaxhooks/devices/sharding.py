"""Decides how each leaf of a state is split over a mesh."""

import math
import warnings
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhooks.devices.annotations import annotated_specs
from jaxhooks.devices.mesh import DATA
from jaxhooks.devices.selection import Choice, choices_for
from jaxhooks.trees import Skeleton, describe, slash_name

_LARGE_BYTES = 64 << 20  # a leaf of this size that "fsdp" cannot split is worth a warning


def state_shardings(state: Any, sharding: Any, mesh: Mesh) -> list[NamedSharding]:
    """A sharding on `mesh` for each traced leaf of `state`, in the order of `Skeleton.split`.

    The traced leaves are `ShapeDtypeStruct`s, and `sharding` is `train`'s argument. A leaf of which
    it says nothing keeps the split that it has if that fits the mesh, else follows Flax's
    annotation, else is replicated.
    """
    skeleton, leaves = Skeleton.split(state)
    annotations = [s for i, s in enumerate(annotated_specs(state)) if i not in skeleton.static]
    choices = choices_for(state, sharding)
    return [
        NamedSharding(mesh, _spec(slash_name(path), leaf, choice, annotation, mesh))
        for path, leaf, choice, annotation in zip(
            skeleton.traced_paths, leaves, choices, annotations, strict=True
        )
    ]


def _spec(
    name: str,
    leaf: jax.ShapeDtypeStruct,
    choice: Choice,
    annotation: PartitionSpec | None,
    mesh: Mesh,
) -> PartitionSpec:
    if leaf.size <= 1:  # so that one spec can cover a subtree with its counters and keys
        return PartitionSpec()
    if isinstance(choice, PartitionSpec):
        return _checked(name, leaf, choice, "sharding", mesh)
    present = leaf.sharding.spec if isinstance(leaf.sharding, NamedSharding) else PartitionSpec()
    if any(map(_axes, present)) and not _misfit(leaf, present, mesh):
        spec = present
    # An optimizer's factored statistics inherit the annotation of a larger parameter.
    elif annotation is not None and len(annotation) <= leaf.ndim:
        spec = _checked(name, leaf, annotation, "Flax's annotation", mesh)
    else:
        spec = PartitionSpec()
    return spec if choice is None else _split_over_data(name, leaf, spec, mesh)


def _split_over_data(
    name: str, leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, mesh: Mesh
) -> PartitionSpec:
    """`spec`, with the longest dimension that allows it split over the data axis as well."""
    if DATA not in mesh.shape:
        raise ValueError(
            f"sharding='fsdp' splits the state over the {DATA!r} axis, but the mesh has only "
            f"{dict(mesh.shape)}. Make it with jh.make_mesh."
        )
    entries = [*spec, *[None] * (leaf.ndim - len(spec))]
    if mesh.shape[DATA] == 1 or any(DATA in _axes(entry) for entry in entries):
        return spec
    lengths = [size // _ways(entry, mesh) for size, entry in zip(leaf.shape, entries, strict=True)]
    divisible = [dim for dim, length in enumerate(lengths) if length % mesh.shape[DATA] == 0]
    if not divisible:
        if math.prod(lengths) * leaf.dtype.itemsize >= _LARGE_BYTES:
            warnings.warn(
                f"sharding='fsdp' cannot split {name!r}, a {describe(leaf)}, so each of the "
                f"{mesh.shape[DATA]} {DATA!r} devices holds a copy. Pad one of its dimensions to "
                f"a multiple of {mesh.shape[DATA]}.",
                stacklevel=2,
            )
        return spec
    dim = max(divisible, key=lambda dim: (entries[dim] is None, lengths[dim]))
    entries[dim] = (*_axes(entries[dim]), DATA)
    return PartitionSpec(*entries)


def _checked(
    name: str, leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, source: str, mesh: Mesh
) -> PartitionSpec:
    if problem := _misfit(leaf, spec, mesh):
        raise ValueError(f"{source} gives {spec} to {name!r}, a {describe(leaf)}, but {problem}")
    return spec


def _misfit(leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, mesh: Mesh) -> str | None:
    """Why `spec` cannot split `leaf` on `mesh`, and the way out; None if it can."""
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
        return "a state cannot be UNCONSTRAINED. Name an axis there, or None."
    used = [axis for entry in spec for axis in _axes(entry)]
    for axis in used:
        if axis not in mesh.shape:
            return (
                f"the mesh has no axis {axis!r}, only {dict(mesh.shape)}. "
                f"Name one of those, or pass mesh=jh.make_mesh({axis}=...)."
            )
        if used.count(axis) > 1:
            return f"the axis {axis!r} can split only one dimension. Name it once."
    if len(spec) > leaf.ndim:
        return "that is more entries than it has dimensions. Give this leaf a rule of its own."
    for dim, (size, entry) in enumerate(zip(leaf.shape, spec, strict=False)):
        if size % (ways := _ways(entry, mesh)):
            return (
                f"{ways} devices cannot share the {size} entries of dimension {dim} equally. "
                f"Pad it to a multiple of {ways}, or give this leaf a rule of its own."
            )
    return None


def _axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _ways(entry: Any, mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in _axes(entry))
