"""What accelerators can do, by their makers' data sheets."""

import re

from jaxhooks.devices.assignment import Device

# Dense bfloat16 TFLOP/s of one JAX device, by a pattern for its `device_kind`.
_PEAK_TERAFLOPS = {
    r"TPU v4": 275,
    r"TPU v5 lite|TPU v5e": 197,
    r"TPU v5p?": 459,
    r"TPU v6 lite|TPU v6e": 918,
    r"TPU7x": 2307 / 2,  # a chip is two devices
    r"NVIDIA A100[- ]\S+( PCIe)?": 312,
    r"NVIDIA H100 PCIe": 756,
    r"NVIDIA H[12]00 NVL": 835,
    r"NVIDIA H100 80GB HBM3|NVIDIA H200": 989,
    r"NVIDIA B200": 2250,
    r"NVIDIA L4": 121,
    r"NVIDIA L40S": 362,
}


def peak_flops(device: Device) -> float | None:
    """The dense bfloat16 FLOP/s that `device` can reach, or None for a kind not listed here."""
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.fullmatch(pattern, device.device_kind):
            return teraflops * 1e12
    return None
