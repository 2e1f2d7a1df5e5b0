"""A step from `make_step` against the same step by hand, and `predict` against a loop of calls."""

import collections
import functools
import itertools
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio, seconds_a_call

ROUNDS = 9
OPTIMIZER = optax.adamw(1e-3)


def problem(width, rows):
    rng = np.random.default_rng(0)
    params = [rng.normal(0, width**-0.5, (width, width)).astype(np.float32) for _ in range(3)]
    return jax.device_put(params), rng.normal(size=(rows, width)).astype(np.float32)


def apply(params, x):
    for weight in params:
        x = jnp.tanh(x @ weight)
    return x


def loss_fn(params, x):
    return jnp.mean((apply(params, x) - x) ** 2)


def by_hand(state, x, micro_batches):
    params, opt_state = state
    if micro_batches == 1:
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
    else:

        def add(total, part):
            return optax.tree.add(total, jax.value_and_grad(loss_fn)(params, part)), None

        parts = x.reshape(-1, micro_batches, x.shape[1]).swapaxes(0, 1)  # right on a mesh too
        total, _ = jax.lax.scan(add, (0.0, optax.tree.zeros_like(params)), parts)
        loss, grads = optax.tree.scale(1 / micro_batches, total)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), {"loss": loss}


def time_steps(program, state, x, count=20):
    state = jax.block_until_ready(jax.tree.map(jnp.copy, state))
    start = time.perf_counter()
    for _ in range(count):
        state, _ = program(state, x)
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / count * 1e3


def compare_steps(micro_batches):
    params, x = problem(width=256, rows=256)
    x = jax.device_put(x)
    steps = {
        "by hand": functools.partial(by_hand, micro_batches=micro_batches),
        "make_step": jh.make_step(loss_fn, OPTIMIZER, micro_batches=micro_batches),
    }
    states = {
        "by hand": (params, OPTIMIZER.init(params)),
        "make_step": jh.make_state(params, OPTIMIZER),
    }
    programs = {
        name: jax.jit(step, donate_argnums=0).lower(states[name], x).compile()
        for name, step in steps.items()
    }
    times = interleave(
        {name: functools.partial(time_steps, programs[name], states[name], x) for name in steps},
        ROUNDS,
    )
    print(f"\nA step with micro_batches={micro_batches}")
    for name, program in programs.items():
        print(
            f"  {name:10} {program.cost_analysis()['flops']:,.0f} FLOPs, "
            f"{program.memory_analysis().temp_size_in_bytes:,} bytes of scratch, "
            f"{Spread.of(times[name])} ms, {ratio(times[name], times['by hand'])} x"
        )


def compare_predictions(width, rows, count):
    params, x = problem(width, rows)
    jitted = jax.jit(apply)

    def loop(batches):
        for batch in batches:
            yield from np.asarray(jitted(params, batch))

    def time_of(examples, count=count):
        def read_all():
            collections.deque(examples(itertools.repeat(x, count)), maxlen=0)

        return seconds_a_call(read_all) / count * 1e6

    contenders = {
        "jitted loop": loop,
        "predict": functools.partial(jh.predict, apply, params),
        "predict, jitted function": functools.partial(jh.predict, jitted, params),
    }
    times = interleave(
        {name: functools.partial(time_of, fn) for name, fn in contenders.items()}, ROUNDS
    )
    print(f"\nPredictions for {count} batches of {rows} rows of {width}")
    for name, values in times.items():
        print(
            f"  {name:24} {Spread.of(values)} µs a batch, {ratio(values, times['jitted loop'])} x"
        )
    for batches in count, 4 * count:
        tracemalloc.start()
        time_of(contenders["predict"], batches)
        print(f"  {batches} batches: a peak of {tracemalloc.get_traced_memory()[1]:,} host bytes")
        tracemalloc.stop()


if __name__ == "__main__":
    compare_steps(micro_batches=1)
    compare_steps(micro_batches=4)
    compare_predictions(width=16, rows=32, count=2000)
    compare_predictions(width=16, rows=32, count=4)
    compare_predictions(width=64, rows=64, count=4)
    compare_predictions(width=256, rows=256, count=200)
