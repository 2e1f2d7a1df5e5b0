"""Training jobs in plain JAX, each with one silent bug. A case returns the keywords of `train`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random
from jax.sharding import PartitionSpec as P

import jaxhooks as jh


def _init_mlp(key, sizes):
    keys = random.split(key, len(sizes) - 1)
    return [
        (random.normal(k, (m, n)) / m**0.5, jnp.zeros(n))
        for k, m, n in zip(keys, sizes[:-1], sizes[1:], strict=True)
    ]


def _mlp(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


def _regression(seed, features=6):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(256, features)).astype(np.float32)
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1]


def backward_rule_forgets_beta():
    """no-gradient: the backward rule of a swish returns None for its learned sharpness."""

    @jax.custom_vjp
    def swish(x, beta):
        return x * jax.nn.sigmoid(beta * x)

    def swish_fwd(x, beta):
        return swish(x, beta), (x, beta)

    def swish_bwd(residuals, g):
        x, beta = residuals
        s = jax.nn.sigmoid(beta * x)
        return g * (s + beta * x * s * (1 - s)), None  # bug

    swish.defvjp(swish_fwd, swish_bwd)

    def loss_fn(params, x, y):
        (w1, b1), (w2, b2) = params["layers"]
        prediction = swish(x @ w1 + b1, params["beta"]) @ w2 + b2
        return jnp.mean((prediction[:, 0] - y) ** 2)

    optimizer = optax.adamw(1e-2)

    def step(state, batch):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    params = {"layers": _init_mlp(random.key(0), [6, 24, 1]), "beta": jnp.ones(24)}
    state = (params, optimizer.init(params))
    return {"step_fn": step, "state": state, "batches": jh.epochs(_regression(0), 32)}


def langevin_chain_keeps_its_old_key():
    """unchanged-state: the key is split for the noise, and the new one is not stored."""

    class Chain(NamedTuple):
        position: jax.Array
        key: jax.Array
        count: jax.Array

    x, y = _regression(1)
    rate = 1e-3

    def energy(w, batch):
        misfit = jnp.mean((batch["x"] @ w - batch["y"]) ** 2)
        return 0.5 * len(x) * misfit + 0.5 * jnp.sum(w**2)

    def step(chain, batch):
        _, subkey = random.split(chain.key)
        loss, grad = jax.value_and_grad(energy)(chain.position, batch)
        noise = random.normal(subkey, grad.shape)
        position = chain.position - rate * grad + (2 * rate) ** 0.5 * noise
        return chain._replace(position=position, count=chain.count + 1), {"loss": loss}  # bug

    state = Chain(jnp.zeros(6), random.PRNGKey(7), jnp.zeros((), jnp.int32))
    return {"step_fn": step, "state": state, "batches": jh.epochs({"x": x, "y": y}, 16)}


def time_and_noise_share_a_key():
    """reused-key: a flow's times and its noise are drawn from one legacy key."""

    @jax.jit
    def corrupt(rng, x):
        t = random.uniform(rng, (x.shape[0], 1))
        noise = random.normal(rng, x.shape)  # bug
        return t, (1 - t) * noise + t * x, x - noise

    def loss_fn(params, rng, x):
        t, x_t, velocity = corrupt(rng, x)
        return jnp.mean(jnp.square(_mlp(params, jnp.hstack([x_t, t])) - velocity))

    tx = optax.adam(3e-3)

    def step(state, x):
        rng, step_rng = random.split(state["rng"])
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], step_rng, x)
        updates, opt = tx.update(grads, state["opt"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt": opt, "rng": rng}, {"loss": loss}

    angles = np.random.default_rng(2).uniform(0, 2 * np.pi, 256)
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    init_rng, rng = random.split(random.PRNGKey(0))
    params = _init_mlp(init_rng, [3, 32, 2])
    state = {"params": params, "opt": tx.init(params), "rng": rng}
    return {"step_fn": step, "state": state, "batches": jh.epochs(ring, 16)}


def sweep_with_column_targets():
    """outer-broadcast: in a population, the targets are a column and the predictions are not."""
    x, y = _regression(3)

    def init(seed):
        return {"w": 0.1 * random.normal(random.key(seed), (6,)), "b": jnp.zeros(())}

    def step(params, batch, member):
        def objective(p):
            residual = jnp.dot(batch["x"], p["w"]) + p["b"] - batch["y"]  # bug
            return jnp.sqrt(jnp.mean(residual**2)) + member["l2"] * jnp.sum(p["w"] ** 2)

        loss, grads = jax.value_and_grad(objective)(params)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), {"loss": loss}

    return {
        "step_fn": step,
        "state": init,
        "batches": jh.epochs({"x": x, "y": y.reshape(-1, 1)}, 32),
        "members": jh.grid(seed=range(4), l2=[1e-4, 1e-2]),
    }


def reshape_to_time_major():
    """scrambled-rows: sequences are made time-major for a scan by a reshape, not a transpose."""
    xs = np.random.default_rng(4).normal(size=(192, 10, 3)).astype(np.float32)
    data = {"xs": xs, "y": xs[:, -3:, 0].sum(axis=1)}

    def loss_fn(p, batch):
        rows, length, features = batch["xs"].shape
        inputs = batch["xs"].reshape(length, rows, features)  # bug

        def cell(h, x):
            return jnp.tanh(x @ p["wx"] + h @ p["wh"] + p["b"]), None

        h, _ = lax.scan(cell, jnp.zeros((rows, 12)), inputs)
        return jnp.mean((h @ p["out"] - batch["y"]) ** 2)

    def step(state, batch):
        params, velocity = state
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        params = jax.tree.map(lambda p, v: p - 0.01 * v, params, velocity)
        return (params, velocity), {"loss": loss}

    k1, k2, k3 = random.split(random.key(4), 3)
    params = {
        "wx": 0.4 * random.normal(k1, (3, 12)),
        "wh": 0.2 * random.normal(k2, (12, 12)),
        "b": jnp.zeros(12),
        "out": 0.3 * random.normal(k3, (12,)),
    }
    state = (params, jax.tree.map(jnp.zeros_like, params))
    return {"step_fn": step, "state": state, "batches": jh.epochs(data, 24)}


def only_the_loss_is_averaged():
    """unreduced-gradient: the devices average their losses, and each applies its own gradient."""
    mesh = jh.make_mesh()

    def loss_fn(params, x, y):
        return optax.l2_loss(_mlp(params, x).squeeze(-1), y).mean()

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    def step(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        loss = lax.pmean(loss, "data")
        params = jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)  # bug
        return params, {"loss": loss}

    return {
        "step_fn": step,
        "state": _init_mlp(random.PRNGKey(5), [6, 16, 1]),
        "batches": jh.epochs(_regression(5), 32),
        "mesh": mesh,
    }


def item_ids_start_at_one():
    """index-out-of-range: item ids run from 1 to N, and the table has N rows."""
    rng = np.random.default_rng(6)
    users, items = 20, 10
    ratings = {
        "user": rng.integers(0, users, 320, dtype=np.int32),
        "item": rng.integers(1, items + 1, 320, dtype=np.int32),
        "stars": rng.integers(1, 6, 320).astype(np.float32),
    }

    def loss_fn(factors, batch):
        u = factors["users"][batch["user"]]
        v = factors["items"][batch["item"]]  # bug
        return jnp.mean((jnp.einsum("bk,bk->b", u, v) + 3.0 - batch["stars"]) ** 2)

    solver = optax.adagrad(0.1)

    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state["factors"], batch)
        updates, sums = solver.update(grads, state["sums"])
        factors = optax.apply_updates(state["factors"], updates)
        return {"factors": factors, "sums": sums}, {"loss": loss}

    factors = {
        "users": rng.normal(0, 0.3, (users, 4)).astype(np.float32),
        "items": rng.normal(0, 0.3, (items, 4)).astype(np.float32),
    }
    state = {"factors": factors, "sums": solver.init(factors)}
    return {"step_fn": step, "state": state, "batches": jh.epochs(ratings, 32)}


def frames_subtracted_as_bytes():
    """integer-wrap: two uint8 frames are subtracted before they become floats."""
    rng = np.random.default_rng(7)
    data = {
        "frames": rng.integers(0, 256, (128, 2, 5, 5), dtype=np.uint8),
        "action": rng.integers(0, 3, 128, dtype=np.int32),
    }

    def loss_fn(params, batch):
        motion = batch["frames"][:, 1] - batch["frames"][:, 0]  # bug
        logits = _mlp(params, motion.reshape(len(motion), -1) / 255.0)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["action"]).mean()

    optimizer = optax.rmsprop(1e-3)
    return {
        "step_fn": jh.make_step(loss_fn, optimizer),
        "state": jh.make_state(_init_mlp(random.key(7), [25, 20, 3]), optimizer),
        "batches": jh.epochs(data, 16),
    }
