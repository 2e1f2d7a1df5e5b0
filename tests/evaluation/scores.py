"""An evaluation of the probe whose loss at each step is given."""

import jax.numpy as jnp
import numpy as np

import jaxhooks as jh

HELD_OUT = [np.zeros(8, np.float32)]


def count(state, batch):
    return {"count": state["count"] + batch.mean()}


def scripted(losses, **settings):
    """An `EvalHook` that finds `losses[step]`, or 9 at other steps."""
    table = np.float32([losses.get(step, 9) for step in range(100)])

    def eval_fn(state, batch):
        return {"loss": jnp.asarray(table)[state["count"]]}

    return jh.EvalHook(eval_fn, HELD_OUT, **settings)
