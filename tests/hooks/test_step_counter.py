import jax
import numpy as np
import pytest
from jax.experimental import pallas

import jaxhooks as jh
from jaxhooks.devices import chips
from tests import probe
from tests.hooks.tracking import Curves

WIDTH = 64
FLOPS_A_ROW = 2 * WIDTH * WIDTH


def multiply(w, batch):
    return w + 1, {"loss": (batch @ w).max()}


def rates(hook, *others, secs_per_step=0.5, **settings):
    curves, clock = Curves(), probe.Ticker(secs_per_step)
    hooks = [clock, hook, *others]
    probe.train(hooks=hooks, default_hooks=False, writers=[curves], clock=clock, **settings)
    return curves


def multiplying(*rows, step_fn=multiply):
    data = [np.ones((count, WIDTH), np.float32) for count in rows]
    return {"step_fn": step_fn, "state": np.zeros((WIDTH, WIDTH), np.float32), "data": data}


def test_the_default_reports_steps_and_examples_and_no_utilisation_on_an_unknown_chip():
    curves, clock = Curves(), probe.Ticker(0.5)
    probe.train(steps=250, steps_per_run=50, hooks=[clock], clock=clock, writers=[curves])
    assert curves["global_step/sec"] == {150: 2, 250: 2}
    assert curves["examples/sec"] == {150: 2 * probe.ROWS, 250: 2 * probe.ROWS}
    assert not curves["utilisation"] and not curves["memory/bytes_in_use"]


def test_memory_is_a_curve_of_the_fullest_device_where_devices_report_it(monkeypatch, mesh_of):
    def stats(device):
        return {"bytes_in_use": 100 + (device.id == 1), "peak_bytes_in_use": 300, "num_allocs": 7}

    monkeypatch.setattr(jax.Device, "memory_stats", stats)
    curves = rates(jh.StepCounterHook(every_steps=2), steps=5, steps_per_run=1, mesh=mesh_of(2))
    assert curves["memory/bytes_in_use"] == {3: 101, 5: 101}
    assert curves["memory/peak_bytes_in_use"] == {3: 300, 5: 300}


@pytest.mark.parametrize("steps_per_run", [1, 2])
def test_utilisation_is_the_compilers_count_for_one_step_over_the_peak_of_all_devices(
    mesh, steps_per_run, monkeypatch
):
    monkeypatch.setattr(chips, "peak_flops", lambda device: 1e6)
    job = multiplying(*[512] * 4)
    curves = rates(jh.StepCounterHook(every_steps=2), steps_per_run=steps_per_run, mesh=mesh, **job)
    expected = 512 * FLOPS_A_ROW / 0.5 / (1e6 * mesh.size)
    assert list(curves["utilisation"].values()) == [pytest.approx(expected, rel=0.05)]


def test_each_step_counts_with_the_rows_and_flops_of_its_own_batch():
    hook = jh.StepCounterHook(at_end=True, peak_flops=1e6)
    curves = rates(hook, steps_per_run=2, **multiplying(512, 512, 512, 256))
    assert curves["examples/sec"] == {4: 768}
    assert curves["utilisation"] == {4: pytest.approx(768 * FLOPS_A_ROW / 1e6, rel=0.05)}


def ten_times(layer, x):
    return jax.lax.scan(lambda x, _: (layer(x), None), x, length=10)[0]


def layers(w, x):
    return ten_times(lambda x: x @ w, x)


def micro_batches_of_layers(w, x):
    return jax.lax.map(lambda part: layers(w, part), x.reshape(2, -1, WIDTH))


def recomputed_gradient(w, x):
    layer = jax.checkpoint(lambda x, w: jax.numpy.tanh(x @ w))
    return jax.grad(lambda w: ten_times(lambda x: layer(x, w), x).sum())(w)


def sharded_layers(w, x):
    return jax.shard_map(layers, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))(w, x)


def branching_layers(w, x):
    return ten_times(lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w @ w), x)


def convolutions(w, x):
    kernel = jax.numpy.stack([w, w, w], axis=-1)
    return ten_times(lambda x: jax.lax.conv(x, kernel, [1], "SAME"), x.reshape(2, WIDTH, -1))


def layers_and_a_search(w, x):
    return jax.lax.while_loop(lambda top: top > 1, lambda top: top / 2, layers(w, x).max())


@pytest.mark.parametrize(
    ("model", "products"),
    [
        (layers, 10),
        (micro_batches_of_layers, 10),
        (recomputed_gradient, 40),
        (sharded_layers, 10),
        (branching_layers, 20),
        (convolutions, 30),
        (layers_and_a_search, 10),
    ],
)
def test_every_turn_of_a_scan_counts(model, products, mesh_of):
    job = multiplying(64, 64, step_fn=lambda w, x: (w + 1, {"loss": model(w, x).max()}))
    hook = jh.StepCounterHook(every_steps=1, peak_flops=1e6)
    curves = rates(hook, steps_per_run=1, mesh=mesh_of(2), **job)
    assert curves["utilisation"] == {2: pytest.approx(products * 64 * FLOPS_A_ROW / 1e6)}


