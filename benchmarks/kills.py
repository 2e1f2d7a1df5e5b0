"""What a kill costs: the time to the first step, and goodput, beside plain JAX with Orbax.

    python -m benchmarks.kills [starts] [goodput] [--rounds N]

The job is a transformer of 12 layers. Each start is a new process, which prints the time of each
step since its own imports ended. Orbax is among the plain script's imports, and not among ours.
"""

import functools
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio
from benchmarks.workloads import Transformer, Workload

WORK = Workload("Transformer of 12 layers", Transformer(layers=12, width=128), (8, 32, 128), 32)
PLAIN_INTERVALS = 4, 8  # seconds between saves
LIFE_SECS = 55, 65  # a fixed life would favour the intervals that fit into it


# The two scripts


def given(folder: Path) -> Any:
    """The initial state, from a file, since to build it here would warm JAX's caches."""
    jax.devices()
    return pickle.loads((folder.parent / "state.pickle").read_bytes())


def with_jaxhooks(folder: Path) -> None:
    state, rows = given(folder), tuple(map(np.concatenate, WORK.arrays))
    began = time.perf_counter()

    class Report(jh.Hook):
        def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
            print(ctx.step, time.perf_counter() - began, flush=True)

    jh.train(WORK.step, state, jh.epochs(rows, WORK.shape[0]), workdir=folder, hooks=[Report()])


def with_orbax(folder: Path, interval: float) -> None:
    import orbax.checkpoint as ocp

    state, batches = given(folder), WORK.batches
    began = time.perf_counter()
    manager = ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=2))
    number = manager.latest_step() or 0
    if number:
        place = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), state)
        state = manager.restore(number, args=ocp.args.StandardRestore(like))
    step, saved_at = jax.jit(WORK.step, donate_argnums=0), None
    while True:
        state, metrics = step(state, batches[number % len(batches)])
        float(metrics["loss"])
        number += 1
        now = time.perf_counter()
        print(number, now - began, flush=True)
        saved_at = saved_at or now
        if now - saved_at >= interval:
            manager.save(number, args=ocp.args.StandardSave(state))
            saved_at = now


# Starting and killing them


class Script:
    def __init__(self, folder: Path, interval: float | None = None, cache: bool = False) -> None:
        """With an `interval` it is the plain one, and with `cache` that turns on JAX's."""
        self.folder = folder
        self.cache = Path(f"{folder}.cache")
        self._is_plain = interval is not None
        call = f"with_orbax(folder, {interval})" if self._is_plain else "with_jaxhooks(folder)"
        self._code = f"from benchmarks.kills import *; folder = Path(sys.argv[1]); {call}"
        self._env = os.environ | {"XDG_CACHE_HOME": str(self.cache)}
        self._env.pop("JAX_COMPILATION_CACHE_DIR", None)
        if cache:
            self._env["JAX_COMPILATION_CACHE_DIR"] = str(self.cache)
            self._env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def steps(self) -> Iterator[tuple[int, float]]:
        """Starts it, and gives steps with their times. It is killed when this is closed."""
        command = [sys.executable, "-c", self._code, str(self.folder)]
        options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, env=self._env, **options) as process:
            try:
                for line in process.stdout:
                    yield int(line.split()[0]), float(line.split()[1])
                raise RuntimeError(f"{command} ended by itself.")
            finally:
                process.kill()

    def saved(self) -> int:
        if self._is_plain:
            return max((int(x.name) for x in self.folder.glob("*") if x.name.isdigit()), default=0)
        return jh.latest_checkpoint(self.folder) or 0

    def prepare(self) -> None:
        """Leaves a checkpoint, and a cache as a resume fills it."""
        next(secs for _, secs in self.steps() if self.saved())
        next(secs for step, secs in self.steps() if step > self.saved() + 5)

    def resume(self) -> float:
        return next(self.steps())[1]

    def start_afresh(self) -> float:
        for folder in (self.folder, self.cache):
            shutil.rmtree(folder, ignore_errors=True)
        return self.resume()


def report_starts(root: Path, rounds: int) -> None:
    scripts = {
        "jaxhooks": Script(root / "ours"),
        "plain": Script(root / "plain", 1.5),
        "plain with a cache": Script(root / "cached", 1.5, cache=True),
    }
    for script in scripts.values():
        script.prepare()
    ways = {f"{name}, resumed": script.resume for name, script in scripts.items()}
    ways["jaxhooks, fresh"] = Script(root / "ours-fresh").start_afresh
    ways["plain, fresh"] = Script(root / "plain-fresh", 600).start_afresh
    times = interleave(ways, rounds)
    for name, secs in times.items():
        print(f"{name}: {Spread.of(secs)} s")
    for other in ("plain, resumed", "plain with a cache, resumed", "plain, fresh"):
        ours = "jaxhooks, " + other.partition(", ")[2]
        print(f"{ours} over {other}: {ratio(times[ours], times[other])}")


def live(script: Script, secs: float) -> tuple[float, float, float]:
    """Kills it after that time. Returns the life, and the seconds of training kept and lost."""
    first, began, seen = script.saved(), time.perf_counter(), []
    for step, at in script.steps():
        seen.append((step, at))
        if time.perf_counter() - began > secs:
            break
    life = time.perf_counter() - began
    steps, times = np.diff(seen, axis=0).T
    step_secs = statistics.median(times / steps)
    lost_since = next(at for step, at in seen if step >= script.saved())
    return life, (script.saved() - first) * step_secs, seen[-1][1] - lost_since


def report_goodput(root: Path, rounds: int) -> None:
    scripts = {"jaxhooks": Script(root / "ours-killed")}
    for interval in PLAIN_INTERVALS:
        scripts[f"plain, saving every {interval} s"] = Script(root / str(interval), interval)
    for script in scripts.values():
        next(secs for _, secs in script.steps() if script.saved())
    lives = np.linspace(*LIFE_SECS, 2 * rounds + 1)[1::2]  # evenly, as a few draws would not be
    found = [[*map(functools.partial(live, secs=secs), scripts.values())] for secs in lives]
    for name, rows in zip(scripts, np.transpose(found, (1, 2, 0)), strict=True):
        life, kept, lost = rows
        print(
            f"{name}: goodput {kept.sum() / life.sum():.1%}, {(life - kept).mean():.1f} s a kill, "
            f"of which lost steps {lost.mean():.1f} s and at most {lost.max():.1f} s"
        )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["starts", "goodput"]))
@click.option("--rounds", type=click.IntRange(min=2), default=5)
def main(parts: tuple[str, ...], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "state.pickle").write_bytes(pickle.dumps(WORK.state))
        for part, report in {"starts": report_starts, "goodput": report_goodput}.items():
            if part in (parts or [part]):
                report(root, rounds)


if __name__ == "__main__":
    main()
