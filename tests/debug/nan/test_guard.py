"""action="raise": the error, its origin, and the step that is kept."""

import importlib
import pickle
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxhooks as jh
from jaxhooks.engine import timeline
from jaxhooks.workdir.documents import Format
from tests import probe
from tests.debug.nan import jobs
from tests.debug.nan.faults import W, X, with_row
from tests.debug.nan.jobs import batches, hash_after

pytestmark = pytest.mark.gpu

FIXTURE = Path(__file__).parents[2] / "fixtures" / "failed_step_1"


def error_of(data, *hooks, run=jobs.train, **settings):
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        run(data, *(hooks or [jh.NanTensorHook()]), **settings)
    return caught.value


@pytest.fixture
def large_state(monkeypatch):
    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)


@pytest.mark.parametrize("steps_per_run", [1, 8, "auto"])
def test_the_error_names_the_step_the_metric_and_the_line(steps_per_run):
    error = error_of(batches(20, loss=[3]), steps_per_run=steps_per_run)
    assert (error.step, error.origin.step, error.origin.source) == (3, 3, jobs.LOSS_LINE)
    assert str(error).startswith("At step 3 the metric 'loss' is nan.")
    assert str(error.origin) in str(error)
    assert str(pickle.loads(pickle.dumps(error)).origin) == str(error.origin)


def test_the_guard_is_a_default_and_an_infinite_loss_counts():
    data = batches(9)
    data[2]["rate"][5] = 0
    error = error_of(data, jh.Hook(), default_hooks=True, steps_per_run=8)
    assert "At step 3 the metric 'loss' is -inf." in str(error)
    assert "log(0) gave -inf at [5]." in str(error)


@pytest.mark.parametrize("form", [list, iter])
def test_the_origin_is_in_the_step_before_the_loss_went_bad(form, mesh):
    error = error_of(form(batches(20, state=[6])), mesh=mesh, steps_per_run=4)
    assert (error.step, error.origin.step, error.origin.source) == (7, 6, jobs.STATE_LINE)


def test_a_loop_of_ones_own_gets_the_same_error(mesh_of):
    error = error_of(batches(20, state=[6]), run=jobs.loop, mesh=mesh_of(1))
    assert (error.step, error.origin.step, error.origin.source) == (7, 6, jobs.STATE_LINE)


def test_a_spoiled_leaf_is_named_and_never_saved(tmp_path):
    hooks = jh.NanTensorHook(), jh.CheckpointSaverHook(every_steps=4, keep=1)
    error = error_of(batches(20, state=[8]), *hooks, workdir=tmp_path)
    assert "At step 8 NaN or infinity was found in state['w']." in str(error)
    assert (error.origin.step, error.origin.source) == (8, jobs.STATE_LINE)
    assert jh.restore(tmp_path)["hash"] == hash_after(4)


@pytest.mark.parametrize("size", [8, 1 << 18], ids=["small", "large"])
@pytest.mark.parametrize("sharding", [None, jax.P("data")], ids=["whole", "split"])
def test_one_bad_value_is_found_in_a_leaf_of_any_size_type_and_sharding(size, sharding, mesh_of):
    def step(state, batch):
        spoiled = {name: x.at[-1].set(np.nan) for name, x in state.items() if "bad" in name}
        return state | spoiled, {"loss": 0.0}

    dtypes = {"bad": np.float32, "bad brain": jax.numpy.bfloat16, "good": np.complex64}
    state = {name: np.ones(size, dtype) for name, dtype in dtypes.items()}
    settings = {"state": state, "mesh": mesh_of(8), "sharding": sharding}
    error = error_of(batches(2), jh.NanTensorHook(time_limit=0), step_fn=step, **settings)
    assert "found in state['bad'], state['bad brain']." in str(error)


def test_a_state_that_begins_with_inf_trains_and_saves(tmp_path):
    def step(state, batch):
        new, metrics = jobs.step(state, batch)
        return new | {"mask": state["mask"]}, metrics

    state = probe.state() | {"mask": np.array([0, -np.inf], np.float32)}
    hooks = jh.NanTensorHook(), jh.CheckpointSaverHook(every_steps=4)
    data = batches(9, state=[7])
    error = error_of(data, *hooks, step_fn=step, state=state, workdir=tmp_path)
    assert (error.origin.spoiled, jh.latest_checkpoint(tmp_path)) == ("state['w']", 4)


def test_a_step_without_a_loss_has_its_state_guarded():
    def step(state, batch):
        return jobs.step(state, batch)[0], {}

    with pytest.warns(UserWarning, match="no metric named 'loss' to watch"):
        error = error_of(batches(30, state=[11]), step_fn=step)
    assert (error.step, error.origin.step) == (30, 11)
    with pytest.raises(ValueError, match="asks for the metric 'loss'"):
        jobs.train(batches(3), jh.NanTensorHook("loss"), step_fn=step)


