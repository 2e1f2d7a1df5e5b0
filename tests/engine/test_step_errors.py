"""A step that raises on the devices is a halt like any other."""

import contextlib
import pickle
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax.experimental import checkify, io_callback

import jaxhooks as jh
from jaxhooks.checkpointing.store import CheckpointStore
from tests import probe
from tests.debug.nan import jobs


class BadBatch(ValueError):
    pass


def refusing(*bad, times=None, secs=0):
    """The probe's step, with a callback that raises for those batches."""
    raised = []

    def check(number):
        if number in bad and len(raised) != times:
            time.sleep(secs)
            raised.append(number)
            raise BadBatch(f"batch {number}")
        return number

    def step(state, batch):
        number = batch["id"].max()
        return probe.step(state, {"id": jax.pure_callback(check, jax.typeof(number), number)})

    return step


def with_error_if(state, batch):
    return probe.step(state, eqx.error_if(batch, batch["id"].max() == 5000, "a bad batch"))


def notes(caught):
    return "\n".join(caught.value.__notes__)


def test_the_step_before_is_saved_and_the_error_names_the_step_which_is_kept(tmp_path):
    seen = probe.Recorder()
    with pytest.raises(jax.errors.JaxRuntimeError, match="a bad batch") as caught:
        probe.train(step_fn=with_error_if, steps=9000, workdir=tmp_path, hooks=[seen])
    assert "Step 5000 raised this. Training went back to step 4999." in notes(caught)
    assert seen.steps == list(range(1, 5000))
    assert probe.saved_steps(tmp_path) == [0, 4999]
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(4999)

    failed = jh.debug.load_failed_step(tmp_path)
    assert (failed.step, failed.state["hash"]) == (5000, probe.hash_after(4999))
    with pytest.raises(Exception, match="a bad batch"):
        with_error_if(failed.state, failed.batch, **failed.keywords)
    assert probe.train(steps=5010, workdir=tmp_path).state["hash"] == probe.hash_after(5010)


@pytest.mark.parametrize("steps_per_run", ["auto", 1, 50])
@pytest.mark.parametrize("bad", [1, 21, 37])
def test_the_error_is_the_users_own_wherever_it_falls(tmp_path, mesh, steps_per_run, bad):
    settings = {"mesh": mesh, "workdir": tmp_path, "steps_per_run": steps_per_run}
    hooks = [jh.CheckpointSaverHook(every_steps=20)]
    with pytest.raises(BadBatch) as caught:
        probe.train(iter(probe.batches(60)), step_fn=refusing(bad, 39), hooks=hooks, **settings)
    assert str(caught.value) == f"batch {bad}"
    assert notes(caught).startswith(f"Step {bad} raised this.")
    assert jh.restore(tmp_path, step=bad - 1)["hash"] == probe.hash_after(bad - 1)
    assert str(pickle.loads(pickle.dumps(caught.value))) == f"batch {bad}"


@pytest.mark.parametrize("bad", [3, 40])
def test_the_way_back_gathers_the_blocks_of_epochs_again(tmp_path, mesh, bad, monkeypatch):
    monkeypatch.setattr("jaxhooks.data.layouts.BLOCK_BYTES", 256 << 10)
    data = jh.epochs({"id": np.arange(1, 61, dtype="u4").repeat(16384)}, 16384, shuffle=False)
    with pytest.raises(BadBatch) as caught:
        probe.train(data, step_fn=refusing(bad), mesh=mesh, workdir=tmp_path)
    assert notes(caught).startswith(f"Step {bad} raised this.")
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(bad - 1)
    assert set(np.asarray(jh.debug.load_failed_step(tmp_path).batch["id"])) == {bad}


