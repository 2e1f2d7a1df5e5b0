import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxhooks as jh
from tests import probe
from tests.steps.linear import assert_close

ADAM = optax.adam(0.05)
BATCHES = [np.random.default_rng(n).integers(0, 16, 8).astype(np.int32) for n in range(6)]


class Tied(nnx.Module):
    """Its output layer, which comes first by name, has the embedding's table."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(16, 16, rngs=rngs)
        self.dense = nnx.Linear(16, 16, rngs=rngs)
        self.dense.kernel = self.embed.embedding
        self.adapter = nnx.LoRA(16, 2, 16, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        return self.dense(x + self.adapter(x))


def loss_fn(model, ids):
    return optax.softmax_cross_entropy_with_integer_labels(model(ids), (ids + 1) % 16).mean()


def own_state():
    return (model := Tied()), nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def own_step(state, ids):
    model, optimizer = state
    loss, grads = nnx.value_and_grad(loss_fn)(model, ids)
    optimizer.update(model, grads)
    return state, {"loss": loss}


@pytest.fixture(scope="module")
def by_flax():
    """The table after Flax's own loop."""
    state, step = own_state(), nnx.jit(lambda state, ids: own_step(state, ids)[1])
    for ids in BATCHES:
        step(state, ids)
    return state[0].embed.embedding[...]


def table_of(model):
    assert model.dense.kernel is model.embed.embedding
    return model.embed.embedding[...]


@pytest.mark.slow
@pytest.mark.parametrize("state", [own_state, own_state()], ids=["built", "given"])
def test_a_step_of_the_users_trains_them_as_flax_does(state, mesh, by_flax):
    result = jh.train(own_step, state, BATCHES, mesh=mesh)
    assert_close(table_of(result.state[0]), by_flax, 1e-4)


def test_make_step_does_too_and_they_stay_tied_through_a_resume(by_flax, tmp_path):
    step = jh.make_step(loss_fn, ADAM)

    def train(**settings):
        return jh.train(step, jh.make_state(Tied(), ADAM, ema=0.9), BATCHES, **settings).state

    train(steps=3, workdir=tmp_path)
    resumed = train(workdir=tmp_path)
    probe.assert_same_bits(resumed, train())
    assert_close(table_of(resumed.model), by_flax, 1e-4)
    assert not np.array_equal(table_of(resumed.ema), table_of(resumed.model))
    like = {"params": Tied(seed=1)}
    assert_close(table_of(jh.restore(tmp_path, like)["params"]), by_flax, 1e-4)
    saved = jh.restore(tmp_path)["params"]
    assert saved["embed"]["embedding"] is None and saved["dense"]["kernel"]["value"].shape == (
        16,
        16,
    )


def test_make_steps_step_keeps_them_equal_under_a_bare_jit(by_flax):
    state, step = jh.make_state(Tied(), ADAM), jax.jit(jh.make_step(loss_fn, ADAM))
    for ids in BATCHES[:3]:
        state, _ = step(state, ids)
    model = jh.train(jh.make_step(loss_fn, ADAM), state, BATCHES[3:]).state.model
    assert_close([model.dense.kernel[...], model.embed.embedding[...]], [by_flax] * 2, 1e-4)


@pytest.mark.slow
def test_they_are_sharded_evaluated_and_predicted_with_as_one(mesh_of):
    def eval_fn(state, ids):
        table_of(state.model)
        return {"loss": loss_fn(state.model, ids)}

    result = jh.train(
        jh.make_step(loss_fn, ADAM),
        lambda: jh.make_state(Tied(), ADAM),
        BATCHES,
        mesh=mesh_of(8),
        sharding=[("dense/kernel", P("data"))],
        hooks=[jh.EvalHook(eval_fn, BATCHES[:1], at_end=True)],
    )
    model = result.state.model
    assert table_of(model).sharding.spec == P("data")
    assert result.metrics["eval/loss"] == pytest.approx(float(loss_fn(model, BATCHES[0])), rel=1e-5)
    assert_close(np.stack([*jh.predict(Tied.__call__, model, BATCHES[:1])]), model(BATCHES[0]))


def test_a_step_that_unties_them_is_refused():
    def step(model, ids):
        loss, grads = jax.value_and_grad(loss_fn)(model, ids)
        return jax.tree.map(jnp.subtract, model, grads), {"loss": loss}

    named = r"state.dense.kernel and state.embed.embedding are no longer one.*nnx.Optimizer"
    with pytest.raises(TypeError, match=named):
        jh.train(step, Tied(), BATCHES)


@pytest.mark.slow
def test_a_nan_is_traced_in_a_tied_model():
    def spoiled(model, ids):
        return loss_fn(model, ids) + jnp.log(model.embed(ids)[0, 0] ** 2 * ids.min() - 0.0)

    batches = [BATCHES[0].clip(1), BATCHES[0] * 0]
    with pytest.raises(jh.NanLossDuringTrainingError, match=r"jnp\.log") as caught:
        jh.train(jh.make_step(spoiled, ADAM), jh.make_state(Tied(), ADAM), batches)
    assert caught.value.step == 2


def changed_by(frozen):
    before = Tied()
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    state = jh.make_state(before, optimizer, frozen=frozen)
    for ids in BATCHES[:2]:
        state, _ = jh.make_step(loss_fn, optimizer)(state, ids)
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(state.model), strict=True)
    return {path[1].name for (path, old), new in pairs if not np.array_equal(old, new)}


@pytest.mark.parametrize(
    ("frozen", "trained"),
    [
        (nnx.Not(nnx.LoRAParam), {"lora_a", "lora_b"}),
        (nnx.LoRAParam, {"bias", "kernel", "embedding"}),
        (nnx.PathContains("embed"), {"bias", "lora_a", "lora_b"}),
        ("embedding", {"bias", "lora_a", "lora_b"}),
        ([nnx.LoRAParam, "bias"], {"kernel", "embedding"}),
        (lambda path, variable: variable.ndim == 2, {"bias"}),
        (lambda name: "lora" not in name, {"lora_a", "lora_b"}),
    ],
)
def test_frozen_takes_nnx_filters_and_either_name_of_a_tied_weight(frozen, trained):
    assert changed_by(frozen) == trained


def test_a_filter_that_cannot_match_is_refused():
    with pytest.raises(ValueError, match=r"frozen=.*BatchStat.* matches no parameter"):
        jh.make_state(Tied(), ADAM, frozen=nnx.BatchStat)
    with pytest.raises(ValueError, match="is an NNX filter, but the parameters hold no NNX"):
        jh.make_state({"w": jnp.ones(2)}, ADAM, frozen=nnx.LoRAParam)


def test_their_average_is_evaluated_restored_and_exported_as_one(tmp_path):
    def init():
        return jh.make_state(Tied(), ADAM, ema=0.9)

    ids = BATCHES[0]
    hook = jh.EvalHook(lambda state, ids: {"loss": loss_fn(state.ema, ids)}, [ids], every_epochs=1)
    result = jh.train(jh.make_step(loss_fn, ADAM), init, BATCHES, workdir=tmp_path, hooks=[hook])
    average = result.state.ema
    np.testing.assert_allclose(result.history["eval/loss"].values, [loss_fn(average, ids)], 1e-5)
    for like in (init, init(), nnx.eval_shape(init)):
        np.testing.assert_array_equal(table_of(jh.restore(tmp_path, like).ema), table_of(average))
    folder = jh.export(lambda state, ids: state.ema(ids), result.state, ids, tmp_path / "export")
    np.testing.assert_allclose(jh.load_export(folder)(ids), average(ids), atol=1e-5)
