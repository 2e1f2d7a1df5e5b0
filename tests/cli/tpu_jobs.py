"""Jobs for `jaxhooks check`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxhooks as jh


def too_large():
    """20 GiB of state, against a v5e chip's 16."""

    def step(state, batch):
        return state * batch.mean(), {"loss": batch.mean()}

    batches = [np.ones(16, np.float32)]
    return {"step_fn": step, "state": lambda: jnp.ones((5 << 14, 1 << 16)), "batches": batches}


def too_large_but_split():
    return too_large() | {"sharding": "fsdp"}


def tensor_parallel():
    mesh = jh.make_mesh(model=4)

    def step(weights, batch, key, rate, scale):
        split = NamedSharding(mesh, P("data", "model"))
        out = jax.lax.with_sharding_constraint(batch @ weights, split)
        jax.debug.print("{}", out[0, 0])
        return weights * rate, {"loss": (out * scale).sum() + jax.random.uniform(key)}

    return {
        "step_fn": step,
        "state": np.ones((1024, 1024), np.float32),
        "batches": [np.ones((512 // jh.data_shard(mesh).count, 1024), np.float32)],
        "mesh": mesh,
        "sharding": P(None, "model"),
        "seed": 0,
        "constants": {"scale": jnp.ones(1024)},
        "hooks": [jh.FeedFnHook(lambda step: {"rate": 0.5}), jh.NanTensorHook(action="skip")],
    }


def eigenvalues():
    def step(matrix, batch):
        radius = jnp.abs(jnp.linalg.eigvals(matrix)).max()
        return matrix / radius, {"loss": radius}

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    return {"step_fn": step, "state": jnp.eye(4), "batches": None, "mesh": mesh}


def placed_already():
    with jax.set_mesh(jh.make_mesh()):
        return too_large() | {"state": jnp.ones(16)}


def double_fft():
    """Unlike `eigenvalues` it is lowered, and only the compiler refuses it."""
    jax.config.update("jax_enable_x64", True)

    def step(signal, batch):
        spectrum = jnp.fft.fft(signal)
        return spectrum, {}

    return {"step_fn": step, "state": np.ones(64, np.complex128), "batches": None}