@pytest.mark.parametrize("kind", ["io_callback", "debug.callback", "checkify", "in a scan"])
def test_any_kind_of_run_time_error_is_traced_to_its_step(kind):
    def check(number):
        if number == 23:
            raise BadBatch("no")

    def step(state, batch):
        number = batch["id"].max()
        if kind == "io_callback":
            io_callback(check, None, number, ordered=True)
        elif kind == "debug.callback":
            jax.debug.callback(check, number)
        elif kind == "checkify":
            error, _ = checkify.checkify(lambda: checkify.check(number != 23, "no"))()
            jax.debug.callback(lambda error: error.throw(), error)
        else:
            jax.lax.scan(lambda _, x: (jax.debug.callback(check, x), None), None, batch["id"])
        return probe.step(state, batch)

    with pytest.raises(ValueError, match="no") as caught:
        probe.train(step_fn=step, steps=40, default_hooks=False)
    assert notes(caught) == "Step 23 raised this. Training went back to step 22."
    jax.effects_barrier()


@pytest.mark.parametrize(("steps_per_run", "bad"), [("auto", 30), (30, 30), (1000, 30), (1000, 32)])
def test_a_loop_goes_back_too(tmp_path, steps_per_run, bad):
    """The callback is slow, so that no error is known by the time its dispatch returns."""

    def train():
        settings = {"workdir": tmp_path, "steps_per_run": steps_per_run}
        with jh.Loop(refusing(bad, secs=0.05), probe.state(), **settings) as loop:
            for batch in probe.batches(200):
                jax.block_until_ready(loop.advance(batch))
                done.append(loop.step)

    done = []
    with pytest.raises(BadBatch) as caught:
        train()
    assert notes(caught).startswith(f"Step {bad} raised this.")
    assert done[-1] <= bad
    assert jh.restore(tmp_path, step=bad - 1)["hash"] == probe.hash_after(bad - 1)


def test_a_state_too_large_to_copy_goes_back_through_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxhooks.engine.timeline.SMALL_STATE_BYTES", 0)
    hooks = [jh.CheckpointSaverHook(every_steps=100)]
    with pytest.raises(BadBatch):
        probe.train(step_fn=refusing(170), workdir=tmp_path, hooks=hooks, steps_per_run=32)
    assert probe.saved_steps(tmp_path) == [0, 100, 169]
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(169)


def test_an_error_that_does_not_come_again_still_ends_the_job_and_loses_nothing(tmp_path):
    with pytest.raises(BadBatch) as caught:
        probe.train(step_fn=refusing(13, times=1), steps=20, steps_per_run=10, workdir=tmp_path)
    assert "raised this. The second time it raised nothing" in notes(caught)
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(jh.latest_checkpoint(tmp_path))
    assert jh.latest_checkpoint(tmp_path) >= 13


def test_where_there_is_no_way_back_the_note_says_why_and_nothing_wrong_is_saved(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxhooks.engine.timeline.SMALL_STATE_BYTES", 0)
    state = probe.state() | {"w": np.zeros(100, "f4")}  # too many numbers for the journal
    hooks = [jh.CallbackHook(lambda ctx: ctx.replace_state(state), every_steps=10)]
    with pytest.raises(BadBatch) as caught:
        probe.train(
            step_fn=refusing(13), state=state, steps_per_run=10, workdir=tmp_path, hooks=hooks
        )
    assert notes(caught).startswith(
        "One of the steps 11 to 20 raised this. Training cannot go back, because a hook has changed"
    )
    assert probe.saved_steps(tmp_path) == [0]


def test_a_nan_before_the_error_is_dealt_with_first(tmp_path):
    def step(state, batch):
        return jobs.step(eqx.error_if(state, jnp.isinf(state["w"]).any(), "spoiled"), batch)[0], {
            "loss": jnp.log(batch["gap"]).mean()
        }

    hooks = [jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=10)]
    result = jobs.train(jobs.batches(20, state=[13]), *hooks, step_fn=step, workdir=tmp_path)
    assert result.state["hash"] == jobs.hash_after(20, but=[11, 12, 13])


