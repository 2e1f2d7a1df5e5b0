"""Forks in two real processes, each with its own data and its share of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from tests.cluster import jobs
from tests.cluster.processes import note, run_cluster

pytestmark = pytest.mark.slow


def loss_fn(params, batch):
    return jnp.mean((params["w"] - batch["id"].mean()) ** 2), {"ids": batch["id"].sum()}


def train(steps, ema=None, **settings):
    optimizer = optax.inject_hyperparams(optax.adam)(0.1)
    return jh.train(
        jh.make_step(loss_fn, optimizer),
        jh.make_state({"w": np.ones(4, np.float32)}, optimizer, ema=ema),
        jobs.Counter(),
        steps=steps,
        sharding={"w$": jax.P("data"), ".*": jax.P()},
        hooks=[jh.CounterHook("ids"), *settings.pop("hooks", ())],
        **settings,
    )


def fork(folder):
    jh.initialize()
    saver = jh.CheckpointSaverHook(every_steps=3)
    parent = train(6, workdir=folder / "parent", hooks=[saver])
    starts = {
        "whole": {},
        "result": {"start_from": parent},
        "newest": {"start_from": jh.Fork(folder / "parent")},
        "earlier": {"start_from": jh.Fork(folder / "parent", 3)},
        "averaged": {"start_from": parent, "ema": 0.5},
    }
    for name, settings in starts.items():
        train(8, workdir=folder / name, **settings)
        result = train(10, workdir=folder / name, **settings)
        weights = result.state.params["w"].addressable_data(0).tolist()
        note(**{name: [weights, int(result.metrics["ids"])]})


def test_a_fork_equals_a_job_that_never_stopped_and_resumes(tmp_path):
    outcomes = run_cluster(fork, tmp_path)
    for outcome in outcomes:
        assert outcome.status == 0
        assert [*outcome.notes.values()] == [outcome.notes["whole"]] * 5
    for name in outcomes[0].notes:
        assert jh.history(tmp_path / name)["total/ids"].values[-1] == 4 * 55 + 200 * 10
    notices = [outcome.stderr.count("start as copies of the weights") for outcome in outcomes]
    assert notices == [1, 0]
