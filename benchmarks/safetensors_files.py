"""Writing safetensors, beside that library: python -m benchmarks.safetensors_files"""

import functools
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors.numpy import save_file

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio

ROUNDS = 5


def ours(weights, path):
    jh.save_safetensors(weights, path, dtype="bfloat16")


def theirs(weights, path):
    save_file({name: x.astype(jnp.bfloat16) for name, x in jax.device_get(weights).items()}, path)
    with open(path) as file:
        os.fsync(file.fileno())


def seconds(save, weights, path):
    path.unlink(missing_ok=True)
    start = time.perf_counter()
    save(weights, path)
    return time.perf_counter() - start


def peak_megabytes(save, weights, path):
    tracemalloc.start()
    seconds(save, weights, path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return round(peak / 1e6)


def main():
    for width in (128, 2048):
        weights = {f"w{i}": jax.random.normal(jax.random.key(i), (width, width)) for i in range(64)}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            timed = {x: functools.partial(seconds, x, weights, path) for x in (ours, theirs)}
            times = interleave(timed, ROUNDS)
            peaks = [peak_megabytes(save, weights, path) for save in (ours, theirs)]
        print(
            f"{64 * 4 * width**2 / 1e6:,.0f} MB, cast to bfloat16: {Spread.of(times[ours])} s, "
            f"{ratio(times[ours], times[theirs])} of theirs; {peaks[0]} MB against {peaks[1]}"
        )


if __name__ == "__main__":
    main()
