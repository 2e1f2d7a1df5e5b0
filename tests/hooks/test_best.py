"""The best checkpoint is the same one, wherever its metric comes from."""

import shutil

import jax.numpy as jnp
import pytest

import jaxhooks as jh
from jaxhooks.goal import Directions
from tests import probe
from tests.cluster.processes import ROOT
from tests.engine import released_jobs
from tests.summaries import readers

SCORES = {10: 3.0, 20: 9.0, 30: 5.0, 40: 1.0, 50: 2.0, 60: 8.0}


def accuracy(state, batch=None):
    return {"accuracy": jnp.array(list(SCORES.values()))[state["count"] // 10 - 1]}


def evaluating():
    return jh.EvalHook(accuracy, probe.batches(1), every_steps=10)


def adding(write=False):
    def add(ctx):
        ctx.metrics["eval/accuracy"] = SCORES[ctx.step]
        if write:
            ctx.writer_for("eval").scalars(ctx.step, {"accuracy": SCORES[ctx.step]})

    return jh.CallbackHook(add, every_steps=10)


@pytest.mark.parametrize("scorer", [evaluating, adding, lambda: adding(write=True)])
@pytest.mark.parametrize("saver_is_first", [False, True])
def test_each_new_best_is_saved_logged_once_and_found_in_the_jobs_direction(
    tmp_path, scorer, saver_is_first
):
    tracker = readers.Recorder()
    for steps in (30, 60):
        saver = jh.CheckpointSaverHook(
            every_steps=50, keep=1, keep_best="eval/accuracy", best="max"
        )
        hooks = [saver, scorer()][:: 1 if saver_is_first else -1]
        probe.train(steps=steps, workdir=tmp_path, hooks=hooks, writers=[tracker])
    assert probe.saved_steps(tmp_path) == [20, 60]
    assert jh.best_checkpoint(tmp_path, "eval/accuracy") == 20
    with pytest.raises(ValueError, match=r"is 1, at step 40, but that step has no .* step=60"):
        jh.best_checkpoint(tmp_path, "eval/accuracy", best="min")
    assert jh.best_checkpoint(tmp_path, "loss") == 20
    points = [(c[1], c[2].get("eval/accuracy")) for c in tracker.calls if c[0] == "scalars"]
    assert [point for point in points if point[1]] == list(SCORES.items())

    probe.train(steps=61, workdir=tmp_path)  # a start that names no goal forgets no direction
    assert jh.best_checkpoint(tmp_path, "eval/accuracy") == 20


@pytest.mark.parametrize("scorer", [evaluating, adding])
def test_early_stopping_keeps_its_best_step_with_the_default_saver(tmp_path, scorer):
    stopper = jh.EarlyStoppingHook("eval/accuracy", best="max", every_steps=10)
    assert probe.train(workdir=tmp_path, hooks=[scorer(), stopper]).step == 50
    assert jh.best_checkpoint(tmp_path, "eval/accuracy") == stopper.best_step == 20


def test_early_stopping_keeps_its_own_best_step_beside_a_slightly_better_one(tmp_path):
    stopper = jh.EarlyStoppingHook("eval/accuracy", best="min", min_delta=2.5, patience=5)
    hooks = [evaluating(), stopper, jh.CheckpointSaverHook(every_steps=1000, keep=1)]
    probe.train(workdir=tmp_path, hooks=hooks)
    assert (stopper.best_step, probe.saved_steps(tmp_path)) == (10, [10, 40, 60])


def test_early_stopping_alone_saves_nothing(tmp_path):
    hooks = [evaluating(), jh.EarlyStoppingHook("eval/accuracy")]
    probe.train(steps=30, workdir=tmp_path, hooks=hooks, default_hooks=False)
    assert probe.saved_steps(tmp_path) == []


def rising(name, *hooks, steps=6, **settings):
    """A job whose metric of that name is its step."""

    def step(count, batch):
        return count + 1, {"loss": 0.0, name: count + 1.0}

    return probe.train(None, step_fn=step, state=0, steps=steps, hooks=hooks, **settings)


def stopping(name, **settings):
    return jh.EarlyStoppingHook(name, patience=2, every_steps=1, **settings)


class Keeper(jh.Hook):
    def __init__(self, metric, best):
        self.goal = metric, best

    def begin(self, ctx):
        ctx.keep_best(*self.goal)


def test_a_name_decides_only_where_it_leaves_no_doubt():
    falling = "loss val_loss evalLoss MSELoss reward/loss eval/top-1-error train.perplexity"
    rises = "eval/top1_accuracy eval/top-1-accuracy mean_reward episodeReturn task/1/Accuracy"
    in_doubt = (
        "loss/aux neg_loss negLoss negative_return error_rate acc f1 log_likelihood -loss "
        "eval/1-accuracy 1/loss one_minus_accuracy std_return cost_return steps_to_accuracy gloss _"
    )
    found = {}

    def ask(ctx):
        found.update({name: ctx.direction(name) for name in f"{falling} {rises}".split()})
        for name in in_doubt.split():
            with pytest.raises(ValueError, match="Write best='min' or best='max'"):
                ctx.direction(name)

    rising("gain", jh.CallbackHook(ask, at_end=True))
    assert found == dict.fromkeys(falling.split(), "min") | dict.fromkeys(rises.split(), "max")


def test_a_rising_accuracy_goes_on_and_its_last_step_is_best(tmp_path):
    stopper = stopping("accuracy")
    assert rising("accuracy", stopper, workdir=tmp_path).stop_reason == "steps"
    assert stopper.best_step == jh.best_checkpoint(tmp_path, "accuracy") == 6


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        (lambda: [stopping("gain")], "whether a lower or a higher 'gain' is better"),
        (lambda: [jh.CheckpointSaverHook(at_end=True, keep_best="gain")], "Write best="),
        (lambda: [Keeper("gain", None)], "Write best="),
        (lambda: [stopping("gain", best="min"), Keeper("gain", "max")], "One hook has best='min'"),
    ],
)
def test_a_direction_in_doubt_is_refused_before_any_step(tmp_path, hooks, words):
    recorder = probe.Recorder()
    with pytest.raises(ValueError, match=words):
        rising("gain", recorder, *hooks(), workdir=tmp_path)
    assert not recorder.steps and not jh.checkpoints(tmp_path)


