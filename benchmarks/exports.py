"""The time of an export's call, in float32 and in int8, beside that of a jitted call."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio, seconds_a_call
from examples import digits

ROUNDS = 9


def milliseconds(model, batch):
    return 1e3 * seconds_a_call(lambda: model(batch), at_least=0.1)


def compare(title, fn, state, x, folder):
    forms = {
        "float32": {},
        "int8 weights": {"quantize": "int8"},
        "int8 products": {"quantize": "int8", "calibration": [x]},
    }
    models = {
        name: jh.load_export(jh.export(fn, state, x, folder / name, **options))
        for name, options in forms.items()
    }
    jitted = functools.partial(jax.jit(fn), jax.device_put(state))
    models["jitted call"] = lambda batch: np.asarray(jitted(batch))
    for rows in 1, len(x):
        timed = {name: functools.partial(milliseconds, m, x[:rows]) for name, m in models.items()}
        times = interleave(timed, ROUNDS)
        print(f"{title}, {rows} rows: ms, that over float32's, and over the jitted call's")
        for name, values in times.items():
            ratios = [ratio(values, times[other]) for other in ("float32", "jitted call")]
            print(f"  {name:14} {Spread.of(values)!s:28} {ratios[0]!s:24} {ratios[1]}")


def classify(variables, pixels):
    return digits.model.apply(variables, pixels).argmax(-1)


def mlp(weights, x):
    return functools.reduce(lambda x, weight: jax.nn.relu(x @ weight), weights, x)


def main(folder):
    pixels = np.float32(load_digits().data[:256])
    variables = digits.model.init(jax.random.key(0), pixels)
    compare("The digits classifier", classify, variables, pixels, folder / "digits")
    rng = np.random.default_rng(0)
    weights = list(np.float32(rng.normal(0, 2048**-0.5, (4, 2048, 2048))))
    x = np.float32(rng.normal(size=(256, 2048)))
    compare("Four layers of 2,048", mlp, weights, x, folder / "wide")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
