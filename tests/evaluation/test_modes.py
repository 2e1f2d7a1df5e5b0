"""Models are scored and served in evaluation mode."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhooks as jh

X = np.arange(32, dtype="f4").reshape(8, 4)
SCALED = X / np.sqrt(1 + 1e-5)  # by a batch norm that has seen no batch


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.drop(self.norm(x))


class NoPytree(Net, pytree=False):
    pass


class WithOwnEval(Net):
    def eval(self):
        super().eval()
        self.is_training = False

    def __call__(self, x):
        return super().__call__(x) * (not getattr(self, "is_training", True))


class WithOwnView(WithOwnEval):
    eval = Net.eval

    def set_view(self, deterministic=None):
        self.is_training = not deterministic


class WithOtherEval(Net):
    def eval(self, x):
        return self(x)


class Attending(eqx.Module):
    attention: eqx.nn.MultiheadAttention

    def inference(self, x):
        return self.attention(x, x, x)


def predicted(fn, state, **more):
    return np.array([*jh.predict(fn, state, [X], **more)])


def merged(halves, x):
    return nnx.merge(*halves)(x)


@pytest.mark.parametrize(
    ("make", "fn"),
    [
        (Net, lambda model, x: model(x)),
        (NoPytree, lambda model, x: model(x)),
        (WithOwnEval, lambda model, x: model(x)),
        (WithOwnView, lambda model, x: model(x)),
        (WithOtherEval, lambda model, x: model.eval(x)),
        (lambda: jh.make_state(Net(), optax.sgd(0.1), ema=0.9), lambda state, x: state.ema(x)),
        (lambda: nnx.split(Net()), merged),
        (lambda: nnx.split(Net(), graph=False), merged),
    ],
)
def test_an_nnx_model_is_in_evaluation_mode_wherever_it_lies(make, fn):
    state = make()
    before = repr(state)
    np.testing.assert_allclose(predicted(fn, state), SCALED, rtol=1e-6)
    assert repr(state) == before


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda rngs: nnx.Dropout(0.5, rngs=rngs), "drops out"),
        (lambda rngs: nnx.BatchNorm(4, rngs=rngs), "statistics from the batch"),
        (
            lambda rngs: nnx.MultiHeadAttention(
                1, 4, dropout_rate=0.5, deterministic=False, decode=False, rngs=rngs
            ),
            "drops out",
        ),
    ],
)
def test_a_graphdef_in_training_mode_that_is_closed_over_is_refused(make, fault, tmp_path):
    model = make(nnx.Rngs(0))
    graphdef, state = nnx.split(model)

    def forgetful(state, x):
        return nnx.merge(graphdef, state)(x)

    def careful(state, x):
        model = nnx.merge(graphdef, state)
        model.eval()
        return model(x)

    def sampling(state, x, graphdef):
        model = nnx.merge(graphdef, state)
        model.train()
        return model(x)

    with pytest.raises(ValueError, match=rf"{fault} at .*test_modes.py:\d+.*model.eval\(\)"):
        predicted(jax.jit(forgetful), state)
    with pytest.raises(ValueError, match=fault):
        jh.evaluate(lambda state, x: {"mean": forgetful(state, x).mean()}, state, [X])
    with pytest.raises(ValueError, match=fault):
        jh.export(forgetful, state, X, tmp_path)
    expected = careful(nnx.clone(state), X)
    np.testing.assert_allclose(predicted(careful, state), expected, rtol=1e-4)
    served = jh.load_export(jh.export(careful, state, X, tmp_path))
    np.testing.assert_allclose(served(X), expected, rtol=1e-4)
    assert not np.allclose(predicted(sampling, state, constants={"graphdef": graphdef}), expected)


def test_a_split_model_may_sample_and_normalise_its_layers():
    class Noisy(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(4, rngs=rngs)
            self.rngs = rngs

        def __call__(self, x):
            return self.norm(x) * jax.random.bernoulli(self.rngs(), 0.5, x.shape)

    model = Noisy(nnx.Rngs(0))
    graphdef, state = nnx.split(model)
    found = predicted(lambda state, x: nnx.merge(graphdef, state)(x), state)
    np.testing.assert_allclose(found, model(X), rtol=1e-4)


def test_an_equinox_model_is_in_inference_mode():
    model = Attending(eqx.nn.MultiheadAttention(1, 4, dropout_p=0.5, key=jax.random.key(0)))
    expected = eqx.nn.inference_mode(model.attention)(X, X, X)
    np.testing.assert_allclose(predicted(Attending.inference, model), expected, rtol=1e-4)
    assert not model.attention.dropout.inference


def test_the_function_may_go_back_to_training_mode():
    def sampled(models, x):
        models["nnx"].drop.train()
        dropout = eqx.nn.inference_mode(models["eqx"], False)
        return jnp.stack([models["nnx"](x), dropout(x, key=jax.random.key(0))], 1)

    results = predicted(sampled, {"nnx": Net(), "eqx": eqx.nn.Dropout(0.5)})
    for result in results.swapaxes(0, 1):
        assert set(np.round(result[1:] / X[1:], 3).flat) == {0, 2}


@pytest.mark.slow
def test_every_interface_uses_evaluation_mode_and_training_does_not(tmp_path):
    def fn(state, x, base):
        return state["model"].drop(x) + base(x)

    def eval_fn(state, x, base):
        return {"error": abs(fn(state, x, base) - X - SCALED).max()}

    def step(state, x, base):
        assert not state["model"].drop.deterministic and not base.drop.deterministic
        return state | {"count": state["count"] + 1}, {"loss": 0.0}

    def build():
        model = Net()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        return {"model": model, "optimizer": optimizer, "count": 0}

    given, right = {"constants": {"base": Net()}}, pytest.approx(0, abs=1e-4)
    for job in ({"workdir": tmp_path / "job"}, {"members": [{}, {}]}):
        hook = jh.EvalHook(eval_fn, [X], name="hook", every_steps=1)
        result = jh.train(step, build, [X, X], hooks=[hook], **given, **job)
        assert np.max(result.metrics["hook/error"]) == right
        assert not result.state["model"].drop.deterministic
    assert jh.evaluate(eval_fn, build(), [X], **given)["error"] == right
    scores = jh.evaluate_checkpoints(eval_fn, build, [X], tmp_path / "job", **given)
    assert scores[2]["error"] == right
    served = jh.load_export(jh.export(fn, build(), X, tmp_path / "model", **given))
    np.testing.assert_allclose(served(X), X + SCALED, rtol=1e-6)