@pytest.mark.parametrize("flag", [jax.debug_nans, jax.debug_infs])
@pytest.mark.parametrize("run", [jobs.train, jobs.loop])
def test_jaxs_own_nan_checks_give_the_usual_report(flag, run):
    with flag(True), pytest.raises(jh.NanLossDuringTrainingError) as caught:
        run(jobs.batches(9, loss=[5]))
    assert (caught.value.step, caught.value.origin.source) == (5, jobs.LOSS_LINE)


def test_a_weak_zero_is_promoted_as_scan_does_also_on_a_resume(tmp_path, caplog):
    def step(state, batch):
        return {"sum": state["sum"] + batch.mean(), "n": state["n"] + 1}, {"loss": batch.mean()}

    data, start = np.arange(48, dtype="f4").reshape(6, 8) / 3, {"sum": 0, "n": 0}
    expected, _ = jax.lax.scan(step, start, data)
    evaluate = jh.EvalHook(lambda state, _: state, [data[0]], every_steps=3)
    for steps in (3, 6):
        result = jh.train(step, start, list(data), steps=steps, workdir=tmp_path, hooks=[evaluate])
    for state in (result.state, jh.restore(tmp_path, like=result.state)):
        assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, expected)
    assert result.state["sum"] == result.metrics["eval/sum"] == pytest.approx(expected["sum"])
    assert jh.restore(tmp_path, like=start)["sum"] == result.state["sum"]
    assert "differs" not in caplog.text


def test_a_large_weak_leaf_is_promoted_and_replayed_too(tmp_path):
    def step(state, batch):
        return state + batch["rate"].mean(), {"loss": jnp.log(batch["rate"]).mean()}

    for steps in (2, 4, 9):
        with contextlib.suppress(jh.NanLossDuringTrainingError):
            data = jobs.batches(9, loss=[7])
            jh.train(step, jnp.full(2**15, 0), data, steps=steps, workdir=tmp_path)
    np.testing.assert_array_equal(jh.debug.load_failed_step(tmp_path).state, np.float32(12))


def test_a_job_past_step_two_to_the_32_resumes_with_the_same_bits(tmp_path):
    def step(state, batch, key):
        return state + jax.random.normal(key), {"loss": state}

    def train(workdir, *ends):
        store = CheckpointStore(epath.Path(workdir))
        store.save(2**32 - 2, jnp.float32(0), record, metrics={}, keep=None)
        store.wait()
        for steps in ends:
            result = jh.train(step, np.float32(0), None, steps=steps, seed=1, workdir=workdir)
        return result.step, float(result.state)

    record = {"data": [{"batches": 0, "bookmark": None}], "unwatched": []}
    record |= {"hooks": {}, "pauses": {}, "metrics": {}}
    assert train(tmp_path / "a", 2**32 + 1, 2**32 + 3) == train(tmp_path / "b", 2**32 + 3)


@pytest.mark.parametrize("steps_per_run", ["auto", 200])
def test_a_run_holds_a_bounded_amount_of_large_metrics(steps_per_run):
    def step(state, batch):
        return state + 1, {"loss": state, "image": jnp.full(2**20, state)}

    seen = probe.Recorder()
    probe.train(step_fn=step, state=0.0, steps=40, hooks=[seen], steps_per_run=steps_per_run)
    assert max(map(len, seen.runs)) <= 4


class Sealed(Exception):
    def __init_subclass__(cls):
        raise TypeError("no")


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(2, "gone", "a.txt"), ExceptionGroup("both", [KeyError(1)]), Sealed("x")],
    ids=repr,
)
def test_an_error_of_any_class_keeps_its_text_and_its_fields(error):
    def fail():
        raise error

    def step(state, batch):
        jax.debug.callback(fail)
        return probe.step(state, batch)

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        probe.train(step_fn=step, steps=1)
    assert (str(caught.value), notes(caught)[:19]) == (str(error), "Step 1 raised this.")
    own = caught.value.__cause__ if type(error) is Sealed else caught.value
    assert isinstance(own, type(error))
    for field in ("errno", "filename", "exceptions"):
        assert getattr(own, field, None) == getattr(error, field, None)


