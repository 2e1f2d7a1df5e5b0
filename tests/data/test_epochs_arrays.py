"""The order in which `jh.epochs` gives its rows, and what becomes of a write to them."""

import itertools

import numpy as np
import pytest

import jaxhooks as jh

IDS = np.arange(20, dtype="f4")


def predicted(batches):
    return [*jh.predict(lambda _, batch: batch, None, batches)]


def train(batches, at_pause=None, **job):
    hooks = [jh.CallbackHook(lambda ctx: at_pause(), every_steps=1)] if at_pause else []
    return jh.train(lambda _, x: (x, {"loss": 0}), IDS[:8], batches, steps=1, hooks=hooks, **job)


@pytest.mark.parametrize(
    ("wrap", "times"),
    [
        (lambda batches: batches, 1),
        (lambda batches: lambda done: batches, 1),
        (lambda batches: lambda done: (+batch for batch in batches), 1),
        (lambda batches: lambda done: list(batches), 1),
        (lambda batches: jh.repeat(batches, 2), 2),
        (lambda batches: jh.global_batches(jh.repeat(lambda done: batches, 2)), 2),
    ],
)
def test_rows_are_predicted_in_order_and_trained_on_shuffled(wrap, times):
    batches = wrap(jh.epochs(IDS, 8, epochs=1))
    assert predicted(batches) == [*IDS] * times
    first = next(iter(jh.epochs(IDS, 8, shuffle=True))).tolist()
    assert train(batches).state.tolist() == first != sorted(first)


def test_an_iterator_gives_every_row_in_order_only_while_it_is_scored():
    once = jh.epochs(IDS, 8, epochs=1)
    assert predicted(itertools.chain(map(np.abs, once), iter(once))) == [*IDS] * 2
    shuffled = [batch.tolist() for batch in jh.epochs(IDS, 8, epochs=1, shuffle=True)]
    for _ in jh.predict(lambda _, batch: batch, None, iter(once)):
        assert [batch.tolist() for batch in once] == shuffled
    shared = iter(once)
    assert jh.evaluate(lambda _, x: {"x": x.mean()}, None, shared, steps=1)["x"] == IDS[:8].mean()
    assert [batch.tolist() for batch in shared] == shuffled[1:]


def test_shuffling_that_is_asked_for_holds_for_predictions_too():
    rows = predicted(jh.epochs(IDS, 8, epochs=1, shuffle=True))
    assert rows != sorted(rows) == [*IDS]


@pytest.mark.parametrize("kind", ["array", "reshaped", "memmap"])
def test_a_write_to_the_arrays_fails_only_during_the_job(kind, tmp_path):
    array = np.memmap(tmp_path / "x", "f4", "w+", shape=20) if kind == "memmap" else IDS.copy()
    given = array.reshape(-1) if kind == "reshaped" else array
    with pytest.raises(ValueError, match="read-only"):
        train(jh.epochs(given, 8), lambda: array.fill(1))
    array[0] = given[1] = 1


def test_arrays_that_two_jobs_share_are_writable_when_both_have_ended():
    array, frozen = IDS.copy(), IDS.copy()
    part = array[:16]
    frozen.setflags(write=False)

    def inner_jobs():
        for each in (array, part, frozen):
            train(jh.epochs(each, 8))
        assert not array.flags.writeable

    train(jh.epochs(array, 8), inner_jobs)
    assert array.flags.writeable and part.flags.writeable and not frozen.flags.writeable


def test_a_write_through_another_view_is_an_error_unless_it_is_to_other_rows():
    array = IDS.copy()
    train(jh.epochs(array[:16], 8), lambda: array[16:].fill(1))
    with pytest.raises(ValueError, match="changed during the job"):
        train(jh.epochs(array[:16], 8), lambda: array.fill(1))


@pytest.mark.slow
def test_a_write_to_a_tensor_is_an_error_and_its_array_stays_writable():
    import torch

    tensor = torch.arange(20.0)
    array = tensor.numpy()
    with pytest.raises(ValueError, match="changed during the job"):
        train(jh.epochs(array, 8), tensor.zero_)
    assert array.flags.writeable
