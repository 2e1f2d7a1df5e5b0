"""Every evaluation of a series scores the same rows."""

import itertools

import numpy as np
import pytest

import jaxhooks as jh


def scores_of(batches, steps=2):
    hook = jh.EvalHook(lambda _, x: {"x": x.mean()}, batches, steps, every_steps=1)
    result = jh.train(lambda w, _: (w + 1, {"loss": w}), 0.0, None, steps=3, hooks=[hook])
    return list(result.history["eval/x"].values)


def counting():
    """It fills one array again and again, as some loaders do."""
    array = np.zeros(4)
    for number in itertools.count():
        array[:] = number
        yield array


@pytest.mark.parametrize("wrap", [lambda it: it, jh.global_batches])
def test_the_first_batches_of_an_iterator_are_kept(wrap):
    assert scores_of(wrap(counting())) == [0.5] * 3


def test_a_function_must_make_a_new_iterator():
    assert scores_of(lambda done: counting()) == [0.5] * 3
    shared = counting()
    with pytest.raises(ValueError, match=r"returns the same iterator \(generator\)"):
        scores_of(lambda done: shared)


def test_batches_too_large_to_keep_are_refused():
    with pytest.raises(ValueError, match=r"more than the 2 GiB that can be kept.*lambda done"):
        scores_of(counting(), steps=10**8)


@pytest.mark.slow
def test_the_first_batches_of_a_shuffled_loader_are_kept():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(np.arange(1000.0), 4, shuffle=True)
    assert len(set(scores_of(loader))) == 1
