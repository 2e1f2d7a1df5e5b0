"""Each point has the least and the greatest value since the one before."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from matplotlib import pyplot

import jaxhooks as jh
from jaxhooks.summaries import memory
from jaxhooks.summaries.outlines import outline_of
from tests.reports.pages import report_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def echo(count, batch):
    return count + 1, {"loss": batch["value"].mean(), "pair": batch["value"].mean() * jnp.arange(2)}


def train(values, mesh_of, **settings):
    batches = [{"value": np.full(1, value, np.float32)} for value in values]
    return jh.train(echo, 0, batches, mesh=mesh_of(1), **settings)


def assert_ranges(series, values):
    parts = np.split(np.asarray(values, np.float32), series.steps[:-1])
    assert series.lows.tolist() == [np.nanmin(part) for part in parts]
    assert series.highs.tolist() == [np.nanmax(part) for part in parts]


def test_a_spike_between_two_summaries_shows_by_default(tmp_path, mesh_of):
    values = np.linspace(2, 1, 250)
    values[136] = 15_597
    for workdir in (None, tmp_path):
        history = train(values, mesh_of, workdir=workdir).history
        assert history["loss"].values.max() < 2 and history["loss"].highs[1] == 15_597
        assert_ranges(history["loss"], values)
        assert_ranges(history["pair/1"], values)
    assert history.plot("loss").axes[0].get_ylim()[1] > 15_597
    pyplot.close()


@settings(max_examples=6)
@given(
    st.integers(0, 99), st.integers(1, 90), st.integers(1, 99), st.sampled_from(["last", "mean"])
)
def test_no_resume_or_length_of_runs_changes_them(
    tmp_path_factory, mesh_of, seed, every, stop, reduce
):
    values = np.random.default_rng(seed).normal(size=100)
    workdir = tmp_path_factory.mktemp("job")
    for steps, length in ((stop, 1), (100, None)):
        hooks = [jh.SummarySaverHook(every_steps=every, reduce=reduce), jh.CheckpointSaverHook()]
        job = {"hooks": hooks, "default_hooks": False, "steps_per_run": length or "auto"}
        series = train(values, mesh_of, workdir=workdir, steps=steps, **job).history
    assert_ranges(series["loss"], values[: series["loss"].steps[-1]])


def test_a_skipped_nan_hides_no_other_value(tmp_path, mesh_of):
    values = [3, np.nan, 1, 2, 5, np.inf]
    hooks = [jh.SummarySaverHook(every_steps=2), jh.NanTensorHook(action="skip")]
    assert_ranges(train(values, mesh_of, hooks=hooks, workdir=tmp_path).history["loss"], values)


def test_a_sum_has_no_range_of_another_scale(tmp_path, mesh_of):
    hook = jh.SummarySaverHook("loss", every_steps=2, reduce=np.sum)
    series = train([1, 2, 3, 4], mesh_of, hooks=[hook], workdir=tmp_path).history["loss"]
    assert series.lows.tolist() == series.highs.tolist() == [3, 7]


def test_each_member_has_its_own(tmp_path):
    def step(count, batch, member):
        return count + 1, {"loss": member["sign"] * count}

    members = jh.grid(sign=[1.0, -1.0])
    jh.train(step, 0.0, None, steps=150, members=members, workdir=tmp_path)
    for member, sign in enumerate((1, -1)):
        assert_ranges(jh.history(tmp_path, member=member)["loss"], sign * np.arange(150))


def test_thinning_in_memory_loses_no_extreme(monkeypatch, mesh_of):
    monkeypatch.setattr(memory, "MOST_POINTS", 10)
    values = np.random.default_rng(0).normal(size=2345)
    series = train(values, mesh_of).history["loss"]
    assert len(series) <= 10
    assert_ranges(series, values)


@given(st.integers(0, 999), st.integers(4, 50))
def test_nor_does_thinning_for_a_chart(seed, most):
    values = np.random.default_rng(seed).standard_cauchy(size=seed + 1).astype(np.float32)
    outline = outline_of(jh.Series(np.arange(1, seed + 2), values), most)
    assert len(outline.steps) <= most + 3
    assert_ranges(outline, values)


def test_in_an_older_log_they_equal_the_values():
    for series in jh.history(FIXTURES / "metrics-1").values():
        np.testing.assert_array_equal([series.lows, series.highs], [series.values] * 2)


def test_stored_ranges_open():
    loss = jh.history(FIXTURES / "reported-1")["loss"]
    assert (loss.steps.tolist(), loss.highs.tolist()) == ([4, 8], [4, 600])
    assert loss.lows.tolist() == pytest.approx([1, 5])


@pytest.mark.parametrize("length", ["auto", 1, 7])
@pytest.mark.parametrize(
    ("guard", "bad"), [(jh.SpikeHook, 1e4), (jh.NanTensorHook, np.inf)], ids=["spike", "inf"]
)
def test_a_job_that_stops_before_a_bad_step_has_those_up_to_there(guard, bad, length, mesh_of):
    values = np.random.default_rng(0).uniform(1, 2, 300)
    values[132] = bad
    hooks = [guard(action="stop", time_limit=0)]
    loss = train(values, mesh_of, hooks=hooks, steps_per_run=length).history["loss"]
    assert loss.steps.tolist() == [100, 132]
    assert_ranges(loss, values[:132])


def test_a_job_that_raises_at_a_spike_logs_no_later_step(tmp_path, mesh_of):
    values = np.ones(300)
    values[132] = 1e4
    with pytest.raises(jh.SpikeError):
        hooks = [jh.SpikeHook(action="raise", time_limit=0)]
        train(values, mesh_of, hooks=hooks, workdir=tmp_path, steps_per_run=300)
    assert jh.history(tmp_path)["loss"].steps.tolist() == [100]
    assert "loss 10000 at step 133" in report_of(tmp_path, folder=tmp_path).text
