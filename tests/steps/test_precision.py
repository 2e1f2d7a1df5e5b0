import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jaxhooks as jh
from jaxhooks.steps.train_state import named_leaves
from tests.steps.nets import NnxNet, X

SGD = optax.sgd(0.5)
PARAMS = {"w": np.ones(2, "f4"), "b": np.ones(2, "f4"), "norm": {"y": np.ones(2, "f4")}}
BATCH = {"x": np.ones(8, "f4"), "y": np.ones(8, "f4"), "id": np.arange(8)}


def in_float32(params, batch, **options):
    """The leaves that the loss function gets in float32, though all enter a product."""
    found = set()

    def loss(params, batch):
        leaves = named_leaves({"params": params, "batch": batch})
        found.update(name for name, x in leaves.items() if x.dtype == jnp.float32)
        floats = [x for x in leaves.values() if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum((x.reshape(-1, 1) @ x.reshape(1, -1)).mean() for x in floats)

    step = jh.make_step(loss, SGD, **{"compute_dtype": jnp.bfloat16} | options)
    jax.eval_shape(step, jh.make_state(params, SGD), batch)
    return sorted(found)


def gradients(loss, params, batch, **options):
    """Those of a step in bfloat16, and its metrics."""
    optimizer = optax.trace(0.0)
    step = jax.jit(jh.make_step(loss, optimizer, compute_dtype=jnp.bfloat16, **options))
    state, metrics = step(jh.make_state(params, optimizer), batch)
    return state.opt_state.trace, metrics


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.jit, jax.checkpoint])
def test_what_reaches_no_product_is_not_rounded(micro_batches, wrap):
    def loss(params, batch):
        errors = batch["x"] @ params["w"] + params["b"] - batch["year"].astype(batch["x"].dtype)
        return errors**2 @ batch["weight"] / batch["weight"].sum(), {"n": batch["weight"].max()}

    params = {"w": np.zeros(2, "f4"), "b": np.float32(2001)}
    batch = {
        "x": np.ones((8, 2), "f4"),
        "year": np.full(8, 2003, "f4"),
        "weight": np.full(8, 257.0),
    }
    grads, metrics = gradients(wrap(loss), params, batch, micro_batches=micro_batches)
    np.testing.assert_allclose([grads["b"], metrics["loss"], metrics["n"]], [-4, 4, 257], 1e-6)


def test_data_that_is_both_input_and_target_keeps_its_values_until_the_product():
    def loss(params, series):
        inputs = series[:, :-1] - series[:, :1]
        predicted = inputs @ params["w"] + series[:, 0].astype("f4")
        return ((predicted - series[:, -1]) ** 2).mean()

    series, params = np.arange(2000, 2032, dtype="f4").reshape(8, 4), {"w": np.ones(3, "f4") / 2}
    grads, metrics = gradients(loss, params, series)
    assert metrics["loss"] == 2.25
    np.testing.assert_array_equal(grads["w"], jax.grad(loss)(params, series)["w"])


def test_a_mask_is_counted_exactly_in_the_dtype_of_the_logits():
    def loss(w, batch):
        logits = batch["x"] @ w
        return logits.mean(), {"n": batch["mask"].astype(logits.dtype).sum().astype("i4")}

    batch = {"x": np.ones((257, 2), "f4"), "mask": np.ones(257, bool)}
    assert gradients(loss, np.ones(2, "f4"), batch)[1]["n"] == 257


def language_model(params, tokens):
    hidden = jnp.take(params["table"], tokens[:-1], axis=0)
    hidden = jnp.tanh(hidden @ params["w"] + params["b"])
    logits = (hidden @ params["table"].T).astype("f4")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def in_a_loop(params, tokens):
    def add(total, chunk):
        return total + language_model(params, chunk) / 1024, None

    return jax.lax.scan(add, 0.0, tokens.reshape(1024, -1))[0]


