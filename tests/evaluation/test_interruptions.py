"""An evaluation gives up when it is told to, whatever it is doing."""

import itertools
import threading
import time

import jax
import numpy as np
import pytest

from jaxhooks.errors import Interrupted
from jaxhooks.evaluation.evaluator import Evaluation, Evaluator
from jaxhooks.evaluation.held_out import HeldOut

ONES = np.ones(8, np.float32)


def mean(state, batch):
    return {"x": batch.mean()}


def evaluator_of(batches, mesh, eval_fn=mean, steps=None):
    held_out = HeldOut(batches, steps, recurs=False)
    return Evaluator.of(Evaluation(eval_fn, held_out, "mean", None, None), mesh)


def test_a_stalled_source_is_left_behind_and_closed_when_it_answers(mesh, caplog):
    stalled, answer, closed = (threading.Event() for _ in range(3))

    class Loader:
        def __iter__(self):
            yield ONES
            if not stalled.is_set():
                stalled.set()
                try:
                    answer.wait()
                    yield from itertools.repeat(ONES)
                finally:
                    closed.set()

    evaluator = evaluator_of(Loader(), mesh)
    with pytest.raises(Interrupted):
        evaluator.run(None, {}, stalled.is_set)
    assert evaluator.run(None, {}).scores() == {"x": 1}
    assert not closed.is_set()
    answer.set()
    assert closed.wait(60)
    assert "has not answered" not in caplog.text


def test_an_iterator_that_was_left_waiting_serves_the_next_evaluation(mesh_of):
    stalled, answer = threading.Event(), threading.Event()

    def stream():
        stalled.set()
        answer.wait()
        yield from itertools.repeat(ONES)

    evaluator = evaluator_of(stream(), mesh_of(1), steps=3)
    with pytest.raises(Interrupted):
        evaluator.run(None, {}, stalled.is_set)
    assert evaluator.run(None, {}, answer.set).scores() == {"x": 1}


def test_few_slow_batches_are_queued_when_it_gives_up(mesh_of):
    done = []

    def slow(state, batch):
        jax.debug.callback(lambda: done.append(time.sleep(0.05)))
        return mean(state, batch)

    with pytest.raises(Interrupted):
        evaluator_of([ONES] * 2000, mesh_of(1), slow).run(None, {}, lambda: len(done) >= 5)
    jax.effects_barrier()
    assert len(done) < 20
