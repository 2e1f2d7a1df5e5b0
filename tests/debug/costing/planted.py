"""Small models with one costly line each, which ends in the name of its fault."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxhooks as jh

ROWS, TOKENS, WIDTH = 8, 256, 8


def sort(x):
    spread = jnp.tile(x.reshape(len(x), -1), (1, 8))
    ordered = jnp.sort(spread * jnp.arange(spread.shape[1]), axis=1)  # sort
    return x + ordered[:, :TOKENS, None]


def quadratic(x):
    weights = jnp.tanh(x @ x.swapaxes(1, 2))  # quadratic
    return weights @ x


def all_gather(x):
    wide = jax.lax.with_sharding_constraint(jnp.pad(x, ((0, 0), (0, 0), (0, 1024))), jax.P("data"))
    whole = jax.lax.with_sharding_constraint(wide, jax.P())  # all_gather
    return x + jax.lax.stop_gradient(whole[::-1, :, :WIDTH])


def scan(x):
    def layer(x, scale):
        wide = jnp.sort(jnp.sin(jnp.tile(x, (1, 1, 8)) * scale), axis=1)  # scan
        return wide[..., :WIDTH], None

    return jax.lax.scan(layer, x, jnp.arange(1.0, 4.0))[0]


def line_of(fault):
    lines, first = inspect.getsourcelines(fault)
    return first + next(i for i, text in enumerate(lines) if text.endswith(f"# {fault.__name__}\n"))


def linen_model(fault, x):
    class Mixer(nn.Module):
        def __call__(self, x):
            return x if self.is_initializing() else fault(x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(Mixer(name="Mixer")(nn.Dense(WIDTH)(x)))

    return jax.jit(Net().init)(jax.random.key(0), x), Net().apply


def nnx_model(fault, x):
    class Mixer(nnx.Module):
        def __call__(self, x):
            return fault(x)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
            self.mixer = Mixer()
            self.last = nnx.Linear(WIDTH, 1, rngs=rngs)

        def __call__(self, x):
            return self.last(self.mixer(self.first(x)))

    return Net(nnx.Rngs(0)), lambda model, x: model(x)


def equinox_model(fault, x):
    class Mixer(eqx.Module):
        def __call__(self, x):
            return fault(x)

    class Net(eqx.Module):
        first: eqx.nn.Linear
        mixer: Mixer

        def __call__(self, x):
            return self.mixer(jax.vmap(jax.vmap(self.first))(x))

    return Net(eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0)), Mixer()), lambda m, x: m(x)


def job(model=linen_model, fault=sort, rows=ROWS, **options):
    x = np.random.default_rng(0).normal(size=(rows, TOKENS, WIDTH)).astype(np.float32)
    params, apply = model(fault, x[:1])
    optimizer = optax.adam(1e-3)
    step = jh.make_step(lambda params, x: jnp.mean(apply(params, x) ** 2), optimizer, **options)
    return {"step_fn": step, "state": jh.make_state(params, optimizer), "batches": [x] * 6}
