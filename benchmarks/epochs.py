"""`jh.epochs` on memory maps of up to 400 GB, beside a permutation: python -m benchmarks.epochs"""

import functools
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, quiet

ROW_BYTES = 1792
BATCH_SIZE = 32
ROUNDS = 3


def sparse_rows(path, gigabytes):
    return np.memmap(path, np.uint8, "w+", shape=(gigabytes * 10**9 // ROW_BYTES, ROW_BYTES))


def first_batch(rows):
    return next(iter(jh.epochs(rows, BATCH_SIZE)))


def first_step(rows):
    def step(total, batch):
        return total + batch.mean(), {"loss": total}

    return jh.train(step, 0.0, jh.epochs(rows, BATCH_SIZE), steps=1)


def permuted(rows):
    return rows[np.random.default_rng(0).permutation(len(rows))[:BATCH_SIZE]]


def cost(work, rows):
    """The seconds that it takes, and the most megabytes that Python and NumPy hold meanwhile."""
    tracemalloc.start()
    start = time.perf_counter()
    work(rows)
    seconds = time.perf_counter() - start
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def main():
    quiet()
    for gigabytes in (40, 400):
        with tempfile.TemporaryDirectory() as folder:
            rows = sparse_rows(Path(folder, "rows"), gigabytes)
            works = (first_batch, first_step, permuted)
            contenders = {work.__name__: functools.partial(cost, work, rows) for work in works}
            for name, costs in interleave(contenders, ROUNDS).items():
                seconds, megabytes = zip(*costs, strict=True)
                print(f"{gigabytes} GB, {name}: {Spread.of(seconds)} s, {max(megabytes):,.0f} MB")


if __name__ == "__main__":
    main()
