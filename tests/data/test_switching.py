"""A fork with `data="restart"` reads any source from its beginning."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import probe
from tests.cluster.processes import note, run_cluster
from tests.data.test_resuming import Seen, echo, train
from tests.debug.past.jobs import one_device

ROWS = np.arange(100, 132, dtype=np.int32)
BATCHES = np.split(ROWS, 8)
FORKED_AT = 3


def grain_dataset(batches):
    import grain

    return grain.MapDataset.source(batches).to_iter_dataset()


SOURCES = {
    "list": lambda: BATCHES,
    "iterator": lambda: iter(BATCHES),
    "function": lambda: lambda done: BATCHES[done:],
    "epochs": lambda: jh.epochs(ROWS, 4, epochs=1, shuffle=False),
    "global_batches": lambda: jh.global_batches(BATCHES),
    "repeat": lambda: jh.repeat(BATCHES, 1),
    "grain": lambda: grain_dataset(BATCHES),
}
OTHERS = ["list", "function", "global_batches", "repeat", "grain"]


def as_lists(batches):
    return [batch.tolist() for batch in batches]


def spoiled_by_116(count, ids):
    return count + 1, {"loss": jnp.where(ids[0] == 116, jnp.nan, ids[0]), "id": ids}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """Of a job that has used up other data."""
    parent = tmp_path_factory.mktemp("parent")
    result = train(jh.epochs(np.arange(12, dtype=np.int32), 4, epochs=1), parent, [])
    assert (result.step, result.stop_reason) == (FORKED_AT, "data")
    return jh.Fork(parent, data="restart")


@pytest.mark.filterwarnings("ignore:Resuming by reading")
@pytest.mark.parametrize(
    "kind", ["iterator", "epochs", *(pytest.param(k, marks=pytest.mark.slow) for k in OTHERS)]
)
def test_any_source_begins_anew_and_then_resumes_rolls_back_and_replays(kind, fork, tmp_path):
    seen = Seen()
    for steps in (FORKED_AT + 2, None):
        hooks = [seen, jh.NanTensorHook(action="rollback")]
        job = {"steps": steps, "start_from": fork}
        result = train(SOURCES[kind](), tmp_path, hooks, spoiled_by_116, **job)
    assert seen.batches == as_lists(BATCHES)
    assert (result.step, result.stop_reason) == (FORKED_AT + 5, "data")

    job = {"workdir": tmp_path, "mesh": one_device(), "start_from": fork}
    shutil.rmtree(tmp_path / "checkpoints" / str(FORKED_AT + 2))  # so that it starts at the fork
    past = jh.debug.replay(spoiled_by_116, 0, SOURCES[kind](), at=FORKED_AT + 3, **job)
    assert past.verified and past.batch.tolist() == BATCHES[5].tolist()


@pytest.mark.parametrize("data", [jh.repeat(BATCHES[:2]), jh.epochs(ROWS[:8], 4)])
def test_epochs_are_counted_from_the_fork(data, fork, tmp_path):
    due = []
    for steps in (FORKED_AT + 3, FORKED_AT + 8):
        hook = probe.Recorder(every_epochs=2)
        train(data, tmp_path, [hook], steps=steps, start_from=fork)
        due += hook.due
    assert due == [FORKED_AT + 4, FORKED_AT + 8]


def test_a_loop_hands_its_place_in_the_new_data_to_train(fork, tmp_path):
    with jh.Loop(echo, 0, workdir=tmp_path, start_from=fork, mesh=one_device()) as loop:
        for batch in BATCHES[:2]:
            loop.advance(batch)
    seen = Seen()
    assert train(BATCHES, tmp_path, [seen]).step == FORKED_AT + 8
    assert seen.batches == as_lists(BATCHES[2:])


class FailsAfterSave(jh.Hook):
    def after_save(self, ctx):
        raise KeyError


def on_two_processes(folder):
    jh.initialize()
    mesh = jh.make_mesh()
    index, count = jh.data_shard(mesh)
    own = [np.split(batch, count)[index] for batch in BATCHES]
    sources = {name: SOURCES[name] for name in ("epochs", "global_batches")}
    sources |= {"list": lambda: own, "grain": lambda: grain_dataset(own)}
    for name, source in sources.items():
        seen, fork = Seen(), jh.Fork(folder / "one", data="restart")
        for steps in (FORKED_AT + 2, FORKED_AT + 5):
            train(source(), folder / name, [seen], steps=steps, start_from=fork, mesh=mesh)
        note(**{name: seen.batches})

    with pytest.raises(KeyError):  # after its first save, and before its first step
        train(grain_dataset(own), folder / "unread", [FailsAfterSave()], start_from=fork, mesh=mesh)


@pytest.mark.heavy
def test_the_parent_may_have_had_another_number_of_processes(tmp_path):
    train(grain_dataset(BATCHES[::-1]), tmp_path / "one", [], steps=FORKED_AT)
    for outcome in run_cluster(on_two_processes, tmp_path):
        assert outcome.status == 0
        assert [*outcome.notes.values()] == [as_lists(BATCHES[:5])] * 4

    seen, fork = Seen(), jh.Fork(tmp_path / "grain", data="restart")
    train(grain_dataset(BATCHES), None, [seen], start_from=fork)
    train(grain_dataset(BATCHES), tmp_path / "unread", [seen])
    assert seen.batches == as_lists(BATCHES) * 2
