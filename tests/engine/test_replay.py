"""Replay finds the same step wherever the rewind points fall, and whatever the batches are."""

import itertools
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.data import layouts
from jaxhooks.engine import timeline
from tests import probe
from tests.debug.nan import jobs

pytestmark = pytest.mark.gpu

STEPS = 300


class Stateful:
    """An iterator in the manner of Grain's."""

    def __init__(self, data):
        self.data, self.done = data, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.data):
            raise StopIteration
        self.done += 1
        return self.data[self.done - 1]

    def get_state(self):
        return {"done": self.done}

    def set_state(self, saved):
        self.done = saved["done"]


def reusing_its_buffers(data):
    buffers = {}
    for batch in data:
        for name, array in batch.items():
            np.copyto(buffers.setdefault((name, len(array)), array.copy()), array)
        yield {name: buffers[name, len(array)] for name, array in batch.items()}


SOURCES = {
    "list": list,
    "generator": reusing_its_buffers,
    "function": lambda data: lambda done: data[done:],
    "stateful": Stateful,
}


class Feed(jh.Hook):
    def feed(self, step):
        return {"fed": np.uint32(step)}


def step(state, batch, key, fed):
    new, metrics = jobs.step(state, batch)
    return new | {"noise": state["noise"] * 31 + jax.random.bits(key) + fed}, metrics


def train(data, *hooks, **settings):
    state = probe.state() | {"noise": np.uint32(0)}
    return jobs.train(data, Feed(), *hooks, step_fn=step, state=state, seed=0, **settings)


@pytest.fixture(scope="module")
def noise_after():
    noise = {0: 0}

    def note(ctx):
        noise[ctx.step] = int(ctx.state["noise"])

    train(jobs.batches(STEPS), jh.CallbackHook(note, every_steps=1))
    return noise


@pytest.mark.slow
@settings(max_examples=10)
@given(
    bad=st.integers(1, STEPS),
    harm=st.sampled_from(["loss", "state"]),
    source=st.sampled_from(sorted(SOURCES)),
    steps_per_run=st.sampled_from([1, 7, 64, "auto"]),
    secs_a_look=st.sampled_from([0, 0.03, 1]),
    save_every=st.sampled_from([None, None, 130]),
    is_large=st.booleans(),
    short=st.sampled_from([(), (), (2, 140, 141)]),
)
def test_stop_is_exact(
    noise_after, bad, harm, source, steps_per_run, secs_a_look, save_every, is_large, short
):
    data = jobs.batches(STEPS, **{harm: [bad]})
    for number in short:
        data[number - 1] = jax.tree.map(lambda leaf: leaf[:3], data[number - 1])
    hooks = [jh.NanTensorHook(action="stop", time_limit=0)]
    hooks += [jh.CheckpointSaverHook(every_steps=save_every, keep=1)] if save_every else []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr(timeline, "SMALL_STATE_BYTES", 0)
        result = train(
            SOURCES[source](data),
            *hooks,
            steps_per_run=steps_per_run,
            workdir=folder if save_every else None,
            clock=itertools.count(0.0, secs_a_look).__next__,
        )
    assert (result.step, result.stop_reason) == (bad - 1, "nan")
    assert result.state["hash"] == jobs.hash_after(bad - 1)
    assert int(result.state["noise"]) == noise_after[bad - 1]


def test_a_state_that_a_hook_replaced_is_replayed_from_there():
    def reset(ctx):
        ctx.replace_state(ctx.state | {"hash": np.uint32(0)})

    hooks = jh.NanTensorHook(action="stop"), jh.CallbackHook(reset, every_steps=5)
    result = jobs.train(jobs.batches(20, state=[8]), *hooks)
    assert (result.step, int(result.state["hash"])) == (7, probe.hash_of([6, 7]))


def test_the_search_for_a_nan_follows_the_values_that_a_hook_has_set(monkeypatch):
    """A large state has no copies, so the replay starts at step 0."""
    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)

    def reset(ctx):
        ctx.replace_state(ctx.state | {"hash": np.uint32(ctx.step)})

    hooks = jh.NanTensorHook(action="stop"), jh.CallbackHook(reset, every_steps=5)
    result = jobs.train(jobs.batches(20, state=[13]), *hooks)
    assert (result.step, int(result.state["hash"])) == (12, probe.hash_of([10, 11, 12]))


