"""What TensorBoard shows of whole jobs, however they end."""

import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jaxhooks as jh
from tests import probe
from tests.summaries import readers


class Evaluation(jh.Hook):
    schedule = jh.Schedule(every_steps=2)

    def at_pause(self, ctx):
        ctx.writer_for("eval").scalars(ctx.step, {"loss": ctx.step})


def train(workdir, *hooks, **settings):
    hooks = [jh.SummarySaverHook(every_steps=1), *hooks]
    return probe.train(workdir=workdir, hooks=hooks, default_hooks=False, **settings)


def train_until_killed(workdir):
    def kill(ctx):
        readers.wait_until(lambda: jh.latest_checkpoint(workdir) == 10)
        ctx.writer.flush()  # so that there is something to take back
        os.kill(os.getpid(), signal.SIGKILL)

    saver = jh.CheckpointSaverHook(every_steps=10)
    train(workdir, Evaluation(), saver, jh.CallbackHook(kill, every_steps=15))


def test_each_step_shows_once_after_a_kill_and_a_resume(tmp_path):
    code = f"import sys, {__name__} as job; job.train_until_killed(sys.argv[1])"
    killed = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 16))

    train(tmp_path, Evaluation(), jh.CheckpointSaverHook(every_steps=10), steps=20)
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 21))
    assert readers.steps(tmp_path / "logs/eval") == list(range(2, 21, 2))


def test_every_step_up_to_a_checkpoint_is_on_disk_when_it_is_committed(tmp_path, monkeypatch):
    class Check(jh.Hook):
        def after_save(self, ctx):
            if ctx.step:
                seen.append(readers.steps(tmp_path / "logs/train"))

    seen = []
    monkeypatch.setattr("jaxhooks.workdir.files.LocalDisk.write_secs", 10_000)
    train(tmp_path, jh.CheckpointSaverHook(every_steps=3), Check(), steps=6, steps_per_run=2)
    assert seen == [[1, 2, 3], [1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("ending", "raised"),
    [
        (lambda ctx: 1 / 0, ZeroDivisionError),
        (lambda ctx: signal.raise_signal(signal.SIGTERM), SystemExit),
        (lambda ctx: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["exception", "SIGTERM", "Ctrl-C"],
)
def test_every_logged_step_is_on_disk_after_an_interruption(tmp_path, ending, raised):
    with pytest.raises(raised):
        train(tmp_path, jh.CallbackHook(ending, every_steps=7), steps=100, steps_per_run=4)
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 8))


def test_every_logged_step_is_on_disk_after_a_nan(tmp_path):
    def diverge(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 7, jnp.nan, metrics["loss"])}

    with pytest.raises(jh.NanLossDuringTrainingError):
        train(tmp_path, jh.NanTensorHook(), step_fn=diverge, steps=100, steps_per_run=4)
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 8))


def test_metrics_keep_their_own_names(tmp_path):
    def named(state, batch):
        metrics = {"top 1": 1.0, "top_1": 2.0, "acc@5": 3.0, "head": {"loss": 4.0}}
        return probe.step(state, batch)[0], metrics

    train(tmp_path, step_fn=named, steps=1)
    expected = {"top 1": 1, "top_1": 2, "acc@5": 3, "head/loss": 4}
    assert readers.series(tmp_path / "logs/train") == {k: [(1, v)] for k, v in expected.items()}
    assert readers.json_lines(tmp_path / "logs/train")[-1]["metrics"] == expected
