"""Where the state lies, and how many times."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxhooks as jh
from jaxhooks.engine import timeline
from tests import probe
from tests.debug.nan import jobs

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
SIZE = 1 << 15  # too many to be checked on the host


def plain(state, batch):
    moment = state["moment"] / 2 + jnp.log(batch["rate"]).mean() * batch["id"].max()
    return {"w": state["w"] - moment, "moment": moment}, {"loss": moment.mean()}


def offloading(state, batch):
    new, metrics = plain(state | {"moment": jax.device_put(state["moment"], DEVICE)}, batch)
    return new | {"moment": jax.device_put(new["moment"], HOST)}, metrics


def zeros():
    return {"w": jnp.zeros(SIZE), "moment": jnp.zeros(SIZE)}


def forms(mesh):
    host = NamedSharding(mesh, P("data"), memory_kind="pinned_host")

    def placed():
        return zeros() | {"moment": jax.device_put(jnp.zeros(SIZE), host)}

    return {
        "arrays": {"state": placed()},
        "function": {"state": placed},
        "sharding": {"state": zeros, "sharding": {"moment": host}},
    }


def kinds(state):
    return {name: leaf.sharding.memory_kind for name, leaf in state.items()}


@pytest.mark.parametrize("step", [plain, offloading])
@pytest.mark.parametrize("form", ["arrays", "function", "sharding"])
def test_a_leaf_in_host_memory_trains_saves_and_resumes_there(form, step, mesh, tmp_path):
    seen, data = [], jobs.batches(12)
    hook = jh.CallbackHook(lambda ctx: seen.append(kinds(ctx.state)), every_steps=4)
    job = {"step_fn": step, "mesh": mesh, "workdir": tmp_path, "hooks": [hook]}
    for steps in (5, 12):
        result = probe.train(data, steps=steps, **job, **forms(mesh)[form])
    assert [*seen, kinds(result.state)] == [{"w": "device", "moment": "pinned_host"}] * 4
    wanted = probe.train(data, step_fn=plain, state=zeros).state
    jax.tree.map(np.testing.assert_allclose, result.state, wanted)
    assert kinds(jh.restore(tmp_path, like=result.state)) == kinds(result.state)


@pytest.mark.parametrize("step", [plain, offloading])
def test_guards_and_hooks_work_on_a_leaf_in_host_memory(step, mesh, tmp_path):
    def train(*hooks, data=None, **settings):
        settings |= {"step_fn": step, "mesh": mesh, "hooks": hooks} | forms(mesh)["arrays"]
        return probe.train(data or jobs.batches(9, loss=[6]), **settings)

    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        train(workdir=tmp_path / "raise")
    assert (caught.value.origin.step, caught.value.origin.operation) == (6, "log")
    assert "could not be kept" not in str(caught.value)
    for action, last in (("skip", 9), ("stop", 5)):
        result = train(jh.NanTensorHook(action=action))
        assert (result.step, kinds(result.state)["moment"]) == (last, "pinned_host")
        assert np.isfinite(np.asarray(result.state["moment"])).all()

    def gap(state, batch):
        return {"gap": (state["w"] - state["moment"]).mean()}

    hooks = [
        jh.EvalHook(gap, jobs.batches(2), every_steps=2),
        jh.HistogramHook(every_steps=2),
        jh.CallbackHook(lambda ctx: ctx.replace_state(ctx.state), every_steps=3),
    ]
    result = train(*hooks, data=jobs.batches(4), workdir=tmp_path / "hooks")
    host = jax.device_get(result.state)
    assert result.metrics["eval/gap"] == pytest.approx(gap(host, None)["gap"])
    assert kinds(result.state)["moment"] == "pinned_host"


def test_an_optimizers_state_can_be_offloaded_with_no_change_to_the_step(mesh):
    optimizer, host = optax.adam(0.1), NamedSharding(mesh, P(), memory_kind="pinned_host")
    step = jh.make_step(lambda w, batch: ((w - batch["id"].mean()) ** 2).sum(), optimizer)
    job = {"step_fn": step, "state": lambda: jh.make_state(jnp.zeros(4), optimizer), "mesh": mesh}
    state = probe.train(steps=6, sharding=[("^opt_state", host)], **job).state
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.opt_state)} == {"pinned_host"}
    np.testing.assert_allclose(state.params, probe.train(steps=6, **job).state.params, rtol=1e-6)


def test_a_random_key_can_be_in_host_memory(mesh):
    def step(key, batch):
        return jax.random.split(key)[0], {"loss": jax.random.uniform(key)}

    job = {"step_fn": step, "state": jax.random.key(0), "mesh": mesh, "steps": 3}
    state = probe.train(sharding=NamedSharding(mesh, P(), memory_kind="pinned_host"), **job).state
    assert state.sharding.memory_kind == "pinned_host"
    probe.assert_same_bits(state, probe.train(**job).state)


def test_a_state_given_as_arrays_is_held_once_and_can_still_be_replayed_from(mesh, monkeypatch):
    def census(ctx):
        gc.collect()
        copies = [array for array in jax.live_arrays() if array.shape == (1243,)]
        counts.append(len({x.addressable_data(0).unsafe_buffer_pointer() for x in copies}))

    def tied():
        return probe.state() | dict.fromkeys(["w", "twin"], jnp.ones(1243)) | {"key": key()}

    def key():
        return jax.random.key(3)

    def step(state, batch):
        new, metrics = jobs.step(state, batch)
        return state | new, metrics

    monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)
    counts, data = [], jobs.batches(9, loss=[7])
    hooks = [jh.CallbackHook(census, every_steps=3), jh.NanTensorHook(action="stop", time_limit=0)]
    result = jh.train(step, tied(), data, mesh=mesh, hooks=hooks)
    assert counts == [2, 2]
    probe.assert_same_bits(result.state, jh.train(step, tied(), data[:6], mesh=mesh).state)
