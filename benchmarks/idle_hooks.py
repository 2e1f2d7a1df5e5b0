"""What hooks that are never due cost a tiny step, as ratios to the default hooks alone."""

import functools
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio

WARM_UP, ROUNDS, WIDTH = 200, 9, 32
STEPS = {"auto": 20_000, 1: 3000}  # by steps_per_run


def idle_hooks(other_workdir):
    """The hooks that watch a job. Not FeedFnHook, which is due at every step."""
    never = {"every_steps": 10**9}
    return [
        jh.CallbackHook(print, **never),
        jh.FinalOpsHook(lambda ctx: None),
        jh.GlobalStepWaiterHook(0, other_workdir),
        jh.GoodputHook(**never),
        jh.GradientHook(**never),
        jh.HistogramHook(**never),
        jh.LoggingTensorHook(**never),
        jh.ProfilerHook(every_secs=10**6),
        jh.ProvenanceHook(),
        jh.SpikeHook(factor=1e30),
        jh.StepCounterHook(**never),
        jh.StopAtStepHook(last_step=10**9),
        jh.WatchdogHook(),
    ]


class Stopwatch(jh.Hook):
    """Times the steps after the warm-up, and not the saves at the start and the stop."""

    def __init__(self, steps):
        self.schedule = jh.Schedule(first_step=WARM_UP, every_steps=steps)
        self.times = []

    def at_pause(self, ctx):
        self.times.append(time.perf_counter())


def step(weights, batch):
    def loss_of(weights):
        return jnp.mean((jnp.tanh(batch @ weights[0]) @ weights[1] - batch) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(weights)
    return weights - 0.01 * jh.debug.tap("grads", grads), {"loss": loss}


def microseconds(steps_per_run, *, defaults=True, idle=False, more=()):
    random, steps = np.random.default_rng(0), STEPS[steps_per_run]
    weights = random.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH
    batches = [random.standard_normal((16, WIDTH), np.float32)] * (WARM_UP + steps)
    watch = Stopwatch(steps)
    with tempfile.TemporaryDirectory() as folder:
        jh.train(
            step,
            weights,
            batches,
            steps_per_run=steps_per_run,
            workdir=folder,
            default_hooks=defaults,
            hooks=[watch, *more, *(idle_hooks(folder) if idle else [])],
        )
    return (watch.times[1] - watch.times[0]) / steps * 1e6


def main():
    for steps_per_run in STEPS:
        job = functools.partial(microseconds, steps_per_run)
        contenders = {
            "no hooks": functools.partial(job, defaults=False),
            "the defaults": job,
            "with a SpikeHook": functools.partial(job, more=[jh.SpikeHook()]),
            "all hooks, none due": functools.partial(job, idle=True),
        }
        times = interleave(contenders, ROUNDS)
        print(f"{f'steps_per_run={steps_per_run!r}':24}{'µs a step':28}ratio")
        for name, values in times.items():
            print(f"{name:24}{Spread.of(values)!s:28}{ratio(values, times['the defaults'])}")


if __name__ == "__main__":
    main()
