"""A step with no engine around it: the limit, and the loop that people write by hand."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.programs.metrics import flatten_metrics
from jaxhooks.programs.signature import StepCall
from jaxhooks.trees import Skeleton, is_traced

_SCAN_BYTES = 64 << 20
_LONGEST_SCAN = 1024
_QUEUED = 16  # more can deadlock several CPU devices


def bare_rates(call: StepCall, seconds: float) -> dict[str, float]:
    """Steps a second on a copy of the state, with the batch and keywords of `call` repeated."""
    skeleton, state = Skeleton.split(call.state)
    others, keywords = Skeleton.split(call.keywords)

    def step(state: Any, batch: Any, keywords: Any) -> Any:
        new, metrics = call.fn(skeleton.fill(state), batch, **others.fill(keywords))
        return [leaf for leaf in jax.tree.leaves(new) if is_traced(leaf)], flatten_metrics(metrics)

    def scan(state: Any, batches: Any, keywords: Any) -> Any:
        return jax.lax.scan(lambda s, b: step(s, b, keywords), state, batches, length)

    def dispatch(state: Any) -> Any:
        for _ in range(_QUEUED):
            state, _ = jitted(state, call.batch, keywords)
        return state

    def by_hand(state: Any) -> Any:
        state, metrics = jitted(state, on_host, keywords)
        np.asarray(metrics.get("loss", 0))
        return state

    def rate(advance: Callable[[Any], Any], steps: int) -> float:
        current = jax.block_until_ready(advance(advance(jax.tree.map(jnp.copy, state))))
        began, done = time.perf_counter(), 0
        while not done or time.perf_counter() - began < seconds:
            current, done = jax.block_until_ready(advance(current)), done + steps
        return done / (time.perf_counter() - began)

    with jax.set_mesh(call.mesh):
        jitted, scanned = jax.jit(step, donate_argnums=0), jax.jit(scan, donate_argnums=0)
        on_host = jax.device_get(call.batch)
        rates = {"loop that reads the loss": rate(by_hand, 1)}
        rates["plain dispatch, data resident"] = plain = rate(dispatch, _QUEUED)
        fitting = _SCAN_BYTES // max(1, sum(leaf.nbytes for leaf in jax.tree.leaves(call.batch)))
        length = max(2, min(fitting, _LONGEST_SCAN, math.ceil(plain * seconds / 10)))
        batches = jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), call.batch)
        rates["one scan, data resident"] = rate(lambda s: scanned(s, batches, keywords)[0], length)
    return rates
