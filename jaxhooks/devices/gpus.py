"""The devices of a GPU machine that is not there: they can be compiled for, but not used."""

import importlib.util
from dataclasses import dataclass

from jax.experimental import topologies

from jaxhooks.devices.assignment import Device

_GPUS_A_HOST = 8


@dataclass(frozen=True)
class Gpu:
    """What XLA would ask the card about itself. `details` are in the text form of its protobuf."""

    name: str
    memory_bytes: int
    details: str

    def devices(self, count: int) -> tuple[Device, ...]:
        hosts, each = max(count // _GPUS_A_HOST, 1), min(count, _GPUS_A_HOST)
        if hosts * each != count:
            raise ValueError(
                f"{count} GPUs do not fill hosts of {_GPUS_A_HOST}. "
                f"Give a number up to {_GPUS_A_HOST}, or a multiple of it."
            )
        if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
            raise RuntimeError(
                'The GPU compiler is not installed. On Linux: pip install "jax[cuda12]"'
            )
        card = f'name: "{self.name}" device_memory_size: {self.memory_bytes} {self.details}'
        config = (
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {card} {_CUDA} }}"
        )
        shape = f"1x{hosts}x{each}"
        found = topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape)
        return tuple(found.devices)


_CUDA = """
    device_vendor: "NVIDIA Corporation" driver_version: "13.0.0" runtime_version: "12.8.0"
    compile_time_toolkit_version: "12.8.0" dnn_version: "9.10.0" cub_version: "3.1.2"
    threads_per_warp: 32 threads_per_block_limit: 1024 shared_memory_per_block: 49152
    thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
"""
_H100 = """
    cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
    core_count: 132 fpus_per_core: 128 threads_per_core_limit: 2048 clock_rate_ghz: 1.98
    shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448 l2_cache_size: 52428800
    memory_bandwidth: 3352320000000 device_interconnect_info { active_links: 18 }
"""
GPUS = {"h100": Gpu("NVIDIA H100 80GB HBM3", 84_942_979_072, _H100)}