RANDOM = np.random.default_rng(0)
SHAPES = {"table": (32, 8), "w": (8, 8), "b": (8,)}
LANGUAGE = {name: RANDOM.normal(0, 0.5, shape).astype("f4") for name, shape in SHAPES.items()}
TOKENS = np.minimum(RANDOM.zipf(1.5, 65_536) - 1, 31).astype("i4")


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [language_model, jax.checkpoint(language_model), in_a_loop])
def test_gradients_that_are_sums_of_many_terms_are_near_those_of_float32(loss):
    grads, _ = gradients(loss, LANGUAGE, TOKENS)
    wanted = jax.jit(jax.grad(loss))(LANGUAGE, TOKENS)
    assert max(error(grads[name], wanted[name]) for name in wanted) < 0.01


@pytest.mark.slow
def test_products_run_in_bfloat16_and_take_the_memory_that_they_do_if_all_is_cast():
    def loss(params, batch):
        x = params["table"][batch["tokens"]]
        for _ in range(4):
            x += jax.nn.gelu(x @ params["w"] + params["b"]) * batch["mask"][:, None]
        errors = x @ params["w"] + params["last"] - batch["y"]
        return ((errors**2).mean(1) * batch["mask"]).mean()

    def all_cast(*arguments):
        narrow = jax.tree.map(lambda x: x if x.dtype == "i4" else x.astype("bfloat16"), arguments)
        return loss(*narrow)

    params = LANGUAGE | {"last": LANGUAGE["b"]}
    batch = {"tokens": TOKENS, "y": np.ones((65_536, 8), "f4"), "mask": np.ones(65_536, "f4")}
    ours, by_hand = (
        jax.jit(step).lower(jh.make_state(params, SGD), batch)
        for step in (jh.make_step(loss, SGD, compute_dtype="bfloat16"), jh.make_step(all_cast, SGD))
    )
    products = [line for line in ours.as_text().splitlines() if "dot_general" in line]
    assert len(products) == 15
    assert not any("f32" in line for line in products)
    scratch = [each.compile().memory_analysis().temp_size_in_bytes for each in (ours, by_hand)]
    # The errors have the precision of the targets. No layer's activations do.
    assert scratch[0] <= scratch[1] + batch["y"].nbytes // 2


@pytest.mark.parametrize("layer", [nn.Dense(1), nn.Conv(1, 1), nn.remat(nn.Dense)(1)])
def test_a_last_layer_of_flax_keeps_its_bias_and_multiplies_in_bfloat16(layer):
    def loss(variables, batch):
        return ((layer.apply(variables, batch["x"]) - batch["y"]) ** 2).mean()

    batch = {"x": np.zeros((8, 2, 2), "f4"), "y": np.full((8, 2, 1), 2003, "f4")}
    variables = layer.init(jax.random.key(0), batch["x"])
    variables["params"]["bias"] += 2001
    step = jax.jit(jh.make_step(loss, SGD, compute_dtype="bfloat16"))
    state = jh.make_state(variables, SGD)
    lines = step.lower(state, batch).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert products and not any("f32" in line for line in products)
    assert step(state, batch)[0].params["params"]["bias"] == 2003


def in_a_scan(values, y):
    return jax.lax.scan(lambda last, x: (x[0] + x[1] + 0 * last,) * 2, values[0], (values, y))[1]


def in_a_cond(values, y):
    return values + jax.lax.cond(y[0] > 0, lambda: y, lambda: values)


@pytest.mark.parametrize("meet", [in_a_scan, in_a_cond, jax.lax.add])
def test_a_target_may_meet_a_product_where_dtypes_must_agree(meet):
    def loss(w, batch):
        return meet(batch["x"] @ w, batch["y"]).mean()

    w, batch = np.ones(2, "f4"), {"x": np.ones((8, 2), "f4"), "y": np.full(8, 2001, "f4")}
    step = jax.jit(jh.make_step(loss, SGD, compute_dtype="bfloat16"))
    lines = step.lower(jh.make_state(w, SGD), batch).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and not any("f32" in line for line in products)
    assert step(jh.make_state(w, SGD), batch)[1]["loss"] == 2003


def test_a_function_that_takes_only_bfloat16_gets_it():
    def loss(w, batch):
        return jax.lax.sub((batch["x"] @ w).astype("bfloat16"), batch["y"]).mean()

    batch = {"x": np.ones((8, 2), "f4"), "y": np.full(8, 2003, "f4")}
    assert gradients(loss, np.full(2, 1000, "f4"), batch)[1]["loss"] == -3


