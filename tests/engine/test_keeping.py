"""A start never destroys what an earlier one meant to keep, and says nothing false of its model."""

import errno
import json
import logging
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.checkpointing.retention import DEFAULT_RULE, KeepRule, Retentions
from jaxhooks.workdir import files
from jaxhooks.workdir.lock import WorkdirLock
from tests import probe
from tests.cluster.processes import ROOT, note, run_cluster
from tests.debug.nan import jobs
from tests.storage.servers import run_with_bucket
from tests.summaries import readers

FIXTURES = ROOT / "tests/fixtures"
HELD_OUT = probe.batches(1)
LOSSES = [9.0, 5.0, 1.0, 4.0, 3.0, 6.0, 7.0, 8.0, 8.0, 8.0, 8.0, 0.5]  # by step


def score(state, batch):
    return {"loss": jnp.array(LOSSES)[state["count"]]}


def evaluating(**options):
    return jh.EvalHook(score, HELD_OUT, every_steps=1, **options)


def saving_each_step():
    """It leaves the pruning to the default saver."""
    return jh.CallbackHook(lambda ctx: ctx.request_save(), every_steps=1)


def adding(rate):
    return lambda state, batch: (state | {"w": state["w"] + rate}, {"loss": state["w"][0]})


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


class Keeper(jh.Hook):
    def begin(self, ctx):
        ctx.keep_checkpoints(lambda checkpoints: [1])


# Rules


def test_a_default_keeps_the_best_of_an_earlier_start_and_an_explicit_rule_does_not(tmp_path):
    saver = jh.CheckpointSaverHook(at_end=True, keep=1, keep_best="eval/loss")
    probe.train(steps=3, workdir=tmp_path, hooks=[evaluating(), saver])
    probe.train(steps=4, workdir=tmp_path)
    probe.train(steps=9, workdir=tmp_path, hooks=[jh.CheckpointSaverHook(every_steps=1)])
    assert jh.checkpoints(tmp_path) == [2, 3, 5, 6, 7, 8, 9]
    assert jh.best_checkpoint(tmp_path) == 2

    probe.train(steps=10, workdir=tmp_path, hooks=[jh.CheckpointSaverHook(at_end=True, keep=1)])
    assert jh.checkpoints(tmp_path) == [10]
    with pytest.raises(ValueError, match="at step 2, but that step has no checkpoint"):
        jh.best_checkpoint(tmp_path)


@pytest.mark.slow
def test_remembered_rules_go_on_applying(tmp_path):
    saver = jh.CheckpointSaverHook(at_end=True, keep_every=4, keep_best="eval/loss")
    probe.train(steps=3, workdir=tmp_path, hooks=[evaluating(), saver])
    probe.train(steps=12, workdir=tmp_path, hooks=[evaluating()])
    assert jh.best_checkpoint(tmp_path) == 11  # though this start had no reason to save it
    probe.train(steps=22, workdir=tmp_path, hooks=[saving_each_step()])
    assert jh.checkpoints(tmp_path) == [0, 2, 4, 11, 12, 16, 18, 19, 20, 21, 22]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "kept"),
    [
        ({"hooks": [Keeper(), saving_each_step()]}, [1]),
        ({"hooks": [evaluating(), jh.EarlyStoppingHook(min_delta=10)]}, [1, 2]),
        ({"hooks": [saving_each_step()], "default_hooks": False}, [1, 2, 3]),
        ({"hooks": [saving_each_step()]}, []),
    ],
    ids=["a function", "early stopping", "saves on request", "the default"],
)
def test_what_a_hook_has_kept_stays_when_the_hook_is_gone(tmp_path, first, kept):
    probe.train(steps=3, workdir=tmp_path, **first)
    probe.train(steps=8, workdir=tmp_path, hooks=[saving_each_step()])
    assert jh.checkpoints(tmp_path) == [*kept, 4, 5, 6, 7, 8]


@pytest.mark.slow
def test_restarts_of_an_unchanged_job_keep_no_more_than_one_start(tmp_path):
    for steps in (1, 3, 11, 16):
        hooks = [evaluating(), jh.EarlyStoppingHook(patience=99), saving_each_step()]
        probe.train(steps=steps, workdir=tmp_path, hooks=hooks, config={"started": steps})
    assert jh.checkpoints(tmp_path) == [11, 12, 13, 14, 15, 16]


