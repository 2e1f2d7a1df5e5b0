"""Commands, evolution and a member that raises, on two real processes."""

import jax
import numpy as np
import pytest

import jaxhooks as jh
from tests.cli import test_steer as steer
from tests.cluster.processes import note, run_cluster
from tests.engine import test_any_vmapped_step as raising
from tests.hooks import test_evolution as evolution

pytestmark = pytest.mark.heavy


def evolved(**settings):
    result = evolution.train(evolution.RATES[1:], steps=9, **settings)
    return [[member.config["rate"], float(member.state)] for member in result.members]


def steer_and_evolve(folder):
    jh.initialize()
    mesh = jh.make_mesh()
    given = [(1, "set", "rat=7"), (0, "set", "rate=7"), (0, "stop")]
    operator = steer.Operator(*given if jax.process_index() == 1 else ())
    result = steer.train(folder / "job", operator, mesh=mesh, batch_sharding=jax.P())
    if jax.process_index() == 1:
        refusal, *answers = operator.wait()  # until then a command captures what is printed
        note(refusal=refusal.output, steps=list(map(steer.step_in, answers)))
    note(step=result.step, total=int(result.state["total"]))

    note(evolved=evolved(mesh=mesh, workdir=folder / "evolved"))
    note(failed_at=[m.failed_at for m in raising.train([20, 3, 30, 6], mesh=mesh).members])
    scored = raising.train_and_score([20, 60, 30, 21], mesh=mesh, steps=5)
    note(failed_in_evaluation=[member.failed_at for member in scored.members])

    alone = jh.CallbackHook(lambda ctx: ctx.set({"rate": 2 + jax.process_index()}), every_steps=1)
    steer.train(None, alone, mesh=mesh, batch_sharding=jax.P(), steps=3)


def test_two_processes_make_each_change_together(tmp_path):
    first, second = run_cluster(steer_and_evolve, tmp_path, devices=2)
    assert (first.status, second.status) == (1, 1)
    assert "agree on setting {'rate': 2}, and others on setting {'rate': 3}" in first.stderr
    assert "Did you mean 'rate'" in second.notes["refusal"]
    set_at, stopped_at = second.notes["steps"]
    expected = evolved()
    for notes in (first.notes, second.notes):
        assert notes["step"] == stopped_at
        assert notes["total"] == steer.total_of(stopped_at, {set_at: 7})
        np.testing.assert_allclose(notes["evolved"], expected, rtol=1e-5)
        assert notes["failed_at"] == [None, 4, None, 7]
        assert notes["failed_in_evaluation"] == [None, 2, 4, None]
