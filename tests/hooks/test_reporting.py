"""The hooks that show metrics: lines, curves, the history and the progress bar."""

import io
import logging
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxhooks as jh
from tests import probe


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "jaxhooks")
    return lambda: [line for line in caplog.messages if line.startswith(("step ", "<"))]


@pytest.mark.parametrize("k", [1, 7])
@pytest.mark.parametrize(
    ("reduce", "values"), [("last", [4, 8, 10]), ("mean", [2.5, 6.5, 9.5]), (np.sum, [10, 26, 19])]
)
def test_lines_reduce_the_steps_since_the_last_one(k, reduce, values, lines):
    hook = jh.LoggingTensorHook(every_steps=4, at_end=True, reduce=reduce)
    probe.train(steps=10, steps_per_run=k, hooks=[hook])
    assert lines() == [
        f"step {s}: loss = {float(v)}" for s, v in zip([4, 8, 10], values, strict=True)
    ]


def test_a_formatter_makes_the_whole_line_from_the_chosen_metrics(lines):
    def step(state, batch):
        return probe.step(state, batch)[0], {"loss": 1.0, "ids": batch["id"][:2], "other": 3}

    formatter = lambda values: f"<100%s {sorted(values)} {values['ids']}>"  # noqa: E731
    hook = jh.LoggingTensorHook(["ids", "loss"], formatter=formatter, at_end=True)
    probe.train(step_fn=step, steps=3, hooks=[hook])
    assert lines() == ["<100%s ['ids', 'loss'] [3 3]>"]


def test_tensorboard_reads_means_whose_window_spans_a_resume(tmp_path):
    for steps in (7, 20):
        hooks = [jh.SummarySaverHook(every_steps=10, reduce="mean")]
        probe.train(steps=steps, workdir=tmp_path, hooks=hooks)
    events = EventAccumulator(str(tmp_path / "logs" / "train")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (10, 5.5),
        (20, 15.5),
    ]


def test_a_wrong_reduce_is_refused():
    with pytest.raises(ValueError, match=r"reduce must be 'last', 'mean' or a function.*'median'"):
        jh.SummarySaverHook(every_steps=1, reduce="median")


def test_stop_at_step_counts_from_the_start_or_from_zero(tmp_path):
    def stop_step(**arguments):
        return probe.train(workdir=tmp_path, hooks=[jh.StopAtStepHook(**arguments)]).step

    assert [stop_step(num_steps=5), stop_step(num_steps=5), stop_step(last_step=3)] == [5, 10, 10]


def train_for_25_seconds():
    ticker = probe.Ticker(secs_per_step=0.25)
    probe.train(steps=100, steps_per_run=20, hooks=[ticker], clock=ticker)


def test_progress_is_plain_lines_where_there_is_no_terminal(capsys):
    train_for_25_seconds()
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("step ")] == [
        "step 20/100, loss 20",
        "step 60/100, 4 steps/s, 00:10 left, loss 60",
        "step 100/100, 4 steps/s, 00:00 left, loss 100",
    ]


def test_progress_is_one_redrawn_line_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    train_for_25_seconds()
    assert terminal.getvalue().count("\n") == 1
    assert re.search(r"\rstep 40/100 .*4 steps/s, 00:15 left, loss 40", terminal.getvalue())
