"""What every built-in tracker shares, with a run that is kept in a list."""

import contextlib
import shutil
import time
import tracemalloc
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from etils import epath
from hypothesis import Phase, given, settings, strategies as st

import jaxhooks as jh
from jaxhooks import background
from jaxhooks.summaries import spool
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.json_lines import prefix_of
from jaxhooks.summaries.tracker import TrackerWriter
from jaxhooks.workdir.disks import LocalDisk
from tests import probe
from tests.summaries.readers import Recorder, wait_until
from tests.summaries.test_history import FIXTURES, line, points, spoiled_at_7, write_log


class Listed(TrackerWriter):
    """A writer that is its own run. It takes `room` rows, and is not finished if it is killed."""

    place, receipt = "here", None

    def __init__(self, buffers=False):
        self.buffers, self.calls, self.reasons = buffers, [], []
        self.room, self.is_killed = np.inf, False

    def _open(self, info):
        self.first_row = self.rows
        return self

    @property
    def rows(self):
        return len(self.calls)

    def is_another_run(self, receipt):
        return False

    def stored_rows(self, receipt):
        return self.rows

    def send_config(self, call):
        pass

    def send_media(self, call):
        self.send_scalars([call])

    def send_scalars(self, calls):
        for request in [[call] for call in calls] if self.buffers else [calls]:
            if self.rows + len(request) > self.room:
                raise ConnectionError("down")
            self.calls += request

    def finish(self, reason):
        if self.is_killed:
            raise ConnectionError("killed")
        self.reasons.append(reason)

    def points(self):
        return [(name, call.step, x) for call in self.calls for name, x in call.values.items()]


@contextlib.contextmanager
def started(workdir, tracker, step=0, reason="steps"):
    summaries = Summaries(workdir and epath.Path(workdir), [tracker])
    summaries.begin(step, None, ())
    summaries.rewind(step or -1)
    try:
        yield summaries
    finally:
        summaries.close(reason)


WRITES = st.tuples(st.sampled_from(["train", "eval"]), st.sampled_from("ab"), st.integers(0, 1))
STARTS = st.tuples(
    st.lists(st.integers(-3, 2) | WRITES, max_size=12),  # moves of the step, and writes
    st.integers(0, 12),  # how many rows the tracker takes
    st.integers(0, 4),  # how many of them the kill loses
    st.integers(0, 2),  # how many steps the checkpoint is behind
)


@settings(max_examples=30, phases=[Phase.generate])
@given(st.lists(STARTS, max_size=4), st.booleans())
def test_it_gets_each_point_once_through_outages_kills_and_rewinds(
    tmp_path_factory, starts, buffers
):
    workdir, tracker, step = tmp_path_factory.mktemp("job"), Listed(buffers), 1
    written = defaultdict(set)
    with mock.patch.object(LocalDisk, "sync"):
        for events, room, loses, behind in [*starts, ([], np.inf, None, 0)]:
            tracker.room, tracker.is_killed = tracker.rows + room, loses is not None
            with started(workdir, tracker, step) as summaries:
                writers = {log: summaries.writer(log) for log in ("train", "eval")}
                for event in events:
                    if isinstance(event, tuple):
                        log, name, value = event
                        writers[log].scalars(step, {name: value})
                        written[prefix_of(log) + name, step].add(value)
                        continue
                    step = max(1, step + event)
                    if event < 0:
                        summaries.rewind(step)
            if buffers and loses:
                del tracker.calls[max(tracker.first_row, tracker.rows - loses) :]
            step = max(1, step - behind)
    latest = {}
    for name, at, value in tracker.points():
        assert (name, at) not in latest or len(written[name, at]) > 1
        latest[name, at] = value
    for name, series in jh.history(workdir).items():
        assert {at: latest[name, at] for at in points(series)} == points(series)


@pytest.mark.parametrize("lost", [1, 150, 1400])
def test_it_sends_again_only_what_a_kill_took_from_a_buffer(lost, tmp_path):
    tracker = Listed(buffers=True)
    tracker.is_killed = True
    with started(tmp_path, tracker) as summaries:
        for step in range(1, 3001):
            summaries.writer("train").scalars(step, {"loss": step})
    del tracker.calls[-lost:]
    with started(tmp_path, tracker, 3000):
        pass
    assert [step for _, step, _ in tracker.points()] == [*range(1, 3001)]


def test_it_gets_points_while_the_job_runs_and_not_those_of_a_job_that_is_begun_again(tmp_path):
    write_log(tmp_path, [line(1), line(2), ""])
    with started(tmp_path, tracker := Listed()) as summaries:
        summaries.writer("eval").scalars(1, {"count": 2**60 + 1})
        wait_until(tracker.points)
    assert tracker.points() == [("eval/count", 1, 2**60 + 1)]


def test_it_gets_what_a_resumed_start_wrote_before_its_trackers_began(tmp_path):
    summaries = Summaries(epath.Path(tmp_path), [tracker := Listed()])
    with contextlib.closing(summaries):
        summaries.begin_on_trial(1, None, ())
        summaries.writer("train").scalars(2, {"loss": 2})
        summaries.flush()
    assert tracker.points() == [("loss", 2, 2)]


