"""The jobs whose workdirs are kept in tests/fixtures/jobs-1, each stopped at step 12.

Every later version must resume those folders as they are, so never make them again.
"""

import grain
import jax.numpy as jnp
import numpy as np

import jaxhooks as jh
from tests import probe

IDS = np.arange(1, 41, dtype=np.uint32)


def epochs_with_early_stopping(workdir, steps):
    """No evaluation improves on the first, so it stops at step 20."""
    hooks = [
        jh.EvalHook(lambda state, batch: {"loss": state["count"]}, [IDS], every_steps=5),
        jh.EarlyStoppingHook(patience=3),
    ]
    return _train(jh.epochs({"id": IDS}, 8), workdir, steps, hooks)


def grain_with_rollbacks(workdir, steps):
    """Batches 7 and 21 are bad, so it rolls back once before step 12 and once after."""

    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(jnp.isin(metrics["loss"], np.array([7, 21])), jnp.nan, 1)}

    dataset = grain.MapDataset.range(1, 100).map(probe.batch).to_iter_dataset()
    return _train(dataset, workdir, steps, [jh.NanTensorHook(action="rollback")], step_fn=step)


def _train(batches, workdir, steps, hooks, **settings):
    hooks = [*hooks, jh.CheckpointSaverHook(every_steps=4, keep=1)]
    return probe.train(
        batches, workdir=workdir, steps=steps, hooks=hooks, default_hooks=False, **settings
    )
