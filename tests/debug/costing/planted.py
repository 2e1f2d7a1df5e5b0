"""Small models with one costly line each, which ends in the name of its fault."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxhooks as jh

ROWS, TOKENS, WIDTH = 8, 256, 8


def sort(x, extra):
    spread = jnp.tile(x.reshape(len(x), -1), (1, 8))
    ordered = jnp.sort(spread * jnp.arange(spread.shape[1]), axis=1)  # sort
    return x + ordered[:, :TOKENS, None]


def quadratic(x, extra):
    weights = jnp.tanh(x @ x.swapaxes(1, 2))  # quadratic
    return weights @ x


def all_gather(x, extra):
    whole = jax.lax.with_sharding_constraint(extra, jax.P())  # all_gather
    return x + jax.lax.optimization_barrier(whole)[0, :WIDTH]


def scan(x, extra):
    def layer(x, scale):
        wide = jnp.sort(jnp.sin(jnp.tile(x, (1, 1, 8)) * scale), axis=1)  # scan
        return wide[..., :WIDTH], None

    return jax.lax.scan(layer, x, jnp.arange(1.0, 4.0))[0]


def line_of(fault):
    lines, first = inspect.getsourcelines(fault)
    return first + next(i for i, text in enumerate(lines) if text.endswith(f"# {fault.__name__}\n"))


def linen_model(fault, x):
    class Mixer(nn.Module):
        def __call__(self, x, extra):
            return x if self.is_initializing() else fault(x, extra)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, extra):
            return nn.Dense(1)(Mixer(name="Mixer")(nn.Dense(WIDTH)(x), extra))

    return jax.jit(Net().init)(jax.random.key(0), x, None), Net().apply


def nnx_model(fault, x):
    class Mixer(nnx.Module):
        def __call__(self, x, extra):
            return fault(x, extra)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
            self.mixer = Mixer()
            self.last = nnx.Linear(WIDTH, 1, rngs=rngs)

        def __call__(self, x, extra):
            return self.last(self.mixer(self.first(x), extra))

    return Net(nnx.Rngs(0)), Net.__call__


def equinox_model(fault, x):
    import equinox as eqx  # an extra, which the tests for a GPU do without

    class Mixer(eqx.Module):
        def __call__(self, x, extra):
            return fault(x, extra)

    class Net(eqx.Module):
        first: eqx.nn.Linear
        mixer: Mixer

        def __call__(self, x, extra):
            return self.mixer(jax.vmap(jax.vmap(self.first))(x), extra)

    return Net(eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0)), Mixer()), Net.__call__


def job(model=linen_model, fault=sort, rows=ROWS, **options):
    x = np.random.default_rng(0).normal(size=(rows, TOKENS, WIDTH)).astype(np.float32)
    extra = np.ones((rows, 1 << 19 if fault is all_gather else 1), np.float32)
    params, apply = model(fault, x[:1])
    optimizer = optax.adam(1e-3)
    step = jh.make_step(lambda params, b: jnp.mean(apply(params, *b) ** 2), optimizer, **options)
    return {"step_fn": step, "state": jh.make_state(params, optimizer), "batches": [(x, extra)]}
