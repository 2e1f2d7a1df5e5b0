import json
import shutil
import threading
from pathlib import Path

import jax.numpy as jnp
import pytest
from etils import epath
from hypothesis import given, strategies as st

import jaxhooks as jh
from jaxhooks.workdir.goodput import KINDS, Goodput, read_goodput
from tests import probe
from tests.hooks.tracking import Curves, wait_until
from tests.summaries.readers import series


class Timeline(jh.Hook):
    """A clock on which each finished step takes 1 s, and other things what they `spend`."""

    def __init__(self):
        self.spent = self.step = self.wait_for_data = 0
        self.ctx = None

    def begin(self, ctx):
        self.ctx, self.step = ctx, ctx.step

    def spend(self, secs):
        self.spent += secs

    def __call__(self):
        if self.ctx and threading.current_thread() is threading.main_thread():
            self.spent += max(self.ctx.step - self.step, 0)
            self.step = self.ctx.step
            if self.wait_for_data and self.ctx.activity.kind == "data":
                self.spent, self.wait_for_data = self.spent + self.wait_for_data, 0
        return self.spent


def train(*hooks, clock=None, **settings):
    clock = clock or Timeline()
    return probe.train(hooks=[clock, *hooks], clock=clock, **settings)


def seconds(workdir):
    return {kind: secs for kind, secs in read_goodput(epath.Path(workdir)).seconds.items() if secs}


def test_wall_time_is_split_by_kind_and_summed_over_starts(tmp_path):
    def start(steps):
        clock = Timeline()

        def step(state, batch):
            clock.spend(100)  # while it is traced
            return probe.step(state, batch)

        class SlowToSave(jh.Hook):
            def get_state(self):
                clock.spend(7 if clock.ctx else 0)

        callback = jh.CallbackHook(lambda ctx: clock.spend(3), every_steps=5)
        train(callback, SlowToSave(), clock=clock, step_fn=step, steps=steps, workdir=tmp_path)

    start(10)
    assert seconds(tmp_path) == {"stepping": 10, "compiling": 100, "saving": 14, "hooks": 6}
    start(20)
    total = {"stepping": 20, "compiling": 200, "saving": 21, "hooks": 12}
    assert seconds(tmp_path) == total and read_goodput(epath.Path(tmp_path)).starts == 2

    curves = series(tmp_path / "logs/train")
    assert curves["goodput/fraction"][-1] == (20, pytest.approx(20 / 253))
    for kind in KINDS:
        assert curves[f"goodput/{kind}_secs"][-1] == (20, total.get(kind, 0))


def test_steps_after_the_checkpoint_that_a_job_resumes_from_are_lost(tmp_path):
    train(jh.CheckpointSaverHook(every_steps=10), steps=17, workdir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/17")
    train(steps=20, workdir=tmp_path)
    assert seconds(tmp_path) == {"stepping": 20, "lost": 7}


def test_steps_that_are_rolled_back_are_lost(tmp_path):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 8, jnp.nan, 1)}

    hooks = jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=5)
    train(*hooks, step_fn=step, steps=9, workdir=tmp_path)
    assert seconds(tmp_path) == {"stepping": 9, "lost": 3}


@pytest.mark.slow
@pytest.mark.parametrize("wait", [10, 0.5])
def test_a_device_that_mostly_waits_for_data_is_remarked_on_once(wait, caplog):
    clock, curves = Timeline(), Curves()

    def batches():
        for number in range(1, 41):
            wait_until(lambda done=number - 1: clock.step == done)
            clock.wait_for_data = 1000 if number == 1 else wait
            wait_until(lambda: not clock.wait_for_data)
            yield probe.batch(number)

    hook = jh.GoodputHook(every_steps=4)
    train(hook, clock=clock, data=batches(), steps_per_run=1, writers=[curves])
    assert curves["goodput/data_secs"][40] == 1000 + 39 * wait
    remarks = [line for line in caplog.messages if "waits for data" in line]
    assert len(remarks) == (wait == 10)
    assert all("30 s of the last 33 s" in line for line in remarks)


def test_the_time_between_advances_counts_as_stepping(tmp_path, mesh_of):
    clock = probe.Clock()
    with jh.Loop(probe.step, probe.state(), workdir=tmp_path, mesh=mesh_of(1), clock=clock) as loop:
        for number in (1, 2):
            loop.advance(probe.batch(number))
            clock.time += 4
    assert seconds(tmp_path) == {"stepping": 8}


def test_a_newer_journal_is_refused_by_name_and_left_alone(tmp_path, caplog):
    (tmp_path / "goodput.json").write_text('{"format": 2}')
    assert train(steps=2, workdir=tmp_path).step == 2
    assert "goodput.json has format 2, but this jaxhooks reads up to format 1" in caplog.text
    assert json.loads((tmp_path / "goodput.json").read_text()) == {"format": 2}


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": 1, "seconds": {}}', "\udcff"])
def test_a_damaged_journal_reads_as_none(text, tmp_path):
    (tmp_path / "goodput.json").write_text(text, errors="surrogateescape")
    assert read_goodput(epath.Path(tmp_path)) is None


def test_a_journal_that_cannot_be_written_is_logged_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "goodput.json.draft").mkdir()
    assert train(steps=2, workdir=tmp_path).step == 2
    assert caplog.text.count("Could not store goodput") == 1


def test_a_journal_of_format_1_opens():
    goodput = read_goodput(epath.Path(Path(__file__).parents[1] / "fixtures/goodput-1"))
    assert (goodput.starts, goodput.fraction) == (2, 0.8)
    assert goodput.back_at(100).seconds["lost"] == 25


@given(st.lists(st.tuples(st.integers(1, 9), st.none() | st.integers(0, 5)), max_size=30))
def test_whatever_is_undone_the_steps_that_count_took_their_own_time(history):
    goodput, saved, done = Goodput(), [0], 0
    for steps, back in history:
        saved.append(saved[-1] + steps)
        goodput, done = goodput.plus({"stepping": steps}).marked(saved[-1]), done + steps
        if back is not None:
            saved = saved[: max(len(saved) - back, 1)]
            goodput = goodput.back_at(saved[-1])
        assert goodput.seconds["stepping"] == saved[-1]
        assert goodput.seconds["lost"] == done - saved[-1]