@pytest.mark.gpu
def test_gradients_of_broadcast_parameters_are_near_those_of_float32():
    def loss(params, tokens):
        hidden = params["table"][tokens] + params["places"]
        hidden = jnp.tanh(hidden * params["scale"] @ params["w"] + params["b"])
        logits = (hidden @ params["table"].T).astype("f4")
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens + 1).mean()

    params = LANGUAGE | {"places": np.zeros((4, 8), "f4"), "scale": np.ones(8, "f4")}
    tokens = (TOKENS > 20).astype("i4").reshape(-1, 4)
    grads, _ = gradients(loss, params, tokens)
    wanted = jax.jit(jax.grad(loss))(params, tokens)
    # That of "w" is one product, which is as exact as XLA makes it.
    assert max(error(grads[name], wanted[name]) for name in wanted if name != "w") < 0.015


@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.jit])
def test_an_input_is_standardised_with_unrounded_numbers(wrap):
    def loss(w, years):
        return ((years - 2003.0) / 2 @ w).mean()

    grads, _ = gradients(wrap(loss), np.ones(2, "f4"), np.full((4, 2), 2005, "f4"))
    np.testing.assert_array_equal(grads, [1, 1])


def test_an_outer_product_does_not_round_a_time():
    def loss(w, times):
        return (jnp.sin(jnp.einsum("b,f->bf", times, np.ones(2, "f4"))) @ w).mean()

    grads, _ = gradients(loss, np.ones(2, "f4"), np.full(4, 2003, "f4"))
    np.testing.assert_allclose(grads, np.sin(2003), 0.01)


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        ((), []),
        ("y", ["batch/y", "params/norm/y"]),
        ("^y$", ["batch/y"]),
        ("b", ["params/b"]),
        (["^w$", "x"], ["batch/x", "params/w"]),
        ("batch/y", ["batch/y"]),
        ("^batch/", ["batch/x", "batch/y"]),
        ("params/.*y", ["params/norm/y"]),
        ("id", []),
        (lambda name: name.startswith("norm/"), ["params/norm/y"]),
    ],
)
def test_patterns_choose_among_the_batch_and_the_parameters(patterns, kept):
    assert in_float32(PARAMS, BATCH, keep_float32=patterns) == kept


def test_the_leaves_of_a_tuple_a_bare_array_and_a_model_have_names():
    assert in_float32(1.0, (X, X), keep_float32="batch/1") == ["batch/1"]
    assert in_float32(1.0, X, keep_float32="batch") == ["batch"]
    kept = in_float32(NnxNet(nnx.Rngs(0)), X, keep_float32="norm/scale")
    assert [name.split("/")[2] for name in kept] == ["mean", "scale", "var"]


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_pattern_that_matches_nothing_is_refused(dtype):
    with pytest.raises(ValueError, match=r"'target' matches no leaf .*: id, x, y, b, norm/y, w\."):
        in_float32(PARAMS, BATCH, keep_float32=["x", "target"], compute_dtype=dtype)


@pytest.mark.parametrize(("patterns", "error"), [("(", ValueError), (True, TypeError)])
def test_what_is_no_pattern_is_refused_at_once(patterns, error):
    with pytest.raises(error, match="keep_float32"):
        jh.make_step(lambda w, x: w, SGD, keep_float32=patterns)


def test_a_loss_may_assert_that_it_gets_bfloat16():
    def loss(w, batch):
        assert batch["x"].dtype == batch["y"].dtype == jnp.bfloat16
        return (2 * batch["x"] @ w - batch["y"]).mean()

    optimizer = optax.sgd(1.0)
    step = jax.jit(jh.make_step(loss, optimizer, compute_dtype=jnp.bfloat16))
    batch = {"x": np.ones((4, 3), "f4"), "y": np.ones(4, "f4")}
    state, _ = step(jh.make_state(np.ones(3, "f4"), optimizer), batch)
    np.testing.assert_array_equal(state.params, -1)
