import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from tests.steps.linear import assert_close, descend, errors, loss_and_grads, loss_fn, problem

SGD = optax.sgd(0.1)


def one_step(loss_fn, params, batch, optimizer=SGD, frozen=(), keywords=None, **options):
    step = jax.jit(jh.make_step(loss_fn, optimizer, **options))
    return step(jh.make_state(params, optimizer, frozen=frozen), batch, **keywords or {})


def test_a_step_descends_the_gradient_and_reports_its_metrics():
    def with_metrics(params, batch):
        loss = loss_fn(params, batch)
        return loss, {"loss": loss, "error": {"max": errors(params, batch).max()}}

    params, batch = problem()
    state, metrics = one_step(with_metrics, params, batch, grad_norm=True)
    loss, grads = loss_and_grads(params, batch)
    assert_close(state.params, descend(params, grads, 0.1))
    norm = np.linalg.norm([*grads["w"], grads["b"]])
    assert_close(
        metrics, {"loss": loss, "error/max": errors(params, batch).max(), "grad_norm": norm}
    )


def test_the_gradient_norm_is_taken_before_clipping():
    params, batch = problem()
    clipped = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0))
    state, metrics = one_step(loss_fn, params, batch, clipped, grad_norm=True)
    assert metrics["grad_norm"] > 1
    assert_close(optax.tree.norm(optax.tree.sub(state.params, params)), 0.01)


def test_python_floats_and_bare_arrays_are_trained_and_integers_are_not():
    class Line(NamedTuple):
        slope: float
        power: int

    state, _ = one_step(lambda p, _: p.slope**p.power, Line(3.0, 2), None)
    assert_close(state.params, Line(2.4, 2))
    state, _ = one_step(lambda p, _: p @ p, jnp.ones(2), None)
    assert_close(state.params, np.full(2, 0.8))


def test_complex_parameters_descend():
    state, _ = one_step(lambda z, _: jnp.abs(z) ** 2, jnp.array(1 + 2j), None)
    assert_close(state.params, 0.8 + 1.6j)


@pytest.mark.parametrize("frozen", ["^w$", ["w"], lambda name: name != "b"])
def test_frozen_parameters_get_no_gradient_optimizer_state_or_decay(frozen):
    @jax.custom_jvp
    def no_derivative(x):
        return x

    no_derivative.defjvp(lambda *_: pytest.fail("differentiated a frozen parameter"))
    params, batch = problem()
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))
    state, _ = one_step(
        lambda p, batch: loss_fn(p | {"w": no_derivative(p["w"])}, batch),
        *(params, batch, optimizer, frozen),
    )
    np.testing.assert_array_equal(state.params["w"], params["w"])
    assert_close(state.params["b"], 0.5 - 0.1 * (loss_and_grads(params, batch)[1]["b"] + 0.25))
    assert [leaf.shape for leaf in jax.tree.leaves(state.opt_state)] == [()]


def test_bfloat16_compute_keeps_float32_weights_and_small_updates():
    def in_bfloat16(params, batch):
        assert params["w"].dtype == batch["x"].dtype == jnp.bfloat16
        return loss_fn(params, batch)

    params, batch = problem()
    batch["id"] = np.arange(16)
    state, metrics = one_step(
        in_bfloat16, params, batch, optax.sgd(1e-4), frozen="b", compute_dtype=jnp.bfloat16
    )
    assert {x.dtype.name for x in jax.tree.leaves((state, metrics))} == {"float32"}
    moved = (params["w"] - state.params["w"]) / 1e-4
    assert_close(moved, loss_and_grads(params, batch)[1]["w"], 0.05)


def test_keywords_reach_the_loss_function_and_an_unwanted_key_does_not():
    key = jax.random.key(3)

    def noisy(params, batch, *, key, scale):
        return params * scale * jax.random.normal(key)

    _, metrics = one_step(noisy, 1.0, None, keywords={"key": key, "scale": 2.0})
    assert_close(metrics["loss"], 2 * jax.random.normal(key))
    _, metrics = one_step(lambda params, batch: params, 1.0, None, keywords={"key": key})
    assert metrics["loss"] == 1


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_line_search_gets_the_value_the_gradient_and_the_function(micro_batches):
    params, batch = problem()
    optimizer = optax.lbfgs()
    step = jax.jit(jh.make_step(loss_fn, optimizer, micro_batches=micro_batches))
    state = jh.make_state(params, optimizer)
    for _ in range(25):
        state, _ = step(state, batch)
    best = np.linalg.lstsq(np.c_[batch["x"], np.ones(16)], batch["y"])[0]
    assert_close(state.params, {"w": best[:8], "b": best[8]}, 2e-3)


