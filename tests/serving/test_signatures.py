"""Exports with several functions, any free dimensions, and constants."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh

RNG = np.random.default_rng(0)
STATE = {
    "table": RNG.normal(size=(11, 4)).astype(np.float32),
    "places": RNG.normal(size=(16, 4)).astype(np.float32),
}
BASE = {"head": RNG.normal(size=(4, 11)).astype(np.float32)}
BATCH = {"ids": np.ones((2, 3), np.int32), "mask": np.ones((2, 3), bool)}


def embed(state, batch):
    ids = batch["ids"]
    return (jnp.asarray(state["table"])[ids] + state["places"][: ids.shape[1]]) * batch["mask"][
        ..., None
    ]


def score(state, batch, base):
    return embed(state, batch) @ base["head"]


def head(state, hidden, base):
    return hidden @ base["head"]


def export(directory, **settings):
    given = {
        "examples": {"head": np.ones((1, 4), np.float32)},
        "shapes": dict.fromkeys(BATCH, "batch, length"),
        "constraints": "length <= 16",
        "constants": {"base": BASE},
    }
    functions = settings.pop("fn", {"score": score, "embed": embed, "head": head})
    return jh.export(functions, STATE, BATCH, directory, **given | settings)


def batch(rows, length):
    return {"ids": RNG.integers(11, size=(rows, length)), "mask": RNG.random((rows, length)) < 0.8}


def test_signatures_share_one_copy_of_the_weights_and_take_any_size(tmp_path):
    model = jh.load_export(export(tmp_path, as_text=True))
    assert [*model.signatures] == ["score", "embed", "head"]
    for size in ((1, 1), (5, 16), (3, 7)):
        given = batch(*size)
        hidden = model.signatures["embed"](given)
        np.testing.assert_allclose(hidden, embed(STATE, given), rtol=1e-6)
        np.testing.assert_allclose(model(given), score(STATE, given, BASE), atol=1e-5)
        np.testing.assert_allclose(model.signatures["head"](hidden[0]), model(given)[0], atol=1e-5)
    assert str(model.signatures["embed"].outputs.shape) == "(batch, length, 4)"
    names = json.loads((tmp_path / "export.json").read_text())["weights"]
    assert names == ["places", "table", "constants/base/head"]
    assert len(np.load(tmp_path / "weights.npz")) == 3
    assert "gather" in (tmp_path / "program-1.mlir").read_text()


def test_a_batch_that_does_not_fit_the_free_sizes_is_refused(tmp_path):
    model = jh.load_export(export(tmp_path))
    for given, message in [
        (batch(2, 3) | {"mask": np.ones((2, 4), bool)}, r"same length, but batch\['ids'\] has 3"),
        (batch(2, 0), "has a length of 0"),
        (batch(2, 17), "length <= 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(given)
    (tmp_path / "program-2.jax").write_bytes(b"")
    with pytest.raises(ValueError, match=r"damaged \(program-2.jax"):
        jh.load_export(tmp_path)


def test_a_graph_has_free_sizes_and_no_rows(tmp_path):
    def gather(w, graph):
        return (
            jnp.zeros_like(graph["nodes"])
            .at[graph["edges"][1]]
            .add(graph["nodes"][graph["edges"][0]])
            @ w
        )

    example = {"nodes": np.ones((3, 2), np.float32), "edges": np.zeros((2, 5), np.int32)}
    shapes = {"nodes": "nodes, _", "edges": "2, edges"}
    model = jh.load_export(jh.export(gather, np.eye(2), example, tmp_path / "a", shapes=shapes))
    assert model({"nodes": [[1.0, 2.0], [3.0, 4.0]], "edges": [[0], [1]]}).tolist() == [
        [0, 0],
        [1, 2],
    ]
    lone = jh.export(lambda w, x: x.sum(1) * w, 2.0, np.ones((1, 3)), tmp_path / "b", shapes="_, n")
    assert jh.load_export(lone).signatures["default"](np.ones((1, 9))) == [18]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fn": {}}, "at least one function"),
        ({"fn": {"score": score, "head": 3}}, r"fn\['head'\] must be a function"),
        ({"examples": {"hed": 1}}, r"examples names \['hed'\]"),
        ({"shapes": {"id": "batch, length"}}, r"names 'id', which no example batch has.*'ids'"),
        (
            {"shapes": {"ids": "batch"}, "constraints": ()},
            r"gives 'batch' to batch\['ids'\], a int32\[2,3\]",
        ),
        ({"shapes": {"ids": "batch, 4"}, "constraints": ()}, r"gives 'batch, 4' to batch\['ids'\]"),
        ({"shapes": {"ids": "n, n"}, "constraints": ()}, "the same n"),
        ({"shapes": {"ids": (None, None)}}, "shapes must be a dict"),
        ({"shapes": {"ids": "None, None"}}, "needs a name in the place of None"),
        ({"constraints": ()}, r"fn\['score'\] works on the example batch.*give constraints="),
        ({"constraints": "lenght <= 9"}, "speaks of 'lenght'"),
        ({"constraints": "length < 9"}, "constraints cannot be read"),
        ({"constants": {"base": BASE, "bass": 1}}, "'bass', but no function takes"),
        ({"calibration": [BATCH]}, "is for quantize='int8'"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(settings, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        export(tmp_path / "model", **settings)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_large_array_that_is_closed_over_gets_a_notice(wrap, tmp_path, caplog):
    large, x = jnp.ones((1024, 256)), np.ones((1, 1024), np.float32)
    jh.export(lambda _, x, large: x @ large, None, x, tmp_path / "a", constants={"large": large})
    assert not caplog.text
    jh.export(wrap(lambda _, x: x @ large), None, x, tmp_path / "b")
    assert "fn closes over a float32[1024,256]" in caplog.text


def test_predict_takes_constants(mesh):
    given = batch(3, 5)
    found = jh.predict(score, STATE, [given], constants={"base": BASE}, mesh=mesh)
    np.testing.assert_allclose([*found], score(STATE, given, BASE), atol=1e-5)


def test_a_stored_export_with_signatures_and_int8_loads(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/export-1-signatures", tmp_path / "old")
    model, given = jh.load_export(tmp_path / "old"), batch(2, 9)
    np.testing.assert_allclose(model.signatures["embed"](given), embed(STATE, given), rtol=1e-6)
    np.testing.assert_allclose(model(given), score(STATE, given, BASE), atol=0.2)


def test_a_constraint_that_no_signature_would_keep_is_refused(tmp_path):
    x, functions = np.ones((2, 3), np.float32), dict.fromkeys("ab", lambda _, batch: batch)
    with pytest.raises(ValueError, match=r"'batch' in 'batch <= 4'.*\['rows'\]"):
        jh.export(functions, None, x, tmp_path, shapes="rows, _", constraints="batch <= 4")
    given = {"examples": {"b": {"y": x}}, "shapes": {"x": "n, _", "y": "m, _"}}
    with pytest.raises(ValueError, match=r"'n <= m'.*\['n'\] or \['m'\]"):
        jh.export(functions, None, {"x": x}, tmp_path, **given, constraints="n <= m")


def test_many_small_arrays_that_are_closed_over_get_a_notice(tmp_path, caplog):
    layers, x = [np.full((256, 256), n, np.float32) for n in range(4)], np.ones((1, 256), "f4")
    jh.export(lambda _, x: sum(x @ w for w in layers), None, x, tmp_path)
    assert "fn closes over a float32[256,256] and 3 more" in caplog.text
