"""Members with their own orders, beside a bare vmapped scan: python -m benchmarks.member_orders

The scan's batches are gathered beforehand, and lie on the device.
"""

import dataclasses
import itertools

import jax
import numpy as np

import jaxhooks as jh
from benchmarks.contenders import Contender, Scan, Train
from benchmarks.populations import MEMBERS, TINY, configs, init, step
from benchmarks.timing import Spread, interleave, quiet, ratio
from benchmarks.workloads import Workload

STEPS = 256  # in one scan
ROUNDS = 15
ROUND_SECS = 1.5
ROWS = tuple(np.concatenate(array) for array in TINY.arrays)
BATCH_SIZE = TINY.shape[0]


def bare_workload() -> Workload:
    members = configs(MEMBERS)
    numbers = np.arange(len(ROWS[0]))
    orders = [jh.epochs(numbers, BATCH_SIZE, seed=member["seed"]) for member in members]
    rows = np.stack([[*itertools.islice(order, STEPS)] for order in orders], axis=1)
    rates = np.float32([member["rate"] for member in members])
    work = dataclasses.replace(TINY, count=STEPS)
    vars(work).update(
        arrays=tuple(array[rows] for array in ROWS),
        state=jax.device_get(jax.vmap(init)(np.arange(MEMBERS))),
        step=lambda state, batch: jax.vmap(step)(state, batch, {"rate": rates}),
    )
    return work


def main() -> None:
    quiet()
    mesh = jh.make_mesh(devices=jax.devices()[:1])
    work = dataclasses.replace(TINY, count=STEPS)
    vars(work).update(state=init, step=step)
    batches = jh.epochs(ROWS, BATCH_SIZE, seed="member")
    contenders: dict[str, Contender] = {
        "scan": Scan(bare_workload(), mesh),
        "train": Train(work, mesh, batches, members=configs(MEMBERS)),
    }
    timers = {name: each.timer(work, ROUND_SECS) for name, each in contenders.items()}
    times = interleave(timers, ROUNDS)
    for contender in contenders.values():
        contender.finish()
    microseconds = Spread.of([1e6 * seconds for seconds in times["scan"]])
    print(f"A bare vmapped scan of {MEMBERS}: {microseconds} µs a step")
    print(f"train over that: {ratio(times['train'], times['scan'])}")


if __name__ == "__main__":
    main()
