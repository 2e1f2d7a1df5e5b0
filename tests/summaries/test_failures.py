"""Failing storage and trackers are reported once, and never hold training up."""

import contextlib
import shutil
import threading

import pytest
from etils import epath

import jaxhooks as jh
from jaxhooks import background
from jaxhooks.summaries import buffers
from jaxhooks.summaries.fan_out import Summaries
from tests import probe
from tests.summaries import readers


@pytest.fixture
def summaries(tmp_path):
    with contextlib.closing(Summaries(epath.Path(tmp_path), ())) as summaries:
        yield summaries


def write(summaries, steps):
    for step in steps:
        summaries.writer("train").scalars(step, {"loss": step})
    summaries.flush()


def test_training_outlives_logs_that_cannot_be_made_and_then_catches_up(tmp_path):
    (tmp_path / "logs").write_text("in the way")
    hooks = [
        jh.SummarySaverHook(every_steps=1),
        jh.CheckpointSaverHook(every_steps=3),
        jh.CallbackHook(lambda ctx: (tmp_path / "logs").unlink(), every_steps=7),
    ]
    with pytest.warns(UserWarning, match="Could not write summaries to .*logs") as warned:
        result = probe.train(steps=10, workdir=tmp_path, hooks=hooks, default_hooks=False)
    assert ([w.category for w in warned].count(UserWarning), result.step) == (1, 10)
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 11))


def test_a_disk_that_fills_within_a_record_spoils_nothing(summaries, tmp_path, monkeypatch):
    room = [150]

    @contextlib.contextmanager
    def open_on_small_disk(*args, **kwargs):
        class File:
            def write(self, data):
                if not room[0]:
                    raise OSError(28, "No space left on device")
                count = file.write(data[: room[0]])
                room[0] -= count
                return count

        with open(*args, **kwargs) as file:
            yield File()

    monkeypatch.setattr(buffers, "open", open_on_small_disk, raising=False)
    with pytest.warns(UserWarning, match="No space left on device"):
        write(summaries, range(1, 10))
    write(summaries, [10])
    monkeypatch.undo()
    write(summaries, [11])
    assert readers.steps(tmp_path / "logs/train") == list(range(1, 12))
    assert [line["step"] for line in readers.json_lines(tmp_path / "logs/train")] == [*range(1, 12)]


def test_the_backlog_is_bounded(summaries, tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "BACKLOG_BYTES", 1000)
    (tmp_path / "logs").touch()
    with pytest.warns(UserWarning) as warned:
        write(summaries, range(1, 500))
    assert sum("some were dropped" in str(warning.message) for warning in warned) == 1
    (tmp_path / "logs").unlink()
    summaries.flush()
    write(summaries, [500])
    kept = readers.steps(tmp_path / "logs/train")
    assert (kept[0], kept[-1], len(kept) < 50) == (1, 500, True)


def test_storage_that_hangs_is_waited_for_once(summaries, tmp_path, monkeypatch):
    answers, store = threading.Event(), buffers.LogBuffer.store
    monkeypatch.setattr(buffers.LogBuffer, "store", lambda self: answers.wait() and store(self))
    with monkeypatch.context() as patch:
        patch.setattr(background, "WAIT_LIMIT_SECS", 0.01)
        with pytest.warns(UserWarning, match="storage does not answer"):
            write(summaries, [1])
        patch.setattr(background, "WAIT_LIMIT_SECS", 10_000)
        write(summaries, [2])
    answers.set()
    summaries.close()
    assert readers.steps(tmp_path / "logs/train") == [1, 2]


def test_logs_deleted_under_a_job_begin_again(summaries, tmp_path):
    write(summaries, [1])
    shutil.rmtree(tmp_path / "logs")
    write(summaries, [2])
    assert readers.steps(tmp_path / "logs/train") == [2]


def test_a_failing_tracker_is_reported_once_and_still_called(tmp_path):
    class Flaky(jh.Writer):
        def scalars(self, step, values):
            if step < 3:
                raise ConnectionError("offline")
            reached.append(step)

    reached, other = [], readers.Recorder()
    settings = {"hooks": [jh.SummarySaverHook(every_steps=1)], "default_hooks": False}
    with pytest.warns(UserWarning, match=r"Flaky.scalars failed \(ConnectionError: off") as warned:
        probe.train(steps=4, workdir=tmp_path, writers=[Flaky(), other], **settings)
    assert ([w.category for w in warned].count(UserWarning), reached) == (1, [3, 4])
    assert other.calls == [
        ("rewind", 0),
        *[("scalars", step, {"loss": step}) for step in range(1, 5)],
        ("flush",),
        ("close",),
    ]
