"""A linear regression whose loss and gradients NumPy can work out."""

import jax
import jax.numpy as jnp
import numpy as np


def problem(rows=16, seed=0):
    rng = np.random.default_rng(seed)
    params = {"w": rng.normal(size=8).astype("f4"), "b": np.float32(0.5)}
    batch = {"x": rng.normal(size=(rows, 8)).astype("f4"), "y": rng.normal(size=rows).astype("f4")}
    return params, batch


def errors(params, batch):
    return batch["x"] @ params["w"] + params["b"] - batch["y"]


def loss_fn(params, batch):
    return jnp.mean(errors(params, batch) ** 2)


def loss_and_grads(params, batch):
    error = errors(params, batch).astype("f8")
    return np.mean(error**2), {"w": 2 * error @ batch["x"] / len(error), "b": 2 * error.mean()}


def descend(params, grads, rate):
    return {name: params[name] - rate * grads[name] for name in params}


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance),
        actual,
        expected,
    )
