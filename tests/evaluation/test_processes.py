"""Evaluation on two real processes with two devices each."""

import pytest

import jaxhooks as jh
from tests.cluster.processes import run_cluster
from tests.evaluation import scripts
from tests.evaluation.scripts import SHARES, X
from tests.summaries import readers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def notes(folder):
    outcomes = run_cluster(scripts.two_processes, folder, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    return [outcome.notes for outcome in outcomes]


def expected(x):
    return pytest.approx({"mean": x.mean(), "sum": x.sum(), "rows": len(x), "least": x.min()}, 1e-5)


@pytest.mark.parametrize(
    ("case", "x"),
    [
        *((name, X[: sum(map(sum, sizes))]) for name, sizes in SHARES.items()),
        ("epochs", X),
        ("named", X[:21]),
        ("explicit", X[:12]),
        ("one_share", X[4:21]),
    ],
)
def test_any_shares_give_every_process_the_exact_scores(notes, case, x):
    assert notes[0][case] == notes[1][case] == expected(x)


def test_rollouts_get_the_keys_that_a_lone_process_does(notes):
    assert notes[0]["draws"] == notes[1]["draws"] == jh.evaluate(scripts.draw, None, None, steps=3)


def test_on_a_mesh_of_its_own_a_process_evaluates_alone(notes):
    assert [found["hiding_other_mesh"] for found in notes] == [expected(X[:7]), expected(X[7:12])]


def test_a_fault_in_one_share_is_an_error_on_all(notes):
    for found in notes:
        assert "one batch whose arrays have no rows" in found["untold"]
        assert "float32[rows,1]) and process 1 has (batch: float32[rows,2])" in found["unlike"]
        assert "`batches` is empty" in found["empty"]
    assert notes[0]["failing"] == "PeerError: Process 1 failed with OSError: the disk is gone"
    assert notes[1]["failing"] == "OSError: the disk is gone"


def test_all_give_up_when_one_is_interrupted_and_can_evaluate_again(notes):
    assert notes[0]["again"] == notes[1]["again"] == pytest.approx([X[:4].mean()] * 2)


def test_the_hooks_and_the_evaluator_act_alike_on_all(notes, folder):
    for found in notes:
        assert found["stop"] == 3
        assert found["followed"] == pytest.approx({"1": X[:7].mean(), "3": 3 * X[:7].mean()})
    assert readers.steps(folder / "run/logs/eval", "mean") == [1, 2, 3]
    assert readers.steps(folder / "run/logs/b", "mean") == [1, 3]
