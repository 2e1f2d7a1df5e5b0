"""What to ask Google for: a TPU type, a number of slices and a tier."""

import dataclasses
import re
from typing import Any

from .shell import LaunchError

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_FLAT_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)  # of v5e and v6e
# With another value for one of these, the launcher would lose track of what it had created.
_OWN_FLAGS = (
    "--zone --project --node-id --node-count --node-prefix --accelerator-type --runtime-version "
    "--spot --async"
)


@dataclasses.dataclass(frozen=True)
class Order:
    accelerator: str
    runtime: str
    slices: int
    spot: bool
    extra_flags: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def checked(
        cls, kind: str, runtime: str | None, slices: int, spot: bool, extra_flags: tuple[str, ...]
    ) -> "Order":
        """An order from the user's options. gcloud itself accepts any made-up type."""
        accelerator = re.sub(r"^v5e-", "v5litepod-", kind)
        if runtime is None:
            runtime = _runtime_for(kind, accelerator)
        for flag in extra_flags:
            if not flag.startswith("--"):
                raise LaunchError(f"--gcloud-flag takes --NAME or --NAME=VALUE, but got {flag!r}.")
            if flag.partition("=")[0] in _OWN_FLAGS.split():
                raise LaunchError(
                    f"--gcloud-flag cannot be {flag!r}: jaxhooks-tpu sets that from its own "
                    "options. See `jaxhooks-tpu create --help`."
                )
        return cls(accelerator, runtime, slices, spot, extra_flags)

    @classmethod
    def of(cls, name: str, resource: dict[str, Any]) -> "Order":
        """The order that an existing queued resource came from."""
        node = resource["tpu"]["nodeSpec"][0].get("node", {})
        kind, runtime = node.get("acceleratorType", "?"), node.get("runtimeVersion", "?")
        spot = "spot" in resource or node.get("schedulingConfig", {}).get("spot", False)
        return cls(kind, runtime, len(slice_names(name, resource)), spot)

    def flags(self, name: str) -> list[str]:
        several = [f"--node-count={self.slices}", f"--node-prefix={name}"]
        return [
            *(several if self.slices > 1 else [f"--node-id={name}"]),
            f"--accelerator-type={self.accelerator}",
            f"--runtime-version={self.runtime}",
            *(["--spot"] if self.spot else []),
            *self.extra_flags,
        ]

    def __str__(self) -> str:
        tier = "spot " if self.spot else ""
        return f"{self.slices} x {tier}{self.accelerator} on {self.runtime}"


def slice_names(name: str, resource: dict[str, Any]) -> list[str]:
    """The nodes of a queued resource, whether it lists them or gives their count."""
    names = []
    for spec in resource["tpu"]["nodeSpec"]:
        if spec.get("nodeId") or "multisliceParams" not in spec:
            names.append(spec.get("nodeId", name))
        else:
            several = spec["multisliceParams"]
            prefix = several.get("nodeIdPrefix", name)
            names += [f"{prefix}-{index}" for index in range(several["nodeCount"])]
    return names


def _runtime_for(kind: str, accelerator: str) -> str:
    family, _, size = accelerator.rpartition("-")
    if family == "tpu7x":
        raise LaunchError(
            f"Queued resources do not offer {kind}. Create the machines with Compute Engine and "
            "name them as ssh:HOST,HOST, or use the GKE manifest."
        )
    if family not in _RUNTIMES or not size.isdecimal():
        raise LaunchError(
            f"{kind!r} is not a known TPU type, such as v4-32, v5e-16, v5p-8 or v6e-256. "
            "For another type, give --runtime too."
        )
    if family in ("v5litepod", "v6e") and int(size) not in _FLAT_SIZES:
        sizes = ", ".join(map(str, _FLAT_SIZES))
        raise LaunchError(f"There is no {kind}. Its sizes are {sizes}.")
    if family in ("v4", "v5p") and (int(size) % 8 or not int(size)):
        raise LaunchError(f"There is no {kind}. Its size counts cores, in multiples of 8.")
    return _RUNTIMES[family]
