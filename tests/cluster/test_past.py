"""Spikes, replays and diffs in two real processes, each with its own rows."""

import jax
import numpy as np
import pytest

import jaxhooks as jh
from tests.cluster.processes import note, run_cluster

pytestmark = pytest.mark.heavy


def step(state, batch, rate=0.5):
    return {"w": state["w"] * rate + batch.mean() / 1e4}, {"loss": batch.mean()}


def job(*, spikes=False):
    data = np.ones((40, 8), np.float32)
    data[19, 3] += 999 * (spikes and jax.process_index() == 1)
    state = {"w": np.arange(4, dtype=np.float32)}
    return {"step_fn": step, "state": state, "batches": list(data), "sharding": jax.P("data")}


def look_back(folder):
    jh.initialize()
    spiky = job(spikes=True)
    for action in ("report", "rollback"):
        hooks = [hook := jh.SpikeHook(action=action), jh.CheckpointSaverHook(every_steps=15)]
        result = jh.train(**spiky, workdir=folder / action, hooks=hooks)
        past = jh.debug.replay(**spiky, workdir=folder / action, at=20)
        [spike], loss = hook.spikes, float(past.read("ops/div")["ops/div"])
        note(**{action: [result.step, spike.rows, past.verified, loss, past.culprit_rows()]})

    other = job() | {"step_fn": lambda state, batch: step(state, batch, rate=0.75)}
    for name, second in {"same": job(), "batch": spiky, "step": other}.items():
        found = jh.debug.diff(job(), second, rtol=1e-3)
        note(**{name: found and [found.step, found.cause, bool(found.lines)]})


def test_both_processes_find_the_same_row_and_step(tmp_path):
    for outcome in run_cluster(look_back, tmp_path):
        assert outcome.status == 0
        assert outcome.notes == {
            "report": [40, [11], True, 63.4375, [11]],
            "rollback": [35, [11], True, 1, []],
            "same": None,
            "batch": [20, "batch", False],
            "step": [1, "step", True],
        }
