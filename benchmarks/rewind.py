"""What the NaN guard's rewind points cost a healthy job: python -m benchmarks.rewind"""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio

ROUNDS = 21
SECS = 2.2  # of each job: long enough for two copies of a small state


class HaltOnly(jh.Hook):
    """Halts as the guard does. It has no `on_halt`, so the engine keeps no rewind points."""

    halt_on = ("loss",)


class Stopwatch(jh.Hook):
    """Times the steps after the first run, and stops the job after `secs`."""

    def __init__(self, secs):
        self.secs, self.marks = secs, []

    def after_run(self, ctx, run):
        self.marks.append((time.perf_counter(), ctx.step))
        if self.marks[-1][0] - self.marks[0][0] > self.secs:
            ctx.request_stop()

    def secs_a_step(self):
        (began, first), (ended, last) = self.marks[0], self.marks[-1]
        return (ended - began) / (last - first)


def step(weights, batch):
    def loss_fn(weights):
        return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, batch) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(weights)
    return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, grads), {"loss": loss}


def time_a_step(guard, width, secs):
    random = np.random.default_rng(0)
    weights = list(random.standard_normal((2, width, width), np.float32) / np.float32(width**0.5))
    batches = itertools.repeat(random.standard_normal((32, width), np.float32))
    stopwatch = Stopwatch(secs)
    jh.train(step, weights, batches, hooks=[guard(), stopwatch], default_hooks=False)
    return stopwatch.secs_a_step()


def main():
    print("Time a step with rewind points over time without: median (quartiles).")
    print("The batches come from a plain iterator, so they are kept for a replay too.")
    for name, width in {"32 kB state": 64, "8 MB state": 1024}.items():
        guards = {"without": HaltOnly, "with": jh.NanTensorHook}
        jobs = {
            k: functools.partial(time_a_step, guard, width, SECS) for k, guard in guards.items()
        }
        times = interleave(jobs, ROUNDS)
        micros = Spread.of([secs * 1e6 for secs in times["without"]])
        print(f"{name:12} {ratio(times['with'], times['without'])}   a step without: {micros} µs")


if __name__ == "__main__":
    main()
