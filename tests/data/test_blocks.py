"""How batches reach the devices: gathered there, a few rows at a time, and from which thread."""

import gc
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxhooks as jh
from jaxhooks.data import gathering, layouts
from tests import probe

pytestmark = pytest.mark.gpu


@pytest.fixture
def sent(monkeypatch):
    """The thread and the argument of each `device_put`."""
    calls, put = [], jax.device_put

    def noting(array, *arguments, **keywords):
        calls.append((threading.current_thread().name, array))
        return put(array, *arguments, **keywords)

    monkeypatch.setattr(jax, "device_put", noting)
    return calls


def bytes_from_the_host(sent):
    return sum(array.nbytes for _, array in sent if isinstance(array, np.ndarray))


def echo(count, batch):
    return count + 1, {"loss": 0.0, "id": batch["id"], "x": batch["x"]}


class Batches(jh.Hook):
    def __init__(self):
        self.seen = []

    def after_run(self, ctx, run):
        self.seen += zip(run.metrics["id"].tolist(), run.metrics["x"].tolist(), strict=True)


PLACES = {
    "host": lambda array, mesh: array,
    "strided": lambda array, mesh: np.repeat(array, 2, 0)[::2],
    "one device": lambda array, mesh: jnp.asarray(array),
    "split": lambda array, mesh: jax.device_put(array, NamedSharding(mesh, P("data"))),
    "offloaded": lambda array, mesh: jax.device_put(
        array, NamedSharding(mesh, P("data"), memory_kind="pinned_host")
    ),
    "elsewhere": lambda array, mesh: jax.device_put(
        array, NamedSharding(jh.make_mesh(devices=jax.devices()[4:6]), P("data"))
    ),
}


@pytest.mark.devices(8)
@pytest.mark.heavy
@settings(max_examples=30)
@given(
    rows=st.sampled_from([8, 24, 72]),
    size=st.sampled_from([4, 8]),
    epochs=st.sampled_from([None, 1, 9]),
    shuffle=st.booleans(),
    place=st.sampled_from(sorted(PLACES)),
    devices=st.sampled_from([1, 4]),
    axis=st.sampled_from([AxisType.Auto, AxisType.Explicit]),
    budget=st.sampled_from([0, 1 << 20]),
    block_bytes=st.sampled_from([1, 700, 8 << 20]),
    stop=st.integers(1, 39),
)
def test_training_gets_the_batches_that_iterating_gives_wherever_the_arrays_are(
    tmp_path_factory, rows, size, epochs, shuffle, place, devices, axis, budget, block_bytes, stop
):
    mesh = jax.make_mesh((devices,), ("data",), (axis,), devices=jax.devices()[:devices])
    arrays = {"id": np.arange(rows), "x": np.arange(rows * 2.0).reshape(rows, 2)}
    wanted = itertools.islice(jh.epochs(arrays, size, epochs, shuffle), 40)
    placed = jax.tree.map(lambda array: PLACES[place](array, mesh), arrays)
    hook, folder = Batches(), tmp_path_factory.mktemp("job")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "BUDGET_BYTES", budget)
        patch.setattr(gathering, "_LARGE_BATCH_BYTES", 64)  # so batches of 8 rows count as large
        patch.setattr(layouts, "BLOCK_BYTES", block_bytes)
        for steps in (stop, 40):
            data = jh.epochs(placed, size, epochs, shuffle)
            jh.train(echo, 0, data, steps=steps, mesh=mesh, workdir=folder, hooks=[hook])
    assert hook.seen == [(batch["id"].tolist(), batch["x"].tolist()) for batch in wanted]


def descend(w, x):
    loss, grad = jax.value_and_grad(lambda w: jnp.tanh(x @ w).var())(w)
    return w - grad, {"loss": loss}


X = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)


@pytest.mark.parametrize(("budget", "times"), [(1 << 20, 1), (1 << 10, 50)])
def test_arrays_within_the_budget_are_sent_once(budget, times, mesh_of, sent, monkeypatch):
    monkeypatch.setattr(gathering, "BUDGET_BYTES", budget)
    monkeypatch.setattr(layouts, "BLOCK_BYTES", X.nbytes)  # so that none is left half empty
    job = {"step_fn": descend, "state": X[0], "mesh": mesh_of(2)}
    with jax.transfer_guard("disallow"):
        result = probe.train(jh.epochs(X, 32, epochs=50), **job)
    assert times <= bytes_from_the_host(sent) / X.nbytes < 1.1 * times
    probe.assert_same_bits(result.state, probe.train(list(jh.epochs(X, 32, 50)), **job).state)


