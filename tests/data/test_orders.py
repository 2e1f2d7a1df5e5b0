"""The order of more rows than a new job permutes at once."""

import itertools
import shutil
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.cluster.processes import ROOT
from tests.debug.past.jobs import one_device
from tests.engine.released_jobs import ends_of_batches, many_rows, note_ends

# What `ends_of_batches` gave for two epochs, in the version that wrote each fixture.
ENDS = {
    "jobs-2": [3205648, 680107, 1419817, 719202, 1995005, 3118384, 2182710, 447250],
    "jobs-4": [4097732, 287172, 2611139, 262533, 413101, 1814208, 4087039, 656745],
}
OLD = ENDS["jobs-2"]
MANY = 2**22 + 1


def copy_of(release, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / release / "many_rows", tmp_path / "job")


@pytest.mark.parametrize("release", ENDS)
def test_a_job_keeps_its_order_through_later_saves_and_epochs(release, tmp_path):
    workdir = copy_of(release, tmp_path)
    ends_of_batches(many_rows(), workdir, 2)
    assert ends_of_batches(many_rows(), workdir, 3) == ENDS[release][:6]


def test_a_released_job_keeps_its_order_through_an_iterator_that_was_begun_before(tmp_path):
    batches = map(np.abs, many_rows())
    first = next(batches)
    assert first[[0, -1]].tolist() == ENDS["jobs-4"][:2]
    workdir = copy_of("jobs-2", tmp_path)
    with pytest.warns(UserWarning, match="data-reread"):
        assert ends_of_batches(itertools.chain([first], batches), workdir, 2) == OLD[:4]


@pytest.mark.slow
def test_a_released_loop_keeps_its_order_and_leaves_later_jobs_theirs(tmp_path):
    workdir = copy_of("jobs-2", tmp_path)
    state = np.zeros(16, np.int32)
    for steps in (2, 3):
        with jh.Loop(note_ends, state, workdir=workdir, mesh=one_device()) as loop:
            for batch in itertools.islice(many_rows(), loop.step, steps):
                loop.advance(batch)
    assert loop.state[-6:].tolist() == OLD[:6]
    assert ends_of_batches(many_rows(), tmp_path / "new", 4) == ENDS["jobs-4"]


@pytest.mark.slow
def test_a_fork_of_a_released_job_keeps_its_order_through_a_rollback(tmp_path):
    def spoiled_at_2(seen, ids):
        return note_ends(seen, ids)[0], {"loss": jnp.where(ids[0] == OLD[2], jnp.nan, 0)}

    fork = jh.Fork(copy_of("jobs-2", tmp_path))
    hooks = [jh.NanTensorHook(action="rollback")]
    ends = ends_of_batches(many_rows(), tmp_path / "fork", 3, hooks, spoiled_at_2, start_from=fork)
    assert ends == OLD[:2] + OLD[4:]


@pytest.mark.slow
@pytest.mark.parametrize("release", ENDS)
def test_a_replay_from_the_initial_state_has_the_order_of_the_job(release, tmp_path):
    job = note_ends, np.zeros(16, np.int32), many_rows()
    past = jh.debug.replay(*job, workdir=copy_of(release, tmp_path), at=1, mesh=one_device())
    assert past.verified
    assert np.asarray(past.batch)[[0, -1]].tolist() == ENDS[release][:2]


@pytest.mark.parametrize("rows", [MANY, 2049**2, 2049**2 + 1])
def test_each_row_comes_once_an_epoch(rows):
    (order,) = jh.epochs(np.arange(rows, dtype=np.int32), rows, epochs=1)
    is_seen = np.zeros(rows, bool)
    is_seen[order] = True
    assert is_seen.all()


def dependence(first, second):
    """Pearson's statistic for two series of numbers below 32, in standard deviations."""
    counts = np.bincount(first * 32 + second, minlength=32 * 32).reshape(32, 32)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    freedom = 31 * 31
    return (((counts - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize("rows", [MANY, 2080**2])
def test_a_row_tells_nothing_of_its_place_its_neighbours_or_another_epoch_or_seed(rows):
    ids = np.arange(rows, dtype=np.int32)
    size = 1 << 19
    batches = jh.epochs(ids, size)
    order, next_epoch = itertools.islice(batches, 0, 9, batches.steps_per_epoch)
    other_seed = next(iter(jh.epochs(ids, size, seed=1)))
    neighbours = [np.roll(order, lag) for lag in (1, 2, 2049, 2080)]
    for other in (ids[:size], next_epoch, other_seed, *neighbours):
        assert abs(dependence(32 * order // rows, 32 * other // (other.max() + 1))) < 4
        assert abs(dependence(order % 32, other % 32)) < 4


def echo(_, ids):
    return ids, {"loss": 0.0}


@pytest.mark.slow
def test_other_batch_sizes_and_appended_rows_give_each_row_once(tmp_path):
    def count(counts, ids):
        return counts.at[ids].add(1), {"loss": 0.0}

    ids = np.arange(2**23 + 2**20, dtype=np.int32)
    job = {"step_fn": count, "state": np.zeros(len(ids), np.int8), "workdir": tmp_path}
    probe.train(jh.epochs(ids[: 2**22 + 2**19], 2**18, epochs=1), steps=6, **job)
    assert (probe.train(jh.epochs(ids, 2**19, epochs=1), **job).state == 1).all()


@pytest.mark.parametrize("shuffle", [True, False])
def test_memory_does_not_grow_with_the_rows(shuffle, tmp_path):
    rows = np.broadcast_to(np.zeros(2, np.int32), (10**12, 2))
    batches = jh.epochs(rows, 8, shuffle=shuffle)
    job = {"step_fn": echo, "state": rows[:8], "workdir": tmp_path, "default_hooks": False}
    job["hooks"] = [jh.CheckpointSaverHook(at_end=True)]
    probe.train(batches, steps=1, **job)
    tracemalloc.start()
    try:
        next(iter(batches))
        probe.train(batches, steps=2, **job)
        jh.evaluate(lambda _, ids: {"loss": ids.mean()}, None, batches, steps=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20
