"""`evaluate` against a loop of jitted calls, and its memory as the data grows."""

import functools
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio, seconds_a_call

ROUNDS = 7


def problem(width, rows):
    rng = np.random.default_rng(0)
    params = [rng.normal(0, width**-0.5, (width, width)).astype(np.float32) for _ in range(3)]
    return jax.device_put(params), rng.normal(size=(rows, width)).astype(np.float32)


def eval_fn(params, x):
    y = x
    for weight in params:
        y = jnp.tanh(y @ weight)
    return {"loss": jnp.mean((y - x) ** 2), "agreement": jnp.mean(y * x > 0)}


jitted = jax.jit(eval_fn)


def loop_reading_each(params, batches):
    losses = [[float(value) for value in jitted(params, x).values()] for x in batches]
    return np.mean(losses, axis=0)


def loop_reading_last(params, batches):
    losses = [jitted(params, x).values() for x in batches]
    return np.mean([[float(value) for value in row] for row in losses], axis=0)


def milliseconds(evaluate, params, batches):
    return 1e3 * seconds_a_call(lambda: evaluate(params, batches))


def compare(width, rows, count, shapes=1):
    params, x = problem(width, rows)
    batches = [x[: rows - number % shapes] for number in range(count)]
    contenders = {
        "loop, reading each batch": loop_reading_each,
        "loop, reading at the end": loop_reading_last,
        "evaluate": functools.partial(jh.evaluate, eval_fn),
        "evaluate, jitted function": functools.partial(jh.evaluate, jitted),
    }
    timed = {
        name: functools.partial(milliseconds, evaluate, params, batches)
        for name, evaluate in contenders.items()
    }
    times = interleave(timed, ROUNDS)
    work = f"MLP of width {width}, {count} batches of {rows} rows"
    kinds = f" or fewer, in {shapes} shapes" if shapes > 1 else ""
    print(f"{work}{kinds}: ms, and that over each loop's")
    loops = [values for name, values in times.items() if name.startswith("loop")]
    for name, values in times.items():
        ratios = "".join(f"{ratio(values, loop)!s:28}" for loop in loops)
        print(f"  {name:26} {Spread.of(values)!s:30} {ratios}")


def peak_memory():
    params, x = problem(width=64, rows=256)
    jh.evaluate(eval_fn, params, [x])
    print("Peak memory of evaluate, MB")
    for count in (10_000, 40_000):
        tracemalloc.start()
        jh.evaluate(eval_fn, params, itertools.repeat(x, count))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {count * x.nbytes / 1e6:5.0f} MB of batches: {peak / 1e6:.0f}")


if __name__ == "__main__":
    compare(width=32, rows=32, count=5000)
    compare(width=32, rows=32, count=50)  # a plain function is traced at each call
    compare(width=32, rows=32, count=4)
    compare(width=32, rows=32, count=200, shapes=2)
    compare(width=256, rows=256, count=200)
    peak_memory()