WIDE = np.random.default_rng(0).normal(size=(256, 4096)).astype(np.float32)


@pytest.mark.parametrize("devices", [1, 2])
def test_large_batches_are_gathered_into_one_block_and_give_the_same_bits(devices, mesh_of, sent):
    blocks = []

    class Blocks(jh.Hook):
        def after_run(self, ctx, run):
            live = [array for array in jax.live_arrays() if array.shape[1:] == (32, 4096)]
            blocks.append(len(live) - before)

    before = sum(array.shape[1:] == (32, 4096) for array in jax.live_arrays())
    job = {"step_fn": descend, "state": WIDE[0] / 64, "mesh": mesh_of(devices)}
    with jax.transfer_guard("disallow"):
        result = probe.train(jh.epochs(WIDE, 32, epochs=25), hooks=[Blocks()], **job)
    assert max(blocks) <= 1  # single steps on one CPU device need none
    assert bytes_from_the_host(sent) < 1.1 * WIDE.nbytes
    probe.assert_same_bits(result.state, probe.train(iter(jh.epochs(WIDE, 32, 25)), **job).state)


def dense(w, x):
    return jnp.tanh(x.reshape(-1, 64) @ w[0]) @ w[1]


def convolved(w, x):
    return jax.lax.conv(
        x.reshape(-1, 16, 16, 16), w[:, :16, :9].reshape(2, 16, 3, 3), (1, 1), "SAME"
    )


@pytest.mark.parametrize("model", [dense, convolved])
def test_products_and_convolutions_get_the_same_bits_from_gathered_blocks(model):
    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: model(w, x).var())(w)
        return w - grad / 100, {"loss": loss}

    job = {"step_fn": step, "state": WIDE[:2].reshape(2, 64, 64) / 8}
    gathered = probe.train(jh.epochs(WIDE, 32, epochs=10), **job)
    probe.assert_same_bits(gathered.state, probe.train(iter(jh.epochs(WIDE, 32, 10)), **job).state)


def test_single_steps_on_large_batches_get_the_same_bits_from_any_source_or_start(tmp_path):
    data = jh.epochs(WIDE[:, :4001], 7, epochs=1)  # so the batches of a block are not aligned alike
    job = {"step_fn": descend, "state": WIDE[0, :4001] / 64, "fuse": False}
    with jax.transfer_guard("disallow"):
        gathered = probe.train(data, **job)
    probe.train(list(data), steps=3, workdir=tmp_path, **job)
    probe.assert_same_bits(gathered.state, probe.train(list(data), workdir=tmp_path, **job).state)


def test_empty_and_narrow_arrays_are_gathered_beside_large_ones():
    def step(total, batch):
        assert batch["none"].shape == (32, 0)
        more = batch["narrow"].astype(jnp.int32).sum() + batch["on"].sum()
        return total * 3 + more, {"loss": 0.0}

    narrow = (np.arange(256 * 3).reshape(256, 3) % 7).astype(np.int8)
    arrays = {"x": WIDE, "none": WIDE[:, :0], "narrow": narrow, "on": WIDE[:, 0] > 0}
    data, job = jh.epochs(arrays, 32, epochs=10), {"step_fn": step, "state": np.int32(0)}
    assert probe.train(data, **job).state == probe.train(iter(data), **job).state


@pytest.mark.slow
def test_a_hook_that_keeps_its_context_keeps_neither_the_arrays_nor_their_block(mesh_of):
    def count():
        gc.collect()
        return sum(array.shape[-1:] == (4096,) and array.ndim > 1 for array in jax.live_arrays())

    before, ticker = count(), probe.Ticker(1)
    job = {"step_fn": descend, "state": WIDE[0] / 64, "mesh": mesh_of(2)}
    probe.train(jh.epochs(WIDE, 32, epochs=2), hooks=[ticker], **job)
    assert (ticker.ctx.step, count()) == (16, before)


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_a_batch_that_the_step_keeps_is_not_written_over(block_bytes, mesh_of, monkeypatch):
    def keep(last_two, batch):
        return (last_two[1], batch), {"loss": 0.0}

    monkeypatch.setattr(layouts, "BLOCK_BYTES", block_bytes)
    data, empty = jh.epochs(WIDE, 32, epochs=3), np.zeros_like(WIDE[:32])
    result = probe.train(data, step_fn=keep, state=(empty, empty), mesh=mesh_of(1), steps=17)
    np.testing.assert_array_equal(result.state, list(data)[15:17])


