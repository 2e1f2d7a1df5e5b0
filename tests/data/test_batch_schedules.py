"""`jh.epochs` with a schedule of batch sizes."""

import itertools
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import probe
from tests.cluster.processes import ROOT
from tests.data.test_resuming import IDS, Seen, cut_by_hand, orders, train
from tests.engine import released_jobs


def schedules(sizes):
    later = st.dictionaries(st.integers(1, 14), sizes, max_size=3)
    return st.builds(lambda first, later: {0: first} | later, sizes, later)


def size_after(step, schedule):
    return schedule[max(key for key in schedule if key <= step)]


def by_hand(length, epochs, shuffle, schedule):
    """The batches, and the steps that take the last row that each epoch gives."""
    numbered = [
        [(epoch, row) for row in order]
        for epoch, order in enumerate(orders(length, epochs, shuffle))
    ]
    waiting = numbered if shuffle else [[pair for order in numbered for pair in order]]
    batches, ends = [], {}
    while waiting:
        size = size_after(len(batches), schedule)
        if len(waiting[0]) < size:
            waiting.pop(0)
            continue
        batch, waiting[0] = waiting[0][:size], waiting[0][size:]
        batches.append([row for _, row in batch])
        ends |= {epoch: len(batches) for epoch, _ in batch}
    return batches, ends


@given(st.integers(7, 30), st.integers(1, 4), st.booleans(), schedules(st.integers(1, 7)))
def test_no_row_is_repeated_or_skipped(length, epochs, shuffle, schedule):
    data = jh.epochs(IDS[:length], schedule, epochs, shuffle)
    batches, _ = by_hand(length, epochs, shuffle, schedule)
    assert [batch.tolist() for batch in data] == batches
    assert len(data) == len(batches)


@settings(max_examples=6)
@given(
    st.integers(6, 20),
    st.booleans(),
    schedules(st.sampled_from([2, 4, 6])),
    st.integers(1, 12),
    st.sampled_from([1, 2]),
)
def test_a_job_follows_its_schedule_through_a_resume_and_finds_the_ends_of_epochs(
    tmp_path_factory, mesh_of, length, shuffle, schedule, stop, devices
):
    seen, workdir, due = Seen(), tmp_path_factory.mktemp("job"), {1: [], 2: []}
    for steps in (stop, None):
        hooks = {count: probe.Recorder(every_epochs=count) for count in due}
        data = jh.epochs(IDS[:length], schedule, 4, shuffle)
        train(data, workdir, [seen, *hooks.values()], steps=steps, mesh=mesh_of(devices))
        for count, hook in hooks.items():
            due[count] += hook.due
    batches, ends = by_hand(length, 4, shuffle, schedule)
    assert seen.batches == batches
    assert due == {1: sorted({*ends.values()}), 2: [ends[1], ends[3]]}


@pytest.mark.parametrize("now", [{0: 4, 2: 2, 5: 6}, {0: 4, 2: 2}, {0: 4, 2: 2, 4: 4}, 6])
def test_a_fork_with_another_future_goes_on_at_the_same_row(now):
    seen = Seen()
    parent = train(jh.epochs(IDS[:22], {0: 4, 2: 2, 4: 6, 7: 2}), None, [seen], steps=4)
    train(jh.epochs(IDS[:22], now), None, [seen], steps=12, start_from=parent)
    later = [size_after(step, now) if now != 6 else 6 for step in range(4, 12)]
    assert seen.batches == cut_by_hand(orders(22, 4), [4, 4, 2, 2, *later])


def test_in_a_fork_that_restarts_its_data_the_keys_are_the_jobs_steps(tmp_path):
    fork = jh.Fork(train(jh.epochs(IDS[::-1], 4), None, [], steps=5), data="restart")
    data, seen, due = jh.epochs(IDS[:16], {0: 64, 3: 2, 7: 4}), Seen(), []
    for steps in (6, 14):
        hook = probe.Recorder(every_epochs=1, first_step=0)
        train(data, tmp_path, [seen, hook], steps=steps, start_from=fork)
        due += hook.due
    assert seen.batches == cut_by_hand(orders(16, 2), [2, 2, *[4] * 7])
    assert due == [10, 14]


