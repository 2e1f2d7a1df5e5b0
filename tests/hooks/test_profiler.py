"""Traces of exact steps, read back by XProf."""

import json
import re
import tempfile
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from xprof.convert import raw_to_tool_data

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.workdir import traces
from tests import probe
from tests.debug.costing import planted
from tests.summaries.asker import Asker
from tests.summaries.readers import traced_steps, xprof_events


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """However a test ends, it leaves no trace running, no thread and no temporary file."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    with pytest.raises(RuntimeError, match="No profile started"):
        jax.profiler.stop_trace()
    assert list(folder.glob("jaxhooks-trace-*")) == []
    names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in names if name.startswith(("jaxhooks-trace", "jaxhooks-profile"))]


def train(workdir, *hooks, **settings):
    return probe.train(workdir=workdir, hooks=hooks, default_hooks=False, **settings)


def saver():
    return jh.CheckpointSaverHook(every_steps=1000)


def at(step, fn):
    return jh.CallbackHook(fn, first_step=step, every_steps=1000)


@pytest.mark.parametrize("first", [1, 10])
def test_a_trace_holds_its_steps_device_work_and_no_compilation(tmp_path, first):
    def multiply(state, batch, key):
        return jnp.tanh(state @ state), {"loss": state[0, 0]}

    hook = jh.ProfilerHook(first_step=first, every_steps=100)
    state = np.eye(64, dtype=np.float32)
    train(tmp_path, hook, step_fn=multiply, state=state, steps=20, steps_per_run=8, seed=0)

    assert traced_steps(tmp_path) == {first: [first, first + 1, first + 2]}
    (planes,) = tmp_path.glob("logs/train/plugins/profile/*/*.xplane.pb")
    events = xprof_events(planes)
    markers = [event for event in events if "step_num" in event["args"]]
    work = [event for event in events if "tanh" in event["args"].get("hlo_op", "")]
    assert len(work) == 3
    for marker, op in zip(markers, work, strict=True):
        assert marker["ts"] <= op["ts"] <= marker["ts"] + marker["dur"]
    assert not [event["name"] for event in events if "compile" in event["name"].lower()]
    assert not [event["name"] for event in events if event["name"].startswith("$")]  # Python calls
    overview, _ = raw_to_tool_data.xspace_to_tool_data([str(planes)], "overview_page", {})
    assert json.loads(overview)


def test_windows_start_on_schedule_and_change_no_result(tmp_path):
    hook = jh.ProfilerHook(every_steps=2, num_steps=3)
    result = train(tmp_path, hook, steps=9, steps_per_run=4)
    assert traced_steps(tmp_path) == {2: [2, 3, 4], 6: [6, 7, 8]}
    assert int(result.state["hash"]) == probe.hash_after(9)


def test_first_step_0_traces_from_the_first_step_that_there_is(tmp_path):
    train(tmp_path, jh.ProfilerHook(first_step=0, every_steps=5, num_steps=2), steps=6)
    assert traced_steps(tmp_path) == {1: [1, 2], 5: [5, 6]}


def test_a_timed_trace_starts_after_the_run_that_ends_the_interval(tmp_path):
    ticker = probe.Ticker(secs_per_step=1)
    hook = jh.ProfilerHook(every_secs=4, num_steps=2)
    train(tmp_path, ticker, hook, steps=11, steps_per_run=1, clock=ticker)
    assert traced_steps(tmp_path) == {5: [5, 6], 9: [9, 10]}


def test_a_loop_of_the_users_own_is_traced(tmp_path, mesh_of):
    hooks = [jh.ProfilerHook(every_steps=3, num_steps=2)]
    settings = {"workdir": tmp_path, "mesh": mesh_of(1), "default_hooks": False}
    with jh.Loop(probe.step, probe.state(), hooks=hooks, **settings) as loop:
        for batch in probe.batches(6):
            loop.advance(batch)
    assert traced_steps(tmp_path) == {3: [3, 4], 6: [6]}


@pytest.mark.parametrize("end", [{"steps": 5}, {"data": probe.batches(5)}], ids=["steps", "data"])
def test_a_window_past_the_last_step_is_closed(tmp_path, end):
    train(tmp_path, jh.ProfilerHook(every_steps=4), saver(), **end)
    assert traced_steps(tmp_path) == {4: [4, 5]}
    assert jh.latest_checkpoint(tmp_path) == 5


def test_an_error_inside_a_window_keeps_trace_and_checkpoint_and_the_resume_ends_it(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, jh.ProfilerHook(every_steps=4), at(5, lambda _: 1 / 0), saver(), steps=7)
    assert traced_steps(tmp_path) == {4: [4, 5]}
    assert jh.latest_checkpoint(tmp_path) == 5

    train(tmp_path, jh.ProfilerHook(every_steps=4), saver(), steps=7)
    assert traced_steps(tmp_path) == {4: [4, 5], 6: [6]}


def test_a_rollback_inside_a_window_ends_the_trace(tmp_path):
    def diverge(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 5, jnp.nan, metrics["loss"])}

    guard = jh.NanTensorHook(action="rollback")
    with warnings.catch_warnings(action="ignore"):
        train(tmp_path, jh.ProfilerHook(every_steps=4), guard, saver(), step_fn=diverge, steps=7)
    assert traced_steps(tmp_path) == {4: [4, 5, 6]}


def test_the_users_own_trace_is_left_running(tmp_path):
    with (
        jax.profiler.trace(tmp_path / "own"),
        pytest.warns(UserWarning, match="trace from step 2 failed .* already been started") as said,
    ):
        train(tmp_path, jh.ProfilerHook(every_steps=2), saver(), steps=4)
    assert [warning.category for warning in said].count(UserWarning) == 1
    assert (traced_steps(tmp_path), jh.latest_checkpoint(tmp_path)) == ({}, 4)
    assert list((tmp_path / "own").rglob("*.xplane.pb"))


def test_a_failed_export_does_not_spoil_the_next_trace(tmp_path, scratch):
    def obstruct(ctx):
        (folder,) = scratch.glob("jaxhooks-trace-*")
        (folder / "plugins").touch()

    with pytest.warns(UserWarning, match="trace from step 3 failed"):
        train(tmp_path, jh.ProfilerHook(every_steps=3, num_steps=2), at(3, obstruct), steps=7)
    assert traced_steps(tmp_path) == {6: [6, 7]}


def test_a_trace_that_cannot_be_stored_costs_no_checkpoint(tmp_path):
    (tmp_path / "logs").touch()
    with pytest.warns(UserWarning, match="trace from step 2 failed"):
        train(tmp_path, jh.ProfilerHook(every_steps=2), saver(), steps=3)
    assert jh.latest_checkpoint(tmp_path) == 3


def test_a_step_traced_again_replaces_what_xprof_cached(tmp_path):
    hook = jh.ProfilerHook(every_steps=2)
    train(tmp_path, hook, steps=2)
    cache = tmp_path / "logs/train/plugins/profile/step-00000002/ALL_HOSTS.op_stats.pb"
    cache.touch()
    train(tmp_path, hook, steps=3)
    assert not cache.exists()
    assert traced_steps(tmp_path) == {2: [2, 3]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Neither every_steps nor every_secs"),
        ({"every_steps": 5, "at_end": True}, "no step is left to trace"),
        ({"every_steps": 5, "num_steps": 0}, "num_steps must be a whole number of at least 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jh.ProfilerHook(**arguments)


def test_a_job_with_the_default_hooks_traces_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "EVERY_SECS", 0.02)
    workdir, asker = tmp_path / "a [job]", Asker()
    result = probe.train(workdir=workdir, hooks=[asker], steps_per_run=4)

    ((first, steps),) = traced_steps(workdir).items()
    assert steps == [first, first + 1, first + 2]
    assert asker.result.exit_code == 0
    assert f"{workdir}/logs/train/timeline-{first}.json\n" == asker.result.stdout
    assert int(result.state["hash"]) == probe.hash_after(result.step)


@pytest.mark.slow
def test_the_command_prints_the_lines_of_a_running_job(tmp_path):
    job, asker = planted.job(), Asker()
    job["batches"] = jh.repeat(job["batches"])
    jh.train(**job, workdir=tmp_path, hooks=[asker])
    _, _, table = asker.result.stderr.partition(" a step: forward ")
    lines = re.findall(r"planted.py:(\d+)", table)
    assert lines[:1] == [str(planted.line_of(planted.sort))], asker.result.output


def test_a_request_that_nobody_takes_is_withdrawn(tmp_path):
    asker = Asker("--timeout", "0.1")
    train(tmp_path, asker)
    assert asker.result.exit_code == 1
    assert "No job took the request within 0.1 s" in asker.result.output
    assert not (tmp_path / "profile.request").exists()


@pytest.mark.parametrize("name", [".", "missing"])
def test_asking_where_no_job_runs_fails_at_once(tmp_path, name):
    result = CliRunner().invoke(main, ["profile", str(tmp_path / name)])
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: No job is running in")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("limit", [None, 20])
def test_traces_over_the_limit_on_events_get_one_notice(tmp_path, monkeypatch, caplog, limit):
    if limit:
        monkeypatch.setenv("TF_PROFILER_TRACE_VIEWER_MAX_EVENTS", str(limit))
    train(tmp_path, jh.ProfilerHook(first_step=1, every_steps=10, num_steps=8), steps=18)
    events = json.loads((tmp_path / "logs/train/timeline-11.json").read_text())["traceEvents"]
    marked = [event for event in events if "step_num" in event.get("args", ())]
    assert all(events) and (len(marked) < 8) == bool(limit)
    notice = "The trace of steps 1 to 8 reached the profiler's limit of 20 events"
    assert caplog.text.count("profiler's limit") == caplog.text.count(notice) == bool(limit)
