"""Short texts that stand for arrays, and are the same in every process and on every mesh.

A scalar stands for itself, as in "0.001", so that a message can show it. Other digests start
with "#".
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxhooks.checkpointing.checksums import (
    Pending,
    finish_checksums,
    queue_checksums,
    start_checksums,
)
from jaxhooks.devices.reductions import are_quicker_on_host
from jaxhooks.devices.transfers import one_replica, to_devices
from jaxhooks.jaxprs.fingerprints import (
    bytes_digest,
    text_digest,
)
from jaxhooks.trees import as_numbers, describe, is_traced, total_bytes

_SMALL_BYTES = 64 << 10  # these are hashed, and larger ones get a checkpoint's checksum
_WHOLE_BYTES = 4 << 20  # of a larger array on the host, only some pieces are read
_PIECES, _PIECE_SIZE = 256, 1024


def local_digest(value: Any) -> str:
    """Of what this process alone may be looking at. What it cannot read is known by its type."""
    if isinstance(value, jax.Array | jax.Ref):
        if isinstance(value, jax.Ref) or value.is_deleted() or not value.is_fully_addressable:
            return text_digest(describe(value))
        if value.nbytes > _SMALL_BYTES:
            return text_digest(describe(value), *finish_checksums(start_checksums([value])))
    elif not (is_traced(value) or hasattr(value, "__array__") or isinstance(value, int | float)):
        return text_digest(type(value).__name__)
    return _host_digest(value)


class LeafDigests:
    """Of a job's leaves, with all their bits, as they are once they lie as `specs` say.

    Every process must make it at the same point. Only `result` waits for the large leaves.
    """

    def __init__(self, leaves: Sequence[Any], specs: Sequence[jax.ShapeDtypeStruct]) -> None:
        small = {}
        self._large: dict[int, Pending] = {}
        for index, is_small in enumerate(are_quicker_on_host(specs)):
            leaf, spec = leaves[index], specs[index]
            if total_bytes([spec]) <= _SMALL_BYTES:
                small[index] = on_its_way_to_host(leaf, spec)
            elif is_small:
                self._large[index] = np.asarray(on_its_way_to_host(leaf, spec))
            else:
                self._large[index] = _start_checksum(leaf, spec)
        self._small = {index: _host_digest(leaf) for index, leaf in small.items()}

    def result(self) -> list[str]:
        sums = zip(self._large, finish_checksums([*self._large.values()]), strict=True)
        digests = self._small | {index: f"#{checksum}" for index, checksum in sums}
        return [digests[index] for index in range(len(digests))]


def _start_checksum(leaf: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
    placed = to_devices(leaf, spec)  # as a save has it, so the two share a program
    (checksum,) = queue_checksums([placed])
    if placed is not leaf:  # so that the devices hold one such copy at a time
        checksum.block_until_ready()
    return checksum


def on_its_way_to_host(leaf: Any, spec: jax.ShapeDtypeStruct) -> Any:
    """A small leaf, in a form that NumPy can read in each process. All of them must call it."""
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf, spec.dtype)
    leaf = as_numbers(leaf)
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = jax.device_put(leaf, NamedSharding(spec.sharding.mesh, PartitionSpec()))
    if leaf.is_fully_replicated:
        leaf = one_replica(leaf)
    leaf.copy_to_host_async()
    return leaf


def _host_digest(value: Any) -> str:
    array = np.asarray(as_numbers(value) if isinstance(value, jax.Array) else value)
    if array.dtype.hasobject:  # its bytes are addresses
        return text_digest(describe(array))
    if not array.shape:
        return str(array)
    form = array.dtype.str, array.shape
    if array.nbytes > _WHOLE_BYTES and array.size > _PIECES * _PIECE_SIZE:
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        starts = np.linspace(0, array.size - _PIECE_SIZE, _PIECES, dtype=np.int64)
        array = np.concatenate([flat[start : start + _PIECE_SIZE] for start in starts])
    return bytes_digest(repr(form).encode() + array.tobytes())