def test_a_batch_that_a_rollback_skips_counts_as_a_step_in_a_replay_too(tmp_path, mesh_of):
    def spoiled_by_8(count, ids):
        return count + 1, {"loss": jnp.where(ids[0] == 8, jnp.nan, ids[0]), "id": ids}

    data, seen = jh.epochs(IDS, {0: 2, 4: 4, 6: 6}, shuffle=False), Seen()
    for steps in (2, 6):
        hooks = [seen, jh.NanTensorHook(action="rollback")]
        train(data, tmp_path, hooks, spoiled_by_8, steps=steps, mesh=mesh_of(2))
    assert seen.rows == [*range(34)]
    assert [len(batch) for batch in seen.batches[-4:]] == [4, 6, 6, 6]

    past = jh.debug.replay(spoiled_by_8, 0, data, workdir=tmp_path, mesh=mesh_of(2), at=4)
    assert past.verified and past.batch.tolist() == [*range(16, 22)]


def test_a_hook_looks_back_across_a_change(mesh_of):
    looked_at = []

    def look_back(ctx):
        ctx.look_back([2, 3, 4], lambda call: looked_at.append(call.batch.tolist()))

    seen, hook = Seen(), jh.CallbackHook(look_back, every_steps=5)
    hook.looks_back = True
    train(jh.epochs(IDS, {0: 2, 2: 4, 3: 6}), None, [seen, hook], steps=7, mesh=mesh_of(2))
    assert seen.batches == cut_by_hand(orders(96, 1), [2, 2, 4, 6, 6, 6, 6])
    assert looked_at == seen.batches[1:4]


def test_a_schedule_gives_no_notice_and_a_change_of_it_does(tmp_path, caplog):
    schedule = {0: 2, 1: 4, 2: 6, 3: 8}
    for steps in (4, 5):
        train(jh.epochs(IDS, schedule), tmp_path, [], steps=steps)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    train(jh.epochs(IDS, {0: 8, 9: 2}), tmp_path, [], steps=6)
    assert f"batch_size was {schedule} and is {{0: 8, 9: 2}}" in caplog.text


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (3, r"batch_size\[1000\] is 3, which the mesh's 2 'data' devices .* multiple of 2"),
        (98, r"batch_size\[1000\] is 98, but the arrays have only 96 rows"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_step_1(size, words, mesh_of):
    seen = Seen()
    with pytest.raises(ValueError, match=words):
        train(jh.epochs(IDS, {0: 2, 1000: size}), None, [seen], mesh=mesh_of(2))
    assert seen.batches == []


def test_a_size_that_is_past_need_not_fit_the_mesh_of_a_resume(tmp_path, mesh_of):
    data, seen = jh.epochs(IDS, {0: 3, 2: 4}), Seen()
    train(data, tmp_path, [seen], steps=2)
    train(data, tmp_path, [seen], steps=4, mesh=mesh_of(2))
    assert seen.batches == [batch.tolist() for batch in itertools.islice(data, 4)]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ({}, "no size for the first step"),
        ({10: 4}, "no size for the first step"),
        ({0: 4, 1e3: 8}, "Each key of batch_size .* Write 1000"),
        ({0: 4, -1: 8}, "at least 0, but is -1"),
        ({0: 4, 5: 0}, r"batch_size\[5\] must be a whole number of at least 1"),
    ],
)
def test_a_malformed_schedule_is_refused(schedule, words):
    with pytest.raises(ValueError, match=words):
        jh.epochs(IDS, schedule)


def test_predictions_take_every_row_at_the_first_size():
    data = jh.epochs(IDS[:10], {0: 4, 1: 2}, epochs=1)
    assert np.ravel(list(jh.predict(lambda state, ids: ids, None, data))).tolist() == [*range(10)]


def test_endless_batches_have_no_length():
    data = jh.epochs(IDS, {0: 4, 1: 2})
    assert data
    with pytest.raises(TypeError, match="never end"):
        len(data)


def test_a_stored_schedule_resumes_at_its_row(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/jobs-5/scheduled_sizes", tmp_path / "job")
    expected = cut_by_hand(orders(14, 3), [2, 2, 2, 4, 4, 4, 4, 6])
    assert released_jobs.scheduled_sizes(workdir, 8) == [row + 1 for b in expected for row in b]