def test_wrapped_optimizers_get_the_value():
    params, batch = problem()
    state, _ = one_step(loss_fn, params, batch, optax.MultiSteps(optax.polyak_sgd(), 1))
    loss, grads = loss_and_grads(params, batch)
    rate = loss / (grads["w"] @ grads["w"] + grads["b"] ** 2)
    assert_close(state.params, descend(params, grads, rate))


def test_a_built_step_costs_what_the_same_step_by_hand_does():
    params, batch = problem()
    optimizer = optax.adamw(0.1)

    def by_hand(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), {"loss": loss}

    def cost(step, state):
        program = jax.jit(step, donate_argnums=0).lower(state, batch).compile()
        return program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes

    built = cost(jh.make_step(loss_fn, optimizer), jh.make_state(params, optimizer))
    assert built == cost(by_hand, (params, optimizer.init(params)))


def returning(*extras):
    return lambda params, batch: (loss_fn(params, batch), *extras)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (3, {}, "loss_fn must be a function, but is 3"),
        (errors, {}, "must be a scalar, but is float32[16]. Take its mean"),
        (lambda p, b: {"loss": 1.0}, {}, "(loss, metrics, updates), but returns (dict)"),
        (lambda p, b: None, {}, "but returns (NoneType)"),
        (lambda p, b, key: 1.0, {}, "takes a key, but the step got none. Pass seed=0"),
        (returning(1.0), {}, "The metrics must be a dict"),
        (returning({"loss": 1.0}), {}, "a metric named 'loss' that is not its loss"),
        (returning({"grad_norm": 1.0}), {"grad_norm": True}, "named 'grad_norm'"),
        (returning({}, {"b": 1.0}), {}, "an update of 'b', which is a parameter"),
        (returning({}, {"c": 1.0}), {}, "an update of 'c', which the state does not hold"),
        (returning({"n": 1}), {"weight": "tokens"}, "'tokens', but the metrics are: 'n'"),
        (returning({"n": np.ones(2)}), {"weight": "n"}, "must be a scalar, but is float32[2]"),
        (loss_fn, {"weight": len}, "weight must be the name of a metric"),
        (loss_fn, {"micro_batches": 0}, "micro_batches must be a whole number of at least 1"),
        (loss_fn, {"micro_batches": 3}, "batch['x'] is float32[16,8], whose rows 3 micro-batches"),
        (loss_fn, {"compute_dtype": "float16"}, "underflow without loss scaling"),
        (loss_fn, {"compute_dtype": "bf16"}, "float32 or float64, but is 'bf16'"),
        (loss_fn, {"optimizer": optax.adam}, "such as optax.adam(1e-3), but is adam"),
        (loss_fn, {"frozen": "bias"}, "'bias' matches no parameter. Their names are: b, w."),
        (loss_fn, {"frozen": "."}, "matches every parameter"),
        (loss_fn, {"frozen": "*"}, "'*' is not a regular expression"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        one_step(fn, *problem(), **options)


def test_a_state_that_does_not_fit_is_named():
    params, batch = problem()
    step = jh.make_step(loss_fn, SGD)
    with pytest.raises(TypeError, match=r"the state is a dict\. Make it with jh.make_state"):
        step(params, batch)
    with pytest.raises(ValueError, match="Give make_state and make_step the same optimizer"):
        step(jh.make_state(params, optax.adam(0.1)), batch)
    with pytest.raises(ValueError, match="nothing to train in this dict"):
        jh.make_state({"n": 3}, SGD)
    with pytest.raises(ValueError, match="Two leaves are named 'a/b'"):
        jh.make_state({"a/b": 1.0, "a": {"b": 2.0}}, SGD)


def test_lookahead_moves_its_slow_parameters_at_each_synchronisation():
    optimizer = optax.lookahead(optax.sgd(0.25), sync_period=2, slow_step_size=0.5)
    step = jax.jit(jh.make_step(lambda params, batch: params.fast**2, optimizer))
    state = jh.make_state(optax.LookaheadParams.init_synced(np.float32(8)), optimizer)
    state, _ = step(state, None)
    assert tuple(state.params) == (4, 8)
    state, _ = step(state, None)
    assert tuple(state.params) == (5, 5)
