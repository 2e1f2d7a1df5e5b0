"""What hooks are called with, in which order, and what they can ask for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe


class Diary(jh.Hook):
    def __init__(self, entries, name="", **schedule):
        self.schedule = jh.Schedule(**schedule)
        for method in ("begin", "after_run", "at_pause", "before_save", "after_save", "end"):
            note = lambda ctx, *_, method=method: entries.append(f"{name}{method} {ctx.step}")  # noqa: E731
            setattr(self, method, note)
        self.close = lambda: entries.append(f"{name}close")


def test_a_hook_is_called_through_the_life_of_a_job(tmp_path):
    entries = []
    hooks = [jh.CheckpointSaverHook(every_steps=4), Diary(entries, every_steps=4, at_end=True)]
    probe.train(steps=6, steps_per_run=4, workdir=tmp_path, hooks=hooks)
    assert entries == [
        *("begin 0", "before_save 0", "after_save 0"),
        *("after_run 4", "at_pause 4", "before_save 4", "after_save 4"),
        *("after_run 6", "at_pause 6", "before_save 6", "after_save 6"),
        *("end 6", "close"),
    ]


def test_later_hooks_and_the_result_see_metrics_that_a_hook_adds():
    seen = []
    hooks = [
        jh.CallbackHook(lambda ctx: seen.append(set(ctx.metrics)), every_steps=2),
        jh.CallbackHook(lambda ctx: ctx.metrics.update({"eval/loss": 7}), every_steps=2),
        jh.CallbackHook(lambda ctx: seen.append(set(ctx.metrics)), every_steps=2),
    ]
    result = probe.train(steps=4, hooks=hooks)
    assert seen == [{"loss"}, {"loss", "eval/loss"}] * 2
    assert result.metrics == {"loss": 4, "eval/loss": 7}


def test_a_stop_at_a_pause_is_exact_and_fires_at_end_hooks_once():
    before, after = probe.Pauser(at_end=True), probe.Pauser(every_steps=13, at_end=True)
    stop = jh.CallbackHook(lambda ctx: ctx.request_stop("enough"), every_steps=13)
    result = probe.train(steps=100, steps_per_run=8, hooks=[before, stop, after])
    assert (result.step, result.stop_reason) == (13, "enough")
    assert before.steps == after.steps == [13]


def test_a_stop_from_after_run_takes_effect_within_two_runs():
    class Stop(jh.Hook):
        def after_run(self, ctx, run):
            if 10 in run.steps:
                ctx.request_stop()

    result = probe.train(steps=100, steps_per_run=4, hooks=[Stop()])
    assert result.step in (12, 16)
    assert (result.stop_reason, result.state["hash"]) == ("hook", probe.hash_after(result.step))


def test_the_state_is_refused_in_after_run():
    class Peek(jh.Hook):
        def after_run(self, ctx, run):
            return ctx.state

    with pytest.raises(RuntimeError, match=r"ctx\.state works only while the device waits"):
        probe.train(steps=1, hooks=[Peek()])


def test_changing_the_view_of_the_state_harms_nothing():
    result = probe.train(steps=4, hooks=[jh.CallbackHook(lambda c: c.state.clear(), every_steps=1)])
    assert result.state["hash"] == probe.hash_after(4)


def test_replace_state_takes_a_copy(mesh):
    kept = jnp.full(4, 100.0)
    replace = jh.CallbackHook(lambda c: c.replace_state(c.state | {"w": kept}), every_steps=2)
    result = probe.train(steps=5, hooks=[replace], mesh=mesh)
    assert result.state["w"].tolist() == [100 / 2 + 5] * 4
    assert (kept[0], result.state["hash"]) == (100, probe.hash_after(5))


def test_replace_state_refuses_another_form():
    replace = jh.CallbackHook(lambda c: c.replace_state(c.state | {"w": np.ones(3)}), every_steps=1)
    with pytest.raises(TypeError, match=r"state\['w'\]: was float32\[4\], is float32\[3\]"):
        probe.train(steps=5, hooks=[replace])


class Doubling(jh.Hook):
    def begin(self, ctx):
        self.steps = []
        ctx.pause_at(3)

    def at_pause(self, ctx):
        self.steps.append(ctx.step)
        ctx.pause_at(2 * ctx.step)


def test_pause_at_is_exact_and_survives_a_resume(tmp_path):
    hook = Doubling()
    probe.train(steps=8, steps_per_run=5, workdir=tmp_path, hooks=[hook])
    assert hook.steps == [3, 6]
    probe.train(steps=30, steps_per_run=5, workdir=tmp_path, hooks=[hook])
    assert hook.steps == [12, 24]


def test_a_pause_cannot_ask_for_a_step_that_is_done():
    with pytest.raises(ValueError, match=r"ctx\.pause_at\(2\) names a step that is done"):
        probe.train(steps=5, hooks=[jh.CallbackHook(lambda c: c.pause_at(2), every_steps=2)])


def test_before_step_gets_the_very_call_that_follows(mesh):
    def step(state, batch, key, scale):
        return state + 1, {"loss": scale * jax.random.uniform(key) + batch["id"].max() + state}

    class Preview(jh.Hook):
        schedule = jh.Schedule(every_steps=3)
        losses = {}  # noqa: RUF012

        def before_step(self, ctx, call):
            assert ctx.step == call.step - 1
            self.losses[call.step] = call.fn(call.state, call.batch, **call.keywords)[1]["loss"]

    history = jh.HistoryHook(every_steps=3)
    arguments = {"seed": 1, "constants": {"scale": 2.0}, "steps": 7, "mesh": mesh}
    probe.train(step_fn=step, state=0.0, hooks=[Preview(), history], **arguments)
    assert Preview.losses == pytest.approx(dict(zip([3, 6], history.metrics["loss"], strict=True)))


@pytest.mark.parametrize(("k", "fired"), [(1, [3, 6, 9, 12]), (2, [4, 8, 12]), (5, [5, 10])])
def test_timed_hooks_fire_at_the_first_end_of_a_run_after_their_interval(k, fired):
    ticker = probe.Ticker(secs_per_step=1.0)
    pauser, recorder = probe.Pauser(every_secs=2.5), probe.Recorder(every_secs=2.5)
    probe.train(steps=12, steps_per_run=k, hooks=[ticker, pauser, recorder], clock=ticker)
    assert pauser.steps == recorder.due == fired


def test_a_timed_hook_that_outlasts_its_interval_leaves_time_to_train():
    ticker, fired = probe.Ticker(secs_per_step=1.0), []

    def slow(ctx):
        fired.append(ctx.step)

    hooks = [ticker, jh.CallbackHook(slow, every_secs=3)]
    probe.train(steps=10, steps_per_run=1, hooks=hooks, clock=lambda: ticker() + 50 * len(fired))
    assert fired == [3, 6, 9]


@pytest.mark.parametrize("rows", [8, 3 << 20], ids=["fused", "step by step"])
def test_fed_values_reach_their_own_steps(rows):
    class Rate(jh.Hook):
        def feed(self, step):
            return {"rate": step / 2, "pair": np.array([step, -step])}

    def step(state, batch, rate, pair):
        return state + rate, {"loss": rate, "pair": pair}

    history = jh.HistoryHook()
    batches = [np.zeros(rows, np.float32)] * 7
    probe.train(batches, step_fn=step, state=0.0, steps_per_run=3, hooks=[Rate(), history])
    assert history.metrics["loss"] == [step / 2 for step in range(1, 8)]
    assert np.array_equal(history.metrics["pair"], [[step, -step] for step in range(1, 8)])


class Counter(jh.Hook):
    schedule = jh.Schedule(every_steps=2)

    def __init__(self):
        self.count = 0

    def at_pause(self, ctx):
        self.count += 1

    def get_state(self):
        return self.count

    def set_state(self, saved):
        self.count = saved


def test_a_hook_object_starts_afresh_in_a_second_job():
    counter = Counter()
    for _ in range(2):
        probe.train(steps=6, hooks=[counter])
        assert counter.count == 3


def test_an_error_in_a_hook_saves_serves_the_others_and_closes_all(tmp_path):
    entries = []
    hooks = [jh.CallbackHook(lambda ctx: 1 / 0, every_steps=6), Diary(entries, every_steps=6)]
    with pytest.raises(ZeroDivisionError):
        probe.train(steps=20, steps_per_run=6, workdir=tmp_path, hooks=hooks)
    assert entries[-4:] == ["at_pause 6", "before_save 6", "after_save 6", "close"]
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(6)


def test_a_given_hook_replaces_the_default_of_its_class(tmp_path):
    class Mine(jh.CheckpointSaverHook):
        pass

    probe.train(steps=6, workdir=tmp_path, hooks=[Mine(every_steps=2, keep=1)])
    assert probe.saved_steps(tmp_path) == [6]


def test_without_a_workdir_default_hooks_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    probe.train(steps=200)
    assert list(tmp_path.iterdir()) == []


def test_a_hook_that_writes_gets_a_temporary_workdir(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="CheckpointSaverHook writes files") as caught:
        probe.train(steps=2, hooks=[jh.CheckpointSaverHook(every_steps=2)])
    (folder,) = tmp_path.iterdir()
    assert str(folder) in str(caught[0].message)
    assert jh.latest_checkpoint(folder) == 2


def gappy_step(state, batch):
    state, metrics = probe.step(state, batch)
    return state, metrics | {"gap": 1 / (metrics["loss"] % 5)}


@pytest.mark.parametrize("rows", [8, 3 << 20], ids=["fused", "step by step"])
def test_a_halt_gives_the_state_of_its_step_and_training_can_go_on(rows):
    class Halter(jh.Hook):
        halt_on = ("gap",)
        hashes = {}  # noqa: RUF012

        def on_halt(self, ctx):
            self.hashes[ctx.step] = int(ctx.state["hash"])

    recorder = probe.Recorder()
    batches = (probe.batch(number, rows) for number in range(1, 13))
    result = probe.train(batches, step_fn=gappy_step, steps_per_run=4, hooks=[Halter(), recorder])
    assert Halter.hashes == {5: probe.hash_after(5), 10: probe.hash_after(10)}
    assert recorder.steps == list(range(1, 13))
    assert result.state["hash"] == probe.hash_after(12)


def test_a_halt_that_no_hook_serves_raises():
    class Silent(jh.Hook):
        halt_on = ("gap",)

    with pytest.raises(jh.NanLossDuringTrainingError, match="At step 5 the metric 'gap' is inf"):
        probe.train(step_fn=gappy_step, steps=9, hooks=[Silent()])