def test_a_large_state_is_replayed_from_its_checkpoint(tmp_path, large_state):
    starts = []

    def data(done):
        starts.append(done)
        return batches(400, state=[333])[done:]

    hooks = jh.NanTensorHook(), jh.CheckpointSaverHook(every_steps=200)
    assert error_of(data, *hooks, workdir=tmp_path, steps_per_run=4).origin.step == 333
    assert 0 not in starts[1:]
    assert jh.debug.load_failed_step(tmp_path).state["hash"] == hash_after(332)


def test_the_error_still_comes_when_the_batches_are_gone(large_state, monkeypatch):
    monkeypatch.setattr(timeline, "KEPT_BATCH_BYTES", 0)
    error = error_of(iter(batches(3000, loss=[2900])), steps_per_run=8)
    assert (error.step, error.origin) == (2900, None)
    assert "unknown, because the batches are gone" in str(error)


def test_the_error_still_comes_when_the_nan_does_not_come_again():
    class OnlyOnce(jh.Hook):
        halted = False
        halt_on = ("loss",)

        def feed(self, step):
            return {"offset": np.float32("nan" if step == 3 and not self.halted else 0)}

        def on_halt(self, ctx):
            self.halted = True

    def step(state, batch, offset):
        return probe.step(state, batch)[0], {"loss": offset}

    error = error_of(batches(5), OnlyOnce(), jh.NanTensorHook(), step_fn=step)
    assert (error.step, error.origin) == (3, None)
    assert "unknown, because step 3 stays finite" in str(error)


def test_the_error_still_comes_when_time_is_up():
    error = error_of(batches(9, loss=[3]), jh.NanTensorHook(time_limit=1e-9))
    assert (error.step, error.origin) == (3, None)
    assert "unknown, because" in str(error)
    error = error_of(batches(9, loss=[3]), jh.NanTensorHook(time_limit=0))
    assert str(error) == "At step 3 the metric 'loss' is nan."


def test_the_error_still_comes_when_the_step_cannot_be_kept(tmp_path):
    (tmp_path / "nan").write_text("in the way")
    error = error_of(batches(9, loss=[3]), workdir=tmp_path)
    assert error.origin.step == 3
    assert "Step 3 could not be kept in the workdir" in str(error)


def test_a_convolution_that_ran_past_its_nan_is_taken_back(mesh_of):
    def step(state, batch):
        features = nn.Conv(1, (2,), use_bias=False).apply({"params": state}, batch[..., None])
        return {"kernel": state["kernel"] + 1}, {"loss": features.mean()}

    data = [with_row(X, 3, np.nan) if number == 5 else X for number in range(1, 21)]
    state = {"kernel": np.zeros((2, 1, 1), np.float32)}
    settings = {"step_fn": step, "state": state, "steps_per_run": 8}
    origin = error_of(data, **settings).origin
    assert (origin.step, origin.leaf, origin.rows) == (5, "batch", (3,))
    result = jobs.train(data, jh.NanTensorHook(action="stop"), **settings)
    assert (result.step, result.state["kernel"].max()) == (4, 4)


@pytest.mark.slow
@pytest.mark.devices(8)
def test_the_failed_step_of_a_sharded_model_runs_alone(tmp_path):
    def build():
        return jh.make_state(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), optimizer)

    def loss(model, batch, key, shift):
        noise = jax.random.uniform(key, batch.shape)
        return jnp.sqrt(batch + shift + noise + 0 * model(batch)).mean()

    optimizer = optax.sgd(0.1)
    step_fn, constants = jh.make_step(loss, optimizer), {"shift": np.float32(9)}
    data = [X, X, with_row(X, 6, -20), X]
    mesh = jh.make_mesh(data=4, model=2)
    settings = {"mesh": mesh, "sharding": [("kernel", P(None, "model"))], "constants": constants}
    error = error_of(data, step_fn=step_fn, state=build, seed=1, workdir=tmp_path, **settings)
    assert (error.origin.operation, error.origin.file) == ("sqrt", __file__)
    assert f"jh.debug.load_failed_step({str(tmp_path)!r})" in str(error)
    assert (tmp_path / "nan" / "report.txt").read_text() == f"{error}\n"

    failed = jh.debug.load_failed_step(tmp_path, like=build)
    assert (failed.step, list(failed.keywords)) == (3, ["key"])
    np.testing.assert_array_equal(failed.batch, data[2])
    _, metrics = jax.jit(step_fn)(failed.state, failed.batch, **failed.keywords, **constants)
    assert np.isnan(metrics["loss"])