def test_a_torn_line_and_a_log_that_was_deleted_cost_no_point(tmp_path):
    tracker = Listed()
    write_log(tmp_path, [line(1), "[", line(2)[:20]])
    for step in (2, 3):
        with started(tmp_path, tracker, step - 1) as summaries:
            summaries.writer("train").scalars(step, {"loss": step})
    shutil.rmtree(tmp_path / "logs")
    with started(tmp_path, tracker, 3) as summaries:
        for step in range(4, 12):
            summaries.writer("train").scalars(step, {"loss": step})
    assert [step for _, step, _ in tracker.points()] == [*range(1, 12)]


def test_the_note_of_format_2_says_which_points_are_lacking(tmp_path):
    """It was written by a start that had sent three of the log's four points."""
    shutil.copytree(FIXTURES / "tracker-2", tmp_path, dirs_exist_ok=True)
    with started(tmp_path, tracker := Listed(), 4) as summaries:
        summaries.rewind(2)
        summaries.writer("train").scalars(3, {"loss": 3})
        summaries.writer("train").scalars(4, {"loss": 4})
    assert tracker.points() == [("loss", 4, 4)]


def peak_bytes(act):
    tracemalloc.start()
    try:
        act()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_backlog_in_the_logs_is_not_held_in_memory(tmp_path):
    def catch_up(steps):
        with started(tmp_path / str(steps), jh.Writer()) as summaries:
            for step in range(1, steps + 1):
                summaries.writer("train").scalars(step, {f"m{i}": i for i in range(500)})
        counts = []
        tracker = Listed()
        tracker.send_scalars = lambda calls: counts.extend(len(call.values) for call in calls)

        def start():
            with started(tmp_path / str(steps), tracker, steps):
                pass

        peak = peak_bytes(start)
        assert sum(counts) == 500 * steps
        return peak

    assert catch_up(80) < 2 * catch_up(8)


def test_without_logs_a_backlog_waits_on_disk(monkeypatch):
    def write():
        for step in range(1200):
            summaries.writer("train").images(step, {"image": np.ones((64, 64))})
            summaries.writer("train").scalars(step, {"loss": step})

    monkeypatch.setattr(spool, "MEMORY_BYTES", 10_000)
    tracker = Listed()
    tracker.room = 0
    with started(None, tracker) as summaries:
        assert peak_bytes(write) < 1200 * 64 * 64 / 4
        tracker.room = np.inf
    expected = [(name, step) for step in range(1200) for name in ("image", "loss")]
    assert [point[:2] for point in tracker.points()] == expected


@pytest.mark.parametrize("has_workdir", [True, False])
def test_the_end_of_a_job_outlasts_requests_that_fail_now_and_then(has_workdir, tmp_path):
    tracker = Listed()
    outcomes = iter([ConnectionError(), None] * 99)

    def send(calls):
        if error := next(outcomes):
            raise error
        tracker.calls += calls

    tracker.send_scalars = send
    with started(tmp_path if has_workdir else None, tracker) as summaries:
        summaries.writer("train").scalars(1, {f"m{i}": i for i in range(4500)})
    assert [value for _, _, value in tracker.points()] == [*range(4500)]


def test_a_job_that_a_signal_ends_leaves_a_backlog_to_its_next_start(tmp_path, monkeypatch):
    def send_slowly(calls):
        time.sleep(0.1)
        tracker.calls += calls

    tracker = Listed()
    monkeypatch.setattr(background, "WAIT_LIMIT_SECS", 1)
    with (
        mock.patch.object(tracker, "send_scalars", send_slowly),
        started(tmp_path, tracker, reason="SIGTERM") as summaries,
    ):
        summaries.writer("train").scalars(1, {f"m{i}": i for i in range(30_000)})
    monkeypatch.undo()
    wait_until(lambda: tracker.reasons)
    assert tracker.rows < 30 and tracker.reasons == ["SIGTERM"]
    with started(tmp_path, tracker, 1):
        pass
    assert [value for _, _, value in tracker.points()] == [*range(30_000)]


def test_a_subclass_may_choose_its_scalars(tmp_path):
    class Even(Listed):
        def scalars(self, step, values):
            if step % 2 == 0:
                super().scalars(step, values)

    hooks = [jh.SummarySaverHook(every_steps=1)]
    writers = [Even(), Listed()]
    probe.train(steps=4, workdir=tmp_path, hooks=hooks, writers=writers, default_hooks=False)
    assert [[step for _, step, _ in each.points()] for each in writers] == [[2, 4], [1, 2, 3, 4]]


def test_a_users_tracker_is_told_to_store_the_point_of_a_rollback_before_its_save(tmp_path):
    class Witness(jh.Hook):
        def after_save(self, ctx):
            at_saves.append(recorder.calls[-3:])

    recorder, at_saves = Recorder(), []
    hooks = [jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=4), Witness()]
    given = {"step_fn": spoiled_at_7, "workdir": tmp_path, "default_hooks": False}
    probe.train(steps=8, hooks=hooks, writers=[recorder], **given)
    assert [("rewind", 4), ("scalars", 4, {"nan/rollbacks": 1}), ("flush",)] in at_saves
