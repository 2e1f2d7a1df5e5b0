"""A population of tiny MLPs beside a bare vmapped scan, and its memory as it grows."""

import dataclasses
import logging
import multiprocessing
import resource
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxhooks as jh
from benchmarks.contenders import Contender, Scan, Train
from benchmarks.timing import Spread, interleave, ratio
from benchmarks.workloads import WORKLOADS, Workload

TINY = WORKLOADS["tiny"]
MEMBERS, FAILING, SIZES = 64, 8, (64, 256, 512, 1024)
ROUNDS, ROUND_SECS = 15, 1.5


def init(seed: Any) -> Any:
    params = TINY.model.init(jax.random.key(seed), TINY.arrays[0][0])
    return params, optax.adam(0.0).init(params)


def loss_fn(params: Any, batch: Any) -> jax.Array:
    logits = TINY.model.apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def step(state: Any, batch: Any, member: Any) -> Any:
    loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
    updates, moments = optax.adam(member["rate"]).update(grads, state[1])
    return (optax.apply_updates(state[0], updates), moments), {"loss": loss}


def configs(count: int, failing: int = 0) -> list[dict[str, float]]:
    return [{"seed": i, "rate": 1e30 if i < failing else 1e-3 + 1e-6 * i} for i in range(count)]


def workload(state: Any, step_fn: Any) -> Workload:
    work = dataclasses.replace(TINY)
    vars(work).update(state=state, step=step_fn)
    return work


def bare_workload() -> Workload:
    """All members as one `vmap`, as one would write it by hand."""
    rates = np.float32([config["rate"] for config in configs(MEMBERS)])
    each = jax.vmap(step, in_axes=(0, None, 0))
    stacked = jax.device_get(jax.vmap(init)(np.arange(MEMBERS)))
    return workload(stacked, lambda state, batch: each(state, batch, {"rate": rates}))


def time_steps(
    failing: Sequence[int], round_secs: float, rounds: int, evolving: Sequence[int] = ()
) -> dict[str, list[float]]:
    """The seconds a step in each round, on one device: of a scan, and with so many failed."""
    mesh = jh.make_mesh(devices=jax.devices()[:1])
    contenders: dict[str, Contender] = {"scan": Scan(bare_workload(), mesh)}
    for count in failing:
        name = f"{count} failed" if count else "all alive"
        members = configs(MEMBERS, count)
        contenders[name] = Train(workload(init, step), mesh, TINY.epochs(), members=members)
    for every in evolving:
        evolution = jh.EvolutionHook("loss", {"rate": (0.8, 1.25)}, every_steps=every)
        job: dict[str, Any] = {"members": configs(MEMBERS), "hooks": [evolution]}
        name = f"evolving every {every} steps"
        contenders[name] = Train(workload(init, step), mesh, TINY.epochs(), **job)
    times = interleave({n: c.timer(TINY, round_secs) for n, c in contenders.items()}, rounds)
    for contender in contenders.values():
        contender.finish()
    return times


def report_steps() -> None:
    times = time_steps([0, FAILING], ROUND_SECS, ROUNDS, evolving=[1000, 100])
    scan = times.pop("scan")
    print(f"A bare vmapped scan of {MEMBERS}: {Spread.of([1e6 * t for t in scan])} µs a step")
    for name, seconds in times.items():
        print(f"train over that, {name}: {ratio(seconds, scan)}")


def peak_megabytes(count: int) -> float:
    with tempfile.TemporaryDirectory() as workdir:
        jh.train(step, init, TINY.epochs(), members=configs(count), steps=600, workdir=workdir)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    logging.getLogger("jaxhooks").setLevel(logging.ERROR)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for count, peak in zip(SIZES, pool.map(peak_megabytes, SIZES, chunksize=1), strict=True):
            print(f"The process's peak with {count} members: {peak:.0f} MB")
    report_steps()


if __name__ == "__main__":
    main()
