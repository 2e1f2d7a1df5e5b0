"""Has one process read a large leaf that all hold whole, and send it to the others.

Otherwise each would fetch the same bytes from storage. By Orbax's figures for its own read by a
single replica, that pays from four processes on.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.devices.transfers import is_offloaded, moving_data
from jaxhooks.trees import total_bytes

LEAST_PROCESSES = 4
LEAST_BYTES = 16 << 20  # each shape costs a compilation


class SharedReads:
    """Of the leaves with these numbers and specs. All processes make the same calls.

    Attributes:
        readers: the process that reads each of the leaves that are shared, by its number.
    """

    def __init__(self, manifest: Manifest, specs: Mapping[int, jax.ShapeDtypeStruct]) -> None:
        self._manifest = manifest
        self._specs = specs
        self._own: dict[int, np.ndarray] = {}
        shared = [n for n, spec in specs.items() if _is_shared(spec, manifest.leaves[n].dtype)]
        self.readers = {number: turn % jax.process_count() for turn, number in enumerate(shared)}

    def read(self, folder: epath.Path) -> None:
        """Reads this process's share to the host. It waits for no other."""
        from jaxhooks.checkpointing.array_reads import read_arrays

        own = [number for number, reader in self.readers.items() if reader == jax.process_index()]
        state = folder / self._manifest.names.state
        self._own = read_arrays(state, self._manifest, dict.fromkeys(own))

    def exchange(self) -> dict[int, jax.Array]:
        """The shared leaves on all devices, yet unchecked. Every process must have read its own."""
        with moving_data():
            return {n: _broadcast(self._own.pop(n, None), self._specs[n]) for n in self.readers}


def _is_shared(spec: jax.ShapeDtypeStruct, saved_dtype: str) -> bool:
    return (
        jax.process_count() >= LEAST_PROCESSES
        and total_bytes([spec]) >= LEAST_BYTES
        and saved_dtype == str(spec.dtype) in ("float32", "bfloat16", "float16")
        and spec.sharding.is_fully_replicated
        and spec.sharding.num_devices == jax.device_count()
        and not is_offloaded(spec)
    )


def _broadcast(values: np.ndarray | None, spec: jax.ShapeDtypeStruct) -> jax.Array:
    """One device has the leaf's bits and the others zeros, so their sum is exact."""
    mesh, bits = spec.sharding.mesh, np.dtype(f"u{spec.dtype.itemsize}")
    shards = [jnp.zeros((1, *spec.shape), bits, device=device) for device in mesh.local_devices]
    if values is not None:
        shards[0] = jax.device_put(values.view(bits)[np.newaxis], mesh.local_devices[0])
    one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    stack = jax.make_array_from_single_device_arrays((mesh.size, *spec.shape), one_each, shards)
    leaf: jax.Array = _adder(spec.dtype, spec.sharding)(stack)
    return leaf.block_until_ready()  # so that the devices hold one such stack at a time


@functools.lru_cache(maxsize=8)
def _adder(dtype: np.dtype, sharding: NamedSharding) -> jax.stages.Wrapped:
    def add_up(stack: jax.Array) -> jax.Array:
        total = stack.sum(axis=0, dtype=jnp.uint32).astype(stack.dtype)
        return jax.lax.bitcast_convert_type(total, dtype)

    return jax.jit(add_up, out_shardings=sharding)
