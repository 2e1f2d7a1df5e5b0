"""`evaluate_checkpoints`, beside real trainers."""

import contextlib
import shutil
import signal
import subprocess
import sys

import pytest
from etils import epath

import jaxhooks as jh
from jaxhooks.evaluation.following import Evaluated
from jaxhooks.workdir.lock import WorkdirLock
from tests import probe
from tests.cluster.processes import ROOT
from tests.evaluation.scores import HELD_OUT, count
from tests.summaries import readers


def train(workdir, steps, *hooks, keep=None, **settings):
    saver = jh.CheckpointSaverHook(every_steps=2, keep=keep)
    return probe.train(steps=steps, workdir=workdir, hooks=[saver, *hooks], **settings)


@pytest.fixture
def follow(mesh_of):
    def follow(workdir, like=probe.state, **settings):
        found = jh.evaluate_checkpoints(count, like, HELD_OUT, workdir, mesh=mesh_of(1), **settings)
        return {step: scores["count"] for step, scores in found.items()}

    return follow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    train(workdir, 4)
    return workdir


@pytest.fixture
def workdir(trained, tmp_path):
    """A finished job with checkpoints 0, 2 and 4."""
    return shutil.copytree(trained, tmp_path / "run")


@contextlib.contextmanager
def evaluator(workdir, killed_at=-1):
    code = "from tests.evaluation.scripts import follow; follow()"
    command = [sys.executable, "-c", code, workdir, str(killed_at)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_it_outlasts_a_preemption_and_its_own_death_and_ends_with_training(tmp_path):
    workdir = tmp_path / "not yet"
    preempt = jh.CallbackHook(lambda ctx: signal.raise_signal(signal.SIGTERM), every_steps=5)
    with evaluator(workdir, killed_at=4) as first:
        with pytest.raises(SystemExit):
            train(workdir, 9, preempt)
        assert first.stdout.read().split() == ["0", "2"]
        assert first.wait() == -signal.SIGKILL
    with evaluator(workdir) as second:
        assert [second.stdout.readline() for _ in range(2)] == ["4\n", "5\n"]
        train(workdir, 9)
        assert second.stdout.read().split() == ["6", "8", "9"]
        assert second.wait() == 0
    steps = [0, 2, 4, 5, 6, 8, 9]
    assert readers.series(workdir / "logs/eval")["count"] == [(step, step) for step in steps]
    assert [line["step"] for line in readers.json_lines(workdir / "logs/eval")] == steps


def test_each_name_evaluates_each_checkpoint_once_from_any_part_of_the_state(workdir, follow):
    assert follow(workdir) == {0: 0, 2: 2, 4: 4}
    assert follow(workdir) == {}
    assert follow(workdir, {"count": 0}, name="part") == {0: 0, 2: 2, 4: 4}
    assert follow(workdir, None, name="plain") == {0: 0, 2: 2, 4: 4}


def test_a_checkpoint_that_is_pruned_under_it_is_skipped(workdir, follow):
    def train_on(sums):
        if sums["count"] == 0:
            train(workdir, 6, keep=2)
        return sums

    assert follow(workdir, reduce=train_on) == {0: 0, 4: 4, 6: 6}


def test_a_damaged_checkpoint_is_skipped_with_a_warning(workdir, follow):
    (workdir / "checkpoints/2/record.json").write_text("")
    with pytest.warns(UserWarning, match=r"checkpoints/2 is damaged.*not evaluated"):
        assert follow(workdir) == {0: 0, 4: 4}


def test_a_step_that_is_trained_anew_replaces_its_scores(workdir, follow):
    follow(workdir)
    shutil.rmtree(workdir / "checkpoints/4")

    def faster(state, batch):
        return state | {"count": state["count"] + 10}, {"loss": 0.0}

    train(workdir, 4, step_fn=faster)
    assert follow(workdir) == {4: 22}
    assert readers.series(workdir / "logs/eval")["count"] == [(0, 0), (2, 2), (4, 22)]


def test_a_death_just_after_writing_scores_leaves_them_once(workdir, follow, monkeypatch):
    def record(self, step, digest, record=Evaluated.record):
        if step == 2 and digest:
            raise KeyboardInterrupt
        record(self, step, digest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluated, "record", record)
        follow(workdir)
    assert follow(workdir) == {2: 2, 4: 4}
    assert readers.steps(workdir / "logs/eval", "count") == [0, 2, 4]


@pytest.mark.parametrize("reason", ["killed", "SIGTERM", "SIGINT", "error", "nan", "data", "mine"])
def test_it_ends_only_if_no_restart_is_to_be_expected(tmp_path, follow, reason):
    with contextlib.closing(WorkdirLock(epath.Path(tmp_path))) as trainer:
        trainer.record_start(0)
        with pytest.raises(TimeoutError, match="its trainer has not ended"):
            follow(tmp_path, time_limit=1e-9)
        if reason != "killed":
            trainer.record_stop(0, reason)
    if reason in ("nan", "data", "mine"):
        assert follow(tmp_path) == {}
    else:
        with pytest.raises(TimeoutError, match=rf"interrupted \({reason}\).*raise time_limit"):
            follow(tmp_path, time_limit=1e-9)


def test_mistakes_show_before_any_wait(tmp_path, follow):
    with pytest.raises(TimeoutError, match="no trainer has started there"):
        follow(tmp_path / "typo", time_limit=0.01)
    assert not (tmp_path / "typo").exists()
    with pytest.raises(KeyError, match="count"):
        follow(tmp_path, {"w": 0.0})
    with pytest.raises(ValueError, match="time_limit must be a positive number"):
        follow(tmp_path, time_limit=0)
    with pytest.raises(ValueError, match="used up"):
        jh.evaluate_checkpoints(count, probe.state, iter(HELD_OUT), tmp_path)


def test_format_1_of_its_record_is_read_and_a_newer_one_refused(tmp_path, follow):
    workdir = shutil.copytree(ROOT / "tests/fixtures/workdir-1", tmp_path / "run")
    assert [step for step, _ in Evaluated(epath.Path(workdir), "eval").take_new()] == [7]
    shutil.copytree(ROOT / "tests/fixtures/evaluated-1", workdir / "logs/eval")
    assert follow(workdir) == {}
    for text, message in [('{"format": 2}', "has format 2.*Upgrade"), ("{", "is damaged")]:
        (workdir / "logs/eval/evaluated.json").write_text(text)
        with pytest.raises(RuntimeError, match=message):
            follow(workdir)