@pytest.mark.slow
def test_each_members_best_outlasts_the_hooks(tmp_path):
    def train(steps, hooks):
        step = lambda count, batch: (count + 1, {"loss": 0.0})  # noqa: E731
        members = jh.grid(aim=[1, 2])
        jh.train(step, 0, None, steps=steps, workdir=tmp_path, hooks=hooks, members=members)

    def distance(count, batch, member):
        return {"loss": abs(count - member["aim"])}

    scorer = jh.EvalHook(distance, HELD_OUT, every_steps=1)
    train(3, [scorer, jh.CheckpointSaverHook(at_end=True, keep_best="eval/loss")])
    train(8, [saving_each_step()])
    assert [jh.best_checkpoint(tmp_path, member=member) for member in (0, 1)] == [1, 2]


@pytest.mark.parametrize("record", [None, "{"], ids=["as released", "damaged"])
def test_where_no_rules_are_recorded_a_default_deletes_none_of_the_checkpoints(tmp_path, record):
    workdir = shutil.copytree(FIXTURES / "jobs-1/grain_with_rollbacks", tmp_path / "job")
    if record:
        (workdir / "retention.json").write_text(record)
    assert kept_after(workdir, [DEFAULT_RULE], [12], range(13, 20)) == [12, *range(15, 20)]


def test_format_1_of_the_remembered_rules_is_read_and_a_newer_one_deletes_nothing(tmp_path):
    shutil.copy(FIXTURES / "retention-1.json", tmp_path / "retention.json")
    kept = kept_after(tmp_path, [DEFAULT_RULE], range(4), range(4, 12))
    assert kept == [0, 1, 2, 4, 7, 8, 9, 10, 11]
    (tmp_path / "retention.json").write_text('{"format": 2}')
    with pytest.raises(jh.CheckpointError, match="has format 2"):
        probe.train(steps=1, workdir=tmp_path)


def kept_after(workdir, rules, present, saved):
    """The steps that are left after one start with those rules."""
    retentions = Retentions(epath.Path(workdir), WorkdirLock(None))
    for rule in rules:
        retentions.add(rule)
    for step in saved:
        checkpoints = [jh.CheckpointInfo(each, {}) for each in (*present, step)]
        present = sorted({step} | {*retentions.choose(checkpoints, {}, set())(checkpoints)})
    return present


RULES = st.sampled_from([KeepRule("keep_every", 3), KeepRule("keep_every", 7), lambda _: [2, 9]])


@settings(max_examples=25)
@given(starts=st.lists(st.tuples(st.lists(RULES, unique=True), st.integers(1, 8)), max_size=5))
def test_under_the_default_no_order_of_starts_loses_what_a_rule_kept(tmp_path_factory, starts):
    workdir, present, promised, done = tmp_path_factory.mktemp("job"), [], set(), 0
    for rules, saves in starts:
        present = kept_after(workdir, [DEFAULT_RULE, *rules], present, range(done, done + saves))
        done += saves
        checkpoints = [jh.CheckpointInfo(step, {}) for step in present]
        promised |= {step for rule in rules for step in rule(checkpoints)} & {*present}
        assert promised <= {*present}
        assert all(step % 3 == 0 or step % 7 == 0 or step == 2 for step in present[:-5])


# Changes


@pytest.mark.slow
def test_the_checkpoints_of_the_last_five_changes_stay(tmp_path):
    for number, rate in enumerate([1, 2, 3, 4, 4, 5, 6, 7, 7], start=1):
        saver = jh.CheckpointSaverHook(at_end=True, keep=1)
        probe.train(step_fn=adding(rate), steps=number, workdir=tmp_path, hooks=[saver])
    assert jh.checkpoints(tmp_path) == [2, 3, 5, 6, 7, 9]


def test_a_fork_keeps_nothing_for_its_parents_rules_or_changes(tmp_path):
    parent, fork = tmp_path / "parent", tmp_path / "fork"
    probe.train(steps=1, workdir=parent, hooks=[Keeper()])
    probe.train(step_fn=adding(2), steps=2, workdir=parent)
    probe.train(steps=6, workdir=fork, start_from=jh.Fork(parent, 1), hooks=[saving_each_step()])
    assert jh.checkpoints(fork) == [2, 3, 4, 5, 6]