def test_only_the_latest_failed_step_is_kept(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no failed step"):
        jh.debug.load_failed_step(tmp_path)
    for step in (5, 2):
        error_of(batches(9, loss=[step]), workdir=tmp_path)
    assert [folder.name for folder in (tmp_path / "nan" / "checkpoints").iterdir()] == ["2"]


def test_a_failed_step_of_format_1_opens():
    failed = jh.debug.load_failed_step(FIXTURE, probe.state(), batch_like=batches(1)[0])
    assert (failed.step, failed.state["hash"]) == (3, hash_after(2))
    assert np.isnan(jobs.step(failed.state, failed.batch, **failed.keywords)[1]["loss"])


def test_a_failed_step_of_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxhooks.checkpointing.failed_steps.FORMAT", Format(2))
        error_of(batches(9, loss=[3]), workdir=tmp_path)
    with pytest.raises(RuntimeError, match="has format 2, but this jaxhooks reads up to format 1"):
        jh.debug.load_failed_step(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"action": "ignore"}, ValueError, "action must be one of 'raise', 'stop', 'skip'"),
        ({"metrics": 3}, TypeError, "metrics must be a name or a list of names"),
        ({"metrics": [], "action": "skip"}, ValueError, "needs a metric to watch"),
        ({"max_skips": 0}, ValueError, "max_skips must be a whole number of at least 1"),
        ({"max_rollbacks": 1.5}, ValueError, "max_rollbacks must be a whole number"),
        ({"time_limit": -1}, ValueError, "time_limit must be a positive number of seconds"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jh.NanTensorHook(**arguments)


def test_a_backward_rule_is_named_inside_a_jit_that_training_has_traced(mesh_of):
    clipped = jax.custom_vjp(lambda x: x)

    def backward(_, gradient):
        return (gradient / jnp.abs(gradient),)

    clipped.defvjp(lambda x: (x, None), backward)
    layer = jax.jit(lambda h: clipped(h))
    origin = origin_with_make_step(lambda w, x: jax.nn.relu(layer(x @ w)).mean(), X, mesh_of(1))
    assert (origin.source, origin.phase) == ("return (gradient / jnp.abs(gradient),)", "backward")


def test_the_first_use_of_a_bad_batch_is_the_users_and_not_that_of_make_step(mesh_of):
    batch = with_row(X, 5, np.nan)
    origin = origin_with_make_step(lambda w, x: (x @ w).mean(), batch, mesh_of(1), micro_batches=2)
    assert (origin.leaf, origin.rows) == ("batch", (5,))
    assert f"first used by dot_general at {__file__}:" in str(origin)


def origin_with_make_step(loss_fn, batch, mesh, **options):
    optimizer = optax.sgd(0.1)
    step, state = jh.make_step(loss_fn, optimizer, **options), jh.make_state(W, optimizer)
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        jh.train(step, state, [batch], mesh=mesh, hooks=[jh.NanTensorHook()], default_hooks=False)
    return caught.value.origin


def masking_step(state, batch):
    new, metrics = jobs.step(state, batch)
    return new | {"buffer": {"priority": jnp.log(1.0 * (state["count"] < 2))}}, metrics


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_leaf_that_is_to_become_infinite_can_be_ignored_as_the_error_says(tmp_path, action):
    def train(data, **options):
        guard, state = jh.NanTensorHook(**options), probe.state() | {"buffer": {"priority": 0.0}}
        saver = jh.CheckpointSaverHook(every_steps=4)
        return jobs.train(data, guard, saver, step_fn=masking_step, state=state, workdir=tmp_path)

    advice = re.escape("give NanTensorHook(ignore='^buffer/priority$')")
    with pytest.raises(jh.NanLossDuringTrainingError, match=advice):
        train(batches(6))
    assert train(batches(6), action=action, ignore="^buffer/priority$").state["count"] == 6
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        train(batches(8, state=[8]), ignore="priority")
    assert caught.value.origin.spoiled == "state['w']"
    with pytest.raises(ValueError, match=r"ignore='prioritee' matches no leaf.*buffer/priority"):
        train(batches(8), ignore="prioritee")


def test_an_installed_package_is_a_library_and_the_report_has_a_line_of_the_users(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "their_losses.py").write_text(
        "import jax.numpy as jnp\n"
        "def loss(batch): return jnp.log(batch['rate']).mean()\n"
        "def step(state, batch): return state + 1, {'loss': loss(batch)}\n"
    )
    monkeypatch.syspath_prepend(folder)
    theirs = importlib.import_module("their_losses")

    def step(state, batch):
        return state + 1, {"loss": theirs.loss(batch)}

    origin = error_of(batches(4, loss=[3]), step_fn=step, state=0).origin
    assert (origin.file, "theirs.loss(batch)" in origin.source) == (__file__, True)
    assert f"It lies in an installed package, at {folder}/their_losses.py:2" in origin.notes

    origin = error_of(batches(4, loss=[3]), step_fn=theirs.step, state=0).origin
    assert (origin.file, origin.line) == (str(folder / "their_losses.py"), 2)
    assert origin.notes[-1].startswith(f"Your own code is at {probe.__file__}:")
