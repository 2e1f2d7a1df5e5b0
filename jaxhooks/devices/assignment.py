"""Lays devices out in a grid that follows how the chips are wired."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import mesh_utils

from jaxhooks import checks
from jaxhooks.log import logger

Device: TypeAlias = Any  # jaxlib ships no annotations

# What stands in for `jax.devices()` while a job is compiled for devices that are not there.
imagined_devices: ContextVar[tuple[Device, ...]] = ContextVar("imagined_devices", default=())


@dataclass(frozen=True, eq=False)
class DeviceAssignment:
    """Which devices form each replica: replica `r` is the row `devices[r]`."""

    devices: np.ndarray

    @property
    def num_replicas(self) -> int:
        return int(self.devices.shape[0])

    @property
    def cores_per_replica(self) -> int:
        return int(self.devices.shape[1])


def device_assignment(
    cores_per_replica: int = 1, *, devices: Iterable[Device] | None = None
) -> DeviceAssignment:
    """Groups `devices` (by default all) into replicas whose chips are neighbours.

    The rows are those of `make_mesh(model=cores_per_replica)`. Asking again gives the same object.
    """
    cores = checks.whole_number("cores_per_replica", cores_per_replica)
    chosen = choose_devices(devices)
    if len(chosen) % cores:
        raise ValueError(
            f"cores_per_replica is {cores}, which does not divide the {describe_devices(chosen)}. "
            f"Use one of: {', '.join(map(str, divisors(len(chosen))))}."
        )
    return _assignment(chosen, cores)


@functools.cache
def _assignment(devices: tuple[Device, ...], cores: int) -> DeviceAssignment:
    return DeviceAssignment(arrange(devices, (len(devices) // cores, cores)))


def choose_devices(devices: Iterable[Device] | None) -> tuple[Device, ...]:
    """`devices` in a fixed order. None is all those of the best platform: TPU, GPU, then CPU."""
    if devices is None:
        devices = imagined_devices.get() or jax.devices()
    chosen = list(devices.flat if isinstance(devices, np.ndarray) else _listed(devices))
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(
            f"devices must be a list of devices, such as jax.devices()[:2], but is {devices!r}."
        )
    if len(set(chosen)) < len(chosen) or len({device.platform for device in chosen}) > 1:
        raise ValueError(f"devices must be distinct and of one platform, but is {devices!r}.")
    return tuple(sorted(chosen, key=lambda device: (_slice_of(device), device.id)))


@functools.cache
def arrange(devices: tuple[Device, ...], shape: tuple[int, ...]) -> np.ndarray:
    """A read-only grid of `devices` in which later axes have the faster links."""
    if devices[0].platform == "tpu":
        grid = _arrange_chips(devices, shape)
    else:
        grid = np.array(devices).reshape(shape)
    grid.flags.writeable = False
    if len(devices) > 1 and devices[0].process_index == 0 == jax.process_index():
        layout = f", arranged as {' x '.join(map(str, shape))}" if len(shape) > 1 else ""
        logger.info("Using %s%s.", describe_devices(devices), layout)
    return grid


def describe_devices(devices: tuple[Device, ...]) -> str:
    """Such as `16 TPU v5 lite devices of 4 processes`."""
    text = f"{len(devices)} {devices[0].device_kind} device{'s' * (len(devices) > 1)}"
    processes = len({device.process_index for device in devices})
    return f"{text} of {processes} processes" if processes > 1 else text


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _arrange_chips(devices: tuple[Device, ...], shape: tuple[int, ...]) -> np.ndarray:
    slices = Counter(map(_slice_of, devices))
    if len(set(slices.values())) > 1:
        raise ValueError(
            f"The slices have different numbers of devices: {dict(slices)}. "
            "Pass devices= with equally many from each."
        )
    # Links between slices are slow, so the earliest axes span them.
    across, left = [], len(slices)
    for size in shape:
        across.append(math.gcd(size, left))
        left //= across[-1]
    within = [size // part for size, part in zip(shape, across, strict=True)]
    grids = [
        _arrange_slice([device for device in devices if _slice_of(device) == index], within)
        for index in slices
    ]
    interleaved = [axis + offset for axis in range(len(shape)) for offset in (0, len(shape))]
    return np.reshape(grids, across + within).transpose(interleaved).reshape(shape)


def _arrange_slice(devices: list[Device], shape: list[int]) -> np.ndarray:
    try:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    except AssertionError:  # JAX's way to say that the chips do not fill a box
        return np.array(devices).reshape(shape)


def _slice_of(device: Device) -> int:
    return getattr(device, "slice_index", 0)


def _listed(devices: object) -> Iterable[Any]:
    return devices if isinstance(devices, Iterable) else ()
