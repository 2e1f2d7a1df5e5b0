"""Decides how each leaf of a state is split over a mesh.

Flax's annotations are `nn.with_partitioning`, `nn.with_logical_partitioning` and NNX's
`out_sharding`, under the axis rules that are active when `train` is called. One that cannot divide
a leaf evenly is ignored with a notice. "fsdp" prefers a dimension that is not split yet, and tells
of a leaf of 64 MiB or more that it cannot split.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath

from jaxhooks.devices.mesh import data_axis
from jaxhooks.devices.transfers import HOST_MEMORY
from jaxhooks.escaping import some_lines, some_of
from jaxhooks.extras import loaded
from jaxhooks.notices import notice
from jaxhooks.ties import untied
from jaxhooks.trees import PyTree, Skeleton, describe, slash_name

_LARGE_BYTES = 64 << 20  # a leaf of this size that "fsdp" cannot split is worth a warning
Choice: TypeAlias = PartitionSpec | NamedSharding | Literal["fsdp"] | None


def state_shardings(
    state: PyTree, sharding: Any, mesh: Mesh, *, notify: bool = True
) -> list[NamedSharding]:
    """A sharding on `mesh` for each traced leaf of `state`, in the order of `Skeleton.split`.

    The traced leaves are `ShapeDtypeStruct`s, and `sharding` is `train`'s argument. A leaf of which
    it says nothing keeps the split that it has if that fits the mesh, else follows Flax's
    annotation, else is replicated. One in host memory stays there, unless it is given a
    `NamedSharding`. With `notify`, a notice names the leaves that their annotation cannot split.
    """
    skeleton, leaves = Skeleton.split(state)
    annotated = annotated_specs(untied(state, skeleton.ties))
    annotations = [spec for i, spec in enumerate(annotated) if i not in skeleton.static]
    choices = choices_for(state, sharding)
    shardings, uneven = [], list[str]()
    for path, leaf, choice, annotation in zip(
        skeleton.traced_paths, leaves, choices, annotations, strict=True
    ):
        spec = _spec(slash_name(path), leaf, choice, annotation, mesh, uneven)
        memory = _host_memory(choice if isinstance(choice, NamedSharding) else leaf.sharding)
        shardings.append(NamedSharding(mesh, spec, memory_kind=memory))
    if uneven and notify:
        notice(
            "uneven-annotation",
            f"Flax's annotation cannot split these leaves evenly over the mesh {dict(mesh.shape)}, "
            f"so they are replicated over its axes:\n{some_lines(uneven)}\nThe results are the "
            "same. To save the memory, pad them or give them a rule in sharding=.",
        )
    return shardings


def _host_memory(sharding: Sharding | None) -> str | None:
    return sharding.memory_kind if sharding and sharding.memory_kind in HOST_MEMORY else None


def _spec(
    name: str,
    leaf: jax.ShapeDtypeStruct,
    choice: Choice,
    annotation: PartitionSpec | None,
    mesh: Mesh,
    uneven: list[str],
) -> PartitionSpec:
    """Adds a line to `uneven` if the leaf is replicated in spite of its annotation."""
    if leaf.size <= 1:  # so that one spec can cover a subtree with its counters and keys
        return PartitionSpec()
    choice = choice.spec if isinstance(choice, NamedSharding) else choice
    if isinstance(choice, PartitionSpec):
        return _checked(name, leaf, choice, "sharding", mesh)
    present = leaf.sharding.spec if isinstance(leaf.sharding, NamedSharding) else PartitionSpec()
    if any(map(_axes, present)) and not _misfit(leaf, present, mesh):
        spec = present
    # An optimizer's factored statistics inherit the annotation of a larger parameter.
    elif annotation is None or len(annotation) > leaf.ndim:
        spec = PartitionSpec()
    elif _wrong_axes(annotation, mesh) or not _misfit(leaf, annotation, mesh):
        spec = _checked(name, leaf, annotation, "Flax's annotation", mesh)
    else:  # a layer's annotation knows nothing of its size, such as a head's single output
        uneven.append(f"{name}, a {describe(leaf)} annotated with {annotation}")
        spec = PartitionSpec()
    return spec if choice is None else _fully_sharded(name, leaf, spec, mesh)


def _fully_sharded(
    name: str, leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, mesh: Mesh
) -> PartitionSpec:
    """`spec`, with the longest dimension that allows it split over the fsdp or data axis too."""
    axis = "fsdp" if "fsdp" in mesh.shape else data_axis(mesh)
    if axis not in mesh.shape:
        raise ValueError(
            "sharding='fsdp' splits the state over an axis named 'fsdp' or 'data', but the mesh "
            f"has only {dict(mesh.shape)}. Pass mesh=jh.make_mesh(...)."
        )
    devices = mesh.shape[axis]
    entries = [*spec, *[None] * (leaf.ndim - len(spec))]
    if devices == 1 or any(axis in _axes(entry) for entry in entries):
        return spec
    lengths = [size // _ways(entry, mesh) for size, entry in zip(leaf.shape, entries, strict=True)]
    divisible = [dim for dim, length in enumerate(lengths) if length % devices == 0]
    if not divisible:
        if math.prod(lengths) * leaf.dtype.itemsize >= _LARGE_BYTES:
            notice(
                "leaf-not-sharded",
                f"sharding='fsdp' cannot split {name!r}, a {describe(leaf)}, so each of the "
                f"{devices} {axis!r} devices holds a copy. Pad one of its dimensions to "
                f"a multiple of {devices}.",
            )
        return spec
    dim = max(divisible, key=lambda dim: (entries[dim] is None, lengths[dim]))
    entries[dim] = (*_axes(entries[dim]), axis)
    return PartitionSpec(*entries)


def _checked(
    name: str, leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, source: str, mesh: Mesh
) -> PartitionSpec:
    if problem := _misfit(leaf, spec, mesh):
        raise ValueError(f"{source} gives {spec} to {name!r}, a {describe(leaf)}, but {problem}")
    return spec


def _wrong_axes(spec: PartitionSpec, mesh: Mesh) -> str | None:
    """Why `spec` can split nothing on `mesh`, and the way out."""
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
    return None


def _misfit(leaf: jax.ShapeDtypeStruct, spec: PartitionSpec, mesh: Mesh) -> str | None:
    """Why `spec` cannot split `leaf` on `mesh`, and the way out; None if it can."""
    if problem := _wrong_axes(spec, mesh):
        return problem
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


def choices_for(
    tree: PyTree, sharding: Any, argument: str = "sharding", of: str = "the state"
) -> list[Choice]:
    """What `sharding` asks for each traced leaf of `tree`. Errors call them `argument` and `of`."""
    skeleton, _ = Skeleton.split(tree)
    names = [slash_name(path) for path in skeleton.traced_paths]
    if _is_choice(sharding):
        return [_choice(argument, argument, sharding)] * len(names)
    if isinstance(sharding, list | tuple) and sharding and all(map(_is_rule, sharding)):
        return _from_rules(sharding, names, argument, of)

    # Paths are compared, not structures: two trees from one builder differ in their closures.
    entries = jax.tree.leaves_with_path(sharding, is_leaf=_is_choice)
    nodes = _node_names(tree)
    strays = [slash_name(path) for path, _ in entries if slash_name(path) not in nodes]
    if strays and isinstance(sharding, Mapping) and all(map(_is_rule, sharding.items())):
        return _from_rules(list(sharding.items()), names, argument, of)
    if strays:
        raise ValueError(
            f"{argument} has an entry at {strays[0]!r}, but {of} has nothing there. "
            f"Its leaves are {some_of(names)}. "
            f"Give a tree like {of}, or a list of (pattern, spec) rules."
        )
    given = {slash_name(path): entry for path, entry in entries}
    return [_from_tree(given, path, argument) for path in skeleton.traced_paths]


def _from_tree(given: dict[str, Any], path: KeyPath[Any], argument: str) -> Choice:
    for length in range(len(path), -1, -1):
        if (name := slash_name(path[:length])) in given:
            return _choice(argument, f"{argument} at {name!r}" if name else argument, given[name])
    return None


def _from_rules(
    rules: Sequence[tuple[Any, Any]], names: list[str], argument: str, of: str
) -> list[Choice]:
    chosen: dict[str, Choice] = {}
    for pattern, entry in rules:
        rule = f"The {argument} rule {pattern!r}"
        choice = _choice(argument, rule, entry)
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(
                f"{rule} is not a regular expression: {error}. For any text write '.*', not '*'."
            ) from None
        # Flax keeps a parameter in a box, and 'kernel$' should find it there too.
        matches = [name for name in names if search(name) or search(name.removesuffix("/value"))]
        if not matches:
            raise ValueError(
                f"{rule} matches no leaf of {of}. Its leaves are {some_of(names)}. "
                "Correct the pattern, or remove the rule."
            )
        chosen = dict.fromkeys(matches, choice) | chosen
    return [chosen.get(name) for name in names]


def _choice(argument: str, where: str, entry: Any) -> Choice:
    if entry is None or isinstance(entry, PartitionSpec | NamedSharding):
        return entry
    if isinstance(entry, str) and entry == "fsdp":
        return "fsdp"
    raise (ValueError if isinstance(entry, str) else TypeError)(
        f"{where} is {entry!r}, but must be None, 'fsdp', a PartitionSpec or a NamedSharding. "
        f"{argument} may also be a tree of those, or a list of (pattern, spec) rules."
    )


def _is_choice(entry: Any) -> bool:
    return entry is None or isinstance(entry, str | PartitionSpec | Sharding)


def _is_rule(entry: Any) -> bool:
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 2
        and isinstance(entry[0], str | re.Pattern)
        and _is_choice(entry[1])
    )


def _node_names(tree: PyTree) -> set[str]:
    """The names of all leaves and subtrees, even empty ones."""
    names = set()

    def note(path: KeyPath[Any], _: Any) -> bool:
        names.add(slash_name(path))
        return False

    jax.tree.leaves_with_path(tree, is_leaf=note, is_leaf_takes_path=True)
    return names


def annotated_specs(state: PyTree) -> list[PartitionSpec | None]:
    """Flax's spec for each of the state's leaves, static ones included, or None."""
    # Only what the user has imported: Flax is slow to import, and its NNX fails on some JAXes.
    partitioned = loaded("flax.core.meta", "Partitioned")
    variables = loaded("flax.nnx", "Variable")

    def spec_of(node: Any) -> PartitionSpec | None:
        if isinstance(node, loaded("flax.linen", "LogicallyPartitioned")):
            from flax.linen.spmd import logical_to_mesh_axes

            return logical_to_mesh_axes(node.names, node.rules)
        if isinstance(node, partitioned):
            return node.get_partition_spec()  # type: ignore[no-any-return]
        if isinstance(node, variables):
            return _spec_of_variable(node)
        return None

    boxes = jax.tree.leaves(state, lambda node: isinstance(node, partitioned + variables))
    return [spec_of(box) for box in boxes for _ in jax.tree.leaves(box)]


def _spec_of_variable(variable: Any) -> PartitionSpec | None:
    from flax import nnx

    given = variable.get_metadata().get("out_sharding")
    if isinstance(given, NamedSharding):
        return given.spec
    if given and isinstance(given, tuple | list | PartitionSpec):
        spec: PartitionSpec = nnx.get_partition_spec(variable).get_raw_value()
        return spec
    return None
