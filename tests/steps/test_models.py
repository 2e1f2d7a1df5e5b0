import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from jax.sharding import AxisType, PartitionSpec

import jaxhooks as jh
from jaxhooks.trees import describe, slash_name
from tests.steps.linear import assert_close
from tests.steps.nets import NnxNet, X

DECAYED = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=False, momentum=0.5)(x))


def linen_loss(variables, x):
    y, updates = LinenNet().apply(variables, x, mutable=["batch_stats"])
    return jnp.mean((y - 1) ** 2), {}, updates


@pytest.fixture(scope="module")
def variables():
    return jax.jit(LinenNet().init)(jax.random.key(0), X)


def nnx_loss(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def test_linen_trains_its_params_and_keeps_its_batch_statistics(variables):
    state, _ = jax.jit(jh.make_step(linen_loss, DECAYED))(jh.make_state(variables, DECAYED), X)
    params = variables["params"]
    grads = jax.jit(jax.grad(lambda p: linen_loss(variables | {"params": p}, X)[0]))(params)
    expected = jax.tree.map(lambda p, g: p - 0.1 * (g + 0.1 * p), params, grads)
    assert_close(state.params["params"], expected)
    stats = {"mean": X.mean(0) / 2, "var": (1 + X.var(0)) / 2}
    assert_close(state.params["batch_stats"], {"BatchNorm_0": stats})
    names = [slash_name(path) for path, _ in jax.tree.leaves_with_path(state)]
    assert [name for name in names if name.endswith(("kernel", "mean"))] == [
        "params/batch_stats/BatchNorm_0/mean",
        "params/params/Dense_0/kernel",
        "opt_state/1/0/trace/params/Dense_0/kernel",
    ]


def test_batch_statistics_pass_through_micro_batches_in_their_own_dtype(variables):
    step = jh.make_step(linen_loss, DECAYED, micro_batches=2, compute_dtype="bfloat16")
    state, _ = jax.jit(step)(jh.make_state(variables, DECAYED), X)
    mean = state.params["batch_stats"]["BatchNorm_0"]["mean"]
    assert mean.dtype == jnp.float32
    assert_close(mean, X[::2].mean(0) / 4 + X[1::2].mean(0) / 2, 0.01)


@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.jit, jax.checkpoint])
def test_statistics_that_are_computed_and_not_returned_are_refused_unless_frozen(variables, wrap):
    step = jh.make_step(wrap(lambda variables, x: linen_loss(variables, x)[0]), DECAYED)
    with pytest.raises(ValueError, match="new 'batch_stats/BatchNorm_0/mean' and does not return"):
        jax.eval_shape(step, jh.make_state(variables, DECAYED), X)
    jax.eval_shape(step, jh.make_state(variables, DECAYED, frozen="batch_stats"), X)


@pytest.mark.parametrize(
    "ending", [lambda old, new: (new,), lambda old, new: ({}, {"batch_stats": old["batch_stats"]})]
)
def test_statistics_as_metrics_or_the_old_ones_as_updates_are_refused(variables, ending):
    def loss_fn(variables, x):
        loss, _, updates = linen_loss(variables, x)
        return loss, *ending(variables, updates)

    with pytest.raises(ValueError, match="new 'batch_stats/BatchNorm_0/mean' and does not return"):
        jax.eval_shape(jh.make_step(loss_fn, DECAYED), jh.make_state(variables, DECAYED), X)


def test_a_layer_in_evaluation_mode_may_return_its_old_statistics():
    net = nn.BatchNorm(use_running_average=True)

    def loss_fn(variables, x):
        y, updates = net.apply(variables, x, mutable="batch_stats")
        return y.mean(), updates, updates

    state = jh.make_state(net.init(jax.random.key(0), X), DECAYED)
    jax.eval_shape(jh.make_step(loss_fn, DECAYED), state, X)


def test_a_collection_that_is_only_read_is_noted():
    net = nn.BatchNorm(use_running_average=True)

    def loss_fn(variables, x):
        return net.apply(variables, x, mutable="batch_stats")[0].mean()

    state = jh.make_state(net.init(jax.random.key(0), X), DECAYED)
    with pytest.warns(UserWarning, match="'batch_stats/mean' never changes"):
        jax.eval_shape(jh.make_step(loss_fn, DECAYED), state, X)


