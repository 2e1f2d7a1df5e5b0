"""What taps, a connected debugger and watches cost, as ratios to a job without them."""

import functools
import logging
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from benchmarks.timing import interleave, ratio

WARM_UP, STEPS, ROUNDS, WIDTH = 200, 1200, 7, 128


class Stopwatch(jh.Hook):
    """Times the steps after the warm-up, by when everything is compiled."""

    schedule = jh.Schedule(first_step=WARM_UP, every_steps=STEPS - WARM_UP)

    def begin(self, ctx):
        self.times = []

    def at_pause(self, ctx):
        self.times.append(time.perf_counter())


def step(tap, weights, batch):
    def loss_of(weights):
        hidden = tap("hidden", jnp.tanh(batch @ weights[0]))
        return jnp.mean((hidden @ weights[1] - batch) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(weights)
    return weights - 0.01 * tap("grads", grads), {"loss": loss}


def seconds(*hooks, tap=jh.debug.tap):
    random = np.random.default_rng(0)
    weights = random.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH
    batches = [random.standard_normal((64, WIDTH), np.float32)] * STEPS
    watch = Stopwatch()
    jh.train(
        functools.partial(step, tap), weights, batches, hooks=[watch, *hooks], default_hooks=False
    )
    return watch.times[1] - watch.times[0]


def main():
    logging.getLogger("jaxhooks").setLevel(logging.WARNING)
    with jh.debug.DebugServer() as server, tempfile.TemporaryDirectory() as folder:
        debugger = functools.partial(jh.debug.GrpcDebugHook, server.address, summary=True)

        def dump():
            return jh.debug.DumpHook(tempfile.mkdtemp(dir=folder), every_steps=100)

        contenders = {
            "no taps": lambda: seconds(tap=lambda name, x: x),
            "taps, unwatched": seconds,
            "a debugger, nothing watched": lambda: seconds(debugger()),
            "a summary every 100 steps": lambda: seconds(debugger(watch="grads", every_steps=100)),
            "everything dumped every 100 steps": lambda: seconds(dump()),
        }
        times = interleave(contenders, ROUNDS)
    for name, values in times.items():
        print(f"{name:36}{ratio(values, times['no taps'])}")


if __name__ == "__main__":
    main()
