import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import probe


class Reshuffling:
    """Another order in each epoch, and no state."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(probe.batch, np.random.default_rng(self.epoch).permutation(5) + 1)


class Stateful(Reshuffling):
    start = done = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self._from(self.done)

    def _from(self, first):
        for batch in [*Reshuffling.__iter__(self)][first:]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


LOADERS = {
    "list": lambda: probe.batches(5),
    "function": lambda: lambda done: probe.batches(5)[done:],
    "epochs": lambda: jh.epochs({"id": np.arange(40, dtype=np.uint32)}, 8, epochs=1),
    "stateless": Reshuffling,
    "stateful": Stateful,
}


@settings(max_examples=25)
@given(st.sampled_from(sorted(LOADERS)), st.sets(st.integers(1, 14), max_size=3))
def test_a_repeated_loader_goes_on_wherever_it_was_stopped(kind, stops):
    numbers = [batch["id"].max() for batch in jh.repeat(LOADERS[kind](), 3)]
    result = None
    with warnings.catch_warnings(record=True, action="always") as caught:
        for steps in [*sorted(stops), None]:
            result = probe.train(jh.repeat(LOADERS[kind](), 3), steps=steps, start_from=result)
    assert (result.step, result.stop_reason) == (15, "data")
    assert result.state["hash"] == probe.hash_of(numbers)
    assert bool(caught) == (kind == "stateless" and bool(stops))


@pytest.mark.parametrize("kind", ["list", "stateful"])
def test_a_job_that_has_used_up_its_loader_goes_on_when_that_is_repeated(kind, tmp_path):
    assert probe.train(LOADERS[kind](), workdir=tmp_path).step == 5
    probe.train(jh.repeat(LOADERS[kind]()), steps=7, workdir=tmp_path)
    resumed = probe.train(jh.repeat(LOADERS[kind]()), steps=12, workdir=tmp_path)
    probe.assert_same_bits(resumed.state, probe.train(jh.repeat(LOADERS[kind]()), steps=12).state)


def test_what_counts_its_own_epochs_goes_on_counting():
    def ids(data):
        return [*jh.predict(lambda _, batch: batch["id"], None, data)]

    arrays = {"id": np.arange(20)}
    once = jh.epochs(arrays, 8, epochs=1)
    assert ids(jh.repeat(once, 3)) == ids(jh.epochs(arrays, 8, epochs=3))
    assert len(ids(once)) == 20
    assert ids(jh.repeat(jh.repeat(Reshuffling(), 2), 2)) == ids(jh.repeat(Reshuffling(), 4))


def test_what_cannot_be_repeated_is_refused():
    with pytest.raises(TypeError, match=r"an iterator \(map\), which one epoch uses up"):
        jh.repeat(probe.batches_from(0))
    with pytest.raises(TypeError, match="given a dict"):
        jh.repeat({"x": np.ones(4)})
    once = iter(probe.batches(2))
    with pytest.raises(ValueError, match="no batch in epoch 2"):
        probe.train(jh.repeat(lambda done: once), steps=5)
    with pytest.raises(ValueError, match="never ends"):
        jh.evaluate(lambda _, batch: {"n": 1}, None, jh.repeat(probe.batches(2)))


def rows(size):
    return jh.epochs({"id": np.arange(50, dtype=np.uint32)}, size)


@pytest.mark.parametrize("data", [rows(8), jh.repeat(probe.batches(6))], ids=["epochs", "repeat"])
def test_schedules_count_in_epochs(data):
    assert data.steps_per_epoch == 6
    pausers = [probe.Pauser(every_epochs=1), probe.Pauser(every_epochs=2, first_step=0)]
    hooks = [
        *pausers,
        jh.EvalHook(lambda _, batch: {"loss": 1.0}, probe.batches(1), every_epochs=1),
        jh.EarlyStoppingHook(patience=3),
        jh.SummarySaverHook(every_epochs=2, at_end=True),
        jh.StepCounterHook(every_epochs=1),
    ]
    result = probe.train(data, hooks=hooks, writers=[jh.Writer()], steps_per_run=2)
    assert [pauser.steps for pauser in pausers] == [[6, 12, 18, 24], [0, 12, 24]]
    assert result.history["loss"].steps.tolist() == [12, 24]
    assert "global_step/sec" in result.history


def test_epochs_still_end_where_the_rows_do_after_a_change_of_batch_size():
    first, second = probe.Pauser(every_epochs=1), probe.Pauser(every_epochs=2)
    parent = probe.train(rows(8), steps=8)  # 16 rows into the second epoch
    probe.train(rows(16), steps=17, start_from=parent, hooks=[first, second])
    assert (first.steps, second.steps) == ([10, 13, 16], [10, 16])


def test_every_epochs_is_refused_before_a_step_where_no_length_is_known():
    seen = probe.Recorder()
    with pytest.raises(ValueError, match=r"every_epochs=2, but the batches do not tell"):
        probe.train(steps=3, hooks=[seen, probe.Pauser(every_epochs=2)])
    assert seen.steps == []
    with pytest.raises(ValueError, match="Both every_steps=1 and every_epochs=1"):
        jh.Schedule(every_steps=1, every_epochs=1)


FRAME = pd.DataFrame({"x": np.arange(16.0), "y": np.ones(16)})


def by_name(total, batch):
    return total + batch["x"].sum(), {"loss": 0.0}


def test_a_data_frame_is_one_matrix_and_dict_gives_its_columns():
    assert next(iter(jh.epochs(FRAME, 8))).shape == (8, 2)
    assert jh.train(by_name, 0.0, jh.epochs(dict(FRAME), 8, epochs=1)).state == 120


@pytest.mark.parametrize(
    ("step", "data"),
    [
        (by_name, jh.epochs(FRAME, 8)),
        (lambda total, batch: (total + batch.x.sum(), {}), jh.epochs(FRAME, 8)),
        (by_name, jh.epochs(FRAME.assign(name="a"), 8)),
        (by_name, FRAME),
    ],
)
def test_each_mistake_with_a_data_frame_points_to_dict(step, data):
    with pytest.raises((TypeError, AttributeError), match=r"dict\(frame\)"):
        jh.train(step, 0.0, data, steps=1)


def test_a_long_list_in_a_batch_gets_a_notice(caplog):
    assert jh.train(lambda n, batch: (n + sum(batch), {"loss": 0.0}), 0, [[1] * 65]).state == 65
    assert "65 separate Python numbers" in caplog.text
