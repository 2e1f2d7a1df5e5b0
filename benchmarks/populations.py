"""A population of tiny MLPs beside a bare vmapped scan, and its memory as it grows."""

import dataclasses
import functools
import logging
import multiprocessing
import resource
import tempfile
from typing import Any

import jax
import numpy as np
import optax

import jaxhooks as jh
from benchmarks.contenders import Scan, Train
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


def time_steps() -> None:
    mesh = jh.make_mesh(devices=jax.devices()[:1])
    rates = np.float32([config["rate"] for config in configs(MEMBERS)])
    each = jax.vmap(step, in_axes=(0, None, 0))
    stacked = jax.device_get(jax.vmap(init)(np.arange(MEMBERS)))
    bare = workload(stacked, functools.partial(lambda m, s, b: each(s, b, m), {"rate": rates}))
    own = workload(init, step)
    contenders = {
        "scan": Scan(bare, mesh),
        "all alive": Train(own, mesh, TINY.epochs(), members=configs(MEMBERS)),
        f"{FAILING} failed": Train(own, mesh, TINY.epochs(), members=configs(MEMBERS, FAILING)),
    }
    times = interleave({n: c.timer(TINY, ROUND_SECS) for n, c in contenders.items()}, ROUNDS)
    for contender in contenders.values():
        contender.finish()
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
    time_steps()


if __name__ == "__main__":
    main()