def test_arrays_on_the_devices_stay_there_whatever_their_size(mesh_of, sent, monkeypatch):
    monkeypatch.setattr(gathering, "BUDGET_BYTES", 0)
    there = PLACES["split"](X, mesh_of(2))
    sent.clear()
    probe.train(jh.epochs(there, 32, epochs=3), step_fn=descend, state=X[0], mesh=mesh_of(2))
    assert bytes_from_the_host(sent) < X.nbytes / 100


def test_arrays_on_the_devices_may_be_deleted_once_epochs_has_them(mesh_of):
    there = PLACES["split"](X, mesh_of(2))
    data = jh.epochs(there, 32, epochs=2)
    there.delete()
    job = {"step_fn": descend, "state": X[0], "mesh": mesh_of(2)}
    wanted = probe.train(jh.epochs(X, 32, epochs=2), **job).state
    probe.assert_same_bits(probe.train(data, **job).state, wanted)


@pytest.mark.parametrize("block_bytes", [8 << 20, 16 << 10])
def test_a_nan_in_arrays_on_the_devices_is_traced_to_its_row(block_bytes, mesh_of, monkeypatch):
    monkeypatch.setattr(layouts, "BLOCK_BYTES", block_bytes)  # the replay gathers blocks again
    x = X.copy()
    x[420, 3] = np.nan
    with pytest.raises(jh.NanLossDuringTrainingError) as caught:
        probe.train(jh.epochs(x, 32, shuffle=False), step_fn=descend, state=X[0], mesh=mesh_of(2))
    assert (caught.value.origin.step, list(caught.value.origin.rows)) == (14, [4])


@pytest.mark.parametrize("at_once", [1, 21])
def test_a_slow_source_sends_little_more_than_its_batches(at_once, mesh_of, sent):
    trained = threading.Semaphore(0)

    class Release(jh.Hook):
        def after_run(self, ctx, run):
            trained.release(len(run.steps))

    def lockstep():
        for number in range(1, 43):
            yield probe.batch(number, rows=2048)
            for _ in range(at_once * (number % at_once == 0)):
                assert trained.acquire(timeout=60)

    result = probe.train(lockstep(), hooks=[Release()], mesh=mesh_of(2))
    assert result.state["hash"] == probe.hash_after(42)
    assert bytes_from_the_host(sent) < layouts.BLOCK_BYTES  # each dispatch has a block of that size


@pytest.mark.parametrize("cut", [lambda x: jh.epochs(x, 2048, 1), lambda x: np.split(x, 3)])
def test_nans_that_the_step_masks_pass_jaxs_own_check(cut, mesh_of):
    def step(total, batch):
        return total + jnp.nansum(batch), {"loss": total}

    x = np.tile(np.float32([1, np.nan]), 3072)
    with jax.debug_nans(True):
        assert probe.train(cut(x), step_fn=step, state=0.0, mesh=mesh_of(2)).state == 3072


def test_short_blocks_and_the_last_rows_of_a_block_arrive_whole(mesh_of):
    rows = [2048] * 1021 + [4096, 2048] * 3
    data = [probe.batch(number, count) for number, count in enumerate(rows, 1)]
    hook = jh.CallbackHook(lambda ctx: None, every_steps=1019)
    result = probe.train(data, mesh=mesh_of(4), hooks=[hook])
    assert result.state["hash"] == probe.hash_after(len(rows))


def test_only_the_training_thread_moves_arrays_between_devices(mesh_of, sent):
    elsewhere = NamedSharding(mesh_of(4), P())
    keys = [jax.device_put(jax.random.split(jax.random.key(n), 4), elsewhere) for n in range(5)]

    def step(total, batch):
        return total + jax.vmap(jax.random.uniform)(batch).sum(), {"loss": total}

    sent.clear()
    probe.train(keys, step_fn=step, state=0.0, mesh=mesh_of(4))
    movers = [thread for thread, array in sent if any(array is each for each in keys)]
    assert movers == [threading.current_thread().name] * 5