def test_a_reader_refuses_a_direction_in_doubt(tmp_path):
    result = rising("gain", workdir=tmp_path, members=jh.grid(seed=[0]))
    with pytest.raises(ValueError, match="Write best="):
        result.best("gain")
    with pytest.raises(ValueError, match="Write best="):
        jh.best_checkpoint(tmp_path, "gain", member=0)
    assert jh.best_checkpoint(tmp_path, "gain", best="max", member=0) == 6


@pytest.mark.parametrize(("name", "best", "stop"), [("gain", "max", 6), ("accuracy", "min", 3)])
def test_a_later_hooks_direction_holds_for_all_hooks_later_starts_and_forks(
    tmp_path, name, best, stop
):
    parent = rising(name, stopping(name), Keeper(name, best), steps=2, workdir=tmp_path / "job")
    assert rising(name, stopping(name), workdir=tmp_path / "job").step == stop
    assert rising(name, stopping(name), start_from=parent).step == stop
    rising(name, steps=7, start_from=jh.Fork(tmp_path / "job", 2), workdir=tmp_path / "fork")
    assert jh.best_checkpoint(tmp_path / "fork", name) == (7 if best == "max" else 2)


def test_a_job_that_stopped_early_goes_on_when_its_saver_turns_the_direction(tmp_path):
    assert rising("error", stopping("error"), workdir=tmp_path).step == 3
    saver = jh.CheckpointSaverHook(at_end=True, keep_best="error", best="max")
    assert rising("error", stopping("error"), saver, workdir=tmp_path).step == 6


def test_a_released_job_keeps_its_directions_and_its_fork_takes_no_guess_over(tmp_path):
    job = released_jobs.directions_left_to_the_default
    released = ROOT / "tests/fixtures/jobs-2" / job.__name__
    workdir = shutil.copytree(released, tmp_path / "job")
    assert job(workdir, 6).stop_reason == "steps"
    result = job(workdir, 99)
    assert (result.step, result.stop_reason) == (7, "early_stopping")
    assert [jh.best_checkpoint(workdir, n) for n in ("accuracy", "gain", "spread")] == [1, 1, 7]

    def fork(name):
        given = {"step_fn": released_jobs.rising_scores, "state": 0.0, "steps": 12}
        return probe.train(None, hooks=[stopping(name)], start_from=jh.Fork(workdir), **given)

    assert fork("accuracy").stop_reason == "steps"
    with pytest.raises(ValueError, match="Write best="):
        fork("gain")


def test_a_fork_takes_over_a_stored_direction_that_a_hook_gave():
    parent = jh.Fork(ROOT / "tests/fixtures/jobs-3/directions_given")
    given = {"step_fn": released_jobs.rising_scores, "state": 0.0, "steps": 12}
    result = probe.train(None, hooks=[stopping("accuracy")], start_from=parent, **given)
    assert (result.step, result.stop_reason) == (7, "early_stopping")


@pytest.mark.slow
def test_a_members_best_step_is_not_the_one_at_which_its_state_failed(tmp_path):
    def step(state, batch, member):
        count = state["count"] + 1
        return {"count": count, "w": jnp.where(count >= member["end"], jnp.nan, 0)}, {"loss": 0.0}

    hooks = [
        jh.EvalHook(lambda state, batch: {"accuracy": state["count"]}, [None], every_steps=2),
        jh.CheckpointSaverHook(every_steps=2, keep=1, keep_best="eval/accuracy"),
    ]
    given = {"state": {"count": 0, "w": 0.0}, "members": jh.grid(end=[4, 99]), "hooks": hooks}
    result = probe.train(None, step_fn=step, steps=4, workdir=tmp_path, **given)
    assert result.best("eval/accuracy").index == 1
    assert [jh.best_checkpoint(tmp_path, "eval/accuracy", member=m) for m in (0, 1)] == [2, 4]


def test_the_direction_is_read_from_the_hooks_of_a_record_that_has_no_field_for_it():
    hooks = {
        "EvalHook/0": {"max eval/top 5": -0.5},
        "EarlyStoppingHook/0": {"goal": ["max", "score"], "best": [2, 1.0], "misses": 0},
        "Mine/0": {"steps": 3},
        "CheckpointSaverHook/0": "eval/top 5",
    }
    assert Directions.of({"hooks": hooks}).kept == {"eval/top 5": "max", "score": "max"}