def clip(layer):
    layer.kernel[...] = jnp.clip(layer.kernel[...], -0.1, 0.1)


@pytest.mark.parametrize("write", [clip, nnx.jit(clip)])
@pytest.mark.parametrize("frozen", [(), "kernel"])
def test_a_write_to_a_parameter_is_refused(write, frozen):
    def loss_fn(layer, x):
        write(layer)
        return layer(x).mean()

    state = jh.make_state(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), DECAYED, frozen=frozen)
    with pytest.raises(ValueError, match=r"writes to the parameter 'kernel.*nnx.clone"):
        jax.eval_shape(jh.make_step(loss_fn, DECAYED), state, X)
    jax.eval_shape(jh.make_step(lambda m, x: loss_fn(nnx.clone(m), x), DECAYED), state, X)


def test_a_write_to_a_trained_ref_is_refused():
    def loss_fn(params, x):
        params["w"][...] *= 0.5
        return (params["w"][...] * x).mean()

    with pytest.raises(ValueError, match="writes to the parameter 'w'"):
        jh.make_step(loss_fn, DECAYED)(jh.make_state({"w": jax.new_ref(X[0])}, DECAYED), X)


@pytest.mark.slow
def test_transforms_and_wrappers_of_nnx_write_to_no_parameter():
    class Net(nnx.Module):
        def __init__(self, rngs):
            keys = jax.random.split(rngs(), 2)
            self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(keys)
            self.weight = nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
            self.spectral = nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs)

    @nnx.jit
    def loss_fn(net, x):
        block = nnx.remat(lambda x, layer: layer(x))
        x = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, net.stack)
        x = nnx.vmap(lambda layer: layer(x))(net.stack)[0]
        return net.spectral(net.weight(x)).mean()

    state = jh.make_state(Net(nnx.Rngs(0)), DECAYED)
    _, metrics = jax.jit(jh.make_step(loss_fn, DECAYED))(state, X)
    assert_close(metrics["loss"], loss_fn(Net(nnx.Rngs(0)), X))


def test_an_update_of_another_shape_is_named():
    step = jh.make_step(lambda v, x: (v["params"], {}, {"mean": x}), DECAYED)
    with pytest.raises(ValueError, match=r"changes 'mean' from float32\[4\] to float32\[8,4\]"):
        jax.eval_shape(step, jh.make_state({"params": 1.0, "mean": X[0]}, DECAYED), X)


def test_nnx_trains_as_with_its_own_optimizer():
    @nnx.jit
    def reference(model, optimizer):
        loss, grads = nnx.value_and_grad(nnx_loss)(model, X)
        optimizer.update(model, grads)
        return loss

    model = NnxNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, DECAYED, wrt=nnx.Param)
    state = jh.make_state(NnxNet(nnx.Rngs(0)), DECAYED)
    step = jax.jit(jh.make_step(nnx_loss, DECAYED))
    for _ in range(3):
        state, metrics = step(state, X)
        assert_close(metrics["loss"], reference(model, optimizer))
    numbers = nnx.Not(nnx.RngKey)
    assert_close(nnx.state(state.model, numbers), nnx.state(model, numbers))


def test_nnx_may_switch_modes_and_sow_and_draws_anew_for_each_micro_batch():
    def loss_fn(model, x):
        model.train()
        model.sow(nnx.Intermediate, "seen", x)
        return nnx_loss(model, x)

    state = jh.make_state(NnxNet(nnx.Rngs(0)), DECAYED, frozen="norm")
    state.model.eval()
    after, _ = jax.jit(jh.make_step(loss_fn, DECAYED, micro_batches=2))(state, X)
    assert jax.tree.structure(after) == jax.tree.structure(state)
    assert after.model.drop.rngs.count[...] == 2
    assert_close(after.model.norm.mean[...], X[::2].mean(0) / 4 + X[1::2].mean(0) / 2)
    np.testing.assert_array_equal(after.model.norm.scale[...], 1)


