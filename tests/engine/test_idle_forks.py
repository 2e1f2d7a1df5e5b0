"""A fork that was meant to train never hands back its parent's model."""

import pytest

import jaxhooks as jh
from tests import probe

OTHER = [probe.batch(number) for number in (7, 8, 9)]


@pytest.fixture(scope="module")
def parent():
    return probe.train(probe.batches(3))


def test_a_fork_whose_steps_leave_out_the_parents_is_refused(parent, tmp_path):
    with pytest.raises(ValueError, match="for 2 more, write steps=5"):
        probe.train(steps=2, start_from=parent, workdir=tmp_path)
    assert jh.checkpoints(tmp_path) == []
    result = probe.train(steps=5, start_from=parent, workdir=tmp_path)
    assert result.state["hash"] == probe.hash_after(5)


def test_a_fork_whose_own_data_ends_by_the_parents_place_is_refused(parent, tmp_path):
    with pytest.raises(ValueError, match='data="restart"'):
        probe.train(OTHER, start_from=parent, workdir=tmp_path)
    result = probe.train(OTHER, start_from=jh.Fork(parent, data="restart"), workdir=tmp_path)
    assert result.state["hash"] == probe.hash_of([1, 2, 3, 7, 8, 9])


def test_a_fork_may_copy_a_step_or_find_that_the_same_data_is_used_up(parent, tmp_path):
    assert probe.train(OTHER, steps=3, start_from=parent).step == 3
    assert probe.train(probe.batches(3), steps=9, start_from=parent, workdir=tmp_path).step == 3
    assert probe.train(probe.batches(4), workdir=tmp_path).state["hash"] == probe.hash_after(4)