# A finished job


def through_a_loop(step_fn, **arguments):
    with jh.Loop(step_fn, probe.state(), **arguments) as loop:
        while loop.step < 2:
            loop.advance(probe.batch(1))


def stopping_early():
    return [evaluating(), jh.EarlyStoppingHook(patience=1)]


ENDINGS = {
    "steps": lambda **arguments: probe.train(steps=2, **arguments),
    "data": lambda **arguments: probe.train(probe.batches(2), **arguments),
    "a hook": lambda **arguments: probe.train(hooks=stopping_early(), **arguments),
    "a loop": through_a_loop,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_finished_job_refuses_another_program_and_records_nothing(tmp_path, ending):
    def start(rate, config):
        ENDINGS[ending](step_fn=adding(rate), workdir=tmp_path, config=config)

    start(1, {"rate": 1, "time": 0})
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"(?s)take no step.*gone: 1.0; new: 100.0.*new workdir"):
        start(100, {"rate": 100, "time": 1})
    assert contents(tmp_path) == before
    start(1, {"rate": 1, "time": 2})
    assert contents(tmp_path) == before


def test_a_tracker_gets_a_new_config_only_from_a_start_that_trains(tmp_path):
    class Configs(jh.Writer):
        def begin(self, info):
            calls.append(info.config)

        def rewind(self, step):
            calls.append(step)

    calls = []
    for time, steps in enumerate([1, 1, 2]):
        result = probe.train(
            steps=steps, workdir=tmp_path, config={"time": time}, writers=[Configs()]
        )
        assert result.history.config == calls[-2]
    assert calls == [{"time": 0}, 0, {"time": 0}, 1, {"time": 2}, 1]


@pytest.mark.filterwarnings("ignore:The checkpoint has trained on 2 batches")
@pytest.mark.parametrize("ends_by", ["steps", "data"])
def test_a_script_that_trains_in_stages_can_be_run_again(tmp_path, ends_by):
    def stage(rate, last):
        limit = {"steps": last} if ends_by == "steps" else {"data": probe.batches(last)}
        return probe.train(step_fn=adding(rate), workdir=tmp_path, **limit)

    for _ in range(2):
        stage(1, 1)
        assert stage(10, 2).state["w"][0] == 11
    if ends_by == "steps":
        with pytest.raises(ValueError, match="would take no step"):
            stage(1, 2)


# Checkpoints that are gone


def test_a_workdir_whose_checkpoints_were_moved_away_is_refused_until_they_are_back(tmp_path):
    workdir = tmp_path / "job"
    probe.train(steps=2, workdir=workdir)
    (workdir / "checkpoints").rename(tmp_path / "away")
    before = contents(workdir)
    with pytest.raises(jh.CheckpointError, match="2 was saved, and has been deleted or moved"):
        probe.train(steps=3, workdir=workdir)
    assert contents(workdir) == before
    (tmp_path / "away").rename(workdir / "checkpoints")
    assert probe.train(steps=3, workdir=workdir).state["hash"] == probe.hash_after(3)


def test_a_job_that_never_saved_starts_afresh(tmp_path):
    with pytest.raises(ZeroDivisionError):
        probe.train(step_fn=lambda state, batch: 1 / 0, steps=1, workdir=tmp_path)
    assert probe.train(steps=1, workdir=tmp_path).step == 1


# Scores


def follow(workdir, **options):
    return jh.evaluate_checkpoints(score, probe.state, HELD_OUT, workdir, **options)


@pytest.mark.parametrize("is_claimed", [True, False], ids=["claimed", "as released"])
def test_an_evaluator_may_not_take_the_name_of_a_hook(tmp_path, is_claimed):
    probe.train(steps=2, workdir=tmp_path, hooks=[evaluating()])
    if not is_claimed:
        (tmp_path / "logs/eval/eval_hook.json").unlink()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"name='eval', but .* belongs to an EvalHook"):
        follow(tmp_path)
    assert contents(tmp_path) == before
    assert [*follow(tmp_path, name="eval/apart")] == [0, 2]
    probe.train(steps=3, workdir=tmp_path, hooks=[evaluating()])
    assert readers.steps(tmp_path / "logs/eval", "loss") == [1, 2, 3]