def test_equinox_trains_its_arrays_and_keeps_its_settings_and_state():
    class Net(eqx.Module):
        norm: eqx.nn.BatchNorm
        rest: eqx.nn.Sequential

        def __init__(self):
            self.norm = eqx.nn.BatchNorm(4, "rows", mode="batch")
            linear = eqx.nn.Linear(4, 2, key=jax.random.key(0))
            self.rest = eqx.nn.Sequential([eqx.nn.Dropout(0.5), linear, eqx.nn.Lambda(jnp.tanh)])

        def __call__(self, x, stats, key):
            x, stats = self.norm(x, stats)
            return self.rest(x, key=key), stats

    def loss_fn(variables, x, key):
        apply = jax.vmap(variables["params"], (0, None, None), (0, None), axis_name="rows")
        y, stats = apply(x, variables["stats"], key)
        return jnp.mean((y - 1) ** 2), {}, {"stats": stats}

    model, stats = eqx.nn.make_with_state(Net)()
    key = jax.random.key(1)
    state = jh.make_state({"params": model, "stats": stats}, DECAYED)
    state, _ = eqx.filter_jit(jh.make_step(loss_fn, DECAYED))(state, X, key=key)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def reference(model):
        return loss_fn({"params": model, "stats": stats}, X, key)[::2]

    grads, updates = reference(model)
    weight, grad = model.rest[1].weight, grads.rest[1].weight
    assert_close(state.params["params"].rest[1].weight, weight - 0.1 * (grad + 0.1 * weight))
    assert state.params["params"].rest[0].p == 0.5
    assert_close(state.params["stats"], updates["stats"])


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_optimizer_state_of_a_built_state_is_sharded_as_its_parameters(axis_type):
    def build():
        metadata = {"out_sharding": (None, "model")}
        model = nnx.Linear(4, 16, kernel_metadata=metadata, rngs=nnx.Rngs(0))
        return jh.make_state(model, optax.adam(0.1))

    with jax.set_mesh(jax.make_mesh((8,), ("model",), axis_types=(axis_type,))):
        state = jax.jit(build)()
    for kernel in state.model.kernel, state.opt_state[0].mu["kernel"]:
        assert kernel.get_value().sharding.spec == PartitionSpec(None, "model")
        assert kernel.out_sharding == (None, "model")


def test_linen_partitioning_boxes_are_kept():
    layer = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    state = jh.make_state(layer.init(jax.random.key(0), X), DECAYED)
    step = jh.make_step(lambda variables, x: layer.apply(variables, x).sum(), DECAYED)
    specs = nn.get_partition_spec(jax.eval_shape(step, state, X)[0])
    assert specs.params["params"]["kernel"] == PartitionSpec(None, "model")
    assert specs.opt_state[1][0].trace["params"]["kernel"] == PartitionSpec(None, "model")


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params)),
        optax.partition(
            {1: optax.adam(0.1), 2: optax.adafactor(0.1)}, lambda p: jax.tree.map(jnp.ndim, p)
        ),
        optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 5)),
        optax.apply_if_finite(optax.chain(optax.lion(0.1), optax.ema(0.9)), 3),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
        optax.contrib.schedule_free_adamw(0.1),
        optax.contrib.muon(0.1),
    ],
)
def test_optimizers_of_many_kinds_fit_models_with_frozen_parameters(optimizer):
    def equinox_loss(model, x):
        return model(x[0]).sum()

    for build, loss_fn in [
        (lambda: NnxNet(nnx.Rngs(0)), nnx_loss),
        (lambda: eqx.nn.Linear(4, 2, key=jax.random.key(0)), equinox_loss),
    ]:
        state = jax.eval_shape(lambda b=build: jh.make_state(b(), optimizer, frozen="bias"))
        after, _ = jax.eval_shape(jh.make_step(loss_fn, optimizer), state, X)
        assert all(
            jax.tree.leaves(jax.tree.map(lambda a, b: describe(a) == describe(b), after, state))
        )
