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
    r"NVIDIA GH200( \d+GB?( HBM3e)?)?": 989,
    r"NVIDIA B[23]00( SXM6 AC)?": 2250,
    r"NVIDIA GB[23]00": 2500,
    r"NVIDIA A10": 125,
    r"NVIDIA A40": 149.7,
    r"NVIDIA L4": 121,
    r"NVIDIA L40": 181,
    r"NVIDIA L40S": 362,
    r"NVIDIA RTX A6000": 154.8,
    r"NVIDIA RTX 6000 Ada Generation": 364,
    # Summing in float32, as JAX does, these run at half the rate that their makers put first.
    r"NVIDIA GeForce RTX 3080": 59.5,
    r"NVIDIA GeForce RTX 3090": 71,
    r"NVIDIA GeForce RTX 4080": 97.5,
    r"NVIDIA GeForce RTX 4090": 165.2,
    r"NVIDIA GeForce RTX 5090": 209.5,
}


def peak_flops(device: Device) -> float | None:
    """The dense bfloat16 FLOP/s that `device` can reach, or None for a kind not listed here."""
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.fullmatch(pattern, device.device_kind):
            return teraflops * 1e12
    return None
