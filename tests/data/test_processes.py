"""Rows, and `batch_sharding`, on two real processes with two devices each."""

import numpy as np
import pytest

from tests.cluster.processes import run_cluster
from tests.data import test_member_orders, two_processes
from tests.data.graphs import INFLOWS
from tests.data.test_resuming import USED_UP, cut_by_hand, orders
from tests.data.two_processes import GRID, TABLE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    outcomes = run_cluster(two_processes.main, tmp_path_factory.mktemp("cluster"), devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    return outcomes


@pytest.fixture(params=[0, 1])
def notes(outcomes, request):
    return outcomes[request.param].notes


def test_another_batch_size_goes_on_at_the_same_row(notes):
    assert notes["rows"] == np.ravel(orders(96, 2)).tolist()


def test_a_schedule_of_batch_sizes_gives_the_same_global_batches(notes):
    assert notes["scheduled"] == cut_by_hand(orders(96, 2), [8] * 4 + [16] * 10)


def test_each_member_has_its_own_order(notes):
    assert notes["members"] == test_member_orders.EXPECTED


def test_only_the_chief_says_that_the_data_is_used_up(outcomes):
    assert [outcome.stderr.count(USED_UP) for outcome in outcomes] == [1, 0]


@pytest.mark.parametrize("case", ["whole", "columns", "two_axes", "across", "interleaved"])
def test_epochs_gives_the_same_global_batches_however_they_are_split(notes, case):
    assert notes[case] == GRID.reshape(2, 8, 4).tolist()


def test_whole_graphs_give_every_process_the_results_of_one(notes):
    assert notes["graphs"] == [INFLOWS.sum(), pytest.approx(INFLOWS.mean()), INFLOWS.tolist()]


def test_uneven_shares_of_another_axis_beside_a_whole_table_are_exact(outcomes):
    first, second = (outcome.notes for outcome in outcomes)
    assert (first["dots"], second["dots"]) == tuple(map(list, np.split(GRID @ TABLE, [5])))
    assert first["mean"] == second["mean"] == pytest.approx((GRID @ TABLE).mean())


def test_what_cannot_be_right_is_refused_on_every_process(notes):
    for error in notes["unlike"]:
        assert "does not split batch['nodes'] over the 'data' axis" in error
    assert "Give every process equally many" in notes["fewer"]
    assert "batch_sharding=jax.P()" in notes["unsplittable"]
    assert "unknown whose each result is" in notes["whose"]
