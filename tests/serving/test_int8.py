"""int8 exports of any function's products and convolutions."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings, strategies as st

import jaxhooks as jh

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def linen_model():
    layers = [linen.Conv(8, (3, 3)), linen.relu, linen.ConvTranspose(8, (2, 2), (2, 2))]
    net = linen.Sequential([*layers, lambda x: x.mean(1), linen.MultiHeadAttention(2)])
    return net.apply, net.init(KEY, x := normal(4, 6, 6, 3)), x, (2, 4)


def nnx_model():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.mix = nnx.Embed(40, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, ids):
            return self.embed.attend(self.dropout(nnx.gelu(self.mix(self.embed(ids)))))

    return lambda net, ids: net(ids), Tied(nnx.Rngs(0)), np.arange(24).reshape(4, 6), (0, 2)


def equinox_model():
    net = eqx.nn.MLP(16, 8, 32, 1, key=KEY)
    return lambda net, x: jax.vmap(net)(x), net, normal(32, 16), (0, 2)


def plain_model():
    @jax.checkpoint
    def layer(x, w):
        left, right = jnp.split(w.astype(x.dtype), 2, axis=1)
        return jnp.tanh(x @ left) + x @ right, None

    def fn(state, x):
        x, _ = jax.lax.scan(layer, x, state["layers"])
        turn = lambda c: (c[0] + 1, jnp.tanh(c[1] @ state["loop"].reshape(16, 16)))  # noqa: E731
        _, x = jax.lax.while_loop(lambda carry: carry[0] < 2, turn, (0, x))
        return jax.lax.cond(x.sum() < 1e9, lambda: x @ state["branch"][1].T, lambda: x)

    state = {"layers": normal(2, 16, 32), "loop": normal(16, 4, 4), "branch": normal(2, 16, 16)}
    state = {name: jnp.asarray(w / 4) for name, w in state.items()}
    state["layers"] = state["layers"].astype(jnp.bfloat16)
    return fn, state, normal(32, 16, seed=1), (0, 4)


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.heavy
@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model, plain_model])
def test_weights_are_rounded_and_with_calibration_products_are_int8(make, tmp_path, caplog):
    fn, state, x, (convolutions, products) = make()
    wanted = jh.load_export(jh.export(fn, state, x, tmp_path / "float"))(x)
    for name, calibration, limit in (("weights", None, 0.03), ("products", [x[:1], x], 0.08)):
        options = {"quantize": "int8", "calibration": calibration, "as_text": True}
        model = jh.load_export(jh.export(fn, state, x, tmp_path / name, **options))
        assert 0 < distance(model(x), wanted) < limit
        assert len(model(x[:3])) == 3
        text = (tmp_path / name / "program.mlir").read_text()
        found = [
            len(re.findall(f"{op}.*xi8>.*xi8>.*xi32>", text))
            for op in ("convolution", "dot_general")
        ]
        expected = np.array([convolutions, products]) * bool(calibration)
        assert found in (expected.tolist(), (3 * expected).tolist())  # once, or for each platform
    logged = float(re.search(r"result has moved by ([\d.]+)%", caplog.text)[1])
    assert logged == pytest.approx(100 * distance(model(x), wanted), rel=0.3)


@pytest.mark.heavy
@settings(max_examples=8)
@given(order=st.permutations(range(3)), rows=st.sampled_from([2, 4, 6, 8, 12]), flips=st.booleans())
def test_a_weight_may_be_rearranged_on_its_way(order, rows, flips, tmp_path_factory):
    """Its slices differ a hundredfold, so a scale along the wrong axis would show."""
    sizes = np.ix_(*(np.geomspace(1, 5, n, dtype=np.float32) for n in (2, 4, 6)))
    w, x = normal(2, 4, 6) * sizes[0] * sizes[1] * sizes[2], normal(9, rows)

    def fn(w, x):
        w = w.transpose(order).reshape(rows, -1)
        return x @ (w[::-1] if flips else w)

    folders = tmp_path_factory.mktemp("weights"), tmp_path_factory.mktemp("products")
    rounded = jh.load_export(jh.export(fn, w, x, folders[0], quantize="int8"))(x)
    in_int8 = jh.load_export(jh.export(fn, w, x, folders[1], quantize="int8", calibration=[x]))(x)
    assert distance(rounded, fn(w, x)) < 0.03
    assert distance(in_int8, rounded) < 0.02


def test_signatures_share_rounded_weights_and_have_their_own_calibration(tmp_path, caplog):
    state = {"w": normal(64, 32), "table": normal(5, 64), "b": normal(32)}
    functions = {
        "up": lambda s, ids: s["table"][ids] @ s["w"] + s["b"],
        "down": lambda s, y: (y @ s["w"].T).argmax(1),
    }
    ids, y = np.arange(5), 100 * normal(50, 32, seed=2)
    calibration = {"up": jh.epochs(ids, 2, epochs=1), "down": iter([y])}
    given = {"examples": {"down": y}, "quantize": "int8", "calibration": calibration}
    model = jh.load_export(jh.export(functions, state, ids, tmp_path, **given))
    assert distance(model(ids), functions["up"](state, ids)) < 0.03
    assert np.mean(model.signatures["down"](y) == functions["down"](state, y)) > 0.9
    names = json.loads((tmp_path / "export.json").read_text())["weights"]
    dtypes = dict(
        zip(names, (str(w.dtype) for w in np.load(tmp_path / "weights.npz").values()), strict=True)
    )
    assert dtypes == {"b": "float32", "table": "float32", "w": "int8", "w#scale": "float32"}
    assert re.search(
        r"fn\['down'\], on the calibration data [\d.]+% of result has changed", caplog.text
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantize": "int4"}, "must be one of 'int8'"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": {"default": None}}, r"calibration\['default'\] is None"),
        ({"calibration": iter(())}, "calibration is empty"),
        ({"calibration": [np.ones((0, 3), np.float32)]}, "has no rows"),
        ({"calibration": {"x": normal(2, 3)}}, r"For one batch, write \[batch\]"),
        ({"calibration": normal(2, 3)}, "does not fit fn.*Add a leading axis"),
        ({"calibration": jh.epochs(normal(2, 3), 1)}, "more than 1,000 batches"),
        ({"calibration": [normal(2, 3) * np.nan]}, "gets NaN or infinity"),
        ({"fn": lambda w, x: x * w[0] @ x.T}, "nothing to quantise"),
        ({"state": normal(3, 3) * np.inf}, "holds NaN or infinity"),
    ],
)
def test_what_cannot_be_quantised_is_refused(settings, message, tmp_path):
    given = {"fn": lambda w, x: x @ w, "state": normal(3, 3), "example_batch": normal(2, 3)}
    with pytest.raises((TypeError, ValueError), match=message):
        jh.export(**given | {"quantize": "int8"} | settings, directory=tmp_path / "model")
    assert not [*tmp_path.iterdir()]


@pytest.mark.devices(8)
@pytest.mark.slow
def test_a_sharded_state_is_quantised_and_loads_without_the_extra(tmp_path):
    mesh, x = jax.make_mesh((8,), ("data",)), normal(4, 16)
    w = jax.device_put(normal(16, 8), jax.NamedSharding(mesh, jax.P(None, "data")))
    with jax.set_mesh(mesh):
        jh.export(lambda w, x: x @ w, w, x, tmp_path, quantize="int8", calibration=[x])
    code = (
        "import sys; sys.modules['qwix'] = None; import jaxhooks as jh\n"
        "print(jh.load_export(sys.argv[1])([[1.0] * 16]).max())\n"
        "jh.export(lambda w, x: x, 0, [[1]], sys.argv[1], quantize='int8')"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert float(done.stdout) == pytest.approx(np.asarray(w).sum(0).max(), rel=0.03)
    assert 'pip install ".[int8]"' in done.stderr


def in_int8(fn, state, x, directory, **settings):
    """The loaded export, and how many of its products are in int8."""
    given = {"quantize": "int8", "calibration": [x], "as_text": True} | settings
    model = jh.load_export(jh.export(fn, state, x, directory, **given))
    text = (directory / "program.mlir").read_text()
    count = len(re.findall("dot_general.*xi8>.*xi8>.*xi32>", text))
    return model, count // 3 if count % 3 == 0 else count  # it may be there for each platform


def test_a_scan_may_run_along_a_free_dimension(tmp_path):
    def fn(w, x):
        return jax.lax.map(lambda step: step @ w, x.swapaxes(0, 1))

    w, x = normal(16, 8), normal(3, 5, 16, seed=1)
    model, products = in_int8(fn, w, x, tmp_path, shapes="batch, length, _")
    assert products == 1
    assert distance(model(x[:, :2]), fn(w, x[:, :2])) < 0.03


def test_ranges_are_measured_on_the_program_that_is_exported(tmp_path):
    """`einsum` orders its products by their sizes, so another trace may have other products."""

    def fn(state, x):
        hidden = jnp.einsum("bi,ij,jk->bk", x, *state[:2])
        return jax.lax.with_sharding_constraint(hidden, jax.P("data")) @ state[2]

    state, x = [normal(16, 64), normal(64, 16, seed=1), normal(16, 4)], normal(200, 16, seed=2)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("data",))):
        model, _ = in_int8(fn, state, x, tmp_path, calibration=[x, x[:1]])
    assert distance(model(x), x @ state[0] @ state[1] @ state[2]) < 0.04


def test_calibration_that_breaks_a_constraint_is_refused(tmp_path):
    w, given = normal(4, 4), {"constraints": "batch <= 4", "calibration": [normal(5, 4)]}
    with pytest.raises(ValueError, match=r"calibration does not fit fn.*batch <= 4"):
        in_int8(lambda w, x: (x + w[: x.shape[0]]) @ w, w, w, tmp_path, **given)


@pytest.mark.parametrize(
    "outer", [lambda t, f: jnp.einsum("bi,j->bj", t, f), lambda t, f: t @ f[None]]
)
def test_a_product_that_sums_nothing_stays_in_floats(outer, tmp_path):
    def fn(state, times):
        return jnp.sin(outer(times, state["frequencies"])) @ state["w"]

    state, times = {"frequencies": normal(16), "w": normal(16, 8)}, 1000 * normal(20, 1)
    model, products = in_int8(fn, state, times, tmp_path)
    assert products == 1
    assert distance(model(times), fn(state, times)) < 0.03


def test_a_sum_too_long_for_int32_stays_in_floats(tmp_path):
    x = np.ones((1, 150_000), np.float32)
    model, _ = in_int8(lambda w, x: x @ w, x.T, x, tmp_path)
    assert model(x).item() == pytest.approx(150_000, rel=0.02)


ROUTES = {
    "side by side": (lambda w, x: x @ jnp.concatenate([w[0][0], w[1][1]], axis=1), 1),
    "along the sum": (lambda w, x: x @ jnp.concatenate([w[0][0, :8], w[1][1, 8:]]), 0),
    "stacked": (lambda w, x: jnp.einsum("bi,seij->bsej", x, jnp.stack(w)), 1),
    "unstacked": (lambda w, x: x @ jnp.unstack(w[0])[1] + x @ jax.device_put(w[1][0]), 2),
    "tiled": (lambda w, x: x @ jnp.tile(w[0][0], (1, 2)) + x @ jnp.tile(w[1][1], (1, 2)), 2),
    "experts": (lambda w, x: jax.vmap(lambda x: sum(x @ e[x.argmax() % 2] for e in w))(x), 2),
    "chosen": (
        lambda w, x: jax.vmap(
            lambda x: jax.lax.cond(x[0] > 0, lambda: x @ w[0][0], lambda: x @ w[1][1])
        )(x),
        0,
    ),
}


@pytest.mark.parametrize(("fn", "expected"), ROUTES.values(), ids=ROUTES)
def test_weights_may_be_joined_or_picked_on_their_way(fn, expected, tmp_path, caplog):
    sizes = np.geomspace(1, 50, 8, dtype=np.float32).reshape(2, 1, 4)
    w, x = [jnp.asarray(normal(2, 16, 4, seed=n) * sizes * n) for n in (1, 3)], normal(9, 16)
    model, products = in_int8(fn, w, x, tmp_path)
    assert "Rounded 2 of 2 weights" in caplog.text
    assert products == expected
    assert distance(model(x), fn(w, x)) < 0.03


def test_the_log_names_the_matrices_that_stay_in_floats(tmp_path, caplog):
    def fn(state, x):
        return (x @ (2 * state["base"]) + state["bias"]) @ state["head"]

    state = {"base": normal(8, 8), "bias": normal(8), "head": normal(8, 2)}
    jh.export(fn, state, normal(2, 8), tmp_path, quantize="int8")
    assert "stay in floats: 'base'." in caplog.text


def test_the_log_counts_the_products_that_run_in_int8(tmp_path, caplog):
    def fn(w, batch):
        return batch[0] @ w + batch[1] @ w

    x = normal(2, 8)
    _, products = in_int8(fn, normal(8, 2), (x, 0 * x), tmp_path)
    assert products == 1
    assert "With 1 of 2 weight products in int8" in caplog.text


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_masked_outputs_do_not_hide_how_far_the_others_moved(mask, tmp_path, caplog):
    w, x = normal(8, 8), normal(20, 8, seed=1)
    model, _ = in_int8(lambda w, x: jnp.where(x > 0, x @ w, mask), w, x, tmp_path)
    logged = float(re.search(r"moved by ([\d.]+)%", caplog.text)[1])
    assert logged == pytest.approx(100 * distance(model(x)[x > 0], (x @ w)[x > 0]), abs=0.01)


def test_strict_promotion_does_not_stop_quantising(tmp_path):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert in_int8(lambda w, x: x @ w, normal(8, 2), normal(2, 8), tmp_path)[1] == 1


def without_cpu_form(folder, copy):
    """The export as an accelerator runs it."""
    manifest = shutil.copytree(folder, copy) / "export.json"
    fields = json.loads(manifest.read_text())
    del fields["cpu_form"]
    manifest.write_text(json.dumps(fields))
    return jh.load_export(copy)


def in_many_layouts(state, x):
    x = jax.vmap(jax.vmap(lambda row: state["left"] @ row))(x)
    x = jnp.einsum("bli,hdi->bhld", x, state["heads"].astype(x.dtype))
    return jnp.einsum("hod,bhld->bhlo", state["by_head"], x)


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_cpu_gets_the_results_that_other_platforms_get(calibrates, tmp_path):
    state = {"left": normal(6, 8), "heads": normal(2, 4, 6), "by_head": normal(2, 5, 4)}
    state["heads"] = state["heads"].astype(jnp.bfloat16)
    x = normal(3, 2, 8, seed=1)
    given = {"shapes": "batch, length, _", "calibration": [1.3 * x] if calibrates else None}
    folder = jh.export(in_many_layouts, state, x, tmp_path / "model", quantize="int8", **given)
    with jax.default_device("cpu"):
        model, portable = jh.load_export(folder), without_cpu_form(folder, tmp_path / "copy")
    for batch in x, x[:1, :1]:
        assert distance(model(batch), portable(batch)) < 1e-5


@pytest.mark.slow
def test_products_under_explicit_axes_run_in_int8(tmp_path):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    w, x = normal(8, 4), normal(2, 3, 8, seed=1)
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, "data")))
    model, products = in_int8(lambda w, x: x @ w, sharded, x, tmp_path, shapes="batch, length, _")
    assert products == 1
    assert distance(model(x[:1, :1]), x[:1, :1] @ w) < 0.03


@pytest.mark.parametrize("name", ["weights", "products"])
def test_a_stored_export_with_a_form_for_cpus_loads(name, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "export-1-cpu-form" / name
    w, x = normal(4, 8), normal(3, 8, seed=1)
    with jax.default_device("cpu"):
        assert distance(jh.load_export(stored)(x), x @ w.T) < 0.03
    (shutil.copytree(stored, tmp_path / name) / "program.cpu-form.jax").write_bytes(b"")
    with pytest.raises(ValueError, match=r"program\.cpu-form\.jax does not match its checksum"):
        jh.load_export(tmp_path / name)
