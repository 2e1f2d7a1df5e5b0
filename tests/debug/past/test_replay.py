"""Going back to any step of a job, along the course that it took."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import members, probe
from tests.debug.past import jobs
from tests.engine import released_jobs

pytestmark = pytest.mark.gpu


def step(state, batch, key, rate=1.0):
    """As the probe's, but batches 7 and 23 of a job with a `rate` of 2 give NaN."""
    state, metrics = probe.step(state, batch)
    is_bad = (rate == 2) & ((metrics["loss"] == 7) | (metrics["loss"] == 23))
    noise = jax.random.normal(key) * rate
    loss = jnp.where(is_bad, jnp.nan, metrics["loss"] + state["w"][0] + noise)
    return state | {"w": state["w"] + noise}, {"loss": loss}


def job(workdir, **settings):
    given = {"step_fn": step, "state": probe.state(), "batches": probe.batches_from, "seed": 1}
    return given | {"workdir": workdir, "mesh": jobs.one_device()} | settings


def files_of(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


class Witness(jh.Hook):
    """Keeps what each step that stands was given."""

    schedule = jh.Schedule(every_steps=1)

    def __init__(self):
        self.seen = {}

    def before_step(self, ctx, call):
        self.seen[call.step] = int(call.state["hash"]), int(call.batch["id"][0])

    def agrees_with(self, past):
        return self.seen[past.step] == (int(past.state["hash"]), int(past.batch["id"][0]))


def test_it_gives_what_the_step_was_given_and_leaves_the_workdir_alone(tmp_path, mesh, capsys):
    hooks = [jh.CheckpointSaverHook(every_steps=100), jh.FeedFnHook(lambda s: {"rate": 1 / s})]
    own = job(tmp_path, hooks=[*hooks, history := jh.HistoryHook()], steps=330, mesh=mesh)
    jh.train(**own)
    before = files_of(tmp_path)
    for at in (1, 101, 234, 330):
        past = jh.debug.replay(**own, at=at)
        assert (past.step, past.verified, past.doubt) == (at, True, "")
        assert past.state["hash"] == probe.hash_after(at - 1)
        assert past.batch["id"].tolist() == [at] * probe.ROWS
        assert past.keywords["rate"] == np.float32(1 / at)
        assert past.metrics["loss"] == history.metrics["loss"][at - 1]
    assert step(past.state, past.batch, **past.keywords)[0]["hash"] == probe.hash_after(330)
    assert files_of(tmp_path) == before
    assert "/234" in capsys.readouterr().err  # its progress


def test_it_starts_at_the_nearest_checkpoint_that_can_be_read(tmp_path, caplog):
    starts = []

    def batches(done):
        starts.append(done)
        return probe.batches_from(done)

    own = job(tmp_path, batches=batches, steps=40)
    jh.train(**own, hooks=[jh.CheckpointSaverHook(every_steps=10, keep=3)])
    for at in (31, 30, 5):
        assert jh.debug.replay(**own, at=at).verified
    assert starts == [0, 30, 20, 0]
    (record := tmp_path / "checkpoints/30/record.json").write_bytes(record.read_bytes()[::-1])
    assert jh.debug.replay(**own, at=35).verified
    assert starts[-1] == 20


@pytest.mark.slow
@settings(max_examples=5)
@given(at=st.integers(1, 40), is_generator=st.booleans())
@pytest.mark.parametrize("action", ["rollback", "skip"])
def test_it_follows_rollbacks_and_skips_whose_checkpoints_are_gone(
    action, guarded, at, is_generator
):
    workdir, witness = guarded[action]
    batches = probe.batches_from(0) if is_generator else probe.batches_from
    past = jh.debug.replay(**job(workdir, constants={"rate": 2.0}, batches=batches), at=at)
    assert past.verified
    assert witness.agrees_with(past)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    found = {}
    for action in ("rollback", "skip"):
        found[action] = workdir, witness = tmp_path_factory.mktemp(action), Witness()
        for steps in (12, 40):
            hooks = [jh.NanTensorHook(action=action), jh.CheckpointSaverHook(every_steps=5, keep=1)]
            jh.train(**job(workdir, constants={"rate": 2.0}), steps=steps, hooks=[*hooks, witness])
    assert (found["rollback"][1].seen[40][1], jh.checkpoints(workdir)) == (43, [40])
    return found


def with_a_later_gap(done):
    return (probe.batch(number + (number > 2)) for number in itertools.count(done + 1))


@pytest.mark.parametrize(
    "change", [{"seed": 2}, {"constants": {"rate": 1.001}}, {"batches": with_a_later_gap}]
)
@pytest.mark.parametrize("reduce", ["last", "mean"])
def test_it_says_when_it_no_longer_gets_the_same_numbers(change, reduce, tmp_path, caplog):
    hooks = [jh.SummarySaverHook(every_steps=10, reduce=reduce)]
    jh.train(**job(tmp_path), steps=5000, hooks=hooks)
    assert jh.debug.replay(**job(tmp_path), at=3).verified
    past = jh.debug.replay(**job(tmp_path) | change, at=3)
    assert not past.verified
    assert "0 the metric 'loss' is" in past.doubt
    assert past.doubt in caplog.text


def test_a_state_that_differs_shows_though_no_metric_does(tmp_path):
    jh.train(**job(tmp_path), steps=9)
    other = lambda state, batch, key: step(state | {"count": state["count"] * 2}, batch, key)  # noqa: E731
    past = jh.debug.replay(**job(tmp_path, step_fn=other), at=4)
    assert "at step 9 count is not as it was saved" in past.doubt


@pytest.mark.parametrize("saved_every", [4, 100])
def test_a_source_that_does_not_repeat_itself_resumes_but_is_not_replayed(saved_every, tmp_path):
    random = np.random.default_rng(0)

    def noise(done):
        while True:
            yield probe.batch(random.integers(1 << 20))

    own = {"step_fn": probe.step, "state": probe.state(), "batches": noise, "workdir": tmp_path}
    for steps in (6, 12):
        hooks = [jh.CheckpointSaverHook(every_steps=saved_every)]
        assert jh.train(**own, steps=steps, hooks=hooks).step == steps
    with pytest.raises(jh.ReplayError, match="gives other batches than the job had, so step 5"):
        jh.debug.replay(**own, at=5)


def test_it_says_when_a_hook_has_replaced_the_state_on_the_way(tmp_path):
    def halve(ctx):
        ctx.replace_state(ctx.state | {"w": ctx.state["w"] / 2})

    own = job(tmp_path, state=probe.state() | {"w": np.zeros(100, "f4")})
    hooks = [jh.CallbackHook(halve, every_steps=7), jh.CheckpointSaverHook(every_steps=14)]
    jh.train(**own, steps=20, hooks=hooks)
    assert "replaced the state after step 7" in jh.debug.replay(**own, at=9).doubt
    assert jh.debug.replay(**own, at=16).verified


def test_it_follows_the_values_that_hooks_set_and_feed_through_a_resume_and_a_rollback(tmp_path):
    def hooks():
        return [*released_jobs.steering_hooks(), jh.NanTensorHook(action="rollback")]

    own, witness = job(tmp_path, step_fn=released_jobs.steered_step), Witness()
    own["batches"] = released_jobs.marked_batches([17])
    for steps in (9, 22):
        saver = jh.CheckpointSaverHook(every_steps=12, keep=1)
        jh.train(**own, steps=steps, hooks=[*hooks(), saver, witness])
    for at in (4, 10, 13, 21):
        past = jh.debug.replay(**own, hooks=hooks(), at=at)
        assert witness.agrees_with(past) and past.verified


def test_it_follows_the_journal_of_a_stored_job(tmp_path):
    workdir = shutil.copytree(Path(__file__).parents[2] / "fixtures/jobs-3/steered", tmp_path / "a")
    whole = released_jobs.steered(tmp_path / "whole", 12, [witness := Witness()])
    probe.assert_same_bits(released_jobs.steered(workdir, 12).state, whole.state)
    own = job(workdir, step_fn=released_jobs.steered_step, batches=released_jobs.marked_batches())
    assert witness.agrees_with(jh.debug.replay(**own, hooks=released_jobs.steering_hooks(), at=8))


def test_it_goes_to_the_step_of_a_nan_and_into_a_running_job(tmp_path):
    own, seen = job(tmp_path, constants={"rate": 2.0}), []

    def replay(ctx):
        jh.restore(tmp_path, step=3, wait_secs=60)
        seen.append(jh.debug.replay(**own, at=2))

    look = jh.CallbackHook(replay, every_steps=5)
    with pytest.raises(jh.NanLossDuringTrainingError):
        jh.train(**own, hooks=[look, jh.CheckpointSaverHook(every_steps=3)])
    assert seen[0].verified
    past = jh.debug.replay(**own, at=7)
    assert np.isnan(past.metrics["loss"])
    assert past.state["hash"] == probe.hash_after(6)
    assert "failed after step 6, and may never have taken" in jh.debug.replay(**own, at=9).doubt


def test_a_hook_feeds_with_the_state_that_it_had(tmp_path):
    class Plateau(jh.Hook):
        schedule, rate = jh.Schedule(every_steps=10), 1.0

        def at_pause(self, ctx):
            self.rate /= 4

        def feed(self, step):
            return {"rate": self.rate}

        def get_state(self):
            return self.rate

        def set_state(self, saved):
            self.rate = saved

    own = job(tmp_path, hooks=[hook := Plateau(), jh.CheckpointSaverHook(every_steps=10)])
    jh.train(**own, steps=30)
    past = jh.debug.replay(**own, at=15)
    assert (past.keywords["rate"], past.verified, hook.rate) == (0.25, True, 1 / 64)
    unsaved = own | {"workdir": None}  # so it starts as the hook did before its first job
    assert (jh.debug.replay(**unsaved, at=5).keywords["rate"], hook.rate) == (1, 1 / 64)
    assert jh.debug.diff(unsaved, unsaved | {"hooks": [Plateau()]}, steps=5) is None


def test_a_fork_goes_back_to_its_parent_only_if_it_is_told_of_it(tmp_path):
    jh.train(**job(tmp_path / "parent"), steps=5)
    own = job(tmp_path / "fork", seed=9, start_from=jh.Fork(tmp_path / "parent"))
    jh.train(**own, steps=20, hooks=[jh.CheckpointSaverHook(every_steps=10, keep=1)])
    assert jh.debug.replay(**own, at=8).verified
    with pytest.raises(jh.ReplayError, match=r"forked at step 5.*Give its start_from="):
        jh.debug.replay(**own | {"start_from": None}, at=8)
    with pytest.raises(jh.ReplayError, match="one of the job's parent"):
        jh.debug.replay(**own, at=5)


@pytest.mark.slow
def test_it_looks_at_one_member_of_a_population(tmp_path):
    configs = members.configs(3, m0=4)
    members.train(configs, steps=9, workdir=tmp_path, hooks=[jh.NanTensorHook(time_limit=0)])
    own = members.step, members.init, members.batches_from
    given = {"members": configs, "workdir": tmp_path, "mesh": jobs.one_device()}
    past = jh.debug.replay(*own, at=7, member=2, **given)
    assert past.verified
    members.assert_close(past.state, members.alone(configs[2], steps=6).state)
    assert past.read("metrics/loss")["metrics/loss"] == pytest.approx(past.metrics["loss"])
    with pytest.raises(ValueError, match="the last step of member 0 is 4"):
        jh.debug.replay(*own, at=7, member=0, **given)
    with pytest.raises(ValueError, match="Name one with member="):
        jh.debug.replay(*own, at=7, **given)


def test_what_cannot_be_replayed_is_refused(tmp_path):
    jh.train(**job(tmp_path), steps=5)
    for change, error, message in [
        ({"at": 6}, ValueError, "at is 6, but the last step of the job is 5"),
        ({"at": 0}, ValueError, "at must be a whole number"),
        ({"workdir": tmp_path / "typo"}, FileNotFoundError, "There is no folder"),
        ({"step": 3}, TypeError, "arguments of jh.train.*'step'"),
        ({"batches": probe.batches(2)}, jh.ReplayError, "batches end after step 2"),
    ]:
        with pytest.raises(error, match=message):
            jh.debug.replay(**job(tmp_path, at=4) | change)
    assert not (tmp_path / "typo").exists()
    past = jh.debug.replay(**job(None), at=4)
    assert (past.verified, past.state["hash"]) == (False, probe.hash_after(3))


@pytest.mark.parametrize("window", [[1.0], {"reduce": "function", "held": {}, "counts": {}}])
def test_a_hooks_state_may_look_like_that_of_a_summary_saver(window, tmp_path):
    class Mine(jh.Hook):
        def get_state(self):
            return {"seen": 3, "window": window}

    hooks = [Mine(), jh.SummarySaverHook(every_steps=1)]
    jh.train(**job(tmp_path, steps=9, hooks=hooks))
    assert jh.debug.replay(**job(tmp_path, hooks=hooks), at=3).verified


@pytest.mark.parametrize(
    "name", ["jobs-2/directions_left_to_the_default", "jobs-3/directions_given"]
)
def test_a_stored_job_tells_that_its_curves_are_means(name):
    given = {"workdir": Path(__file__).parents[2] / "fixtures" / name, "mesh": jobs.one_device()}
    assert jh.debug.replay(released_jobs.rising_scores, 0.0, None, at=4, **given).verified


def test_a_released_workdir_replays(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/workdir-1", workdir := tmp_path / "old")

    def old_step(state, batch):
        new, metrics = probe.step(state["probe"], batch)
        return {"probe": new}, metrics

    given = {"workdir": workdir, "mesh": jobs.one_device()}
    past = jh.debug.replay(old_step, {"probe": probe.state()}, probe.batches_from, at=3, **given)
    assert past.state["probe"]["hash"] == probe.hash_after(2)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "nnx", "plain"])
