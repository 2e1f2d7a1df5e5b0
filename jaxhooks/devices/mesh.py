"""Meshes with named axes, and the choice of one for a job."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax._src.mesh import thread_resources  # its public name warns
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxhooks import checks
from jaxhooks.devices.assignment import Device, arrange, choose_devices, describe_devices, divisors
from jaxhooks.trees import PyTree

DATA = "data"  # the axis over which batches are split
_DATA_AXES = (DATA, "batch", "dp", "fsdp")  # what stands in for it on a mesh that has none


def make_mesh(*, devices: Iterable[Device] | None = None, **axes: int) -> Mesh:
    """A mesh of `devices` (by default all) with the given axes, such as `data=-1, model=2`.

    One size may be -1, and takes the devices that are left. Unless it is named, a `data` axis
    comes first and is that one. Later axes get the faster links. All axes are Auto.

    Of several meshes that a state is on, a job takes the one that splits the most. A mesh that
    leaves out a process counts only as `mesh=`, or for a state that is evaluated, and each process
    then works alone. With `sharding="fsdp"`, a mesh that does not come from `mesh=` gets Auto axes.

    Examples:
        >>> dict(jh.make_mesh(model=1, devices=jax.devices()[:1]).shape)
        {'data': 1, 'model': 1}
    """
    chosen = choose_devices(devices)
    sizes = {name: _size(name, size) for name, size in axes.items()}
    if DATA not in sizes:
        sizes = {DATA: 1 if -1 in sizes.values() else -1, **sizes}
    inferred = [name for name, size in sizes.items() if size == -1]
    if len(inferred) > 1:
        raise ValueError(
            f"Only one axis can be -1, but {_spell(sizes)} has {len(inferred)}. "
            "Give the others their sizes."
        )
    rest = len(chosen) // math.prod(size for size in sizes.values() if size != -1)
    shape = tuple(rest if size == -1 else size for size in sizes.values())
    if math.prod(shape) != len(chosen):
        raise ValueError(
            f"A mesh of {_spell(sizes)} does not fit the {describe_devices(chosen)}. "
            f"These do: {'; '.join(map(_spell, _nearest_fits(sizes, len(chosen))))}. "
            "To use only some of the devices, pass devices=."
        )
    return Mesh(arrange(chosen, shape), tuple(sizes), axis_types=(AxisType.Auto,) * len(shape))


def _size(name: str, size: int) -> int:
    if size == -1 and not isinstance(size, float):
        return -1
    return checks.whole_number(f"The size of the mesh axis {name!r}, unless it is -1,", size)


def _nearest_fits(sizes: dict[str, int], count: int) -> list[dict[str, int]]:
    shapes: list[tuple[int, ...]] = [()]
    for _ in range(len(sizes) - 1):
        shapes = [(*shape, n) for shape in shapes for n in divisors(count // math.prod(shape))]
    fits = [dict(zip(sizes, (*shape, count // math.prod(shape)), strict=True)) for shape in shapes]

    def distance(fit: dict[str, int]) -> float:
        return sum(math.log(fit[name] / size) ** 2 for name, size in sizes.items() if size != -1)

    return sorted(fits, key=distance)[:4]


def _spell(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def data_axis(mesh: Mesh) -> str:
    """The axis that splits a batch's rows by default. It is "data" if the mesh has no such axis."""
    return next((axis for axis in _DATA_AXES if axis in mesh.shape), DATA)


def choose_mesh(
    mesh: Mesh | None, arrays: PyTree = None, shardings: Any = None, *, may_be_local: bool = False
) -> Mesh:
    """The user's `mesh`, or else that of `shardings` or `arrays`, the ambient one, or all devices.

    A mesh that leaves a process out is passed over, or the processes would each work alone. With
    `may_be_local` it is taken if the arrays are on it.

    With "fsdp" among `shardings`, a mesh that is not the user's `mesh` gets Auto axes. On Explicit
    ones the step would have to spell out the consequences of splits that it has not chosen.
    """
    if not isinstance(mesh, Mesh | None):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, such as jh.make_mesh() gives, but is {mesh!r}."
        )
    if mesh is not None:
        return mesh
    found = _found_mesh(arrays, shardings, may_be_local=may_be_local)
    if any(isinstance(each, str) and each == "fsdp" for each in jax.tree.leaves(shardings)):
        return Mesh(found.devices, found.axis_names, (AxisType.Auto,) * len(found.axis_names))
    return found


def _found_mesh(arrays: PyTree, shardings: Any, *, may_be_local: bool) -> Mesh:
    for named in map(_concrete_mesh, jax.tree.leaves(shardings)):
        if named is not None and _has_all_processes(named):
            return named
    held = mesh_of(arrays)
    if held is not None and (may_be_local or _has_all_processes(held)):
        return held
    ambient = ambient_mesh()
    if ambient is not None and _has_all_processes(ambient):
        return ambient
    return make_mesh()


def explain_explicit_axes(error: Exception, mesh: Mesh) -> None:
    """Adds a note if JAX has refused a function for the types that Explicit axes give arrays."""
    is_refusal = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")  # not public
    if not (is_refusal and mesh.explicit_axes):
        return
    others = {name: size for name, size in mesh.shape.items() if name != DATA}
    note = (
        f"This ran on the mesh {dict(mesh.shape)}, whose axes are Explicit, as jax.make_mesh makes "
        "them. Without mesh=, the mesh is that of a NamedSharding that you pass, or the one that "
        "the state or the constants are on, or that of jax.set_mesh. For the compiler to choose "
        f"the shardings, pass mesh=jh.make_mesh({_spell(others)})."
    )
    if note not in getattr(error, "__notes__", ()):  # a population's step calls a member's
        error.add_note(note)


def mesh_of(tree: PyTree) -> Mesh | None:
    """The mesh that the tree's arrays are on. Of several, it is the one that splits the most."""
    split: dict[Mesh, int] = {}  # elements
    for leaf in jax.tree.leaves(tree):
        mesh = _concrete_mesh(getattr(leaf, "sharding", None))
        if mesh is not None:
            elements = 0 if leaf.sharding.is_fully_replicated else math.prod(leaf.shape)
            split[mesh] = split.get(mesh, 0) + elements
    return max(split, key=lambda m: (m.is_multi_process, split[m], m.size), default=None)


def ambient_mesh() -> Mesh | None:
    """The mesh that the caller has set with `jax.set_mesh` or `with mesh:`, if any."""
    meshes = jax.sharding.get_mesh(), thread_resources.env.physical_mesh
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _concrete_mesh(sharding: object) -> Mesh | None:
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    return mesh if isinstance(mesh, Mesh) and not mesh.empty else None


def _has_all_processes(mesh: Mesh) -> bool:
    processes = {device.process_index for device in mesh.devices.flat}
    return len(processes) >= int(jax.process_count())
