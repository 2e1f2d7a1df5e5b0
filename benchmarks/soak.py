"""Kills a job again and again with SIGKILL, then compares it with one that was left alone.

    python -m benchmarks.soak --kills 200

Each start is a fork of this process, which imports JAX but never starts it. With that and a cache
of compiled programs, a restart is quick.
"""

import argparse
import hashlib
import logging
import math
import multiprocessing
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxhooks import CheckpointSaverHook, Hook, SummarySaverHook, epochs, train
from jaxhooks.checkpointing import saving  # noqa: F401  (slow: once, and not in each fork)
from jaxhooks.summaries import tensorboard  # noqa: F401

FORK = multiprocessing.get_context("fork")
PATIENCE_SECS = 300
OPTIMIZER = optax.adam(optax.linear_schedule(0, 1e-2, 50))


def build():
    first, second = jax.random.split(jax.random.key(0))
    params = [jax.random.normal(first, (16, 256)) / 4, jax.random.normal(second, (256, 1)) / 16]
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


def step(state, batch, key):
    def loss_of(params):
        hidden = jax.nn.relu(batch["x"] @ params[0])
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
        return jnp.mean((hidden @ params[1] - batch["y"]) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer}, {"loss": loss}


class Witness(Hook):
    """Chains every step's loss into its saved state."""

    chain = ""

    def after_run(self, ctx, run):
        for loss in run.metrics["loss"]:
            self.chain = hashlib.sha256(self.chain.encode() + loss.tobytes()).hexdigest()

    def get_state(self):
        return self.chain

    def set_state(self, saved):
        self.chain = saved


def job(workdir, steps, save_every, pipe):
    jax.config.update("jax_platforms", "cpu")
    logging.getLogger("jaxhooks").setLevel(logging.WARNING)
    warnings.simplefilter("error", UserWarning)  # a kill must never damage a committed checkpoint
    warnings.filterwarnings("ignore", "The save of step .* was cut short")
    x = np.random.default_rng(0).normal(size=(88, 16)).astype(np.float32)
    witness = Witness()
    result = train(
        step,
        build,
        epochs({"x": x, "y": np.sin(x.sum(1, keepdims=True))}, batch_size=8),
        steps=steps,
        workdir=workdir,
        seed=1,
        hooks=[
            witness,
            CheckpointSaverHook(every_steps=save_every, keep=1),
            SummarySaverHook(every_steps=5, reduce="mean"),
        ],
        default_hooks=False,
    )
    leaves = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(result.state)]
    pipe.send((result.step, hashlib.sha256(b"".join(leaves)).hexdigest(), witness.chain))


def start(workdir, steps=None, save_every=7):
    ours, theirs = FORK.Pipe(duplex=False)
    child = FORK.Process(target=job, args=(workdir, steps, save_every, theirs), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def wait_for(condition, child):
    deadline = time.monotonic() + PATIENCE_SECS
    while child.is_alive() and not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The job hangs.")
        time.sleep(0.002)


def finish(workdir, steps, **options):
    child, pipe = start(workdir, steps, **options)
    wait_for(pipe.poll, child)
    outcome = pipe.recv()  # EOFError if it has died
    child.join()
    return outcome


def newest(workdir):
    names = [path.name for path in workdir.glob("checkpoints/*")]
    return max((int(name) for name in names if name.isdigit()), default=0)


def start_and_kill(workdir, wait):
    """Kills the job once `wait(child)` returns."""
    child, _ = start(workdir)
    wait(child)
    child.kill()
    child.join()
    if child.exitcode != -signal.SIGKILL:
        raise RuntimeError(f"The job ended by itself, with status {child.exitcode}.")


def soak(folder, kills, seed):
    """Whether the job that was killed ends in the same bits."""
    chance, workdir = random.Random(seed), folder / "killed"
    start_secs, torn = [], set()

    def in_training(child):
        began, before = time.monotonic(), newest(workdir)
        wait_for(lambda: newest(workdir) > before, child)
        start_secs.append(time.monotonic() - began)
        time.sleep(chance.uniform(0, 0.3))

    def while_starting(child):
        time.sleep(chance.uniform(0, start_secs[-1]))

    def at_a_commit(child):
        in_training(child)
        before = newest(workdir)
        wait_for(lambda: newest(workdir) > before, child)  # the one before is being deleted

    aims = [in_training, while_starting, in_training, at_a_commit]
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    finish(folder / "warm-up", 1)
    # From here on the cache is only read, since a kill could tear what is written to it.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    for kill in range(kills):
        start_and_kill(workdir, aims[kill % len(aims)])
        torn.update(workdir.glob("checkpoints/*.torn*"))

    steps = newest(workdir) + 20
    killed = finish(workdir, steps)
    torn.update(workdir.glob("checkpoints/*.torn*"))
    jax.config.update("jax_compilation_cache_dir", None)  # compiled afresh, it must still agree
    calm = finish(folder / "calm", steps, save_every=1000)
    print(f"{kills} kills, of which {len(torn)} cut a save short.")
    for name, (last, state, hook) in {"killed": killed, "left alone": calm}.items():
        print(f"{name:>10}: step {last}, state {state[:16]}, hook state {hook[:16]}")
    print("The same bits." if killed == calm else "THEY DIFFER.")
    return killed == calm


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if soak(Path(folder), arguments.kills, arguments.seed) else 1)
