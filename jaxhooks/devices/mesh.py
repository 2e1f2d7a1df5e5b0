"""Meshes with named axes, and the one that a state is on."""

import math
from collections.abc import Iterable

import jax
from jax.sharding import AxisType, Mesh

from jaxhooks import checks
from jaxhooks.devices.assignment import Device, arrange, choose_devices, describe_devices, divisors
from jaxhooks.trees import PyTree

DATA = "data"  # the axis over which batches are split


def make_mesh(*, devices: Iterable[Device] | None = None, **axes: int) -> Mesh:
    """A mesh of `devices` (by default all) with the given axes, such as `data=-1, model=2`.

    One size may be -1, and takes the devices that are left. Unless it is named, a `data` axis
    comes first and is that one. Later axes get the faster links. All axes are Auto.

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


def mesh_of(state: PyTree) -> Mesh | None:
    """The mesh that the state's arrays are on, if any."""
    for leaf in jax.tree.leaves(state):
        mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
        if isinstance(mesh, Mesh) and not mesh.empty:
            return mesh
    return None


def choose_mesh(mesh: Mesh | None, state: PyTree) -> Mesh:
    """The user's `mesh`, or else the one that the state is on, or else all devices."""
    check_mesh(mesh)
    return mesh or mesh_of(state) or make_mesh()


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a Mesh, such as jh.make_mesh() gives, but is {mesh!r}.")
