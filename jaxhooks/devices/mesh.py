"""Meshes with named axes."""

import math
from collections.abc import Iterable

from jax.sharding import AxisType, Mesh

from jaxhooks import checks
from jaxhooks.devices.assignment import Device, arrange, choose_devices, describe_devices, divisors

DATA = "data"  # the axis over which batches are split


def make_mesh(*, devices: Iterable[Device] | None = None, **axes: int) -> Mesh:
    """A mesh of `devices` (by default all) with the given axes, such as `data=-1, model=2`.

    One size may be -1, and takes the devices that are left. Unless it is named, a `data` axis
    comes first and is that one. Later axes get the faster links. All axes are Auto.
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
