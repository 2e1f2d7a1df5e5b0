"""The devices of a TPU that is not there: they can be arranged and compiled for, but not used."""

import importlib.util
import math
import os
import re
from dataclasses import dataclass
from typing import Any, Self

from jax.experimental import topologies

from jaxhooks.devices.assignment import Device

_FLAT = ("v5e", "v6e")  # wired in two dimensions, and counted in chips
_CUBIC = ("v4", "v5p", "tpu7x")  # wired in three, and counted in cores, two to a chip


@dataclass(frozen=True)
class Topology:
    """A TPU generation, and the chips along each side of a slice."""

    generation: str
    chips: tuple[int, ...]

    @classmethod
    def parse(cls, name: str) -> Self:
        """From an accelerator type such as `v5e-16`, or a shape such as `v5p:4x4x12`."""
        spelled = name.lower().replace("v5litepod", "v5e")
        match = re.fullmatch(r"(\w+)(?:-(\d+)|:([1-9]\d*(?:x[1-9]\d*)+))", spelled)
        if not match or match[1] not in _FLAT + _CUBIC:
            raise ValueError(
                f"{name!r} is not a TPU type. Write one such as v5e-16, or a shape such as "
                f"v5p:4x4x12. The generations are {', '.join(sorted(_FLAT + _CUBIC))}."
            )
        generation, size, shape = match.groups()
        if shape:
            return cls(generation, tuple(map(int, shape.split("x"))))
        usual = _usual_shapes(generation)
        if int(size) not in usual:
            raise ValueError(
                f"There is no usual {name} slice. The sizes are {', '.join(map(str, usual))}. "
                f"For another, give its shape, such as {cls(generation, usual[256])}."
            )
        return cls(generation, usual[int(size)])

    def __str__(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.chips))}"

    def devices(self, slices: int = 1) -> tuple[Device, ...]:
        """Loads libtpu, which only one process on a machine can do at a time."""
        if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
            raise RuntimeError(
                'The TPU compiler is not installed. On x86-64 Linux: pip install "jax[tpu]"'
            )
        # Without these, libtpu asks a cloud metadata server what machine it is on.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
        if self.generation == "v4":
            options["chip_config_name"] = "megacore"
        if self.generation in _FLAT and math.prod(self.chips) <= 8:  # one host has them all
            options["chips_per_host_bounds"] = (*self.chips, 1)
        return tuple(topologies.get_topology_desc(str(self), "tpu", **options).devices)


def _usual_shapes(generation: str) -> dict[int, tuple[int, ...]]:
    """Slices by the number in their name. Each doubles the shortest side of the one before."""
    flat = generation in _FLAT
    shapes: dict[int, tuple[int, ...]] = {1: (1, 1)} if flat else {}
    shape: tuple[int, ...] = (2, 2) if flat else (2, 2, 1)
    while math.prod(shape) <= (256 if flat else 4096):
        shapes[math.prod(shape) * (1 if flat else 2)] = shape
        shortest, *others = sorted(shape)
        shape = tuple(sorted((2 * shortest, *others)))
    return shapes
