"""A 64-bit value in a batch that narrowing would change is an error, if the function reads it."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe

LARGE = 2**32 + 5
REFUSAL = rf"batch\['ids'\] holds the int64 value {LARGE}, which would become 5.*jax_enable_x64"


def arrays(rows, place):
    """Of which row `place`, if there is one, has an id that does not fit. Two columns never do."""
    ids = np.where(np.arange(rows) == place, LARGE, 2**31 - 1)
    unread = {"stamp": np.full(rows, -(2**60)), "huge": np.full(rows, 1e300)}
    return {"ids": ids, "x": np.full(rows, 1e38)} | unread


def cut(data, size=2):
    return list(jh.epochs(data, size, epochs=1, shuffle=False))


def score(state, batch):
    return {"loss": batch["ids"].max(), "x": batch["x"].max()}


def step(state, batch):
    return state + 1, score(state, batch)


def train(batches, mesh, **options):
    probe.train(batches, step_fn=step, state=0, mesh=mesh, **options)


def loop(batches, mesh, **options):
    with jh.Loop(step, 0, mesh=mesh, **options) as job:
        for batch in batches:
            job.advance(batch)


def predict(batches, mesh):
    return jh.predict(lambda _, batch: batch["ids"], None, batches, mesh=mesh)


USES = {
    "a list": (1, lambda data, mesh: train(cut(data), mesh)),
    "large batches": (
        1,
        lambda data, mesh: train([jax.tree.map(lambda x: x.repeat(2000), data)], mesh),
    ),
    "epochs": (1, lambda data, mesh: train(jh.epochs(data, 2, epochs=2), mesh)),
    "epochs on devices": (2, lambda data, mesh: train(jh.epochs(data, 2, epochs=2), mesh)),
    "Loop": (1, lambda data, mesh: loop(cut(data), mesh)),
    "evaluate": (2, lambda data, mesh: jh.evaluate(score, None, cut(data, 3), mesh=mesh)),
    "predict": (1, lambda data, mesh: list(predict(cut(data), mesh))),
}


@pytest.mark.parametrize("name", USES)
def test_a_leaf_that_is_read_is_refused_wherever_the_value_is_and_no_other(name, mesh_of, caplog):
    devices, use = USES[name]
    use(arrays(360, None), mesh_of(devices))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    for place in (0, 201, 359):
        with pytest.raises(ValueError, match=REFUSAL):
            use(arrays(360, place), mesh_of(devices))


@pytest.mark.parametrize("use", [train, loop])
def test_the_steps_before_it_are_taken_and_saved(use, mesh_of, tmp_path):
    with pytest.raises(ValueError, match=REFUSAL):
        use(cut(arrays(60, 41)), mesh_of(1), workdir=tmp_path)
    assert jh.restore(tmp_path) == jh.latest_checkpoint(tmp_path) == 20


@pytest.mark.parametrize("place", [5, 256, 270])
def test_predict_gives_the_results_of_the_batches_before_it(place, mesh_of):
    results = []
    with pytest.raises(ValueError, match=REFUSAL):
        results.extend(predict(cut(arrays(400, place)), mesh_of(1)))
    assert results == [2**31 - 1] * (place // 2 * 2)


def test_a_wide_array_after_narrow_ones_and_a_python_int_are_seen(mesh_of):
    narrow = [{"ids": np.int32(1), "x": 1.0}] * 3
    for wide in (np.int64(LARGE), LARGE):
        with pytest.raises(ValueError, match=REFUSAL):
            train([*narrow, {"ids": wide, "x": 1.0}], mesh_of(1))


def test_an_eval_hook_refuses_a_float_that_would_become_infinite():
    held_out = [{"x": np.ones(2)}, {"x": np.array([1, 1e39])}]
    hook = jh.EvalHook(lambda _, batch: {"x": batch["x"][0]}, held_out, every_steps=1)
    with pytest.raises(ValueError, match=r"float64 value 1e\+39, which would become inf"):
        probe.train(steps=3, hooks=[hook])


def test_with_x64_nothing_is_narrowed(mesh_of):
    with jax.enable_x64(True):
        scores = jh.evaluate(score, None, cut(arrays(8, 5)), reduce="max", mesh=mesh_of(1))
    assert scores["loss"] == LARGE


def shifted(state, batch):
    return batch["ids"] * 0 + state["offset"], batch["x"]


def test_an_export_refuses_the_weights_and_the_example_that_it_reads(tmp_path):
    with pytest.raises(ValueError, match=f"The state's 'offset' holds the int64 value {LARGE}"):
        jh.export(shifted, {"offset": np.int64(LARGE)}, arrays(2, None), tmp_path)
    with pytest.raises(ValueError, match=f"example_{REFUSAL}"):
        jh.export(shifted, {"offset": 1}, arrays(2, 1), tmp_path)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_loaded_export_refuses_only_the_inputs_that_it_reads(tmp_path, is_stored):
    if is_stored:
        shutil.copytree(Path(__file__).parents[1] / "fixtures/export-1-unread", tmp_path / "model")
    else:
        jh.export(shifted, {"offset": 7, "unread": LARGE}, arrays(2, None), tmp_path / "model")
    model = jh.load_export(tmp_path / "model")
    assert model(arrays(3, None))[0].tolist() == [7, 7, 7]
    with pytest.raises(ValueError, match=rf"batch\['ids'\] holds {LARGE}.*jax_enable_x64"):
        model(arrays(2, 1))
    with pytest.raises(ValueError, match=r"batch\['x'\] holds 1e\+39"):
        model(arrays(1, None) | {"x": [1e39]})
