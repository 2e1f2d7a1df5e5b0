"""Batches whose shape keeps changing share their blocks and their runs."""

import jax
import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks.data import layouts
from tests import probe

pytestmark = pytest.mark.gpu

ROWS = np.random.default_rng(0).choice([2, 4, 6], 150).tolist()


def batches():
    return [probe.batch(number, rows) for number, rows in enumerate(ROWS, 1)]


class Sizes(jh.Hook):
    def __init__(self):
        self.runs = []

    def after_run(self, ctx, run):
        assert run.metrics["loss"].tolist() == run.steps.tolist()
        assert run.examples == sum(run.batch_sizes)
        self.runs.append(list(run.batch_sizes))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_change_of_shape_ends_no_run_and_sends_no_block(devices, mesh_of, monkeypatch):
    stacks, put = [], jax.device_put

    def noting(array, *arguments, **keywords):
        stacks.append(np.ndim(array) == 2)
        return put(array, *arguments, **keywords)

    monkeypatch.setattr(jax, "device_put", noting)
    sizes = Sizes()
    result = probe.train(batches(), mesh=mesh_of(devices), hooks=[sizes], steps_per_run=50)
    assert result.state["hash"] == probe.hash_after(len(ROWS))
    assert sizes.runs == [ROWS[:50], ROWS[50:100], ROWS[100:]]
    assert sum(stacks) < len(ROWS) / 5


def test_a_loop_has_runs_of_several_shapes(mesh_of):
    sizes = Sizes()
    settings = {"mesh": mesh_of(1), "hooks": [sizes], "steps_per_run": 75}
    with jh.Loop(probe.step, probe.state(), **settings) as loop:
        for batch in batches():
            loop.advance(batch)
    assert sizes.runs == [ROWS[:75], ROWS[75:]]


def test_pauses_and_a_resume_fall_on_their_steps(tmp_path):
    pauser = probe.Pauser(every_steps=7)
    probe.train(batches(), workdir=tmp_path, steps=41)
    probe.train(batches(), workdir=tmp_path, hooks=[pauser])
    assert pauser.hashes == {step: probe.hash_after(step) for step in range(42, 150, 7)}


def test_a_shape_that_gives_other_metrics_has_runs_of_its_own():
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, metrics | ({"short": 1} if len(batch["id"]) == 2 else {})

    sizes = Sizes()
    probe.train(batches(), step_fn=step, hooks=[sizes], steps_per_run=50)
    assert all(set(run) == {2} or 2 not in run for run in sizes.runs)
    assert [rows for run in sizes.runs for rows in run] == ROWS


def mean(total, x):
    return total + x.mean(), {"loss": total + x.mean()}


@pytest.mark.parametrize("source", [list, iter])
def test_a_nan_is_traced_to_its_step_and_row(source, monkeypatch):
    monkeypatch.setattr(layouts, "BLOCK_BYTES", 512)  # so a list is read again, and compared
    data = [np.full(rows, number, np.float32) for number, rows in enumerate(ROWS)]
    data[100][1] = np.nan
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        probe.train(source(data), step_fn=mean, state=np.float32(0), steps_per_run=8)
    assert (caught.value.origin.step, list(caught.value.origin.rows)) == (101, [1])


def test_a_value_that_32_bits_cannot_hold_is_refused_at_its_step():
    data = [np.ones(rows) for rows in ROWS]
    data[40][1] = 1e300
    recorder = probe.Recorder()
    with pytest.raises(ValueError, match="would become inf"):
        probe.train(data, step_fn=mean, state=np.float32(0), hooks=[recorder])
    assert recorder.steps == list(range(1, 41))
