"""Traces, histograms and summaries with two real processes."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxhooks as jh
from tests.cluster.processes import note, run_cluster
from tests.summaries import readers
from tests.summaries.asker import Asker

pytestmark = pytest.mark.slow


def train_until_traced(folder):
    jh.initialize()
    mesh = jh.make_mesh(data=-1)
    asker, tracker = Asker(), readers.Recorder()
    jh.train(
        lambda state, batch: (state, {"loss": state["w"].sum()}),
        lambda: {"w": jax.numpy.arange(8.0)},
        None,
        workdir=folder / "job",
        mesh=mesh,
        sharding=NamedSharding(mesh, P("data")),
        hooks=[
            asker,
            jh.HistogramHook(first_step=1, every_steps=10**9),
            jh.ProfilerHook.on_request(),
        ],
        writers=[tracker],
        default_hooks=False,
    )
    note(tracked=bool(tracker.calls))


def test_a_request_traces_the_same_steps_on_every_process(tmp_path):
    outcomes = run_cluster(train_until_traced, tmp_path)
    assert [(outcome.status, outcome.notes["tracked"]) for outcome in outcomes] == [
        (0, True),
        (0, False),
    ]

    logs = tmp_path / "job/logs/train"
    ((first, steps),) = readers.traced_steps(tmp_path / "job").items()
    (other,) = logs.glob("plugins/profile/*/process-1.xplane.pb")
    assert steps == readers.marked_steps(readers.xprof_events(other)) == [*range(first, first + 3)]

    shown = readers.series(logs)
    assert len(list(logs.glob("events.*"))) == 1
    assert shown["histogram/w"][0][1][:, 2].sum() == 8
    np.testing.assert_allclose(shown["norm/w"], [(1, np.linalg.norm(np.arange(8)))], rtol=1e-6)