def solving(state, batch):
    """As a solver does, it raises for weights that are not finite. The loss need not show them."""
    w = eqx.error_if(state["w"], ~jnp.isfinite(state["w"]).all(), "the solver failed")
    return jobs.step(state | {"w": w}, eqx.error_if(batch, batch["id"][0] == 99, "no 99"))


def solving_in_a_loop(data, *hooks, **settings):
    with jh.Loop(solving, probe.state(), hooks=hooks, default_hooks=False, **settings) as job:
        for batch in data:
            if not job.should_stop:
                loss = job.advance(batch)["loss"]
                assert np.isnan(loss) if job.step < batch["id"][0] and job.should_stop else loss
    return job.result


def solving_in_train(data, *hooks, **settings):
    return jobs.train(data, *hooks, step_fn=solving, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "steps_per_run", "loss"),
    [(solving_in_train, 13, []), (solving_in_train, 50, [13]), (solving_in_a_loop, "auto", [])],
)
def test_a_nan_that_makes_the_next_step_raise_gets_its_report_and_its_action(
    run, steps_per_run, loss, tmp_path
):
    def train(action, *hooks, **settings):
        guard = jh.NanTensorHook(action=action, time_limit=60 * (action == "raise"))
        data = jobs.batches(20, state=[13], loss=loss)
        return run(data, guard, *hooks, steps_per_run=steps_per_run, **settings)

    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        train("raise")
    line = jobs.LOSS_LINE if loss else jobs.STATE_LINE
    assert (caught.value.origin.step, caught.value.origin.source) == (13, line)
    stopped = train("stop")
    assert (stopped.stop_reason, stopped.state["hash"]) == ("nan", jobs.hash_after(12))
    assert train("skip").state["hash"] == jobs.hash_after(20, but=[13])
    rolled = train("rollback", jh.CheckpointSaverHook(every_steps=10), workdir=tmp_path)
    assert rolled.state["hash"] == jobs.hash_after(20, but=[11, 12, 13])


def test_a_step_that_raises_for_another_reason_gives_its_own_error_even_after_a_nan(tmp_path):
    hooks = jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=90)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no 99") as caught:
        solving_in_train(jobs.batches(100, state=[98]), *hooks, workdir=tmp_path)
    assert notes(caught).startswith("Step 91 raised this.")


@pytest.mark.parametrize("loss_shows_it", [True, False])
def test_a_member_whose_nan_makes_the_next_step_raise_is_retired(loss_shows_it):
    def step(x, batch, member):
        x = eqx.error_if(x, jnp.isnan(x), "the solver failed")
        new = x + 1 + 0 * jnp.log(member["end"] - x)
        return new, {"loss": new if loss_shows_it else x}

    result = jh.train(step, 0.0, None, steps=12, members=jh.grid(end=[4.5, 100.0]))
    failed, healthy = result.members
    assert (failed.failed_at, failed.origin.operation, healthy.state) == (6, "log", 12)


@pytest.mark.devices(2)
def test_a_loop_returns_no_metrics_that_a_failed_callback_has_made_up(mesh_of):
    def check(number):
        time.sleep(0.02)  # so that the dispatch returns first
        if number == 3:
            raise BadBatch("batch 3")
        return number

    def step(state, batch):
        number = jax.pure_callback(check, jax.typeof(batch.max()), batch.max())
        return state + 1, {"loss": 1.0 * number, "count": number}

    def train():
        with jh.Loop(step, 0, mesh=mesh_of(2)) as loop:
            seen.extend(loop.advance(np.full(2, number)) for number in range(1, 6))

    seen = []
    with pytest.raises(BadBatch):
        train()
    assert seen == [{"loss": 1, "count": 1}, {"loss": 2, "count": 2}]