def test_a_spoiled_state_is_found_though_a_hook_replaced_it_since():
    def keep(ctx):
        ctx.replace_state(ctx.state | {"w": ctx.state["w"] + 0})

    hooks = jh.NanTensorHook(action="stop"), jh.CallbackHook(keep, every_steps=5)
    with pytest.raises(jh.NanLossDuringTrainingError, match="unknown, because"):
        jobs.train(jobs.batches(20, state=[5]), *hooks)


def test_batches_that_differ_the_second_time_are_noticed(monkeypatch):
    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)
    monkeypatch.setattr(layouts, "BLOCK_BYTES", 8 << 10)  # so that the first are read again
    versions = iter([jobs.batches(900, loss=[800]), jobs.batches(900, loss=[5])])
    with pytest.raises(jh.NanLossDuringTrainingError, match="not reproducible") as caught:
        jobs.train(lambda done: next(versions)[done:], jh.NanTensorHook(), steps_per_run=8)
    assert (caught.value.step, caught.value.origin) == (800, None)


@pytest.mark.parametrize(("small_state_bytes", "most_copies"), [(2**20, 2), (0, 0)])
def test_rewind_points_stay_within_their_budget(small_state_bytes, most_copies, monkeypatch):
    class Census(jh.Hook):
        def after_run(self, ctx, run):
            copies = [array for array in jax.live_arrays() if array.shape == (1237,)]
            counts.append(len({array.unsafe_buffer_pointer() for array in copies}))

    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", small_state_bytes)
    counts, state = [], probe.state() | {"w": np.zeros(1237, np.float32)}
    settings = {"state": state, "steps_per_run": 4, "clock": itertools.count(0.0).__next__}
    jobs.train(iter(jobs.batches(100)), jh.NanTensorHook(), Census(), **settings)
    assert (most_copies > 0) == (max(counts) > 1)
    assert max(counts) <= 1 + most_copies


@pytest.mark.parametrize("harm", ["loss", "state"])
def test_a_large_state_is_replayed_once(harm, monkeypatch):
    def counted(state, batch):
        jax.debug.callback(lambda: steps.append(1), ordered=True)
        return jobs.step(state, batch)

    class Reset(jh.Hook):
        halt_on = ("loss",)

        def on_halt(self, ctx):
            jax.effects_barrier()
            steps.clear()

    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)
    steps, guard = [], jh.NanTensorHook(action="stop", time_limit=0)
    result = jobs.train(jobs.batches(STEPS, **{harm: [200]}), Reset(), guard, step_fn=counted)
    assert (result.step, result.state["hash"]) == (199, jobs.hash_after(199))
    assert 200 <= len(steps) <= 200 + 14  # a stride is the square root of the distance


def test_a_replay_has_a_time_limit_only_if_one_is_given(monkeypatch):
    def origin(*hooks):
        clock = itertools.count(0.0, 100).__next__
        with pytest.raises(jh.NanLossDuringTrainingError) as caught:
            jobs.train(jobs.batches(50, loss=[40]), *hooks, clock=clock)
        return caught.value.origin or str(caught.value)

    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)
    assert origin(jh.NanTensorHook()).step == 40
    assert "took longer than the 600 s allowed" in origin(jh.NanTensorHook(time_limit=600))


@pytest.mark.parametrize(
    ("first", "difference"),
    [
        ({"loss": [8]}, "the metric 'loss' of step 8 is 0.6931472 and not nan"),
        ({"loss": [8], "spike": [7]}, "the metric 'loss' of step 7 is 0.6931472 and not 69.07"),
        ({"state": [9]}, "the state of step 9 is finite"),
    ],
)
def test_a_nan_that_does_not_recur_is_not_put_down_to_rounding(first, difference):
    def changing(state, batch):
        return jobs.step(state, jax.pure_callback(look_up, batch, batch["id"]))

    def look_up(number):
        return versions[0][int(number[0]) - 1]

    class Change(jh.Hook):
        halt_on = ("loss",)

        def on_halt(self, ctx):
            versions[0] = jobs.batches(9)

    versions = [jobs.batches(9, **first)]
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        jobs.train(jobs.batches(9), Change(), jh.NanTensorHook(), step_fn=changing)
    assert f"training is not reproducible: the second time, {difference}" in str(caught.value)
    assert "rounds" not in str(caught.value)


def test_a_faithful_replay_reports_no_difference():
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        jobs.train(jobs.batches(90, loss=[70]), jh.NanTensorHook())
    assert "reproducible" not in str(caught.value)
