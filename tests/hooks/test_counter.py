import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import probe

MANY = 2**31 - 1


def step(state, batch, bad=0):
    state, metrics = probe.step(state, batch)
    number = metrics["loss"]
    return state, {
        "loss": jnp.where(number == bad, jnp.nan, number),
        "tokens": MANY - number.astype(jnp.int32),
        "done": jnp.arange(4) < number,
        "reward": jnp.where(number == 3, jnp.nan, number / 7),
    }


def totals(numbers):
    reward = sum(float(np.float32(n) / np.float32(7)) for n in numbers if n != 3)
    done = sum(min(n, 4) for n in numbers)
    return {"tokens": sum(MANY - n for n in numbers), "done": done, "reward": pytest.approx(reward)}


def counter(**schedule):
    return jh.CounterHook("tokens", "done", "reward", **schedule)


@settings(max_examples=8)
@given(st.sampled_from([1, 3, "auto"]), st.integers(1, 22))
def test_totals_are_exact_however_steps_are_grouped_or_interrupted(steps_per_run, stop):
    whole, hook = counter(every_steps=5), counter(every_steps=5)
    probe.train(step_fn=step, steps=23, hooks=[whole])
    settings = {"step_fn": step, "hooks": [hook], "steps_per_run": steps_per_run}
    result = probe.train(steps=23, start_from=probe.train(steps=stop, **settings), **settings)
    assert hook.totals == whole.totals == totals(range(1, 24))
    written = result.history.get("total/tokens")
    for at in range(stop // 5 * 5 + 5, 24, 5):
        assert written.values[written.steps == at] == totals(range(1, at + 1))["tokens"]


@pytest.mark.parametrize(
    ("action", "counted"), [("stop", range(1, 7)), ("rollback", [1, 2, 3, 4, *range(8, 14)])]
)
def test_steps_that_were_undone_do_not_count(action, counted, tmp_path):
    hooks = [
        hook := counter(),
        jh.NanTensorHook(action=action),
        jh.CheckpointSaverHook(every_steps=4),
    ]
    result = probe.train(
        step_fn=step, constants={"bad": 7}, steps=10, hooks=hooks, workdir=tmp_path
    )
    assert hook.totals == totals(counted)
    assert result.history["total/done"].values.tolist() == [totals(counted)["done"]]


def test_the_rate_is_the_amount_over_the_time():
    clock = probe.Ticker(0.5)
    hooks = [clock, jh.CounterHook("n", every_steps=10)]
    history = probe.train(
        step_fn=lambda state, batch: (probe.step(state, batch)[0], {"loss": 0.0, "n": 3}),
        steps=30,
        steps_per_run=1,
        hooks=hooks,
        clock=clock,
    ).history
    assert history["n/sec"].steps.tolist() == [10, 20, 30]
    assert history["n/sec"].values == pytest.approx(6, rel=0.15)


def test_a_counter_that_joins_late_says_what_it_missed(tmp_path, caplog):
    probe.train(step_fn=step, steps=2, workdir=tmp_path)
    probe.train(step_fn=step, steps=4, workdir=tmp_path, hooks=[hook := counter()])
    assert hook.totals == totals([3, 4]) and "in the first 2 steps" in caplog.text


def test_bad_metrics_are_refused():
    with pytest.raises(ValueError, match="needs a metric"):
        jh.CounterHook()
    with pytest.raises(TypeError, match="takes names one by one"):
        jh.CounterHook(["tokens"])
    with pytest.raises(ValueError, match="CounterHook asks for the metric 'tokens'"):
        probe.train(steps=1, hooks=[jh.CounterHook("tokens")])


def test_a_total_is_nan_after_a_rewind_that_is_too_long_to_take_back(monkeypatch):
    def spoiling(state, batch):
        count, w = state
        return (count + 1, jnp.where(count == 2, jnp.nan, w)), {"loss": 0.0, "tokens": 1}

    monkeypatch.setattr("jaxhooks.hooks.counter._RECENT_STEPS", 2)
    hooks = [hook := jh.CounterHook("tokens"), jh.NanTensorHook(action="stop", time_limit=0)]
    result = probe.train(step_fn=spoiling, state=(0, 0.0), steps=20, steps_per_run=1, hooks=hooks)
    assert result.step == 2 and np.isnan(hook.totals["tokens"])
