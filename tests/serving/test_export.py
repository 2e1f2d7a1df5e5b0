import collections
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxhooks as jh

FIXTURE = Path(__file__).parents[1] / "fixtures" / "export-1"
W = np.arange(12, dtype="f4").reshape(4, 3)
X = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
close = np.testing.assert_allclose


def linear(w, x):
    return x @ w


def round_trip(fn, state, batch, tmp_path):
    return jh.load_export(jh.export(fn, state, batch, tmp_path / "model"))


def weight_names(tmp_path):
    return json.loads((tmp_path / "model" / "export.json").read_text())["weights"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    def fn(w, batch):
        return batch["x"] @ w + batch["id"][:, None]

    root = tmp_path_factory.mktemp("export")
    (root / "vocab.txt").write_text("a b")
    batch = {"x": X, "id": np.arange(5)}
    return Path(jh.export(fn, W, batch, root / "a é", assets=[root / "vocab.txt"], as_text=True))


@pytest.fixture(scope="module")
def model(exported):
    return jh.load_export(exported)


@pytest.mark.parametrize("rows", [1, 5])
def test_an_export_takes_any_number_of_rows(model, rows):
    result = model({"x": X[:rows].tolist(), "id": jnp.arange(rows)})
    assert type(result) is np.ndarray
    close(result, X[:rows] @ W + np.arange(rows)[:, None], atol=1e-5)


def test_an_export_describes_itself(model, exported):
    assert str(model.inputs["x"].shape) == "(batch, 4)"
    assert str(model.outputs.shape) == "(batch, 3)"
    assert model.assets["vocab.txt"].read_text() == "a b"
    assert "stablehlo.dot_general" in (exported / "program.mlir").read_text()
    program = jax.export.deserialize(bytearray((exported / "program.jax").read_bytes()))
    assert program.platforms == ("cpu", "cuda", "tpu")
    assert exported.stat().st_mode == (exported / "assets").stat().st_mode


@pytest.mark.slow
def test_nnx_runs_without_its_code_or_the_weights_that_only_training_needs(tmp_path):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layer, self.unused = nnx.Linear(4, 3, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
            self.drop = nnx.Dropout(0.5, rngs=rngs)

    def fn(state, x):
        state.model.eval()
        state.model.unused(x)
        return state.model.drop(state.model.layer(x))

    state = jh.make_state(Net(nnx.Rngs(0)), optax.adam(0.1))
    jh.export(fn, state, X[:1], tmp_path / "model")
    assert not state.model.drop.deterministic
    assert weight_names(tmp_path) == ["params/layer/bias/value", "params/layer/kernel/value"]
    script = f"""
import sys, jaxhooks
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
print(jaxhooks.load_export("model")({X.tolist()}).tolist())
assert not {{"flax", "orbax", "optax"}} & sys.modules.keys()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    close(json.loads(printed), X @ state.model.layer.kernel[...], atol=1e-5)


@pytest.mark.slow
def test_every_kind_of_leaf_survives(tmp_path):
    def fn(state, x):
        assert state["name"] == "net" and state["flag"]
        noise = jax.random.uniform(state["key"])
        y = jax.vmap(state["mlp"])(x) + noise + state["empty"].sum()
        return y, state["half"] * state["scale"], state["count"] + 1, state["fp8"], state["mask"]

    state = {
        "mlp": eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0)),
        "key": jax.random.key(1, impl="rbg"),
        "half": jnp.array([[1.5, -3], [2, 4]], jnp.bfloat16).T,
        "fp8": jnp.float8_e5m2(0.25),
        "mask": np.array([True, False]),
        "empty": np.zeros((0, 4)),
        "scale": 2.0,
        "count": 7,
        "name": "net",
        "flag": True,
    }
    results = round_trip(fn, state, X, tmp_path)(X)
    for result, expected in zip(results, map(jnp.asarray, fn(state, X)), strict=True):
        assert result.dtype == expected.dtype
        close(result.astype(float), expected.astype(float), atol=1e-6)


def test_structures_of_the_models_own_become_dicts(tmp_path):
    Batch = collections.namedtuple("Batch", "z pair a")
    Result = collections.namedtuple("Result", "total parts")

    def fn(_, batch):
        return Result(batch.z - batch.pair[0] * batch.a, [{3: batch.z}, None, (batch.a,)])

    batch = Batch(X, (X + 1, None), 2.0)
    model = round_trip(fn, None, batch, tmp_path)
    for given in batch, batch._asdict():
        result = model(given)
        close(result["total"], -X - 2, atol=1e-6)
        assert jax.tree.map(np.shape, result["parts"]) == [{"3": (5, 4)}, None, ((),)]


@pytest.mark.devices(8)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_model_exports_for_one_device(tmp_path, axis_type):
    place = jax.lax.with_sharding_constraint if axis_type == AxisType.Auto else jax.reshard
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)
    w = jax.device_put(W, NamedSharding(mesh, PartitionSpec("model")))

    def fn(w, x):
        return place(x, PartitionSpec("data")) @ place(w, PartitionSpec())

    close(round_trip(fn, w, X[:2], tmp_path / "outside")(X), X @ W, atol=1e-5)
    with jax.set_mesh(mesh):
        close(round_trip(fn, w, X[:2], tmp_path / "inside")(X), X @ W, atol=1e-5)


def test_64_bit_exports_keep_their_precision_anywhere(tmp_path):
    with jax.enable_x64(True):
        jh.export(lambda w, x: x + w, np.float64(1e-12), np.ones(2), tmp_path / "model")
    assert jh.load_export(tmp_path / "model")(np.ones(1)) == [1 + 1e-12]


def test_format_1_still_loads():
    model = jh.load_export(FIXTURE)
    result = model({"x": X})
    close(result["y"], X @ W + 0.5, atol=1e-5)
    assert model.assets["labels.txt"].read_text() == "a\nb\nc\n"


def test_a_stored_export_with_checksums_and_a_program_for_each_platform_loads(tmp_path):
    copy = shutil.copytree(FIXTURE.with_name("export-1-checksums"), tmp_path / "copy")
    with jax.default_device("cpu"):
        model = jh.load_export(copy)
    close(model(X), 2 * X @ W, atol=1e-5)
    assert model.assets["labels.txt"].read_text() == "a\nb\nc\n"
    (copy / "program.tpu.jax").write_bytes((copy / "program.jax").read_bytes())
    with pytest.raises(ValueError, match=r"program\.tpu\.jax does not match its checksum"):
        jh.load_export(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: old | {"2": W}, "weights.npz has 3 weights, and the program 2"),
        (lambda old: old | {"1": W.T}, "has a float32[3,4] where the program takes a float32[4,3]"),
        (lambda old: old | {"1": W.astype("i4")}, "has a int32[4,3] where the program takes"),
    ],
)
def test_without_checksums_the_weights_must_still_fit_the_program(tmp_path, change, message):
    path = shutil.copytree(FIXTURE, tmp_path / "copy") / "weights.npz"
    np.savez(path, **change(dict(np.load(path))))
    with pytest.raises(ValueError, match=re.escape(message)):
        jh.load_export(path.parent)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": X[:, :3]}, "batch['x'] is float32[5,3], but the export takes float32[batch,4]."),
        ({"x": X[0]}, "is float32[4], but the export takes float32[batch,4]. Add a leading axis"),
        ({"x": X.astype("i4")}, "batch['x'] is int32[5,4], but the export takes float32[batch,4]"),
        ({"x": "five"}, "batch['x'] is of type str"),
        ({"x": [[1.0], []]}, "batch['x'] is a list of unequal rows"),
        ({"id": ["a"] * 5}, "batch['id'] is <U1[5], but the export takes int32[batch]"),
        ({"id": np.full(5, 2**40)}, "batch['id'] holds 1099511627776, but the export takes int32"),
        ({"x": X[:2]}, "equally many rows, but batch['id'] has 5 and batch['x'] has 2"),
        ({"x": X[:0], "id": np.arange(0)}, "The batch has no rows"),
        ({"y": X}, "batch holds ['id', 'x', 'y'], but the export takes {'id': 'int32[batch]', 'x'"),
    ],
)
def test_a_wrong_batch_is_named(model, batch, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        model({"x": X, "id": np.arange(5)} | batch)


def tied_to_a_mesh(w, x):
    return jax.lax.with_sharding_constraint(x, NamedSharding(jh.make_mesh(), PartitionSpec()))


@pytest.mark.parametrize(
    ("fn", "batch", "assets", "message"),
    [
        (lambda w, x: x / len(x), X, (), "works on the example batch, but not on a batch of any"),
        (lambda w, x: x @ x, X, (), "dot_general requires contracting dimensions"),
        (lambda w, x: x / len(x), X, (), "traced on batch as float32[batch,"),
        (linear, jh.epochs({"x": X}, batch_size=2), (), "Of a source, give next(iter(batches))"),
        (lambda w, x: None, X, (), "fn returns None, so there is nothing to export"),
        (lambda w, x: jax.random.key(0), X, (), "holds a random key"),
        pytest.param(
            tied_to_a_mesh, X, (), "tied to a mesh of 8 devices", marks=pytest.mark.devices(8)
        ),
        (linear, {"x": X, "text": "hi"}, (), "batch['text'] is 'hi', but must be an array"),
        (linear, 1.0, (), "must hold an array with a row for each example"),
        (linear, X, "missing.txt", "The asset missing.txt is no local file"),
        (linear, X, {"../up": __file__}, "must be a plain file name, but is '../up'"),
        (linear, X, [__file__, __file__], "are both named 'test_export.py'"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_nothing(tmp_path, fn, batch, assets, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=re.escape(message)):
        jh.export(fn, W, batch, tmp_path / "model", assets=assets)
    assert not any(tmp_path.iterdir())


def test_an_export_fills_an_empty_directory_and_never_overwrites(tmp_path):
    jh.export(linear, W, X, tmp_path)
    with pytest.raises(FileExistsError, match="never overwrites"):
        jh.export(linear, -W, X, tmp_path)
    close(jh.load_export(tmp_path)(X), X @ W, atol=1e-5)


def test_nothing_is_visible_until_the_export_is_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        assert not (tmp_path / "model").exists()
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        jh.export(linear, W, X, tmp_path / "model")
    assert not any(tmp_path.iterdir())


def flip(pattern):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[content.index(pattern)] ^= 1
        path.write_bytes(content)

    return damage


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.npz", flip(W[2].tobytes()), "is damaged (Bad CRC"),
        ("weights.npz", lambda path: os.truncate(path, 100), "is damaged"),
        ("weights.npz", lambda path: np.savez(path, **{"0": np.array([{}])}), "allow_pickle=False"),
        ("weights.npz", lambda path: np.savez(path, **{"0": -W}), "may be another export's"),
        ("assets/vocab.txt", lambda path: os.truncate(path, 1), "'vocab.txt' does not match its"),
        ("program.jax", flip(b"cuda"), "program.jax does not match its checksum"),
        ("assets/vocab.txt", Path.unlink, "the asset 'vocab.txt' is missing"),
        ("export.json", Path.unlink, "There is no export in"),
        ("export.json", lambda path: path.write_text("[]"), "is damaged"),
        ("export.json", lambda path: path.write_text('{"format": 2}'), "has format 2, but this"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(exported, tmp_path, name, damage, message):
    copy = shutil.copytree(exported, tmp_path / "copy")
    damage(copy / name)
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(message)):
        jh.load_export(copy)


def test_a_known_form_of_batch_runs_alike_in_any_context(tmp_path, mesh, compilations):
    model = jh.load_export(jh.export(lambda w, batch: batch["x"] @ w, W, {"x": X}, tmp_path))
    wanted = model({"x": X})
    on_device = jnp.asarray(X)
    compilations.clear()
    explicit = jax.sharding.Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Explicit,))
    with jax.default_device(mesh.devices.flat[-1]):
        close(model({"x": on_device}), wanted)
    with jax.set_mesh(explicit):
        close(model({"x": X}), wanted)
    with jax.enable_x64(True):
        assert model({"x": X}).dtype == wanted.dtype
    assert compilations == []
    with pytest.raises(ValueError, match="batch holds"):
        model({"x": X, "y": X})
