"""A small model whose result depends on which row of a batch stands where."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxhooks as jh

OPTIMIZER = optax.sgd(0.05, momentum=0.9)
RULES = [("up$", P(None, "model")), ("down$", P("model", None))]


def init():
    rng = np.random.default_rng(0)
    shapes = {"embed": (16, 8), "up": (8, 32), "down": (32, 16)}
    params = {name: jnp.float32(rng.normal(0, 0.25, shape)) for name, shape in shapes.items()}
    return {"params": params, "moments": OPTIMIZER.init(params), "key": jax.random.key(0)}


def step(state, batch):
    def loss_fn(params):
        hidden = jnp.tanh(params["embed"][batch["token"]] @ params["up"])
        hidden *= jnp.linspace(0.5, 1.5, len(hidden))[:, None]
        logits = hidden @ params["down"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state["params"])
    updates, moments = OPTIMIZER.update(grads, state["moments"])
    params = optax.apply_updates(state["params"], updates)
    return state | {"params": params, "moments": moments}, {"loss": loss}


def job():
    tokens = np.arange(40) % 16
    batches = jh.epochs({"token": tokens, "next": (tokens * 3 + 1) % 16}, 16)
    return {"step_fn": step, "state": init, "batches": batches}


def train(**settings):
    return jh.train(**job() | settings)
