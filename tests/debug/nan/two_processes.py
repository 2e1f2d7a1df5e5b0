"""Run by test_processes.py, once in each process. Only process 1 gets the bad rows."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxhooks as jh
from tests.debug.nan import jobs

jh.initialize()
folder, process = Path(sys.argv[1]), jax.process_index()
mesh = jh.make_mesh(data=-1)


def train(name, guard, data=None, **harm):
    data = data or jobs.batches(12, **(harm if process else {}))
    hooks = guard, jh.CheckpointSaverHook(every_steps=4)
    settings = {"mesh": mesh, "sharding": [("w", P("data"))], "steps_per_run": 3}
    try:
        result = jobs.train(data, *hooks, workdir=folder / name, **settings)
    except jh.NanLossDuringTrainingError as error:
        origin = error.origin
        return [error.step, origin.step, origin.source, origin.rows]
    return [result.step, int(result.state["hash"])]


results = {"skip": train("skip", jh.NanTensorHook(action="skip"), loss=[6])}
results["rollback"] = train("rollback", jh.NanTensorHook(action="rollback"), loss=[6])
results["has loaded the search"] = "jaxhooks.debug.nan.diagnosis" in sys.modules
results["stop"] = train("stop", jh.NanTensorHook(action="stop"), state=[6])
results["raise"] = train("raise", jh.NanTensorHook(), state=[6])
data = jobs.batches(12)
data[5]["rate"][2] = np.nan if process else 1
results["batch"] = train("batch", jh.NanTensorHook(), data)
# The chief cannot clear the failed step's folder. The other must not save or wait alone.
if not process:
    (folder / "linked/nan").mkdir(parents=True)
    (folder / "linked/nan/checkpoints").symlink_to(folder / "skip")
results["linked"] = train("linked", jh.NanTensorHook(), state=[6])
# As if one process were slower: both must give up the search at the same operation.
guard = jh.NanTensorHook(action="stop", time_limit=1e-9 if process else 500)
results["late"] = train("late", guard, loss=[6])
(folder / f"{process}.json").write_text(json.dumps(results))
