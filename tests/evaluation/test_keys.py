"""The key of an `eval_fn` that takes one."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxhooks as jh
from tests import strategies
from tests.members import one_device

OWN_KEY = jax.random.key(7)


def number_of(key):
    return (jax.random.key_data(key)[0] >> 12).astype(int)


def draw(state, batch, key):
    return {"draw": number_of(key)}


@functools.cache
def expected(count):
    """The first batches' draws. Other keys would change every recorded score."""
    keys = [jax.random.fold_in(jax.random.key(1_702_257_004), n + 1) for n in range(count)]
    return [int(number_of(key)) for key in keys]


def total(eval_fn, batches=None, steps=3, **given):
    given.setdefault("mesh", one_device())
    return jh.evaluate(eval_fn, None, batches, steps=steps, reduce="sum", **given)["draw"]


def step(count, batch):
    return count + 1, {"loss": 1.0}


@pytest.mark.parametrize("strategy", ["loop", "single", "masked"])
def test_each_batch_has_its_own_key_under_any_strategy(strategy, monkeypatch):
    strategies.use(strategy, monkeypatch.setattr)
    assert total(draw, steps=40) == sum(expected(40))
    assert len(set(expected(40))) == 40


@pytest.mark.slow
@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_keys_go_on_through_shapes_of_batch_on_any_devices(kind):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(kind,))
    batches = [np.ones(rows, np.float32) for rows in (8, 5, 8)]
    assert total(draw, batches, mesh=mesh) == sum(expected(3))


@pytest.mark.slow
def test_a_hook_and_a_separate_evaluator_get_the_same_keys_at_every_step(tmp_path):
    for steps in (1, 2):
        hooks = [jh.EvalHook(draw, None, 3, reduce="sum", every_steps=1)]
        jh.train(step, 0, None, steps=steps, workdir=tmp_path, hooks=hooks, mesh=one_device())
    assert jh.history(tmp_path)["eval/draw"].values.tolist() == [sum(expected(3))] * 2
    given = {"steps": 3, "name": "apart", "reduce": "sum", "mesh": one_device()}
    scores = jh.evaluate_checkpoints(draw, 0, None, tmp_path, **given)
    assert {each["draw"] for each in scores.values()} == {sum(expected(3))}


def test_all_members_get_the_same_keys():
    def step(count, batch, key):
        return count + number_of(key), {"loss": 1.0}

    def eval_fn(state, batch, member, key):
        return {"draw": number_of(key) + member["seed"]}

    hooks = [jh.EvalHook(eval_fn, None, 3, reduce="sum", at_end=True)]
    result = jh.train(step, 0, None, steps=1, members=jh.grid(seed=range(3)), hooks=hooks)
    assert (result.metrics["eval/draw"] - sum(expected(3))).tolist() == [0, 3, 6]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.jit, nnx.jit, eqx.filter_jit, functools.partial])
def test_a_wrapped_function_gets_them_at_every_call(wrap):
    eval_fn = wrap(lambda state, batch, *, key: draw(state, batch, key))
    assert total(eval_fn) == total(eval_fn) == sum(expected(3))


@functools.wraps(draw)
def decorated(*arguments, **keywords):
    return draw(*arguments, **{"key": OWN_KEY} | keywords)


@pytest.mark.parametrize(
    ("eval_fn", "constants"),
    [
        (lambda s, b, key=None: draw(s, b, OWN_KEY if key is None else key), None),
        (lambda s, b, **more: draw(s, b, more.get("key", OWN_KEY)), None),
        (lambda key, b: draw(key, b, OWN_KEY), None),
        (draw, {"key": OWN_KEY}),
        (functools.partial(draw, key=OWN_KEY), None),
        (decorated, None),
    ],
)
def test_a_function_that_can_do_without_keeps_its_own(eval_fn, constants):
    assert total(eval_fn, constants=constants) == 3 * number_of(OWN_KEY)


@pytest.mark.slow
def test_a_mean_over_the_episodes_that_ended_is_weighted_by_their_number():
    def sums(state, _, key):
        def move(places, key):
            places += jax.random.normal(key, (8,))
            return places, (places, places > 1)

        _, (returns, has_ended) = jax.lax.scan(move, jnp.zeros(8), jax.random.split(key, 5))
        return {"return": (returns * has_ended).sum(), "episodes": has_ended.sum()}

    def mean(state, _, key):
        found = sums(state, _, key)
        return {"return": found["return"] / found["episodes"]}

    whole = jh.evaluate(sums, None, None, steps=3, reduce="sum", mesh=one_device())
    scores = jh.evaluate(mean, None, None, steps=3, mesh=one_device())
    assert scores["return"] == pytest.approx(whole["return"] / whole["episodes"])


def test_mistakes_in_rollouts_show_before_training():
    with pytest.raises(ValueError, match=r"`batches` is None.*steps=1"):
        total(draw, steps=None)
    hooks = [jh.EvalHook(lambda state, _, key: len(key), None, 1, every_steps=1000)]
    with pytest.raises(TypeError, match="unsized"):
        jh.train(step, 0, None, steps=1, hooks=hooks, mesh=one_device())
