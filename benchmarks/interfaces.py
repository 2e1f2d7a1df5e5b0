"""The ways to give a job its steps, each beside the hand loop or the plain job."""

import dataclasses
import statistics
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jaxhooks as jh
from benchmarks.contenders import Advance, Contender, HandLoop, Train
from benchmarks.timing import interleave, quiet, ratio
from benchmarks.workloads import WORKLOADS, Workload

TINY = WORKLOADS["tiny"]
ROUNDS = 11
ROUND_SECS = 0.3


def changed(work: Workload, **attributes: Any) -> Workload:
    """A copy of `work` with another step or other batches."""
    copy = dataclasses.replace(work)
    vars(copy).update(vars(work) | attributes)
    return copy


def compared(title: str, work: Workload, contenders: Mapping[str, Contender]) -> Iterator[str]:
    """A line for each contender but the first, with its step time relative to that one's."""
    timers = {name: each.timer(work, ROUND_SECS) for name, each in contenders.items()}
    times = interleave(timers, ROUNDS)
    for contender in contenders.values():
        contender.finish()
    first, *others = times
    baseline = f"{first} ({statistics.median(times[first]) * 1e6:.0f} µs)"
    for name in others:
        yield f"{title}: {name} over {baseline}: {ratio(times[name], times[first])}"


def beside_the_hand_loop(title: str, work: Workload, mesh: Mesh) -> Iterator[str]:
    contenders = {
        "the hand loop": HandLoop(work, mesh),
        "train": Train(work, mesh),
        "1 a run": Train(work, mesh, steps_per_run=1),
        "Loop": Advance(work, mesh),
    }
    return compared(title, work, contenders)


def with_rows(rows: np.ndarray) -> Workload:
    pairs = zip(TINY.batches, rows, strict=True)
    return changed(TINY, batches=[(x[:count], y[:count]) for (x, y), count in pairs])


def placed(work: Workload, mesh: Mesh) -> Workload:
    return changed(work, batches=jax.device_put(work.batches, NamedSharding(mesh, jax.P("data"))))


def one_shape(mesh: Mesh) -> Iterator[str]:
    return beside_the_hand_loop("One shape", TINY, mesh)


def two_shapes(mesh: Mesh) -> Iterator[str]:
    work = with_rows(np.resize([32, 24], TINY.count))
    return beside_the_hand_loop("Two shapes in turn", work, mesh)


def random_shapes(mesh: Mesh) -> Iterator[str]:
    work = with_rows(np.random.default_rng(0).choice([32, 24, 16, 8], TINY.count))
    return beside_the_hand_loop("Four shapes in random order", work, mesh)


def on_the_device(mesh: Mesh) -> Iterator[str]:
    return beside_the_hand_loop("Batches on the device", placed(TINY, mesh), mesh)


def many_arrays(mesh: Mesh) -> Iterator[str]:
    def step(state: Any, batch: Any) -> Any:
        x = jax.numpy.concatenate([batch[f"x{i}"] for i in range(32)], axis=1)
        return TINY.step(state, (x, batch["y"]))

    batches = [
        {f"x{i}": part.copy() for i, part in enumerate(np.split(x, 32, axis=1))} | {"y": y}
        for x, y in TINY.batches
    ]
    return beside_the_hand_loop(
        "A dict of 33 arrays", changed(TINY, step=step, batches=batches), mesh
    )


def large_batches(mesh: Mesh) -> Iterator[str]:
    work = dataclasses.replace(TINY, shape=(2048, 1024), count=8)
    return beside_the_hand_loop("Batches of 8 MiB", work, mesh)


def other_inputs(mesh: Mesh) -> Iterator[str]:
    def step(state: Any, batch: Any, rate: jax.Array) -> Any:
        state, metrics = TINY.step(state, batch)
        return state, metrics | {"rate": rate}

    feeding = jh.FeedFnHook(lambda step: {"rate": 1 / step})
    contenders = {
        "the plain job": Train(TINY, mesh),
        "with a FeedFnHook": Train(changed(TINY, step=step), mesh, hooks=[feeding]),
        "with batches on the device": Train(placed(TINY, mesh), mesh),
    }
    return compared("One shape", TINY, contenders)


def main() -> None:
    quiet()
    shapes = one_shape, two_shapes, random_shapes
    for part in (*shapes, on_the_device, many_arrays, large_batches, other_inputs):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            for line in part(jh.make_mesh()):
                print(line, flush=True)


if __name__ == "__main__":
    main()
