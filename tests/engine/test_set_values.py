"""Small changes that hooks make to the state, and the replays that follow them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from jaxhooks.engine import journal, timeline
from tests import probe

STATE = {"t": np.int32(0), "rate": np.float32(1), "total": np.float32(0), "w": np.zeros(99, "f4")}


@pytest.fixture(autouse=True)
def no_copies(monkeypatch):
    """As for a large state, a replay starts at the last checkpoint or at step 0."""
    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)


def step(state, batch, member=None, nan_at=-1):
    t = state["t"] + 1
    loss = jnp.where(t == (member["nan_at"] if member else nan_at), jnp.nan, state["total"])
    return state | {"t": t, "total": state["total"] + state["rate"]}, {"loss": loss}


class Sets(jh.Hook):
    """Sets the rate after those steps. Step 0 stands for `begin`."""

    schedule = jh.Schedule(every_steps=1)

    def __init__(self, rates):
        self.rates = rates

    def begin(self, ctx):
        if 0 in self.rates:
            ctx.replace_state(ctx.state | {"rate": self.rates[0]})

    def at_pause(self, ctx):
        if ctx.step and ctx.step in self.rates:
            ctx.replace_state(ctx.state | {"rate": self.rates[ctx.step]})


def train(*hooks, **settings):
    settings = {"step_fn": step, "state": STATE, "default_hooks": False} | settings
    return probe.train(None, hooks=hooks, **settings)


def test_the_search_for_one_members_nan_leaves_a_stopped_member_as_it_was():
    stop = jh.CallbackHook(lambda ctx: ctx.request_stop(member=1), every_steps=5)
    hooks = Sets({2: np.full(3, 10, "f4"), 3: np.ones(3, "f4")}), stop, jh.NanTensorHook()
    result = train(*hooks, steps=10, members=jh.grid(nan_at=[8, -1, -2]))
    assert result.members[0].failed_at == 8
    assert [float(member.state["total"]) for member in result.members[1:]] == [14, 19]


def test_a_replay_follows_them_after_a_member_has_failed(tmp_path):
    job = {"workdir": tmp_path, "members": jh.grid(nan_at=[2, -1]), "steps_per_run": 1}
    hooks = jh.NanTensorHook(time_limit=0), jh.CheckpointSaverHook(every_steps=100)
    train(Sets({5: np.full(2, 0.5, "f4")}), *hooks, steps=10, **job)
    past = jh.debug.replay(step, STATE, None, at=8, member=1, **job)
    assert past.state["total"] == 6 and "replaced" not in past.doubt


def test_an_old_value_does_not_come_back_over_a_hyperparameter_that_a_resume_changed(tmp_path):
    def start(rate, steps, hook):
        optimizer = optax.inject_hyperparams(optax.sgd)(rate)

        def descend(state, batch):
            update, opt_state = optimizer.update(jnp.float32(-1), state["opt_state"])
            state, metrics = step(state, batch, nan_at=8)
            return state | {"w": state["w"] + update, "opt_state": opt_state}, metrics

        state = STATE | {"opt_state": optimizer.init(jnp.float32(0))}
        hooks = hook, jh.CheckpointSaverHook(every_steps=4), jh.NanTensorHook(action="stop")
        return train(*hooks, step_fn=descend, state=state, steps=steps, workdir=tmp_path)

    def halve(ctx):
        ctx.replace_state(optax.tree.set(ctx.state, learning_rate=jnp.float32(0.5)))

    start(1.0, 4, jh.CallbackHook(halve, every_steps=4))
    assert start(100.0, 20, Sets({0: np.float32(2)})).state["w"][0] == 4 + 3 * 100


@pytest.mark.parametrize(("later", "is_followed"), [(3, True), (4, False), (5, False)])
def test_a_change_that_the_journal_has_forgotten_stops_a_replay(monkeypatch, later, is_followed):
    monkeypatch.setattr(journal, "_MOST_CHANGES", 4)
    hook = Sets({0: np.float32(1000)} | dict.fromkeys(range(1, later + 1), np.float32(1)))
    job = {"steps": 9, "constants": {"nan_at": 8}}
    if is_followed:
        assert train(hook, jh.NanTensorHook(action="stop"), **job).state["total"] == 1006
    else:
        with pytest.raises(jh.NanLossDuringTrainingError, match="a hook has changed the state"):
            train(hook, jh.NanTensorHook(action="stop"), **job)


def test_a_checkpoint_that_includes_a_forgotten_change_is_not_doubted(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "_MOST_CHANGES", 2)
    hooks = Sets(dict.fromkeys([2, 4, 6, 8], np.float32(3))), jh.SummarySaverHook(every_steps=1)
    train(*hooks, jh.CheckpointSaverHook(every_steps=2, keep=9), steps=8, workdir=tmp_path)
    assert jh.debug.replay(step, STATE, None, at=3, workdir=tmp_path).verified


def test_a_hook_may_donate_the_leaf_that_it_replaces():
    halve = jax.jit(lambda x: x / 2, donate_argnums=0)

    def lower(ctx):
        ctx.replace_state(ctx.state | {"rate": halve(ctx.state["rate"])})

    assert train(jh.CallbackHook(lower, every_steps=2), steps=4).state["total"] == 3
