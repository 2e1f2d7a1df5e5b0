"""An interruption neither loses nor repeats what hooks had asked for, done or failed at."""

import signal

import jax.numpy as jnp
import pytest

import jaxhooks as jh
from tests import probe


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_a_hook_that_raised_at_a_pause_gets_that_pause_again(tmp_path):
    faults = [OSError("once")]

    def reset(ctx):
        if faults:
            raise faults.pop()
        ctx.replace_state(ctx.state | {"hash": jnp.uint32(0)})

    settings = {"steps": 12, "workdir": tmp_path, "hooks": [jh.CallbackHook(reset, every_steps=10)]}
    with pytest.raises(OSError, match="once"):
        probe.train(**settings)
    assert probe.train(**settings).state["hash"] == probe.hash_of([11, 12])


@pytest.mark.parametrize(
    ("ask", "stop"),
    [
        (lambda ctx: ctx.request_stop("early"), (10, "early")),
        (lambda c: c.stop_at(14), (14, "steps")),
    ],
)
def test_a_stop_that_a_signal_overtook_is_served_once_after_the_resume(ask, stop, tmp_path):
    hook = jh.CallbackHook(lambda ctx: (ask(ctx), terminate()), every_steps=10)
    with pytest.raises(SystemExit):
        probe.train(steps=19, workdir=tmp_path, hooks=[hook])
    result = probe.train(steps=19, workdir=tmp_path, hooks=[hook])
    assert (result.step, result.stop_reason) == stop
    assert probe.train(steps=19, workdir=tmp_path, hooks=[hook]).step == 19


def test_running_a_finished_job_again_fires_no_at_end_hook_twice(tmp_path):
    double = jh.CallbackHook(
        lambda c: c.replace_state(c.state | {"w": c.state["w"] * 2}), at_end=True
    )
    results = [probe.train(steps=1, workdir=tmp_path, hooks=[double]) for _ in range(2)]
    assert [result.state["w"][0] for result in results] == [2, 2]


def test_a_signal_just_before_an_inspected_step_repeats_no_call(tmp_path):
    calls = []

    class Inspector(jh.Hook):
        schedule = jh.Schedule(every_steps=4)

        def before_step(self, ctx, call):
            calls.append(call.step)
            if len(calls) == 1:
                terminate()

    with pytest.raises(SystemExit):
        probe.train(steps=9, workdir=tmp_path, hooks=[Inspector()])
    probe.train(steps=9, workdir=tmp_path, hooks=[Inspector()])
    assert calls == [4, 8]


def test_an_iterator_that_is_used_again_is_taken_back_to_the_first_checkpoint(tmp_path):
    class Numbers:
        done = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.done += 1
            return probe.batch(self.done)

        def get_state(self):
            return self.done

        def set_state(self, done):
            self.done = done

    numbers, guard = Numbers(), jh.NanTensorHook(time_limit=0)
    with pytest.raises(jh.NanLossDuringTrainingError):
        diverging = lambda s, b: (probe.step(s, b)[0], {"loss": jnp.nan})  # noqa: E731
        probe.train(numbers, step_fn=diverging, steps=50, workdir=tmp_path, hooks=[guard])
    assert probe.train(numbers, steps=3, workdir=tmp_path).state["hash"] == probe.hash_after(3)


def test_a_halt_asked_for_in_after_run_comes_before_a_timed_save(tmp_path):
    class Veto(jh.Hook):
        def after_run(self, ctx, run):
            if 7 in run.metrics["loss"]:
                ctx.request_halt(7, "it is unlucky")

        def on_halt(self, ctx):
            ctx.roll_back()

    ticker = probe.Ticker(1.0)
    hooks = [ticker, Veto(), jh.CheckpointSaverHook(every_secs=8, keep=1)]
    result = probe.train(steps=8, steps_per_run=4, workdir=tmp_path, hooks=hooks, clock=ticker)
    assert result.state["hash"] == probe.hash_of(range(8, 16))


def test_a_metric_that_cannot_be_stored_does_not_cost_the_checkpoint(tmp_path):
    odd = jh.CallbackHook(lambda c: c.metrics.update(plot=tmp_path, ragged=[1, [2]]), at_end=True)
    probe.train(steps=3, workdir=tmp_path, hooks=[odd])
    assert probe.train(steps=3, workdir=tmp_path).metrics == {"loss": 3, "ragged": [1, [2]]}


def test_a_state_that_a_hook_mends_at_a_save_is_saved(tmp_path):
    class Mend(jh.Hook):
        def on_halt(self, ctx):
            ctx.replace_state(1.0)

    step = lambda w, batch: (w / (2 - batch["id"].max()), {"loss": 0.0})  # noqa: E731
    hooks = [Mend(), jh.CheckpointSaverHook(every_steps=2)]
    probe.train(
        step_fn=step, state=1.0, steps=3, workdir=tmp_path, hooks=hooks, default_hooks=False
    )
    assert probe.saved_steps(tmp_path) == [0, 2, 3]


def test_the_last_good_state_is_right_when_a_hook_changes_what_it_feeds():
    class Halving(jh.Hook):
        schedule, rate = jh.Schedule(every_steps=5), 1.0

        def at_pause(self, ctx):
            self.rate /= 2

        def feed(self, step):
            return {"rate": self.rate}

    step = lambda w, batch, rate: (w + rate, {"loss": 1 / (8 - batch["id"].max())})  # noqa: E731
    hooks = [Halving(), jh.NanTensorHook(action="stop", time_limit=0)]
    assert probe.train(step_fn=step, state=0.0, steps=20, hooks=hooks).state == 5 * 1 + 2 * 0.5


def test_hooks_are_closed_even_if_the_job_cannot_begin():
    hook, closed = jh.Hook(), []
    hook.close = lambda: closed.append(True)
    with pytest.raises(TypeError, match="batches is of type int"):
        probe.train(5, hooks=[hook])
    assert closed == [True]
