"""SIGTERM and Ctrl-C."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import jaxhooks as jh
from tests import probe

SCRIPT = """
import sys, time
import jaxhooks as jh
from tests import probe

class Announce(jh.Hook):
    def after_run(self, ctx, run):
        if run.steps[0] == start + 1:
            print("training", flush=True)
            if sys.argv[2] == "stuck":
                time.sleep(600)

start = jh.latest_checkpoint(sys.argv[1]) or 0
probe.train(workdir=sys.argv[1], hooks=[Announce(), jh.CheckpointSaverHook(every_secs=0.05)])
print("returned")
"""


def start(workdir, mode="running"):
    process = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, workdir, mode],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert process.stdout.readline() == "training\n", process.communicate()
    return process


@pytest.mark.slow
def test_a_signal_at_any_moment_saves_and_the_job_goes_on_exactly(tmp_path):
    moments = random.Random(0)
    for number, status in ((signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)):
        with start(tmp_path) as process:
            time.sleep(moments.uniform(0, 0.3))
            process.send_signal(number)
            output, errors = process.communicate()
        step = jh.latest_checkpoint(tmp_path)
        assert (process.returncode, output) == (status, ""), errors
        assert errors.split("step ")[-1].startswith(str(step))  # the last that was trained
        assert jh.restore(tmp_path)["hash"] == probe.hash_after(step)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_a_stuck_job_with_its_checkpoints_valid(number, tmp_path):
    probe.train(steps=3, workdir=tmp_path)
    with start(tmp_path, "stuck") as process:
        process.send_signal(number)
        assert any("A second one ends the job" in line for line in process.stderr)
        process.send_signal(number)
        assert process.wait(timeout=120) == -number
    assert probe.train(steps=9, workdir=tmp_path).state["hash"] == probe.hash_after(9)


def sending(number, at):
    """`os.kill` may reach another thread, and be handled only after the hook has sent a second."""
    return jh.CallbackHook(lambda ctx: signal.raise_signal(number), every_steps=at)


def test_the_thread_that_a_signal_starts_ends_with_the_job():
    """If it frees the job's programs while Python exits, the process aborts."""
    for _ in range(10):
        with pytest.raises(SystemExit):
            probe.train(steps=9, hooks=[sending(signal.SIGTERM, at=3)])
        assert "jaxhooks-signal" not in [thread.name for thread in threading.enumerate()]


@pytest.fixture
def handler():
    """Installs signal handlers for one test."""
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, function in previous.items():
        signal.signal(number, function)


def test_ctrl_c_carries_the_result_and_is_no_orderly_stop(handler):
    final = probe.Pauser(at_end=True)
    with pytest.raises(KeyboardInterrupt) as raised:
        probe.train(steps=100, hooks=[sending(signal.SIGINT, at=7), final])
    result = raised.value.result
    assert (result.step, result.stop_reason, final.steps) == (7, "SIGINT", [])
    assert result.state["hash"] == probe.hash_after(7)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_callers_handler_runs_and_what_it_raises_waits_for_the_save(handler, tmp_path):
    def leave(number, frame):
        sys.exit(5)

    handler(signal.SIGTERM, leave)
    with pytest.raises(SystemExit, match="5"):
        probe.train(steps=100, workdir=tmp_path, hooks=[sending(signal.SIGTERM, at=7)])
    assert jh.latest_checkpoint(tmp_path) == 7
    assert signal.getsignal(signal.SIGTERM) is leave


def test_a_signal_ends_a_job_whose_source_hangs(handler, tmp_path):
    delivered, release = threading.Event(), threading.Event()

    class Notice(jh.Hook):
        def after_run(self, ctx, run):
            if ctx.step == 3:
                delivered.set()

    def hanging():
        yield from probe.batches(3)
        delivered.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        release.wait()

    with pytest.raises(SystemExit, match="143"):
        probe.train(hanging(), workdir=tmp_path, hooks=[Notice()])
    release.set()
    assert jh.latest_checkpoint(tmp_path) == 3


def test_ctrl_c_between_two_advances_saves_and_raises(handler, mesh_of, tmp_path):
    loop = jh.Loop(probe.step, probe.state(), workdir=tmp_path, mesh=mesh_of(1))
    with pytest.raises(KeyboardInterrupt), loop:
        while not loop.should_stop:
            loop.advance(probe.batch(loop.step + 1))
            if loop.step == 4:
                signal.raise_signal(signal.SIGINT)
    assert (jh.latest_checkpoint(tmp_path), loop.state["hash"]) == (4, probe.hash_after(4))


def test_a_job_can_run_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(probe.train(steps=3)))
    thread.start()
    thread.join()
    assert results[0].step == 3
