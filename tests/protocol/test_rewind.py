"""`after_rewind` is called once whenever training has gone back, and at no other time."""

import jax.numpy as jnp
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import probe


class Follower(jh.Hook):
    """Keeps the batches of the steps that still count, going by what it is told alone."""

    def begin(self, ctx):
        self.batches, self.rewinds = [], []

    def after_run(self, ctx, run):
        self.batches += run.metrics["batch"].tolist()

    def after_rewind(self, ctx):
        del self.batches[ctx.step :]
        self.rewinds.append((ctx.step, int(ctx.state["count"])))


def spoiled_at(*bad):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        is_bad = jnp.isin(metrics["loss"], jnp.array(bad, float))
        return state, {"loss": jnp.where(is_bad, jnp.nan, 1.0), "batch": batch["id"].max()}

    return step


@pytest.mark.slow
@settings(max_examples=8)
@given(
    bad=st.sets(st.integers(1, 25), max_size=3),
    every=st.integers(3, 12),
    k=st.sampled_from([1, 4, "auto"]),
)
def test_a_hook_that_follows_rollbacks_knows_what_the_state_was_trained_on(
    tmp_path_factory, bad, every, k
):
    follower, guard = Follower(), jh.NanTensorHook(action="rollback")
    result = probe.train(
        step_fn=spoiled_at(*bad),
        steps=25,
        steps_per_run=k,
        workdir=tmp_path_factory.mktemp("run"),
        hooks=[follower, guard, jh.CheckpointSaverHook(every_steps=every)],
        default_hooks=False,
    )
    assert result.state["hash"] == probe.hash_of(follower.batches)
    assert len(follower.rewinds) == guard.rollbacks == len(bad)
    assert all(step == count and step % every == 0 for step, count in follower.rewinds)


def test_a_stop_with_the_last_good_state_is_a_rewind():
    follower, guard = Follower(), jh.NanTensorHook(action="stop", time_limit=0)
    result = probe.train(step_fn=spoiled_at(7), steps=20, hooks=[follower, guard])
    assert (result.step, follower.rewinds) == (6, [(6, 6)])


@pytest.mark.parametrize(("halt_at", "rewinds"), [(6, [(6, 6)]), (8, [])])
def test_a_halt_inside_a_run_takes_back_the_rest_of_that_run(halt_at, rewinds):
    class Halter(jh.Hook):
        has_asked = False

        def after_run(self, ctx, run):
            if halt_at in run.steps and not self.has_asked:
                self.has_asked = True
                ctx.request_halt(halt_at, "to look")

        def on_halt(self, ctx):
            pass

    follower = Follower()
    probe.train(step_fn=spoiled_at(), steps=12, steps_per_run=4, hooks=[follower, Halter()])
    assert (follower.rewinds, follower.batches) == (rewinds, list(range(1, 13)))


def test_a_start_a_resume_and_a_raised_nan_are_no_rewinds(tmp_path):
    follower, guard = Follower(), jh.NanTensorHook()
    job = {"step_fn": spoiled_at(9), "workdir": tmp_path, "hooks": [follower, guard]}
    probe.train(steps=5, **job)
    assert follower.rewinds == []
    with pytest.raises(jh.NanLossDuringTrainingError):
        probe.train(steps=20, **job)
    assert follower.rewinds == []


def test_a_loop_tells_its_hooks_too(tmp_path, mesh_of):
    follower = Follower()
    hooks = [follower, jh.NanTensorHook(action="rollback"), jh.CheckpointSaverHook(every_steps=4)]
    job = {"steps": 10, "workdir": tmp_path, "hooks": hooks, "mesh": mesh_of(1)}
    with jh.Loop(spoiled_at(6), probe.state(), **job) as loop:
        batches = probe.batches_from(0)
        while not loop.should_stop:
            loop.advance(next(batches))
    assert follower.rewinds == [(4, 4)]
