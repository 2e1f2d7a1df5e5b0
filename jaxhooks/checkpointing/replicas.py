"""Compares the copies that devices have of a state. Only one of them is saved.

Each device computes a leaf's checksum from its own replica, so that costs no further work there.
"""

import hashlib
import socket
from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np

from jaxhooks.checkpointing.checksums import Pending
from jaxhooks.cluster.peers import Peers
from jaxhooks.exact_json import Json

_MOST_NAMED = 8


class ReplicasDiffer(Exception):
    pass


def require_same_replicas(peers: Peers, pending: Sequence[Pending], names: Sequence[str]) -> None:
    """Raises on every process unless all devices have arrived at the same checksums."""
    names = [name for name, each in zip(names, pending, strict=True) if isinstance(each, jax.Array)]
    checksums = [each for each in pending if isinstance(each, jax.Array)]
    if peers.count == 1 and all(checksum.sharding.num_devices == 1 for checksum in checksums):
        return
    sums = _by_device(checksums)
    digests = {
        _describe(d): hashlib.sha256(own.tobytes()).hexdigest()[:16] for d, own in sums.items()
    }
    odd, is_tie, witness = peers.combine(digests, _minority)
    if not odd:
        return
    shown = [own.tolist() for d, own in sums.items() if _describe(d) in (odd[0], witness)]
    leaf = names[peers.combine(shown, _first_difference)]
    where = f"on {' and '.join(odd)} than on {witness if is_tie else 'the rest'}"
    raise ReplicasDiffer(
        f"{leaf} is replicated, but has other values {where}. "
        "A device computes wrong values: replace that machine. If this comes again elsewhere, the "
        "processes start from different values, or a shard_map returns unlike values as replicated."
    )


def _by_device(checksums: Sequence[jax.Array]) -> dict[jax.Device, np.ndarray]:
    shards = defaultdict(list)
    for checksum in checksums:
        for shard in checksum.addressable_shards:
            shards[shard.device].append(shard.data)
    complete = {device: own for device, own in shards.items() if len(own) == len(checksums)}
    return {device: np.stack(jax.device_get(own)) for device, own in complete.items()}


def _describe(device: jax.Device) -> str:
    return f"device {device.id} (process {device.process_index} on {socket.gethostname()})"


def _minority(digests_by_process: list[dict[str, str]]) -> list[Json]:
    """The devices that differ from most, whether there is no such majority, and one of the rest."""
    groups = defaultdict(list)
    for digests in digests_by_process:
        for device, digest in digests.items():
            groups[digest].append(device)
    most, *rest = sorted(groups.values(), key=len, reverse=True) or [[""]]
    odd = [device for group in rest for device in group]
    return [odd[:_MOST_NAMED], bool(rest) and len(rest[0]) == len(most), most[0]]


def _first_difference(sums_by_process: list[list[Json]]) -> int:
    one, other = (sums for shown in sums_by_process for sums in shown)
    return next(i for i, pair in enumerate(zip(one, other, strict=True)) if pair[0] != pair[1])
