"""Every form of batches, and the thread that reads them."""

import dataclasses
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxhooks as jh
from jaxhooks.data.positions import Position
from tests import probe


def test_a_loader_may_reuse_its_buffer(mesh):
    def reusing():
        batch = probe.batch(0)
        for number in range(1, 101):
            batch["id"][:] = number
            yield batch

    assert probe.train(reusing(), mesh=mesh).state["hash"] == probe.hash_after(100)


def test_nothing_is_read_past_the_last_step():
    source = iter(probe.batches(50))
    probe.train(source, steps=40, hooks=[jh.StopAtStepHook(num_steps=13)])
    assert next(source)["id"][0] == 14


def test_prefetching_reads_a_bounded_way_ahead():
    read, leads = [], []

    def source():
        for number in itertools.count(1):
            read.append(number)
            yield probe.batch(number, rows=1 << 20)  # 4 MB

    lead = jh.CallbackHook(lambda ctx: leads.append(len(read) - ctx.step), every_steps=1)
    probe.train(source(), steps=40, hooks=[lead])
    assert max(leads) <= 8


def test_a_source_that_waits_for_training_is_not_waited_for():
    trained = threading.Semaphore(0)

    class Release(jh.Hook):
        def after_run(self, ctx, run):
            trained.release(len(run.steps))

    def lockstep():
        for batch in probe.batches(5):
            yield batch
            assert trained.acquire(timeout=60)

    assert probe.train(lockstep(), hooks=[Release()]).state["hash"] == probe.hash_after(5)


def test_an_error_in_the_source_is_itself_and_comes_after_a_save(tmp_path):
    fault = OSError("the disk is gone")

    def failing():
        yield from probe.batches(7)
        raise fault

    threads = set(threading.enumerate())
    with pytest.raises(OSError) as raised:
        probe.train(failing(), steps_per_run=4, workdir=tmp_path)
    assert raised.value is fault
    assert jh.restore(tmp_path)["hash"] == probe.hash_after(7)
    assert set(threading.enumerate()) <= threads


def test_no_thread_outlives_a_job_that_stops_with_batches_left(tmp_path):
    threads = set(threading.enumerate())
    probe.train(workdir=tmp_path, hooks=[jh.CallbackHook(jh.Context.request_stop, every_steps=3)])
    assert set(threading.enumerate()) <= threads


def test_shapes_may_alternate_and_too_many_warn_once():
    sizes = [2, 3, 2, 2, 4, 3, 5, 6, 2]
    batches = (probe.batch(number, rows) for number, rows in enumerate(sizes, 1))
    with pytest.warns(UserWarning, match=r"4 shapes of batch.*uint32\[5\].*Pad") as caught:
        assert probe.train(batches).state["hash"] == probe.hash_after(len(sizes))
    assert len(caught) == 1


def test_device_arrays_keys_scalars_and_wide_dtypes_can_be_in_a_batch(mesh):
    def step(state, batch):
        ids = batch["id"] + batch["offset"] + 0 * jax.random.bits(batch["key"])
        return probe.step(state, {"id": ids.astype(jnp.uint32) + batch["wide"].astype(jnp.uint32)})

    batches = [
        {"id": jnp.zeros(8, jnp.uint32), "offset": n, "key": jax.random.key(n), "wide": np.zeros(8)}
        for n in range(1, 6)
    ]
    assert probe.train(batches, step_fn=step, mesh=mesh).state["hash"] == probe.hash_after(5)


def test_batches_may_be_on_the_device_or_on_the_host_in_any_order():
    batches = [jax.device_put(b) if n % 3 else b for n, b in enumerate(probe.batches(9))]
    assert probe.train(batches).state["hash"] == probe.hash_after(9)


def test_64_bit_batches_stay_so_inside_enable_x64():
    with jax.enable_x64(True):
        step = lambda state, batch: (state + batch.sum(), {"loss": 0.0})  # noqa: E731
        result = probe.train([np.array([2**40])] * 2, step_fn=step, state=np.int64(0))
        assert result.state == 2**41


@given(st.integers(1, 40), st.integers(1, 8), st.integers(0, 30), st.booleans())
def test_epochs_visit_rows_once_an_epoch_and_can_start_anywhere(extra, size, done, shuffle):
    rows = np.arange(size + extra)
    source = jh.epochs({"a": rows, "b": -rows}, size, epochs=3, shuffle=shuffle, seed=extra)
    whole, per_epoch = list(source), len(rows) // size
    given = np.ravel([batch["a"] for batch in whole])

    assert all(np.array_equal(batch["a"], -batch["b"]) for batch in whole)
    if shuffle:
        assert [len(set(epoch)) for epoch in given.reshape(3, -1)] == 3 * [per_epoch * size]
    else:
        assert given.tolist() == np.tile(rows, 3)[: 3 * len(rows) // size * size].tolist()
    probe.assert_same_bits(list(source.open(Position(done))), whole[done:])


def test_the_order_of_epochs_is_fixed_so_that_old_workdirs_resume_exactly():
    order = np.concatenate(list(jh.epochs(np.arange(6), 3, epochs=2, seed=1)))
    assert order.tolist() == [4, 0, 2, 1, 5, 3, 1, 4, 0, 3, 2, 5]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jh.epochs((np.ones(4), np.ones(5)), 2), ValueError, r"\[0\] has 4.*\[1\] has 5"),
        (lambda: jh.epochs([1, 2, 3], 2), TypeError, r"arrays\[0\] is 1.*np\.asarray"),
        (lambda: jh.epochs({}, 2), ValueError, "no arrays"),
        (lambda: jh.epochs(np.ones(4), 0), ValueError, "batch_size must be.*but is 0"),
        (lambda: list(jh.epochs(np.ones(4), 5)), ValueError, "batch_size is 5.*only 4 rows"),
    ],
)
def test_epochs_refuses_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_anything_with_a_length_and_items_is_a_sequence():
    class Endless:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return probe.batch(index + 1)

    assert probe.train(Endless(), steps=9).step == 4


def test_a_batch_class_may_convert_its_fields_when_it_is_made(tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Batch:
        id: jax.Array

        def __post_init__(self):
            self.id = jnp.asarray(self.id)

    batches = [Batch(**batch) for batch in probe.batches(3)]
    result = probe.train(batches, step_fn=lambda s, b: probe.step(s, vars(b)), workdir=tmp_path)
    assert result.state["hash"] == probe.hash_after(3)
