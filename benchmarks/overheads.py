"""What the engine adds around a step: a slow loader, starting, and growth with a job's size."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import psutil

import jaxhooks as jh
from benchmarks.contenders import Contender, Dispatch, HandLoop, Train
from benchmarks.timing import Spread, interleave, ratio
from benchmarks.workloads import WORKLOADS, Workload

TINY = WORKLOADS["tiny"]


def side_by_side(
    contenders: Mapping[str, Contender], passes: int, rounds: int = 9
) -> dict[str, list[float]]:
    timers = {name: (lambda c=each: c.seconds(passes)) for name, each in contenders.items()}
    times = interleave(timers, rounds)
    for contender in contenders.values():
        contender.finish()
    return times


def slow_loader(mesh: Any) -> Iterator[str]:
    work = dataclasses.replace(WORKLOADS["transformer"], count=480)

    # Each round is a job of its own, so that the loader cannot get ahead between rounds.
    def seconds(load_secs: float) -> float:
        def batches() -> Iterator[Any]:
            for number, batch in enumerate(work.batches):
                if number == 1:
                    compiled.wait()
                    marks.append(time.perf_counter())
                time.sleep(load_secs)
                yield batch

        class Marks(jh.Hook):
            def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
                compiled.set()
                marks[1:] = [time.perf_counter()] if marks else []

        compiled, marks = threading.Event(), []
        jh.train(work.step, work.state, batches(), mesh=mesh, hooks=[Marks()])
        return marks[1] - marks[0]

    step_secs = statistics.median(seconds(0) for _ in range(5)) / (work.count - 1)
    times = interleave({"slow": lambda: seconds(step_secs), "instant": lambda: seconds(0)}, 5)
    slowdown = ratio(times["slow"], times["instant"])
    yield f"A loader as slow as a step ({step_secs * 1e3:.1f} ms), over none: {slowdown}"


def starting(mesh: Any) -> Iterator[str]:
    class Spent(jh.Hook):
        def end(self, ctx: jh.Context) -> None:
            self.saving = ctx.activity.seconds()["saving"]

    def first_call(fn: Callable[..., Any], *arguments: Any) -> float:
        jax.clear_caches()
        began = time.perf_counter()
        jax.block_until_ready(jax.jit(fn, donate_argnums=0)(*arguments))
        return time.perf_counter() - began

    def alone(work: Workload) -> float:
        return first_call(work.step, work.state, work.batches[0])

    def scanned(work: Workload) -> float:
        two = [array[:2] for array in work.arrays]
        return first_call(lambda state, data: jax.lax.scan(work.step, state, data), work.state, two)

    def trained(work: Workload) -> float:
        jax.clear_caches()
        began, spent = time.perf_counter(), Spent()
        with tempfile.TemporaryDirectory() as workdir:
            settings = {"steps": 1, "workdir": workdir, "mesh": mesh, "hooks": [spent]}
            jh.train(work.step, work.state, work.batches, compile_cache=False, **settings)
            return time.perf_counter() - began - spent.saving

    for work in WORKLOADS.values():
        timers = {way.__name__: functools.partial(way, work) for way in (alone, scanned, trained)}
        times = interleave(timers, 5)
        scan, train = (
            Spread.of(np.subtract(times[way], times["alone"])) for way in ("scanned", "trained")
        )
        own = statistics.median(times["alone"])
        yield f"{work.name}: to {own:.2f} s of compiling a scan adds {scan} s, and train {train}"


def short_runs(mesh: Any) -> Iterator[str]:
    """What a run of one step is made of, beside the hand loop's step."""
    contenders = {
        "hand loop": HandLoop(TINY, mesh),
        "plain dispatch": Dispatch(TINY, mesh),
        "1 a run, no hooks": Train(TINY, mesh, steps_per_run=1, default_hooks=False),
        "1 a run": Train(TINY, mesh, steps_per_run=1),
    }
    for name, times in side_by_side(contenders, passes=1, rounds=41).items():
        yield f"{name}: {statistics.median(times) / TINY.count * 1e6:.0f} µs a step"


def longer(mesh: Any) -> Iterator[str]:
    marks = []

    def mark(ctx: jh.Context) -> None:
        marks.append((time.perf_counter(), psutil.Process().memory_info().rss))

    with tempfile.TemporaryDirectory() as workdir:
        hooks = [jh.CallbackHook(mark, every_steps=10_000)]
        batches = itertools.cycle(TINY.batches)
        jh.train(
            TINY.step, TINY.state, batches, steps=10**6, workdir=workdir, mesh=mesh, hooks=hooks
        )
    times, memory = np.transpose(marks)
    step_us = np.diff(times) * 100
    for name, part in (("100 thousand", slice(4, 10)), ("a million", slice(-6, None))):
        us, megabytes = np.median(step_us[part]), memory[part].max() / 2**20
        yield f"Towards {name} steps: {us:.1f} µs a step, {megabytes:.0f} MB resident"


def larger(mesh: Any) -> Iterator[str]:
    class Listener(jh.Hook):
        schedule = jh.Schedule(every_steps=100)

        def after_run(self, ctx: jh.Context, run: jh.Run) -> None:
            pass

    def counting(hooks: int = 1, metrics: int = 1, leaves: int = 1) -> Train:
        """A step that does next to nothing, so that the engine's share shows."""

        def step(state: Any, batch: Any) -> Any:
            values = {f"m{i}": state[0][0] + i for i in range(1, metrics)}
            return [leaf + 1 for leaf in state], {"loss": state[0][0]} | values

        work = dataclasses.replace(TINY)
        vars(work).update(step=step, state=[np.zeros(4, np.float32)] * leaves)
        return Train(work, mesh, hooks=[Listener() for _ in range(hooks)])

    sizes = (10, 100, 1000)
    for kind in ("hooks", "metrics", "leaves"):
        times = side_by_side({str(size): counting(**{kind: size}) for size in sizes}, passes=4)
        medians = [statistics.median(each) / (4 * TINY.count) * 1e6 for each in times.values()]
        yield f"With 10, 100 and 1,000 {kind}: {', '.join(f'{us:.1f}' for us in medians)} µs a step"


def main() -> None:
    logging.getLogger("jaxhooks").setLevel(logging.ERROR)
    mesh = jh.make_mesh(devices=jax.devices()[:1])
    parts: dict[str, Callable[[Any], Iterator[str]]] = {
        part.__name__: part for part in (longer, slow_loader, starting, larger, short_runs)
    }
    with contextlib.redirect_stderr(io.StringIO()):  # progress lines
        for name in sys.argv[1:] or parts:
            for line in parts[name](mesh):
                print(line, flush=True)


if __name__ == "__main__":
    main()
