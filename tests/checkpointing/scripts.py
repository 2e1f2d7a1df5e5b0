"""What the tests run in processes of their own."""

import resource
import shutil
import signal
import warnings
from contextlib import ExitStack, contextmanager, nullcontext

import jax
import numpy as np
from etils import epath
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import NamedSharding, PartitionSpec

import jaxhooks as jh
from jaxhooks.checkpointing import array_reads, outage, shared_reads
from jaxhooks.checkpointing.store import CheckpointStore
from jaxhooks.errors import CheckpointError
from jaxhooks.programs import reuse
from tests import probe
from tests.checkpointing.stored import abstract, flip, folders
from tests.cluster.processes import note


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


def full_disk(folder):
    outage.MOST_PATIENCE_SECS = 0.5

    def train(name, steps, *hooks, **saving):
        saver = jh.CheckpointSaverHook(**{"every_steps": 4} | saving)
        state = probe.state() | {"w": np.zeros(2**19, np.float32)}
        options = {"workdir": folder / name, "hooks": [*hooks, saver], "default_hooks": False}
        return probe.train(state=state, steps=steps, **options)

    def fail(name, steps, at, **saving):
        with ExitStack() as limit:

            class FillDisk(jh.Hook):
                def before_save(self, ctx):
                    if ctx.step == at:
                        jh.restore(ctx.workdir, step=(at - 1) // 4 * 4, wait_secs=500)
                        limit.enter_context(disk_full_after(2**20))

            try:
                train(name, steps, FillDisk(), **saving)
            except CheckpointError as error:
                outcome = {"error": str(error), "steps": jh.checkpoints(folder / name)}
        # A late write of another leaf may make the folder again, but not its record.
        outcome["is discarded"] = not any((folder / name).glob("checkpoints/*.saving/record.json"))
        outcome["hash once there is room"] = int(train(name, 12).state["hash"])
        note(**{name: outcome})

    fail("second", 10, at=4)
    fail("last", 10, at=10)
    fail("keep one", 10, at=8, keep=1)
    fail("endless", None, at=4, first_step=4, every_steps=10**9)


def two_processes(folder):
    jh.initialize()
    mesh, me = jh.make_mesh(data=-1), jax.process_index()
    split, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    state_of = jax.jit(
        lambda step: {"w": np.arange(2**20, dtype=np.float32) + step, "key": jax.random.key(step)},
        out_shardings={"w": split, "key": whole},
    )
    checkpoints = CheckpointStore(epath.Path(folder))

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
        shutil.rmtree(folder / "checkpoints/2.saving", ignore_errors=True)  # of late writes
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


def restarts_of_four(folder):
    """Starts twice, as new processes would. Process 3 has lost its compiled programs meanwhile."""
    jh.initialize()
    shared_reads.LEAST_BYTES = 4096
    odd = np.array([-0.0, 1e-45, -np.inf, np.nan], np.float32)
    wide = {f"w{i}": np.tile(np.roll(odd, i), 512) for i in range(4)}
    wide["half"] = wide["w0"].astype(jax.numpy.bfloat16)
    state = probe.state() | wide
    me, read, compiled = jax.process_index(), [], []

    def step(state, batch):
        new, metrics = probe.step(state, batch)
        return state | new, metrics

    def start(steps, cache):
        reuse._Known.current().programs.clear()
        compiled.clear()
        job = {"mesh": jh.make_mesh(), "workdir": folder / "job", "compile_cache": folder / cache}
        data = jh.global_batches(probe.batches(steps))
        return jh.train(step, state, data, steps=steps, **job).state, len(compiled)

    compile_with, read_arrays = reuse.compile_with, array_reads.read_arrays
    reuse.compile_with = lambda *arguments: compiled.append(1) or compile_with(*arguments)
    start(2, f"cache{me}")
    array_reads.read_arrays = lambda *given: read.extend(given[2]) or read_arrays(*given)
    again, with_all = start(4, f"cache{me}")
    note(leaves_read=len(read), compiled_with_all=with_all)
    probe.assert_same_bits([again[name] for name in wide], [*wide.values()])
    last, with_one_lost = start(6, "lost" if me == 3 else f"cache{me}")
    note(compiled_with_one_lost=with_one_lost, hash=int(last["hash"]))
