"""Forks in two real processes, each with its own data and its share of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxhooks as jh
from tests.cluster import jobs
from tests.cluster.processes import note, run_cluster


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


@pytest.mark.heavy
def test_a_fork_equals_a_job_that_never_stopped_and_resumes(tmp_path):
    outcomes = run_cluster(fork, tmp_path)
    for outcome in outcomes:
        assert outcome.status == 0
        assert [*outcome.notes.values()] == [outcome.notes["whole"]] * 5
    for name in outcomes[0].notes:
        assert jh.history(tmp_path / name)["total/ids"].values[-1] == 4 * 55 + 200 * 10
    notices = [outcome.stderr.count("start as copies of the weights") for outcome in outcomes]
    assert notices == [1, 0]


def adopt(folder):
    jh.initialize()

    def step(state, batch):
        return state | {"w": state["w"] + 1}, {"loss": 0.0}

    def go_on(steps, start_from, **settings):
        state = {"w": np.zeros(4, "f4"), "key": jax.random.key(0), "number": 0}
        return jh.train(step, state, None, steps=steps, start_from=start_from, **settings)

    sharding = {"w": jax.P("data"), ".*": jax.P()}
    lone = go_on(4, jh.Fork(folder / "theirs"), sharding=sharding)
    many = go_on(5, jh.Fork(lone, members=[None, 0, 0, 0]), members=[{}] * 4)
    one = go_on(6, jh.Fork(many, members=[2]))
    note(
        many=many.state["w"][:, 3].tolist(),
        one=[one.state["w"].tolist(), int(one.state["number"])],
        key=jax.random.key_data(one.state["key"]).tolist(),
    )


@pytest.mark.heavy
def test_two_processes_adopt_what_one_has_saved_and_choose_members(tmp_path):
    state = {"w": jnp.arange(4.0), "key": jax.random.key(5), "number": 7}
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs/3", state)
    for outcome in run_cluster(adopt, tmp_path):
        assert outcome.status == 0, outcome.stderr
        assert outcome.notes == {"many": [1, 5, 5, 5], "one": [[3, 4, 5, 6], 7], "key": [0, 5]}
