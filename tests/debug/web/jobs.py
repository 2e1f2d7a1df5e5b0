"""A job whose values are known, for a debugger in another process."""

import contextlib
import re
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from tests import probe

HOSTILE = "<img src=x onerror=alert(1)>"


def step(state, batch):
    with jax.named_scope("Block"):
        grid = jnp.arange(24.0).reshape(2, 3, 4) * batch["id"].max()  # <b>the grid</b>
    jh.debug.tap("grid", grid)
    jh.debug.tap(HOSTILE, grid[0, 0].astype(jnp.bfloat16) / 0)
    return probe.step(state, batch)


def grid(number):
    return np.arange(24.0).reshape(2, 3, 4) * number


def job():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    return {"step_fn": step, "state": probe.state(), "batches": probe.batches_from, "mesh": mesh}


@contextlib.contextmanager
def training(server, name="probe"):
    """Has it train on a thread, for a server that holds it, until the block ends."""
    hooks = [jh.debug.GrpcDebugHook(server.address, name=name)]
    given = job() | {"steps": 20, "hooks": hooks, "default_hooks": False}
    thread = threading.Thread(target=lambda: jh.train(**given))
    thread.start()
    held = server.wait_for_job(name)
    held.wait_until_held()
    try:
        yield held
    finally:
        with contextlib.suppress(ConnectionError):
            held.clear_breakpoints()
            held.resume()
        thread.join()


@contextlib.contextmanager
def running(module, *arguments):
    """Gives a function that reads its output up to a pattern's group."""
    given = {"cwd": Path(__file__).parents[3], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", module, *arguments], **given) as process:
        try:
            yield lambda pattern: next(
                filter(None, map(re.compile(pattern).search, process.stdout))
            )[1]
        finally:
            process.kill()


if __name__ == "__main__":
    jh.train(**job(), hooks=[jh.debug.GrpcDebugHook(sys.argv[1], name=HOSTILE)])
