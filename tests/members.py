"""A tiny population, whose members can be told when to blow up."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh

NEVER = 10**6


def batch(number):
    return {"x": np.sin(np.arange(5, dtype=np.float32) * number), "number": np.int32(number)}


def batches_from(done):
    return map(batch, range(done + 1, NEVER))


def init(seed):
    key = jax.random.key(seed)
    return {"w": jax.random.normal(key, (5,)), "key": key, "count": 0, "name": "tiny"}


def step(state, batch, member, key=None):
    error = state["w"] - batch["x"] - 1
    fuse = jnp.sqrt(member["last"] - batch["number"] + 0.0)  # NaN after its last step
    noise = 0 if key is None else 0.01 * jax.random.normal(key, (5,))
    w = state["w"] - member["rate"] * error + noise + 0 * fuse
    metrics = {"loss": jnp.mean(error**2) + 0 * fuse, "number": batch["number"]}
    return state | {"w": w, "count": state["count"] + 1}, metrics


def score(state, batch):
    return {"loss": jnp.mean((state["w"] - batch["x"] - 1) ** 2)}


HELD_OUT = [batch(101), batch(102)]


def configs(count, **lasts):
    """`m2=7` has member 2 fail at step 7."""
    return [
        {"seed": 10 + i, "rate": (i + 1) / 32, "last": lasts.get(f"m{i}", NEVER) - 1}
        for i in range(count)
    ]


def one_device():
    return jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))


def train(members, data=batches_from, *, step_fn=step, state=init, **settings):
    settings.setdefault("mesh", one_device())
    return jh.train(step_fn, state, data, members=members, **settings)


def alone(config, **settings):
    """The job of one config, which knows nothing of populations."""
    own_step, own_init = functools.partial(step, member=config), lambda: init(config["seed"])
    given = {"seed": config["seed"], "mesh": one_device(), "batch_sharding": jax.P()}
    return jh.train(own_step, own_init, batches_from, **given | settings)


def numbers(state):
    leaves = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
    is_key = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in leaves]


def assert_close(state, other, rtol=1e-5):
    for one, two in zip(numbers(state), numbers(other), strict=True):
        assert one.dtype == two.dtype
        np.testing.assert_allclose(one, two, rtol=rtol, atol=rtol / 10)


def assert_same(state, other):
    assert_close(state, other, rtol=0)


def curves(history):
    return {name: each for name, each in history.items() if "loss" in name or "ed_at" in name}