def one_product(w, x):
    return x @ w


def experts(w, x):
    def mixture(experts):
        return jax.lax.ragged_dot(x, experts, np.array([40, 24], np.int32)).var()

    return jax.grad(mixture)(jax.numpy.stack([w, w]))


def kernel(w, x):
    def tile(x, w, out):
        out[...] = x[...] @ w[...]

    rows = pallas.BlockSpec((16, WIDTH), lambda i: (i, 0))
    specs = {"in_specs": [rows, pallas.BlockSpec()], "out_specs": rows}
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(tile, out, grid=4, interpret=True, **specs)(x, w)


@pytest.mark.parametrize("count", [None, {"flops": -1.0}], ids=["a plug-in", "cuBLAS"])
@pytest.mark.parametrize(("model", "products"), [(one_product, 1), (experts, 2), (kernel, 1)])
def test_products_count_where_the_compiler_leaves_them_out(model, products, count, monkeypatch):
    for stage in (jax.stages.Lowered, jax.stages.Compiled):
        monkeypatch.setattr(stage, "cost_analysis", lambda self: count)
    job = multiplying(64, 64, step_fn=lambda w, x: (w + 1, {"loss": model(w, x).max()}))
    curves = rates(jh.StepCounterHook(every_steps=1, peak_flops=1e6), steps_per_run=1, **job)
    assert curves["utilisation"] == {2: pytest.approx(products * 64 * FLOPS_A_ROW / 0.5e6)}


def looping(w, batch):
    return w + 1, {"loss": jax.lax.while_loop(lambda x: x.max() < 0, lambda x: x @ w, batch).max()}


def test_a_loop_of_unknown_length_gets_no_false_utilisation_and_says_why_once(caplog):
    hook = jh.StepCounterHook(every_steps=1, peak_flops=1e6)
    curves = rates(hook, steps_per_run=1, **multiplying(8, 8, 8, step_fn=looping))
    assert list(curves["global_step/sec"]) == [2, 3] and not curves["utilisation"]
    (line,) = caplog.messages
    assert "while_loop, whose length is not known" in line and "flops_per_step" in line


def test_batches_that_differ_in_work_but_not_in_rows_get_no_false_utilisation(caplog):
    job = multiplying() | {"data": [np.ones((8, n, WIDTH), np.float32) for n in (4, 4, 32)]}
    curves = rates(jh.StepCounterHook(at_end=True, peak_flops=1e6), steps_per_run=1, **job)
    assert curves["global_step/sec"] and not curves["utilisation"]
    assert "same number of rows" in caplog.text


def test_a_count_that_the_user_gives_is_for_all_devices(mesh_of):
    hook = jh.StepCounterHook(every_steps=1, flops_per_step=4e5, peak_flops=1e6)
    curves = rates(hook, steps_per_run=1, mesh=mesh_of(2), **multiplying(8, 8, step_fn=looping))
    assert curves["utilisation"] == {2: 0.4}


@pytest.mark.parametrize(("steps", "reported"), [(12, [6, 10, 12]), (10, [6, 10])])
def test_at_end_reports_what_is_left_and_repeats_nothing(steps, reported):
    curves = rates(jh.StepCounterHook(every_steps=4, at_end=True), steps=steps, steps_per_run=2)
    assert curves["global_step/sec"] == dict.fromkeys(reported, 2)


def test_a_clock_that_stands_still_gives_no_rate():
    hook = jh.StepCounterHook(every_steps=1, at_end=True)
    assert not rates(hook, secs_per_step=0, steps=3, steps_per_run=1).points


def test_where_the_host_is_the_limit_a_pause_bends_no_rate():
    clock, curves = probe.Clock(), Curves()

    def dispatch_slowly(step):
        clock.time = float(step)

    hooks = [
        jh.FeedFnHook(dispatch_slowly),
        jh.CallbackHook(lambda ctx: None, every_steps=30),
        jh.StepCounterHook(every_steps=10),
    ]
    probe.train(steps=60, steps_per_run=10, hooks=hooks, clock=clock, writers=[curves])
    assert curves["global_step/sec"] == dict.fromkeys([20, 30, 40, 50, 60], 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"first_step": 5}, ValueError, "cannot take first_step=5"),
        ({"flops_per_step": 0}, ValueError, "flops_per_step must be a positive number.*is 0"),
        ({"peak_flops": float("nan")}, ValueError, "peak_flops must be a positive number"),
        ({"peak_flops": "2e14"}, TypeError, "but is '2e14'"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jh.StepCounterHook(every_steps=10, **arguments)
