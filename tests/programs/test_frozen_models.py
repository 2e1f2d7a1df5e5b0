"""An NNX model in `constants`, which cannot advance its random streams."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx

import jaxhooks as jh

BATCHES = [np.ones((8, 4), np.float32)] * 3
SGD = optax.sgd(0.0)


def base_model(rate=0.5):
    rngs = nnx.Rngs(params=0, dropout=1)
    return nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.Dropout(rate, rngs=rngs))


def by_hand(call):
    def step(state, x, base, key):
        return state + 1, {"loss": call(base, x, key).mean()}

    return step, 0.0


def by_make_step(call):
    def loss(params, x, base, key):
        return call(base, x * params, key).mean()

    return jh.make_step(loss, SGD), jh.make_state(1.0, SGD)


def losses(build, call, base):
    with jh.Loop(*build(call), constants={"base": base}, seed=0) as loop:
        return [float(loop.advance(batch)["loss"]) for batch in BATCHES]


def plainly(base, x, key):
    return base(x)


def reseeded(base, x, key):
    base = nnx.clone(base)
    nnx.reseed(base, dropout=key)
    return base(x)


def in_a_scan(base, x, key):
    return jax.lax.scan(lambda _, row: (None, nnx.clone(base)(row)), None, x)[1]


def in_a_while_loop(base, x, key):
    x = jax.lax.stop_gradient(x)
    return jax.lax.while_loop(
        lambda y: y < x.sum(), lambda y: y + 99 + nnx.clone(base)(x).max(), 0.0
    )


def with_split_streams(base, x, key):
    streams = nnx.split_rngs(splits=8)
    rows = nnx.vmap(lambda m, row: m(row), in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}), 0))
    return streams(rows)(nnx.clone(base), x)


CALLS = {
    "plainly": plainly,
    "a copy": lambda base, x, key: nnx.merge(*nnx.split(base), copy=True)(x),
    "in a jit": lambda base, x, key: jax.jit(lambda m, x: m(x))(base, x),
    "in a cond": lambda base, x, key: jax.lax.cond(
        x.sum() > 0, lambda: nnx.clone(base)(x), lambda: jnp.zeros((8, 16))
    ),
    "in a scan": in_a_scan,
    "in a while loop": in_a_while_loop,
    "with split streams": with_split_streams,
}


@pytest.mark.parametrize("build", [by_hand, by_make_step])
@pytest.mark.parametrize("call", CALLS)
def test_dropout_in_a_constant_is_refused_with_the_cure(build, call):
    cure = r"constants\['base'\]\.layers.*eval\(\).*nnx.reseed\(base, dropout=key\)"
    with pytest.raises(ValueError, match=cure):
        losses(build, CALLS[call], base_model())


@pytest.mark.parametrize("call", [plainly, with_split_streams])
def test_a_model_that_draws_nothing_is_accepted(call):
    base = base_model()
    base.eval()
    expected = pytest.approx([float(base(BATCHES[0]).mean())] * 3, rel=1e-5)
    assert losses(by_make_step, call, base) == expected
    assert losses(by_hand, call, base_model(rate=0.0)) == expected


def test_the_cure_gives_a_new_mask_at_each_step():
    assert len(set(losses(by_make_step, reseeded, base_model()))) == 3


def test_a_stream_that_is_mixed_with_the_steps_key_is_accepted():
    def call(base, x, key):
        return jax.random.normal(jax.random.fold_in(base.noise(), jax.random.bits(key)), (4,))

    assert len(set(losses(by_hand, call, nnx.Rngs(noise=0)))) == 3


def test_statistics_that_flax_will_not_update_are_named():
    with pytest.raises(ValueError, match=r"constants\['base'\].mean, a BatchStat.*frozen="):
        losses(by_make_step, plainly, nnx.BatchNorm(4, rngs=nnx.Rngs(0)))


def test_flaxs_error_about_another_model_is_left_as_it_is():
    other = base_model()
    with pytest.raises(errors.TraceContextError):
        losses(by_hand, lambda base, x, key: other(x), base_model())
