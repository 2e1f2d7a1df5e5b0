"""A population on two real processes, with more seats than members."""

import jax
import numpy as np
import pytest

import jaxhooks as jh
from tests import members
from tests.cluster.processes import note, run_cluster

pytestmark = pytest.mark.heavy

CONFIGS = members.configs(7, m0=4, m6=13)


def job(workdir, steps, configs=CONFIGS, **settings):
    def stop(ctx):
        if ctx.step == 6 and jax.process_index() == jax.process_count() - 1:
            ctx.request_stop(member=5)

    hooks = [
        jh.EvalHook(members.score, members.HELD_OUT, every_steps=5),
        jh.EarlyStoppingHook(patience=9),
        jh.CallbackHook(stop, every_steps=6),
        jh.HistogramHook(every_steps=10),
    ]
    return members.train(configs, steps=steps, workdir=workdir, hooks=hooks, **settings)


def summary(result):
    return [
        [
            m.failed_at,
            m.stopped_at,
            m.origin and m.origin.operation,
            m.state and m.state["w"].tolist(),
        ]
        for m in result.members
    ]


def train_and_resume(folder):
    jh.initialize()
    mesh = jh.make_mesh()
    job(folder / "job", 10, mesh=mesh)
    result = job(folder / "job", 20, mesh=mesh)
    if jax.process_index() == 1:  # by itself, so a collective would hang
        note(best=result.best("eval/loss").state["w"].tolist())
    state = result.members[1].state
    score = jh.evaluate(members.score, state, members.HELD_OUT, batch_sharding=jax.P())
    note(members=summary(result), score=score["loss"])
    try:
        job(None, 1, CONFIGS[jax.process_index() :], mesh=mesh)
    except ValueError as error:
        note(error=str(error))


def test_two_processes_train_a_population_as_one_does_and_one_can_resume_it(tmp_path):
    first, second = run_cluster(train_and_resume, tmp_path, devices=2)
    assert (first.status, second.status) == (0, 0)
    assert first.notes["members"] == second.notes["members"]
    expected = job(tmp_path / "alone", 20)
    for found, wanted in zip(first.notes["members"], summary(expected), strict=True):
        assert found[:3] == wanted[:3]
        assert (found[3] or []) == pytest.approx(wanted[3] or [], rel=1e-5)
    assert [found[:3] for found in first.notes["members"][5:]] == [
        [None, 6, None],
        [13, None, "sqrt"],
    ]
    assert second.notes["best"] == pytest.approx(expected.best("eval/loss").state["w"].tolist())
    assert first.notes["score"] == pytest.approx(expected.members[1].metrics["eval/loss"])
    assert "members=7 with the digest" in second.notes["error"]
    assert [each.stderr.count("Retired member") for each in (first, second)] == [2, 0]
    np.testing.assert_allclose(
        jh.history(tmp_path / "job", member=3)["norm/w"].values,
        expected.members[3].history["norm/w"].values,
        rtol=1e-5,
    )
    members.assert_close(job(tmp_path / "job", 25).state, job(tmp_path / "alone", 25).state)
