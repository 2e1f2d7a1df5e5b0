"""Exports as a SavedModel. TensorFlow lies in a folder of its own, which no other test sees."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxhooks as jh
from tests.cluster.processes import run_cluster
from tests.serving import kernels
from tests.storage import cases
from tests.storage.servers import run_with_bucket

TENSORFLOW = Path(os.environ.get("JAXHOOKS_TEST_TENSORFLOW") or Path(sys.prefix, "tensorflow"))
needs_tensorflow = pytest.mark.skipif(not TENSORFLOW.exists(), reason="needs TensorFlow")
FILES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 3)).astype("f4")
X = RNG.normal(size=(7, 8)).astype("f4")
IDS = RNG.integers(4096, size=(3, 12), dtype=np.int32)


def linear(w, x):
    return x @ w


@contextlib.contextmanager
def installed(folder):
    """Lets `export` find the TensorFlow in `folder`."""
    import jaxhooks.serving.exporting  # noqa: F401, or the libraries that it imports would find it

    with (
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
    ):
        yield
    assert "tensorflow" not in sys.modules


def export(*arguments, **options):
    with installed(TENSORFLOW):
        return jh.export(*arguments, **options, format="savedmodel")


def load_without_jax(folder, requests):
    loaded = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("without_jax.py")],
        input=pickle.dumps((str(folder), requests)),
        env=os.environ | {"PYTHONPATH": str(TENSORFLOW)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(loaded.stdout)


def in_three_libraries(state, batch):
    x = batch["In-X"]["x"] * batch["class"]
    return {
        "nnx": state["nnx"](x),
        "others": (linen.Dense(2).apply(state["linen"], x), jax.vmap(state["equinox"])(x)),
        "class": jax.lax.top_k(x, 2)[1] + batch["pair"][1][:, None],
    }


def embed(state, ids, table):
    SIZES_TRACED.append(ids.shape)
    return table[ids].reshape(ids.shape[0], -1, 4, 16).sum(axis=2)


def in_bfloat16(state, x):
    return jnp.tanh(x @ state["half"])


def noisy(state, x):
    return jax.random.normal(state["key"], x.shape) + state["count"]


def sharded(state, x):
    return jax.lax.with_sharding_constraint(x @ state["split"], jax.P("data"))


SIZES_TRACED = []
TABLE = RNG.normal(size=(4096, 16)).astype("f4")
NESTED = {"In-X": {"x": X}, "class": np.float32(2), "pair": (X[:, 0], np.arange(7, dtype="i4"))}
FLAT = {"In_X_x": X, "class_": np.float32(2), "pair_0": X[:, 0], "pair_1": NESTED["pair"][1]}


@pytest.fixture(scope="module")
def state():
    return {
        "nnx": nnx.Sequential(nnx.Linear(8, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)),
        "linen": linen.Dense(2).init(jax.random.key(0), X),
        "equinox": eqx.nn.Linear(8, 5, key=jax.random.key(1)),
        "half": jnp.asarray(W, jnp.bfloat16),
        "key": jax.random.key(2),
        "count": 3,
        "split": jax.device_put(W, jax.NamedSharding(jh.make_mesh(), jax.P("data"))),
        "unused": np.zeros(5),
    }


@pytest.fixture(scope="module")
def folder(state, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved é")
    (root / "vocab.txt").write_text("a b")
    (root / "models/.export-k3j9x0aa/export").mkdir(parents=True)  # as a kill leaves it
    functions = [in_three_libraries, embed, in_bfloat16, noisy, sharded]
    examples = {
        "in_three_libraries": jax.tree.map(lambda x: x[:3] if x.ndim else x, NESTED),
        "embed": {"ids": IDS[:2, :8].astype(np.int64)},
        "in_bfloat16": jax.ShapeDtypeStruct((2, 8), jnp.bfloat16),
    }
    signatures = {fn.__name__: fn for fn in functions}
    signatures["embed"] = lambda state, batch, table: embed(state, batch["ids"], table)
    with mock.patch.dict(os.environ, XLA_FLAGS="--xla_that_only_jax_knows=1"):
        return export(
            signatures,
            state,
            X[:4].astype(np.float64),
            root / "models/1",
            examples=examples,
            shapes={"ids": "batch, 4 * groups"},
            constraints=["groups <= 3"],
            constants={"table": TABLE},
            assets={"words é.txt": root / "vocab.txt"},
            as_text=True,
        )


@pytest.fixture(scope="module")
def found(folder):
    requests = {name: (name, FLAT) for name in ("in_three_libraries", "serving_default")}
    requests |= {name: (name, {"inputs": X}) for name in ("in_bfloat16", "noisy", "sharded")}
    requests["embed"] = "embed", {"ids": IDS}
    requests["too long"] = "embed", {"ids": np.tile(IDS, 2)}
    return load_without_jax(folder, requests)


@pytest.mark.slow
@needs_tensorflow
class TestWithoutJax:
    @pytest.mark.parametrize("name", ["in_three_libraries", "serving_default"])
    def test_models_of_any_library_take_and_give_flat_names(self, name, found, state):
        model = nnx.clone(state["nnx"])
        model.eval()
        wanted = in_three_libraries(state | {"nnx": model}, NESTED)
        names = ["class", "nnx", "others_0", "others_1"]
        assert sorted(found["answers"][name]) == names
        for key, array in zip(names, jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(found["answers"][name][key], array, atol=1e-5)

    def test_free_dimensions_take_any_size_that_keeps_the_constraints(self, found):
        assert found["shapes"]["embed"] == {"ids": [None, None]}
        assert found["shapes"]["sharded"] == {"inputs": [None, 8]}
        wanted = TABLE[IDS].reshape(3, 3, 4, 16).sum(axis=2)
        np.testing.assert_allclose(found["answers"]["embed"]["outputs"], wanted, atol=1e-5)
        assert "groups <= 3" in found["answers"]["too long"]

    def test_each_free_dimension_was_checked_at_two_sizes(self, folder):
        assert SIZES_TRACED[-3:] == [(2, 8), (1, 8), (2, 4)]

    def test_bfloat16_is_served_as_float32(self, found, state):
        served = found["answers"]["in_bfloat16"]["outputs"]
        assert served.dtype == np.float32
        wanted = in_bfloat16(state, X.astype(jnp.bfloat16)).astype("f4")
        np.testing.assert_allclose(served, wanted, atol=0.02)

    def test_keys_numbers_and_sharded_weights_work(self, found, state):
        np.testing.assert_allclose(found["answers"]["noisy"]["outputs"], noisy(state, X), atol=1e-5)
        np.testing.assert_allclose(found["answers"]["sharded"]["outputs"], X @ W, atol=1e-5)

    def test_the_weights_that_are_used_are_variables_and_stored_once(self, found, folder):
        assert len(found["variables"]) == 11
        assert found["variables"]["weights/half:0"] == "bfloat16"
        assert (folder / "saved_model.pb").stat().length < TABLE.nbytes
        stored = sum(path.stat().length for path in (folder / "variables").iterdir())
        assert TABLE.nbytes < stored < 1.1 * TABLE.nbytes

    def test_assets_and_texts_go_along(self, found, folder):
        assert found["assets"] == {"words é.txt": b"a b"}
        assert (folder / "assets/words é.txt").read_text() == "a b"
        assert set(os.listdir(folder)) == {*FILES, "assets.extra"}
        assert "stablehlo.gather" in (folder / "assets.extra/embed.mlir").read_text()

    def test_programs_are_in_the_stablehlo_of_old_servers(self, folder):
        graph = (folder / "saved_model.pb").read_bytes()
        assert graph.count(b"StableHLO_v") == graph.count(b"StableHLO_v0.9.0") == 5

    def test_a_server_sees_only_the_numbered_folder(self, folder):
        assert os.listdir(folder.parent) == ["1"]

    def test_load_export_says_what_it_is_and_no_export_replaces_it(self, folder):
        with pytest.raises(ValueError, match=r"SavedModel, .* tf\.saved_model\.load"):
            jh.load_export(folder)
        with pytest.raises(FileExistsError, match="never overwrites"):
            jh.export(linear, W, X, folder)


@pytest.mark.heavy
@needs_tensorflow
def test_int8_and_64_bits_are_served_and_tensorflow_prints_nothing(tmp_path, capfd, caplog):
    def fn(w, batch):
        rows = batch["x"].shape[0]
        return {"y": (batch["x"] @ w)[:rows], "id": batch["id"] + jnp.arange(rows)}

    batch = {"x": X, "id": 2**40 + np.arange(7)}
    with jax.enable_x64(True):
        folder = export(fn, W, batch, tmp_path / "model", quantize="int8", calibration=[batch])
    assert "tensorflow" not in "".join(capfd.readouterr())
    assert "serving_default takes id=int64[?], x=float32[?,8], and gives id=" in caplog.text
    assert f"numbered folder, such as {folder}/1" in caplog.text
    found = load_without_jax(folder, {"all": ("serving_default", batch)})
    assert [*found["shapes"]] == ["serving_default"]
    assert found["variables"]["weights/state:0"] == "int8"
    assert found["answers"]["all"]["id"].tolist() == (batch["id"] + np.arange(7)).tolist()
    np.testing.assert_allclose(found["answers"]["all"]["y"], X @ W, atol=0.15)


def of_one_row_apart(w, x):
    return x @ w if x.shape[0] == 1 else (x - x.mean(axis=0)) @ w


def factorised(w, x):
    return x @ jnp.linalg.cholesky(w @ w.T + jnp.eye(8))


@needs_tensorflow
@pytest.mark.parametrize(
    ("fn", "words"),
    [
        pytest.param(
            of_one_row_apart, r"float32\[1,8\], result differs in 3 of 3", marks=pytest.mark.slow
        ),
        pytest.param(factorised, r"(?s)cannot .*lapack_spotrf.*='jax'", marks=pytest.mark.heavy),
    ],
)
def test_a_model_that_tensorflow_computes_otherwise_or_not_at_all_is_not_kept(fn, words, tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=words):
        export(fn, W, X, tmp_path / "1", platforms="cpu")
    assert os.listdir(tmp_path) == []


def summed_by_shards(w, x):
    def total(w, x):
        return jax.lax.psum((x @ w.T).sum(axis=1), "data")

    split = jax.sharding.reshard(w, jax.P("data"))
    return jax.shard_map(total, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P())(split, x)


@pytest.mark.parametrize(
    "format", ["jax", pytest.param("savedmodel", marks=[pytest.mark.heavy, needs_tensorflow])]
)
@pytest.mark.devices(2)
def test_a_shard_map_is_exported_under_the_users_explicit_mesh(format, tmp_path):
    x = X[:, :3]
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), installed(TENSORFLOW):
        jh.export(summed_by_shards, W, x[:2], tmp_path, format=format)
    if format == "jax":
        served = jh.load_export(tmp_path)(x)
    else:
        found = load_without_jax(tmp_path, {"x": ("serving_default", {"inputs": x})})
        served = found["answers"]["x"]["outputs"]
    np.testing.assert_allclose(served, (x @ W.T).sum(axis=1), atol=1e-5)


def on_two_hosts(folder):
    jh.initialize()
    split = jax.NamedSharding(jh.make_mesh(), jax.P("data"))
    w, x = (jax.make_array_from_callback(a.shape, split, a.__getitem__) for a in (W, X[:4]))
    export(linear, w, x, folder / "1")


@pytest.mark.heavy
@needs_tensorflow
def test_two_processes_export_a_state_that_is_split_between_them(tmp_path):
    assert [outcome.status for outcome in run_cluster(on_two_hosts, tmp_path)] == [0, 0]
    found = load_without_jax(tmp_path / "1", {"x": ("serving_default", {"inputs": X})})
    np.testing.assert_allclose(found["answers"]["x"]["outputs"], X @ W, atol=1e-5)


def in_a_bucket():
    target = cases.address("models/1")
    export(linear, W, X, target)
    names = ["saved_model.pb", "variables/variables.index"]
    names += ["variables/variables.data-00000-of-00001"]
    return {name: (target / name).read_bytes().hex() for name in names}


@pytest.mark.heavy
@needs_tensorflow
def test_a_saved_model_is_written_to_a_bucket(tmp_path, tmp_path_factory):
    (tmp_path / "variables").mkdir()
    stored = run_with_bucket(in_a_bucket, tmp_path_factory.mktemp("home"), "flat")
    for name, content in stored.items():
        (tmp_path / name).write_bytes(bytes.fromhex(content))
    found = load_without_jax(tmp_path, {"x": ("serving_default", {"inputs": X})})
    np.testing.assert_allclose(found["answers"]["x"]["outputs"], X @ W, atol=1e-5)


def with_another_weight_for_one_row(w, x):
    return x @ w["one" if x.shape[0] == 1 else "many"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, r"(?s)process ended with status 1, .*ImportError: it is broken"),
        ({"format": "onnx"}, "format must be one of 'jax', 'savedmodel'"),
        ({"platforms": "gpu"}, r"Write platforms=\['cpu', 'cuda'\]"),
        ({"fn": {"top 5": linear}}, "the key 'top 5', which TensorFlow refuses"),
        ({"fn": lambda w, x: {"a-b": x, "a": {"b": x}}}, r"\['a'\]\['b'\] and \['a-b'\], .* 'a_b'"),
        ({"fn": lambda w, x: x @ w.astype("f4"), "state": W.astype(jnp.int4)}, "state is int4"),
        (
            {"fn": kernels.with_a_fallback, "state": kernels.W, "example_batch": kernels.X},
            "needs another program for each platform",
        ),
        ({"constraints": "batch >= 10 * 10"}, "breaks the constraints"),
        (
            {"fn": with_another_weight_for_one_row, "state": {"one": W, "many": W}},
            r"On a batch of float32\[1,8\], fn reads other weights",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not keep stable")
def test_what_cannot_be_served_is_refused_and_leaves_nothing(changes, words, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('it is broken')")
    arguments = {"fn": linear, "state": W, "example_batch": X, "format": "savedmodel"} | changes
    with installed(tmp_path), pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        jh.export(**arguments, directory=tmp_path / "models/1")
    assert list(tmp_path.glob("models/*")) == []


def test_a_saved_model_does_not_replace_an_export_for_jax(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    folder = jh.export(linear, W, X, tmp_path / "1")
    with installed(tmp_path), pytest.raises(FileExistsError, match="never overwrites"):
        jh.export(linear, W, X, folder, format="savedmodel")
    np.testing.assert_allclose(jh.load_export(folder)(X), X @ W, atol=1e-5)


def test_without_tensorflow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tensorflow\]"'):
        jh.export(linear, W, X, tmp_path, format="savedmodel")
