import faulthandler
import io
import sys
import threading

import pytest

import jaxhooks as jh
from jaxhooks.hooks.watchdog import StallDetector
from tests import probe
from tests.hooks.tracking import wait_until

DEVICE = "stepping", "waiting for the device"
BATCH = "data", "waiting for a batch"


def alarms(*waits):
    """For (step, (kind, detail), seconds) in turn, how long each wait had lasted at an alarm."""
    judge = StallDetector(first_step=0, time_limit=300, pause_time_limit=1800)
    return [
        (step, judge.waited)
        for step, (kind, detail), secs in waits
        for _ in range(secs + 1)
        if judge.look(step, kind, detail, 1)
    ]


def test_each_stall_is_reported_once_at_the_limit():
    assert alarms((1, DEVICE, 299), (2, BATCH, 2000)) == []
    assert alarms((1, DEVICE, 1), (2, BATCH, 400), (3, DEVICE, 9000)) == [(2, 300), (3, 4000)]


def test_flitting_between_dispatch_and_data_is_no_progress():
    flitting = [(5, BATCH, 0), (5, ("stepping", "dispatching steps"), 0)]
    assert alarms(*flitting * 1000) == [(5, 300)]


def test_a_long_first_compilation_step_save_or_evaluation_is_no_stall():
    slow = [("compiling", "compiling the step"), BATCH, ("saving", "saving step 0")]
    assert alarms(*[(0, task, 1700) for task in slow], (9, ("hooks", "Eval.at_pause"), 1700)) == []
    assert alarms((0, slow[0], 9000)) == [(0, 1800)]


def test_a_known_slow_save_raises_the_limit_for_saves_alone():
    saves = [(10, ("saving", "saving step 10"), 1000), (20, ("saving", "saving step 20"), 9000)]
    hangs = [(21, DEVICE, 400), (22, ("hooks", "Eval.at_pause"), 2000)]
    assert alarms(*saves, *hangs) == [(21, 300), (22, 1800)]


@pytest.fixture
def looks(monkeypatch):
    """Grows by one at each look that a watchdog has taken."""
    taken, look = [], StallDetector.look

    def counted(*arguments):
        taken.append(look(*arguments))
        return taken[-1]

    monkeypatch.setattr(StallDetector, "look", counted)
    return taken


def test_a_job_whose_data_hangs_logs_the_wait_and_every_stack_and_goes_on(caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())  # as in a notebook: no file descriptor
    before = set(threading.enumerate())

    def stuck_loader():
        yield probe.batch(1)
        wait_until(lambda: "No progress" in caplog.text)
        yield probe.batch(2)

    hooks = [jh.WatchdogHook(time_limit=0.1)]
    assert probe.train(stuck_loader(), steps_per_run=1, hooks=hooks, default_hooks=False).step == 2
    report = next(record for record in caplog.records if record.levelname == "ERROR").message
    assert " s at step 1: " in report.splitlines()[0]
    assert "waiting for a batch" in report or "dispatching steps" in report
    assert report.index("Thread MainThread, which trains:") < report.index("in stuck_loader")
    assert set(threading.enumerate()) <= before


def test_a_hook_that_hangs_is_named(caplog):
    def hang(ctx):
        wait_until(lambda: "at step 2: CallbackHook.at_pause. Training goes on" in caplog.text)

    hooks = [
        jh.CallbackHook(hang, every_steps=2),
        jh.WatchdogHook(time_limit=0.1, pause_time_limit=0.1),
    ]
    probe.train(steps=2, hooks=hooks)
    assert "in hang" in caplog.text


def test_a_pause_between_advances_is_no_stall(looks, mesh_of):
    hooks = [jh.WatchdogHook(time_limit=0.02, pause_time_limit=0.02)]
    with jh.Loop(probe.step, probe.state(), hooks=hooks, mesh=mesh_of(1), steps_per_run=1) as loop:
        for number in (1, 2, 3):
            loop.advance(probe.batch(number))
        first = len(looks) + 1  # one may be under way
        wait_until(lambda: len(looks) > first + 20)
        assert not any(looks[first:])


@pytest.fixture(params=[False, True], ids=["off", "on"])
def faulthandler_was_on(request):
    was_on = faulthandler.is_enabled()
    faulthandler.enable(sys.__stderr__) if request.param else faulthandler.disable()
    yield request.param
    faulthandler.enable(sys.__stderr__) if was_on else faulthandler.disable()


def test_faulthandler_is_on_while_any_job_runs_and_is_left_as_it_was(faulthandler_was_on, mesh_of):
    first, second = (jh.Loop(probe.step, probe.state(), mesh=mesh_of(1)) for _ in range(2))
    inside = []

    def overlap():  # off the main thread, so that the two may end in any order
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            inside.append(faulthandler.is_enabled())

    thread = threading.Thread(target=overlap)
    thread.start()
    thread.join()
    assert inside == [True]
    assert faulthandler.is_enabled() == faulthandler_was_on


@pytest.mark.parametrize("stderr", [None, io.StringIO()])
@pytest.mark.parametrize("faulthandler_was_on", [False], indirect=True)
def test_a_process_with_no_real_stderr_trains(stderr, faulthandler_was_on, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "__stderr__", stderr)
        assert probe.train(steps=1).step == 1
    assert not faulthandler.is_enabled()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="action must be one of 'log', 'exit', but is 'kill'"):
        jh.WatchdogHook(action="kill")
    with pytest.raises(ValueError, match="pause_time_limit must be a positive number of seconds"):
        jh.WatchdogHook(pause_time_limit=-1)
