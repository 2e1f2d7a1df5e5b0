"""What checkpoints cost: time lost to a save, memory on resume, and memory in a long job.

    python -m benchmarks.checkpoints

It reads memory from /proc, so it needs Linux.
"""

import itertools
import logging
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio

logging.getLogger("jaxhooks").setLevel(logging.WARNING)

LEAVES, SHAPE = 20, (2500, 1000)  # 200 MB
STEPS = 40  # enough to outlast a save
ROUNDS = 5
MANY = 1500


def build():
    """Noise, which compresses as badly as weights do."""
    return [jax.random.normal(jax.random.key(i), SHAPE) for i in range(LEAVES)]


def step(state, batch):
    return [leaf * 0.999 + 0.001 for leaf in state], {"loss": state[0][0, 0]}


class Stopwatch(jh.Hook):
    """Times a job from step 1, where it may save, to the last step and that save's commit."""

    schedule = jh.Schedule(every_steps=STEPS, first_step=1)

    def __init__(self, save):
        self.save, self.times = save, []

    def at_pause(self, ctx):
        if self.save and ctx.step > 1:
            while not (ctx.workdir / "checkpoints/1").exists():
                time.sleep(0.001)
        self.times.append(time.perf_counter())
        if self.save and ctx.step == 1:
            ctx.request_save()


def time_jaxhooks(state, folder, save):
    watch = Stopwatch(save)
    jh.train(step, state, None, steps=1 + STEPS, workdir=folder, hooks=[watch], default_hooks=False)
    shutil.rmtree(folder)
    return watch.times[1] - watch.times[0]


bare_step = jax.jit(step, donate_argnums=0)


def time_orbax(state, folder, save):
    state = jax.block_until_ready(jax.tree.map(jnp.copy, state))
    with ocp.StandardCheckpointer() as orbax:
        began = time.perf_counter()
        if save:
            orbax.save(folder, state)
        for _ in range(STEPS):
            state, _ = bare_step(state, None)
        jax.block_until_ready(state)
        orbax.wait_until_finished()
        seconds = time.perf_counter() - began
    shutil.rmtree(folder, ignore_errors=True)
    return seconds


one_pass = jax.jit(lambda state: [leaf.sum() for leaf in state])


def time_two_passes(state):
    began = time.perf_counter()
    jax.block_until_ready([one_pass(state), one_pass(state)])
    return time.perf_counter() - began


def report_save(folder):
    state = build()
    times = interleave(
        {
            "jaxhooks": lambda: time_jaxhooks(state, folder, True),
            "jaxhooks, no save": lambda: time_jaxhooks(state, folder, False),
            "Orbax": lambda: time_orbax(state, folder, True),
            "Orbax, no save": lambda: time_orbax(state, folder, False),
            "two passes": lambda: time_two_passes(state),
        },
        ROUNDS,
    )
    ours, orbax = (np.subtract(times[x], times[f"{x}, no save"]) for x in ("jaxhooks", "Orbax"))
    print("Seconds lost to one save of 200 MB, up to its commit, while training runs")
    print(f"  jaxhooks                {Spread.of(ours)}")
    print(f"  bare asynchronous Orbax {Spread.of(orbax)}")
    print(f"  two passes over a state {Spread.of(times['two passes'])}")
    print(f"  jaxhooks over the sum   {ratio(ours, orbax + times['two passes'])}; the goal is 1")


def report_many_leaves(folder):
    state = [jnp.full((1, 32), i, jnp.float32) for i in range(MANY)]
    times = interleave(
        {
            "jaxhooks": lambda: time_jaxhooks(state, folder, True),
            "Orbax": lambda: time_orbax(state, folder, True),
        },
        ROUNDS,
    )
    print(f"A save of {MANY:,} small leaves, up to its commit: {Spread.of(times['jaxhooks'])} s")
    print(f"  over bare asynchronous Orbax {ratio(times['jaxhooks'], times['Orbax'])}")


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def build_plainly():
    """Without the scratch space that noise needs, which would hide a second copy."""
    return [jnp.full(SHAPE, i, jnp.float32) for i in range(LEAVES)]


def memory_at_start(folder):
    """Live arrays, and the process's peak, once a job is ready for its first step."""
    seen = []

    class Look(jh.Hook):
        def begin(self, ctx):
            jax.block_until_ready(ctx.state)
            buffers = {
                shard.data.unsafe_buffer_pointer(): shard.data.nbytes
                for array in jax.live_arrays()
                if array.nbytes > 1e6
                for shard in array.addressable_shards
            }
            seen.extend([sum(buffers.values()) / 1e6, megabytes("VmHWM")])

    saver = jh.CheckpointSaverHook(at_end=True, keep=1)
    hooks = [Look(), jh.StopAtStepHook(num_steps=1), saver]
    jh.train(step, build_plainly, None, workdir=folder, hooks=hooks, default_hooks=False)
    return seen


def memory_of_long_job(folder):
    seen = {}
    look = jh.CallbackHook(
        lambda ctx: seen.update({ctx.step: megabytes("VmRSS")}), every_steps=100_000
    )
    jh.train(
        lambda w, batch: (w + batch.mean(), {"loss": w.sum()}),
        np.zeros(8, np.float32),
        itertools.repeat(np.ones((8, 4), np.float32)),
        steps=1_000_000,
        workdir=folder,
        hooks=[look, jh.CheckpointSaverHook(every_steps=10_000)],
    )
    return seen


def in_new_process(function, folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, folder).result()


def report_memory(folder):
    print("Megabytes at the start of a job with a 200 MB state")
    for name in ("fresh", "resumed"):
        live, peak = in_new_process(memory_at_start, folder / "start")
        print(f"  {name:<8} {live:.0f} in live arrays, {peak:.0f} at the process's peak")
    seen = in_new_process(memory_of_long_job, folder / "long")
    print("Megabytes of host memory, with the default hooks and a save every 10,000 steps")
    for at in (100_000, 500_000, 1_000_000):
        print(f"  step {at:>9,}: {seen[at]:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        report_save(Path(root, "save"))
        report_many_leaves(Path(root, "many"))
        report_memory(Path(root))
