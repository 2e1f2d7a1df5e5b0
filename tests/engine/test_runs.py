"""Runs of several steps change only speed, and hooks cost nothing between pauses."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.data import stream
from jaxhooks.programs.runner import Runner
from tests import probe, strategies

pytestmark = pytest.mark.gpu


def test_a_hook_sees_the_states_of_its_exact_steps(mesh):
    pauser, recorder = probe.Pauser(every_steps=10), probe.Recorder()
    result = probe.train(steps=25, steps_per_run=4, hooks=[pauser, recorder], mesh=mesh)

    assert pauser.hashes == {10: probe.hash_after(10), 20: probe.hash_after(20)}
    assert [run[-1] for run in recorder.runs] == [4, 8, 10, 12, 16, 20, 24, 25]
    assert (result.step, result.stop_reason, result.metrics) == (25, "steps", {"loss": 25})
    assert (result.state["count"], result.state["hash"]) == (25, probe.hash_after(25))


@pytest.mark.parametrize(("count", "steps", "k"), [(5, None, 20), (10, 100, "auto")])
def test_batches_that_end_early_are_all_trained_logged_and_saved(count, steps, k, tmp_path):
    history = jh.HistoryHook()
    result = probe.train(
        probe.batches(count), steps=steps, steps_per_run=k, workdir=tmp_path, hooks=[history]
    )
    assert (result.step, result.stop_reason) == (count, "data")
    assert history.steps == history.metrics["loss"] == list(range(1, count + 1))
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(count)


@pytest.mark.parametrize("nothing", [[], iter(()), lambda done: []])
def test_no_batches_is_an_error_and_leaves_no_checkpoint(nothing, tmp_path):
    with pytest.raises(ValueError, match="`batches` is empty"):
        probe.train(nothing, workdir=tmp_path)
    assert jh.latest_checkpoint(tmp_path) is None


def test_a_short_last_batch_trains_on_one_device():
    result = probe.train([*probe.batches(3), probe.batch(4, rows=3)], steps_per_run=8)
    assert (result.step, result.state["hash"]) == (4, probe.hash_after(4))


def test_rows_that_do_not_divide_are_refused_after_the_steps_before_are_saved(mesh_of, tmp_path):
    batches = [*probe.batches(3), probe.batch(4, rows=3)]
    message = r"batch\['id'\] has 3 rows, which the mesh's 4 'data' devices cannot share equally"
    with pytest.raises(ValueError, match=message):
        probe.train(batches, mesh=mesh_of(4), workdir=tmp_path)
    assert jh.latest_checkpoint(tmp_path) == 3


def test_the_step_is_traced_once_a_start_and_compiled_once(mesh_of, tmp_path, compilations):
    traces = []

    def step(state, batch):
        traces.append(1)
        return probe.step(state, batch)[0], {"loss": 58.0}  # a program that no other test has

    for start, steps in enumerate((20, 40), 1):
        hooks = [probe.Pauser(every_steps=5), probe.Pauser(every_steps=7)]
        probe.train(
            step_fn=step,
            steps=steps,
            steps_per_run=8,
            mesh=mesh_of(4),
            workdir=tmp_path,
            hooks=hooks,
        )
        assert (len(traces), sum("run_step" in name for name in compilations)) == (start, 1)


def test_a_convolutional_net_gets_the_bits_of_plain_dispatch(mesh_of):
    model = nn.Sequential([nn.Conv(4, (3, 3)), nn.relu, lambda x: x.mean((1, 2)), nn.Dense(3)])
    images = list(np.random.default_rng(0).normal(size=(40, 8, 8, 8, 2)).astype(np.float32))
    optimizer = optax.adam(1e-2)
    params = jax.jit(model.init)(jax.random.key(0), images[0])
    start = params, optimizer.init(params)

    def step(state, batch):
        loss, grads = jax.value_and_grad(lambda p: (model.apply(p, batch) ** 2).mean())(state[0])
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), {"loss": loss}

    result = jh.train(step, start, images, steps_per_run=16, mesh=mesh_of(1))
    plain, jitted = start, jax.jit(step)
    for batch in images:
        plain, _ = jitted(plain, batch)
    probe.assert_same_bits(result.state, plain)


schedules = st.fixed_dictionaries(
    {"every_steps": st.integers(1, 30), "at_end": st.booleans()},
    optional={"first_step": st.integers(0, 40)},
)


def steps_picked(schedule, last):
    first = schedule.get("first_step", schedule["every_steps"])
    return list(range(first, last + 1, schedule["every_steps"]))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    schedules=st.lists(schedules, max_size=3),
    count=st.integers(1, 150),
    steps=st.none() | st.integers(1, 150),
    k=st.just("auto") | st.integers(1, 70),
    nan_at=st.none() | st.integers(1, 150),
)
def test_steps_per_run_changes_no_pause_log_or_blame(schedules, count, steps, k, nan_at):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == (nan_at or 0), jnp.nan, 1.0)}

    pausers = [probe.Pauser(**schedule) for schedule in schedules]
    histories = [jh.HistoryHook(**schedule) for schedule in schedules]
    recorder = probe.Recorder()
    hooks = [*pausers, *histories, recorder, jh.NanTensorHook(time_limit=0)]
    last = min(count, steps or count)
    halts = nan_at is not None and nan_at <= last

    def train():
        return probe.train(
            probe.batches(count), step_fn=step, steps=steps, steps_per_run=k, hooks=hooks
        )

    if halts:
        with pytest.raises(jh.NanLossDuringTrainingError) as raised:
            train()
        last = nan_at
        assert raised.value.step == last
    else:
        assert train().state["hash"] == probe.hash_after(last)

    assert recorder.steps == list(range(1, last + 1))
    for schedule, pauser, history in zip(schedules, pausers, histories, strict=True):
        picked = steps_picked(schedule, last)
        if schedule["at_end"] and not halts and last not in picked:
            picked.append(last)
        paused = [step for step in picked if not (halts and step == last)]
        assert pauser.steps == paused
        assert pauser.hashes == {step: probe.hash_after(step) for step in paused}
        assert history.steps == [step for step in picked if step > 0]


@pytest.mark.parametrize("k", [1, 3, 16, "auto"])
def test_checkpoints_land_on_the_same_steps_for_any_steps_per_run(k, tmp_path):
    saver = jh.CheckpointSaverHook(every_steps=10, keep=10)
    probe.train(steps=25, steps_per_run=k, workdir=tmp_path, hooks=[saver])
    assert probe.saved_steps(tmp_path) == [0, 10, 20, 25]


def test_between_pauses_there_is_one_late_read_a_run_and_nothing_else(
    mesh, tmp_path, compilations, monkeypatch
):
    events = []

    def noting(name, function):
        return lambda *args, **kwargs: events.append(name) or function(*args, **kwargs)

    monkeypatch.setattr(stream, "_FILL_SECS", 600)  # a busy machine must not split a block
    monkeypatch.setattr(Runner, "collect", noting("read", Runner.collect))
    monkeypatch.setattr(jax, "device_get", noting("device_get", jax.device_get))
    monkeypatch.setattr(jax, "block_until_ready", noting("wait", jax.block_until_ready))
    monkeypatch.setattr(
        jax.stages.Compiled, "__call__", noting("run", jax.stages.Compiled.__call__)
    )

    class Window(jh.Hook):
        schedule = jh.Schedule(first_step=8, every_steps=85)

        def at_pause(self, ctx):
            if ctx.step == 8:
                events.clear()
                compilations.clear()
                jax.config.update("jax_transfer_guard", "disallow")
            else:
                jax.config.update("jax_transfer_guard", "allow")
                self.events, self.compilations = events.copy(), compilations.copy()

        def after_save(self, ctx):
            """Has the first save, with its own reads, end before the counting begins."""

    window = Window()
    quiet = [jh.LoggingTensorHook(every_steps=3, reduce="mean"), jh.HistoryHook()]
    try:
        probe.train(
            steps=100,
            steps_per_run=8,
            mesh=mesh,
            workdir=tmp_path,
            hooks=[window, *quiet],
            clock=probe.Clock(),
        )
    finally:
        jax.config.update("jax_transfer_guard", "allow")

    assert window.compilations == []  # though the last run is of 5 steps
    whole, last = (["run"] * (steps if strategies.FORCED == "single" else 1) for steps in (8, 5))
    assert window.events == [*whole, *[*whole, "read"] * 9, *last, "read", "read"]


def test_auto_lengthens_quick_runs_and_keeps_slow_ones_short():
    def longest_run(secs_per_step):
        ticker, recorder = probe.Ticker(secs_per_step), probe.Recorder()
        probe.train(probe.batches(900), hooks=[ticker, recorder], clock=ticker)
        return max(map(len, recorder.runs))

    assert longest_run(1e-5) >= 64
    assert 2 <= longest_run(0.05) <= 20
    assert longest_run(3.0) == 1


def test_auto_makes_runs_longer_where_many_buffers_make_a_cpu_dispatch_slow(mesh_of):
    def longest_run(leaves):
        def step(state, batch):
            return [state[0] + 1, *state[1:]], {"loss": 0.0}

        ticker, recorder = probe.Ticker(0.01), probe.Recorder()
        settings = {"hooks": [ticker, recorder], "clock": ticker, "mesh": mesh_of(8)}
        probe.train(probe.batches(500), step_fn=step, state=[np.int32(0)] * leaves, **settings)
        return max(map(len, recorder.runs))

    assert longest_run(1) < 40 < longest_run(400) < 200


def test_many_single_dispatches_do_not_deadlock_several_cpu_devices(mesh_of):
    with jh.Loop(probe.step, probe.state(), mesh=mesh_of(8), steps_per_run=200) as loop:
        for batch in probe.batches(200):
            loop.advance(batch)
    assert loop.state["hash"] == probe.hash_after(200)