def test_the_name_is_the_hooks_before_its_first_score(tmp_path):
    probe.train(steps=1, workdir=tmp_path, hooks=[jh.EvalHook(score, HELD_OUT, every_steps=9)])
    with pytest.raises(ValueError, match="belongs to an EvalHook"):
        follow(tmp_path)


def test_a_hook_may_not_take_the_name_of_an_evaluator(tmp_path):
    probe.train(steps=2, workdir=tmp_path)
    follow(tmp_path)
    before = contents(tmp_path / "logs")
    with pytest.raises(ValueError, match="holds the scores of evaluate_checkpoints"):
        probe.train(steps=3, workdir=tmp_path, hooks=[evaluating()])
    assert contents(tmp_path / "logs") == before
    probe.train(steps=3, workdir=tmp_path, hooks=[evaluating(name="own")])
    assert [*follow(tmp_path)] == [3]
    assert jh.best_checkpoint(tmp_path) == 2


# The best step


def from_a_callback():
    def add(ctx):
        ctx.metrics["eval/loss"] = LOSSES[ctx.step]

    return jh.CallbackHook(add, every_steps=1)


@pytest.mark.parametrize("scorer", [evaluating, from_a_callback])
def test_a_best_step_that_was_never_saved_is_named(tmp_path, scorer):
    probe.train(steps=3, workdir=tmp_path, hooks=[scorer()])
    with pytest.raises(ValueError, match=r"is 1, at step 2, .* never saved.* 4, restore step=3"):
        jh.best_checkpoint(tmp_path)
    probe.train(steps=8, workdir=tmp_path, hooks=[scorer()])
    assert jh.best_checkpoint(tmp_path, best="max") == 8  # as good as step 7, which is not saved


