"""The job whose workdir is kept in tests/fixtures/workdir-1, stopped at step 7.

Every later version must resume that folder as it is, so never make it again. It was made with

    python -m tests.checkpointing.format_1 tests/fixtures/workdir-1
"""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

import jaxhooks as jh
from jaxhooks.checkpointing.manifest import Manifest, SavedFile
from tests import probe


class Loader:
    """Its batches are numbered from 1. It can only be repositioned, since it repeats nothing."""

    def __init__(self, next_number):
        self.number = next_number

    def __iter__(self):
        return self

    def __next__(self):
        self.number += 1
        return probe.batch(self.number - 1)

    def get_state(self):
        return str(self.number).encode()

    def set_state(self, saved):
        self.number = int(saved)


class Keeper(jh.Hook):
    """Holds one value of each kind that hook state can, and asks for a pause at step 9."""

    def __init__(self):
        self.kept, self.paused_at = None, []

    def begin(self, ctx):
        if ctx.step == 0:
            self.kept = keepsakes()
            ctx.pause_at(9)

    def at_pause(self, ctx):
        self.paused_at.append(ctx.step)

    def get_state(self):
        return self.kept

    def set_state(self, saved):
        self.kept = saved


def keepsakes():
    plain = {"bytes": b"\xff", "tuple": (1, None), "inf": float("inf"), "keys": {1: "é"}}
    return plain | {"arrays": [np.ones(2, "i2"), np.float32(2), jnp.ones(1), jax.random.key(1)]}


def state():
    odd = {
        "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
        "layers": [np.ones(2, jnp.bfloat16), (np.array([True, False]), np.array(1j, "c8"))],
        "key": jax.random.key(5),
        "empty": np.zeros((0, 4), np.float32),
        "best": np.float32("inf"),
        "a.b": np.int8(1),
        "a": {"b": np.int8(2)},
        "static": ["adam", True, None, {}],
    }
    return {"probe": probe.state(), "odd": odd}


def step(state, batch):
    trained, metrics = probe.step(state["probe"], batch)
    return state | {"probe": trained}, metrics


def train(workdir, steps, loader, keeper):
    hooks = [
        keeper,
        jh.CheckpointSaverHook(every_steps=100, keep=1),
        jh.SummarySaverHook(every_steps=5, reduce="mean"),
    ]
    settings = {"workdir": workdir, "steps": steps, "hooks": hooks, "default_hooks": False}
    return probe.train(loader, step_fn=step, state=state(), **settings)


if __name__ == "__main__":
    workdir = Path(sys.argv[1])
    workdir.mkdir()
    train(workdir, 7, Loader(1), Keeper())
    (workdir / "trainer.lock").unlink()
    # Orbax notes where it wrote, which is nobody else's business.
    folder, name = epath.Path(workdir / "checkpoints/7"), "state/commit_success.txt"
    (folder / name).write_bytes(b"")
    manifest = Manifest.read(folder)
    blank = SavedFile(0, hashlib.sha256().hexdigest())
    replace(manifest, files=manifest.files | {name: blank}).write(folder)
