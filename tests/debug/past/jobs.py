"""A classifier that soon learns its 256 rows a batch, in three libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jaxhooks as jh

ROWS = 256


def batch(number, wrong=()):
    """The rows in `wrong` have the other label, and lie far from the border."""
    rng = np.random.default_rng(number)
    y = rng.integers(2, size=ROWS)
    x = rng.normal(size=(ROWS, 4)) / 4 + (2.0 * y[:, None] - 1)
    for row in wrong:
        x[row], y[row] = 3 * x[row], 1 - y[row]
    return {"x": x.astype(np.float32), "y": y.astype(np.int32)}


def batches(count, **wrong):
    """`at60=[7]` mislabels row 7 of the batch of step 60."""
    return [batch(step, wrong.get(f"at{step}", ())) for step in range(1, count + 1)]


def loss_of(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2, name="head")(linen.relu(linen.Dense(8, name="body")(x)))


def plain_step(state, batch, rate=1.0):
    def loss_fn(p):
        return loss_of(jnp.maximum(batch["x"] @ p["body"], 0) @ p["head"], batch)

    loss, grads = jax.value_and_grad(loss_fn)(state)
    return jax.tree.map(lambda w, g: w - rate * g, state, grads), {"loss": loss}


@functools.cache
def model(library):
    """The step and the state."""
    optimizer, key = optax.sgd(1.0), jax.random.key(0)
    if library == "plain":
        shapes = {"body": (4, 8), "head": (8, 2)}
        return plain_step, {name: jax.random.normal(key, s) / 2 for name, s in shapes.items()}
    if library == "linen":
        step = jh.make_step(lambda p, batch: loss_of(Net().apply(p, batch["x"]), batch), optimizer)
        return step, jh.make_state(Net().init(key, np.ones(4, np.float32)), optimizer)
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    step = jh.make_step(lambda net, batch: loss_of(net(batch["x"]), batch), optimizer)
    return step, jh.make_state(net, optimizer)


def one_device():
    return jh.make_mesh(devices=jax.devices()[:1])


def job(data, library="plain", **settings):
    step, state = model(library)
    return {"step_fn": step, "state": state, "batches": data, "mesh": one_device()} | settings