def test_the_scores_of_a_released_workdir_count(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxhooks.checkpointing.scores.ExtremeScores.get_state", lambda _: None)
        probe.train(steps=3, workdir=tmp_path, hooks=[evaluating()])
    with pytest.raises(ValueError, match="at step 2, but"):
        jh.best_checkpoint(tmp_path)


@pytest.mark.parametrize("has_workdir", [True, False], ids=["of a workdir", "of a result"])
def test_a_forks_best_step_may_be_its_parents(tmp_path, has_workdir):
    workdir = tmp_path / "parent" if has_workdir else None
    parent = probe.train(steps=3, workdir=workdir, hooks=[from_a_callback()])

    def train(steps):
        hooks = [from_a_callback(), jh.CheckpointSaverHook(at_end=True, keep_best="eval/loss")]
        fork = jh.Fork(workdir or parent)
        probe.train(steps=steps, workdir=tmp_path / "fork", hooks=hooks, start_from=fork)

    train(5)
    with pytest.raises(ValueError, match=r"at step 2, but .* from which it was forked.* step=4"):
        jh.best_checkpoint(tmp_path / "fork")
    train(11)
    assert jh.best_checkpoint(tmp_path / "fork") == 11


@pytest.mark.parametrize("has_workdir", [True, False], ids=["of a workdir", "of a result"])
@pytest.mark.parametrize("reset", [(), "opt_state", "w"])
def test_a_fork_that_resets_weights_does_not_take_their_score(tmp_path, has_workdir, reset):
    def step(state, batch):
        return {name: value + 1 for name, value in state.items()}, {"loss": 0.0}

    def train(steps, **settings):
        hooks = [
            jh.EvalHook(
                lambda state, _: {"loss": abs(4 - state["w"])}, [np.ones(8)], every_steps=2
            ),
            jh.CheckpointSaverHook(every_steps=2, keep_best="eval/loss"),
        ]
        return jh.train(step, {"w": 0, "opt_state": 0}, None, steps=steps, hooks=hooks, **settings)

    result = train(4, workdir=tmp_path / "parent")
    parent = tmp_path / "parent" if has_workdir else result
    fork = tmp_path / "fork"
    train(6, workdir=fork, start_from=jh.Fork(parent, reset=reset))
    if reset == "w":
        with pytest.raises(ValueError, match=r"is 0, at step 4, .* forked.* 2, restore step=6"):
            jh.best_checkpoint(fork)
    else:
        assert jh.restore(fork, step=jh.best_checkpoint(fork))["w"] == 4


def test_a_score_that_a_rollback_has_undone_does_not_count(tmp_path):
    def add(ctx):
        ctx.metrics["score"] = -ctx.step if guard.rollbacks else -100

    guard = jh.NanTensorHook(action="rollback")
    hooks = guard, jh.CallbackHook(add, every_steps=2), jh.CheckpointSaverHook(at_end=True)
    jobs.train(jobs.batches(8, loss=[4]), *hooks, workdir=tmp_path)
    assert jh.best_checkpoint(tmp_path, "score", best="min") == 4


# Buckets


def starts_in_a_bucket():
    def error_of(call, **arguments):
        try:
            call(**arguments)
        except (ValueError, jh.CheckpointError) as error:
            return str(error)

    at = epath.Path("gs://bucket/job")
    saver = jh.CheckpointSaverHook(at_end=True, keep=1, keep_best="eval/loss")
    probe.train(steps=3, workdir=at, hooks=[evaluating(), saver], default_hooks=False)
    options = {"workdir": at, "default_hooks": False}
    probe.train(steps=9, hooks=[jh.CheckpointSaverHook(every_steps=1)], **options)
    found = {
        "kept": jh.checkpoints(at),
        "best": jh.best_checkpoint(at),
        "name": error_of(follow, workdir=at),
        "finished": error_of(probe.train, step_fn=adding(1), steps=9, **options),
    }
    files.remove(at / "checkpoints")
    return found | {"gone": error_of(probe.train, steps=10, **options)}


@pytest.mark.heavy
def test_a_bucket_keeps_and_refuses_as_a_disk_does(tmp_path):
    found = run_with_bucket(starts_in_a_bucket, tmp_path)
    assert (found["kept"], found["best"]) == ([2, 3, 5, 6, 7, 8, 9], 2)
    assert "belongs to an EvalHook" in found["name"]
    assert "would take no step" in found["finished"]
    assert "9 was saved, and has been deleted or moved" in found["gone"]


# Reads that fail


@pytest.fixture
def on_first_wait():
    """Takes what to do when the job says that it waits to read."""
    actions = []

    def act(record):
        if record.getMessage().startswith("Could not read") and actions:
            actions.pop()()
        return True

    logging.getLogger("jaxhooks").addFilter(act)
    yield actions.append
    logging.getLogger("jaxhooks").removeFilter(act)


class TakesAway(jh.Hook):
    """Moves a folder just before the first halt is served."""

    halt_on = ("loss",)

    def __init__(self, folder, away):
        self._folder, self._away = folder, away

    def on_halt(self, ctx):
        self._folder.rename(self._away)


@pytest.mark.parametrize("part", ["", "checkpoints"], ids=["the workdir", "its checkpoints"])
def test_a_rollback_waits_for_what_is_away(tmp_path, on_first_wait, part):
    workdir, away = tmp_path / "job", tmp_path / "away"
    on_first_wait(lambda: away.rename(workdir / part))
    guard, saver = jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=2)
    hooks = TakesAway(workdir / part, away), guard, saver
    result = jobs.train(jobs.batches(6, loss=[4]), *hooks, workdir=workdir)
    assert result.state["hash"] == jobs.hash_after(6, but=[3, 4])


def test_a_replay_waits_too(tmp_path, on_first_wait):
    workdir, away = tmp_path / "job", tmp_path / "away"
    on_first_wait(lambda: away.rename(workdir))
    guard, saver = jh.NanTensorHook(action="stop"), jh.CheckpointSaverHook(every_steps=2)
    hooks = TakesAway(workdir, away), guard, saver
    result = jobs.train(jobs.batches(6, loss=[4]), *hooks, workdir=workdir, clock=probe.Clock())
    assert (result.step, result.stop_reason) == (3, "nan")


