"""Kills a job again and again with SIGKILL, then compares it with one that was left alone.

    python -m benchmarks.soak --kills 200

Each start is a fork of this process, which imports JAX but never starts it.
"""

import argparse
import hashlib
import multiprocessing
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint  # noqa: F401  (once, instead of in each fork)

import jaxhooks as jh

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


class Witness(jh.Hook):
    """Chains every step's loss into its saved state, and says when training is under way."""

    def __init__(self, pipe):
        self.pipe, self.chain, self.told = pipe, "", False

    def after_run(self, ctx, run):
        for loss in run.metrics["loss"]:
            self.chain = hashlib.sha256(self.chain.encode() + loss.tobytes()).hexdigest()
        if not self.told:
            self.told = True
            self.pipe.send("training")

    def get_state(self):
        return self.chain

    def set_state(self, saved):
        self.chain = saved


def job(workdir, steps, save_every, pipe):
    jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("error", UserWarning)  # a kill must never damage a committed checkpoint
    warnings.filterwarnings("ignore", "The save of step .* was cut short")
    x = np.random.default_rng(0).normal(size=(88, 16)).astype(np.float32)
    witness = Witness(pipe)
    result = jh.train(
        step,
        build,
        jh.epochs({"x": x, "y": np.sin(x.sum(1, keepdims=True))}, batch_size=8),
        steps=steps,
        workdir=workdir,
        seed=1,
        hooks=[
            witness,
            jh.CheckpointSaverHook(every_steps=save_every, keep=1),
            jh.SummarySaverHook(every_steps=5, reduce="mean"),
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


def hear(pipe):
    if not pipe.poll(PATIENCE_SECS):
        raise TimeoutError("The job hangs.")
    return pipe.recv()  # EOFError if it has died


def finish(workdir, steps, **options):
    child, pipe = start(workdir, steps, **options)
    hear(pipe)
    outcome = hear(pipe)
    child.join()
    return outcome


def saving(workdir):
    return any(workdir.glob("checkpoints/*.saving"))


def soak(folder, kills, seed):
    """Whether the job that was killed ends in the same bits."""
    chance, workdir = random.Random(seed), folder / "killed"
    start_secs, landed = 0.0, Counter()
    for kill in range(kills):
        began = time.monotonic()
        child, pipe = start(workdir)
        aim = ("anywhere", "save", "start", "save")[kill % 4]
        if aim == "start":
            time.sleep(chance.uniform(0, start_secs))
        else:
            hear(pipe)
            start_secs = time.monotonic() - began
            time.sleep(chance.uniform(0, 0.4))
        while aim == "save" and child.is_alive() and not saving(workdir):
            time.sleep(0.001)
        child.kill()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"The job ended by itself, with status {child.exitcode}.")
        moment = "in a save" if saving(workdir) else "between saves"
        landed["while starting" if aim == "start" else moment] += 1

    steps = (jh.latest_checkpoint(workdir) or 0) + 20
    killed = finish(workdir, steps)
    calm = finish(folder / "calm", steps, save_every=1000)
    print(f"{kills} kills:", ", ".join(f"{n} {moment}" for moment, n in sorted(landed.items())))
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
