"""The probe job, with batches that do harm."""

import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from tests import probe


def batches(count, *, loss=(), state=(), spike=()):
    """Those numbered in `loss` spoil only the loss, and those in `state` only the state."""

    def column(value):
        return np.full(probe.ROWS, value, np.float32)

    return [
        probe.batch(number)
        | {"rate": column(-1 if number in loss else 1e30 if number in spike else 2)}
        | {"gap": column(0 if number in state else 1)}
        for number in range(1, count + 1)
    ]


def step(state, batch):
    loss = jnp.log(batch["rate"]).mean() + 0 * state["w"].sum()
    new, _ = probe.step(state, batch)
    new["w"] = new["w"] / batch["gap"].min()
    return new, {"loss": loss}


LOSS_LINE = 'loss = jnp.log(batch["rate"]).mean() + 0 * state["w"].sum()'
STATE_LINE = 'new["w"] = new["w"] / batch["gap"].min()'


def train(data, *hooks, **settings):
    settings = {"step_fn": step, "default_hooks": False} | settings
    return probe.train(data, hooks=hooks, **settings)


def loop(data, *hooks, **settings):
    """As `train`, through `jh.Loop`."""
    with jh.Loop(step, probe.state(), hooks=hooks, default_hooks=False, **settings) as job:
        for batch in data:
            if job.should_stop:
                break
            job.advance(batch)
    return job.result


def hash_after(count, but=()):
    """The hash after `count` batches, leaving out those numbered in `but`."""
    return np.uint32(probe.hash_of(n for n in range(1, count + 1) if n not in but))