def test_a_rollback_gives_up_on_a_workdir_that_stays_away(tmp_path, impatient):
    workdir = tmp_path / "job"
    hooks = TakesAway(workdir, tmp_path / "away"), jh.NanTensorHook(action="rollback")
    with pytest.raises(jh.CheckpointError, match=r"Could not read .* no longer mounted"):
        jobs.train(jobs.batches(6, loss=[4]), *hooks, workdir=workdir)
    assert not workdir.exists()


def failing(read, *errors):
    """`files.read`, but the first reads of a checkpoint's record raise."""
    left = [*errors]

    def flaky(path):
        if path.name == "record.json" and left:
            raise left.pop()
        return read(path)

    return flaky


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "I/O error"), Exception("HTTP 503"), FileNotFoundError()], ids=repr
)
def test_a_read_that_fails_once_at_a_start_costs_no_checkpoint(tmp_path, monkeypatch, error):
    probe.train(steps=2, workdir=tmp_path)
    monkeypatch.setattr(files, "read", failing(files.read, error))
    recorder = probe.Recorder()
    probe.train(steps=3, workdir=tmp_path, hooks=[recorder])
    assert (recorder.steps, jh.checkpoints(tmp_path)) == ([3], [0, 2, 3])


def test_a_fork_waits_for_its_parent_to_be_readable(tmp_path, monkeypatch):
    probe.train(steps=2, workdir=tmp_path)
    monkeypatch.setattr(files, "read", failing(files.read, *[OSError(errno.EIO, "I/O error")] * 3))
    assert probe.train(steps=3, start_from=jh.Fork(tmp_path)).state["hash"] == probe.hash_after(3)


def resume_with_a_failed_read(folder):
    jh.initialize()
    mesh = jh.make_mesh()
    probe.train(None, step_fn=adding(1), steps=2, workdir=folder / "job", mesh=mesh)
    if jax.process_index() == 1:
        files.read = failing(files.read, OSError(errno.ESTALE, "Stale file handle"))
    result = probe.train(None, step_fn=adding(1), steps=3, workdir=folder / "job", mesh=mesh)
    note(step=result.step)


@pytest.mark.slow
def test_all_processes_wait_for_the_one_whose_read_has_failed(tmp_path):
    outcomes = run_cluster(resume_with_a_failed_read, tmp_path, devices=1)
    assert [(each.status, each.notes) for each in outcomes] == [(0, {"step": 3})] * 2
    assert json.loads((tmp_path / "job/last_start.json").read_text())["first_step"] == 2


def test_data_that_is_drawn_anew_neither_refuses_a_job_nor_crowds_out_a_change(tmp_path):
    random = np.random.default_rng(0)

    def start(steps, rate, *, is_centred=False):
        rows = random.normal(size=16)
        centre = float(rows.mean()) if is_centred else 0.0
        step = lambda w, x: (w + rate * (x - centre).mean(), {"loss": w})  # noqa: E731
        job = {"step_fn": step, "state": 0.0, "steps": steps, "workdir": tmp_path / str(is_centred)}
        hooks = [jh.CheckpointSaverHook(at_end=True, keep=1)]
        return probe.train(jh.epochs(rows, 4), hooks=hooks, **job).step

    assert [start(2, 0.1, is_centred=True) for _ in range(2)] == [2, 2]
    for steps in range(1, 9):
        start(steps, 0.1 if steps == 1 else 0.2)
    assert jh.checkpoints(tmp_path / "False") == [1, 8]


def test_a_checkpoint_that_was_moved_away_does_not_count_among_those_kept(tmp_path):
    class Move(jh.Hook):
        def after_save(self, ctx):
            if ctx.step == 30:
                (tmp_path / "checkpoints/30").rename(tmp_path / "exported")

    hooks = [Move(), jh.CheckpointSaverHook(every_steps=10, keep=2)]
    probe.train(steps=40, workdir=tmp_path, hooks=hooks)
    assert probe.saved_steps(tmp_path) == [20, 40]


def test_a_retention_runs_on_the_training_thread(tmp_path):
    threads = set()

    class Keep(jh.Hook):
        def begin(self, ctx):
            ctx.keep_checkpoints(lambda _: threads.add(threading.current_thread()) or [])

    probe.train(steps=3, workdir=tmp_path, hooks=[Keep()])
    assert threads == {threading.current_thread()}
