"""How much memory the devices have, and how much of it is in use."""

import sys

import psutil
from jax.sharding import Mesh

NO_LIMIT = sys.maxsize  # for a device that does not report its memory


def memory_limit(mesh: Mesh) -> int:
    """The bytes that JAX may take of each device. CPU devices share the machine's."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return int(psutil.virtual_memory().total // len(mesh.local_devices))
    return int((device.memory_stats() or {}).get("bytes_limit") or NO_LIMIT)


def memory_in_use(mesh: Mesh) -> dict[str, int]:
    """The bytes now and at the peak, of this process's fullest device. Empty if none tells."""
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    names = [name for name in ("bytes_in_use", "peak_bytes_in_use") if name in stats[0]]
    return {name: max(each[name] for each in stats) for name in names}


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    is_of_jax = isinstance(error, RuntimeError | ValueError)
    return is_of_jax and ("RESOURCE_EXHAUSTED" in text or "Out of memory" in text)
