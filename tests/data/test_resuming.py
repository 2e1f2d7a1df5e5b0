"""Where the data goes on when a job resumes with other batches."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from jaxhooks.data.cuts import Cut
from tests import probe
from tests.cluster.processes import ROOT
from tests.engine import released_jobs

IDS = np.arange(96, dtype=np.uint32)
USED_UP = "`batches` has none after that place"


class Seen(jh.Hook):
    """Notes the rows of each step."""

    def __init__(self):
        self.batches = []

    def after_run(self, ctx, run):
        self.batches += run.metrics["id"].tolist()

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch]


def echo(count, ids):
    return count + 1, {"loss": 0.0, "id": ids}


def train(data, workdir, hooks, step_fn=echo, **settings):
    hooks = [*hooks, jh.CheckpointSaverHook(at_end=True)] if workdir else hooks
    job = {"step_fn": step_fn, "state": 0, "default_hooks": False, "hooks": hooks}
    return probe.train(data, workdir=workdir, **job, **settings)


def orders(length, epochs, shuffle=True):
    return [batch.tolist() for batch in jh.epochs(IDS[:length], length, epochs, shuffle)]


def cut_by_hand(epochs, sizes):
    """A batch of each size in turn. What is left of an epoch is dropped if it is too short."""
    epochs, left, batches = iter(epochs), [], []
    for size in sizes:
        left = left if len(left) >= size else next(epochs)
        batches.append(left[:size])
        left = left[size:]
    return batches


@pytest.mark.parametrize("size", [16, 4])
def test_another_batch_size_gives_each_row_once_in_the_same_order(size, tmp_path, mesh_of):
    seen, mesh = Seen(), mesh_of(1 if size == 4 else 2)  # two gather on the devices
    train(jh.epochs(IDS, 8, epochs=2), tmp_path, [seen], steps=4, mesh=mesh)
    result = train(jh.epochs(IDS, size, epochs=2), tmp_path, [seen], mesh=mesh)
    assert seen.rows == np.ravel(orders(96, 2)).tolist()
    assert result.step == 4 + 160 // size


STARTS = st.lists(st.tuples(st.sampled_from([2, 4, 6]), st.integers(0, 9)), min_size=2, max_size=4)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(6, 25), STARTS, st.booleans(), st.sampled_from([1, 2]))
def test_any_changes_of_batch_size_go_on_at_the_same_row(
    tmp_path_factory, mesh_of, length, starts, shuffle, devices
):
    seen, workdir, sizes = Seen(), tmp_path_factory.mktemp("job"), []
    for size, steps in starts:
        sizes += [size] * (steps if sizes else steps + 1)
        data = jh.epochs(IDS[:length], size, shuffle=shuffle)
        train(data, workdir, [seen], steps=len(sizes), mesh=mesh_of(devices))
    epochs = orders(length, 40) if shuffle else [np.tile(IDS[:length], 40).tolist()]
    assert seen.batches == cut_by_hand(epochs, sizes)


@given(st.integers(7, 40), st.lists(st.tuples(st.integers(1, 7), st.integers(0, 30)), min_size=1))
def test_a_cut_knows_the_row_after_any_changes(length, starts):
    cut, sizes = Cut(length, 1), []
    for size, steps in starts:
        cut = cut.changed(len(sizes), length, size)
        sizes += [size] * steps
        rows = ([(epoch, row + 1) for row in range(length)] for epoch in range(len(sizes)))
        assert cut.place(len(sizes)) == [[(0, 0)], *cut_by_hand(rows, sizes)][-1][-1]


def test_the_batches_that_a_rollback_passes_over_count_as_used(tmp_path):
    def spoiled_by_20(count, ids):
        return count + 1, {"loss": jnp.where((ids == 20).any(), jnp.nan, 0), "id": ids}

    seen = Seen()
    for size, steps in [(8, 1), (4, 3), (2, 5)]:
        hooks = [seen, jh.NanTensorHook(action="rollback")]
        train(jh.epochs(IDS, size, shuffle=False), tmp_path, hooks, spoiled_by_20, steps=steps + 1)
    assert seen.rows[-4:] == [32, 33, 34, 35]


@pytest.mark.parametrize("shuffle", [True, False])
def test_appended_rows_join_the_epoch_that_is_under_way(shuffle, tmp_path):
    seen = Seen()
    for length, steps in [(16, 5), (24, 6), (32, None)]:
        train(jh.epochs(IDS[:length], 4, 3, shuffle), tmp_path, [seen], steps=steps)
    epochs = np.split(seen.rows, [16, 48])
    assert [sorted(epoch) for epoch in epochs] == [[*range(length)] for length in (16, 32, 32)]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (IDS[:24], "they had 32 rows, and these have 24"),
        (IDS[32:], "they had 32 rows, which are not the first of these 64"),
        (IDS[:64].reshape(32, 2), r"the shapes \[\(\)\], and these have \[\(2,\)\]"),
    ],
)
def test_other_arrays_are_refused_and_a_fork_can_restart_on_them(arrays, words, tmp_path):
    seen, other = Seen(), jh.epochs(arrays, 8, epochs=1)
    train(jh.epochs(IDS[:32], 8), tmp_path / "old", [], steps=2)
    with pytest.raises(ValueError, match=words + r'.*Fork\(old_workdir, data="restart"\)'):
        train(other, tmp_path / "old", [seen])
    assert seen.rows == [] and jh.latest_checkpoint(tmp_path / "old") == 2

    fork, pauser = jh.Fork(tmp_path / "old", data="restart"), probe.Recorder(every_epochs=1)
    for steps in (3, None):
        result = train(other, tmp_path / "new", [seen, pauser], steps=steps, start_from=fork)
    assert seen.batches == [batch.tolist() for batch in other]
    assert pauser.due == [result.step] == [2 + len(arrays) // 8]


def test_a_fork_that_restarts_calls_a_function_with_no_batches_done():
    fork = jh.Fork(probe.train(steps=3), data="restart")
    assert probe.train(steps=5, start_from=fork).state["hash"] == probe.hash_of([1, 2, 3, 1, 2])
    with pytest.raises(ValueError, match="data must be one of 'continue', 'restart', but"):
        jh.Fork("parent", data="again")


def test_rows_left_over_without_shuffling_begin_the_next_epoch():
    seen, hooks = Seen(), [probe.Recorder(every_epochs=n) for n in (1, 2)]
    paused = []
    pauser = jh.CallbackHook(lambda ctx: paused.append(ctx.step), every_epochs=1, first_step=0)
    data = jh.epochs(IDS[:10], 4, epochs=5, shuffle=False)
    probe.train(data, step_fn=echo, state=0, hooks=[seen, pauser, *hooks])
    assert seen.rows == (5 * [*range(10)])[:48]
    assert [hook.due for hook in hooks] == [[3, 5, 8, 10, 12], [5, 10]]
    assert paused == [0, 3, 5, 8, 10, 12]


@pytest.mark.parametrize(
    ("release", "rows"),
    [
        ("jobs-2", [*range(1, 9), *range(1, 9), *range(1, 11), *range(1, 7)]),
        ("jobs-3", [*range(1, 11), *range(1, 11), *range(1, 11), 1, 2]),
    ],
)
def test_a_released_job_with_rows_left_over_goes_on_at_its_row(release, rows, tmp_path):
    job = released_jobs.unshuffled_with_rows_left_over
    workdir = shutil.copytree(
        ROOT / "tests/fixtures" / release / job.__name__, tmp_path / "resumed"
    )
    assert job(workdir, 8) == rows


def test_a_released_job_that_dropped_left_over_rows_is_replayed_as_it_ran():
    def step(seen, ids):
        return jnp.concatenate([seen[len(ids) :], ids.astype(jnp.int32)]), {"loss": 0.0}

    workdir = ROOT / "tests/fixtures/jobs-2/unshuffled_with_rows_left_over"
    job = step, np.zeros(64, np.int32), jh.epochs(IDS[1:11], 4, shuffle=False)
    past = jh.debug.replay(
        *job, workdir=workdir, at=3, mesh=jh.make_mesh(devices=jax.devices()[:1])
    )
    assert past.verified and past.batch.tolist() == [1, 2, 3, 4]


class Counting:
    """A loader whose state is the number of its next batch."""

    def __init__(self, batches):
        self.batches, self.done = batches, 0

    def __iter__(self):
        while self.done < len(self.batches):
            self.done += 1
            yield self.batches[self.done - 1]

    def get_state(self):
        return self.done

    def set_state(self, done):
        self.done = done


FORMS = {
    "list": list,
    "global": jh.global_batches,
    "repeated": lambda batches: jh.repeat(batches, 1),
    "stateful": Counting,
    "iterator": iter,
}
READS_AGAIN = pytest.mark.filterwarnings("ignore:Resuming by reading and dropping")


def in_batches(size):
    return [IDS[start : start + size] for start in range(0, len(IDS), size)]


def go_on(data, seen, parent=None, steps=None):
    job = {"step_fn": echo, "state": 0, "default_hooks": False, "hooks": [seen]}
    return probe.train(data, start_from=parent, steps=steps, **job)


@READS_AGAIN
@settings(max_examples=30)
@given(
    st.sampled_from(sorted(FORMS)),
    st.sampled_from([4, 10]),
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([4, 10])), max_size=3),
)
def test_each_row_comes_once_through_resumes_or_the_change_is_refused(form, size, starts):
    seen = Seen()
    result = go_on(FORMS[form](in_batches(size)), seen, steps=3)
    for steps, new_size in starts:
        start = seen, result, result.step + steps
        if new_size != size:
            with pytest.raises(ValueError, match=rf"that had \d+ rows, and these have {new_size}"):
                go_on(FORMS[form](in_batches(new_size)), *start)
        result = go_on(FORMS[form](in_batches(size)), *start)
    go_on(FORMS[form](in_batches(size)), seen, result)
    assert seen.rows == IDS.tolist()


@pytest.mark.parametrize("form", ["list", "stateful"])
def test_another_batch_size_is_refused_after_a_single_step(form):
    parent = go_on(FORMS[form](in_batches(4)), Seen(), steps=1)
    for data in (FORMS[form](in_batches(10)), jh.epochs(IDS, 10)):
        with pytest.raises(ValueError, match="that had 4 rows, and these have 10"):
            go_on(data, Seen(), parent)


@READS_AGAIN
@pytest.mark.parametrize(("form", "size"), [*((form, 48) for form in FORMS), ("list", 96)])
def test_batches_so_large_that_they_end_before_the_place_are_refused(form, size):
    parent = go_on(FORMS[form](in_batches(8)), Seen(), steps=6)
    with pytest.raises(ValueError, match=f"that had 8 rows, and these have {size}"):
        go_on(FORMS[form](in_batches(size)), Seen(), parent)


def test_smaller_batches_are_refused_when_only_one_is_read_again():
    parent = go_on(Counting(in_batches(8)), Seen(), steps=2)
    with pytest.raises(ValueError, match="that had 8 rows, and these have 4"):
        go_on(Counting(in_batches(4)), Seen(), parent)


def test_one_short_batch_in_the_place_of_a_full_one_resumes():
    seen, batches = Seen(), in_batches(8)
    result = go_on(Counting(batches), seen, steps=2)
    batches[1] = IDS[:4]
    for steps in (4, 6, None):
        result = go_on(Counting(batches), seen, result, steps)
    assert seen.rows == IDS.tolist()


def test_a_stateful_source_whose_short_last_batch_varies_resumes():
    result = go_on(Counting([IDS[:8], IDS[:8], IDS[:3]]), Seen())
    assert go_on(Counting([IDS[:8], IDS[:8], IDS[:5], IDS[:8]]), Seen(), result).step == 4


def test_a_function_owns_its_position_through_a_change_of_batch_size():
    seen = Seen()
    parent = go_on(lambda done: in_batches(8), seen, steps=4)
    go_on(lambda done: in_batches(16)[done // 2 :], seen, parent)
    assert seen.rows == IDS.tolist()


@READS_AGAIN
@pytest.mark.parametrize("form", FORMS)
def test_batches_whose_size_changes_just_where_the_job_stops_resume(form):
    seen, result, batches = Seen(), None, in_batches(4)[:5] + in_batches(10)[2:]
    for steps in (5, 6, 12, 13, None):
        result = go_on(FORMS[form](batches), seen, result, steps)
    assert seen.rows == IDS.tolist()


@READS_AGAIN
@pytest.mark.parametrize("form", ["list", "iterator"])
def test_a_source_that_does_not_repeat_itself_resumes(form):
    random, result = np.random.default_rng(0), None
    for steps in range(1, 9):
        batches = [random.permutation(IDS)[: random.choice([4, 10])] for _ in range(20)]
        result = go_on(FORMS[form](batches), Seen(), result, steps)
    assert result.step == 8


@pytest.mark.parametrize("is_faithful", [True, False])
@pytest.mark.parametrize("rows", [8, 1 << 21], ids=["stacked", "singly"])
def test_a_replay_stops_at_a_batch_that_is_not_the_one_that_was_used(rows, is_faithful):
    readings, looked_at = [], []
    steps = 1400 if rows == 8 else 9

    def batches(done):
        readings.append(done)
        for number in range(done + 1, 1500):
            batch = probe.batch(number, rows)
            if number == 3 and len(readings) > 1 and not is_faithful:
                batch["id"][-2] = 0  # which no metric shows
            yield batch

    class LookBack(jh.Hook):
        looks_back = True
        schedule = jh.Schedule(every_steps=steps - 1)

        def at_pause(self, ctx):
            try:
                ctx.look_back([4], lambda call: looked_at.append(call.step))
            except jh.ReplayError as error:
                looked_at.append(str(error))

    job = {
        "steps": steps,
        "hooks": [LookBack()],
        "steps_per_run": steps // 7,
        "clock": probe.Clock(),
    }
    assert probe.train(batches, **job).state["hash"] == probe.hash_after(steps)
    stopped = "training is not reproducible: `batches` gave others the second time"
    assert looked_at == [4 if is_faithful else stopped] and len(readings) > 1


def test_evaluate_counts_every_row_of_epochs_that_a_function_makes():
    def count(_, batch):
        return {"rows": len(batch)}

    scores = jh.evaluate(count, None, lambda done: jh.epochs(IDS[:10], 4, 1), reduce="sum")
    assert scores == {"rows": 10}


def test_a_released_position_counts_batches_of_the_size_that_it_is_resumed_with(tmp_path):
    job = released_jobs.epochs_with_early_stopping
    workdir = shutil.copytree(ROOT / "tests/fixtures/jobs-1" / job.__name__, tmp_path / "resumed")
    assert "cut" not in (workdir / "checkpoints/12/record.json").read_text()
    probe.assert_same_bits(job(workdir, 16).state, job(tmp_path / "whole", 16).state)
    resumed, whole = (
        json.loads((folder / "checkpoints/16/record.json").read_text())["data"]
        for folder in (workdir, tmp_path / "whole")
    )
    assert resumed[0]["cut"] == whole[0]["cut"] and resumed[0]["cut"]["batch_size"] == 8


OTHER_DATA = {
    "as long": lambda: jh.epochs(IDS[::-1], 8, epochs=1),
    "a list": lambda: np.split(IDS, 12),
    "a function": lambda: lambda done: np.split(IDS, 12)[done + 1 :],
}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_data_that_ends_by_the_saved_position_gets_a_notice(name, tmp_path, caplog):
    train(jh.epochs(IDS, 8, epochs=1), tmp_path, [], steps=50)
    assert USED_UP not in caplog.text
    result = train(OTHER_DATA[name](), tmp_path, [], steps=50)
    assert (result.step, result.stop_reason) == (12, "data")
    [notice] = [record for record in caplog.records if USED_UP in record.message]
    assert notice.levelname == "WARNING"
    assert "12 batches" in notice.message and "new workdir" in notice.message


def test_a_resumed_job_that_trains_or_is_at_its_last_step_gets_no_such_notice(tmp_path, caplog):
    for epochs, steps in [(1, 12), (1, 12), (2, None)]:
        result = train(jh.epochs(IDS, 8, epochs), tmp_path, [], steps=steps)
    assert result.step == 24 and USED_UP not in caplog.text