def test_a_mislabelled_row_is_found_among_256(library):
    own = jobs.job(jobs.batches(60, at2=[200], at60=[137, 5]), library)
    assert sorted(jh.debug.replay(**own, at=60).culprit_rows()) == [5, 137]
    assert jh.debug.replay(**own, at=2).culprit_rows()[0] == 200  # which hardly shows so early


@pytest.mark.heavy
def test_the_console_opens_at_a_past_step_and_steps_on(tmp_path):
    script = "from tests.debug.past.test_replay import job as _job\ndef job(): return _job(None)"
    (tmp_path / "train.py").write_text(script)
    hooks = [jh.CheckpointSaverHook(every_steps=10), jh.SummarySaverHook(every_steps=1)]
    jh.train(**job(tmp_path / "run"), steps=30, hooks=hooks)
    before = files_of(tmp_path / "run")

    def debug(at, typed=""):
        command = ["debug", "replay", f"{tmp_path}/train.py:job", tmp_path / "run", "--at", at]
        given = {"cwd": Path(__file__).parents[3], "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-m", "jaxhooks", *command], input=typed, **given)

    done = debug("17", "print batch/id\nstep 2\nprint ops/reduce_max\nsource ops/reduce_max\n")
    assert done.returncode == 0, done.stderr
    for text in ("held before step 17", "has matched", "[17 17", "uint32[]: 19", '["id"].max()'):
        assert text in done.stdout
    assert files_of(tmp_path / "run") == before
    (tmp_path / "train.py").write_text(f"{script} | {{'seed': 2}}")
    changed = debug("11", "step 2\n").stderr
    assert "it has taken no step" in changed
    assert changed.count("not what the job computed: at step 11") == 1
    refused = debug("31")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "the last step of the job is 30" in refused.stderr
