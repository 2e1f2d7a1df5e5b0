"""What the tests run in processes of their own."""

import json
import resource
import signal
import warnings
from contextlib import contextmanager

import jax
import numpy as np

import jaxhooks as jh
from jaxhooks.storage.errors import CheckpointError
from tests import probe
from tests.devices.cluster import note
from tests.storage.stored import flip, folders


@contextmanager
def disk_full_after(size):
    """Makes the system refuse to let any file of this process grow past `size` bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def two_processes(folder):
    from contextlib import nullcontext

    from etils import epath
    from jax.experimental.multihost_utils import sync_global_devices
    from jax.sharding import NamedSharding, PartitionSpec

    from jaxhooks.storage.checkpoints import Checkpoints
    from tests.storage.stored import abstract

    jh.initialize()
    mesh, me = jh.make_mesh(data=-1), jax.process_index()
    split, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    state_of = jax.jit(
        lambda step: {"w": np.arange(2**20, dtype=np.float32) + step, "key": jax.random.key(step)},
        out_shardings={"w": split, "key": whole},
    )
    checkpoints = Checkpoints(epath.Path(folder))

    def save(step):
        checkpoints.save(step, state_of(step), {"step": step}, metrics={}, keep=None)
        checkpoints.wait()

    save(1)
    note(committed=jh.latest_checkpoint(folder))
    for name, culprit, size in [("peer", 1, 2**16), ("chief", 0, 2**16), ("at once", 0, 0)]:
        try:
            with disk_full_after(size) if me == culprit else nullcontext():
                save(2)
        except CheckpointError as error:
            note(**{name: str(error)})
    save(3)
    if me == 0:
        data = (folder / "checkpoints/3/state/ocdbt.process_1/d").iterdir()
        flip(max(data, key=lambda path: path.stat().st_size))
    sync_global_devices("flipped")
    with warnings.catch_warnings(record=True) as warned:
        restored = checkpoints.resume(abstract(state_of(0)))
    same = [
        bool((a == b).all())
        for a, b in zip(restored.leaves, jax.tree.leaves(state_of(1)), strict=True)
    ]
    note(resumed=restored.step, same=same, warnings=[str(w.message) for w in warned])
    note(folders=sorted(folders(folder)))
