"""The jobs whose workdirs are kept in tests/fixtures: in jobs-1 at step 12, else at step 5.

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


def unshuffled_with_rows_left_over(workdir, steps):
    """In jobs-2, rows 9 and 10 were dropped from each epoch."""
    return _rows_of(jh.epochs(IDS[:10], 4, shuffle=False), workdir, steps)


def stateful_loader(workdir, steps):
    """In jobs-2 its checkpoint holds torchdata's state alone, and in jobs-3 random states too."""
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    loader = StatefulDataLoader(IDS[:12].astype(np.int32), 4, shuffle=True)
    return _rows_of(jh.repeat(loader), workdir, steps)


def seeded_loader(workdir, steps):
    """Its checkpoint holds only the number of batches."""
    import torch

    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(IDS.astype(np.int32), 4, True, generator=generator)
    return _rows_of(loader, workdir, steps)


def sampler_with_a_memory(workdir, steps):
    """Its checkpoint holds the sampler's generator, and the rows that it shuffles in place."""
    import torch

    class Sampler:
        def __init__(self):
            self.rows, self.generator = [*range(12)], np.random.default_rng(0)

        def __iter__(self):
            self.generator.shuffle(self.rows)
            return iter(self.rows)

    loader = torch.utils.data.DataLoader(IDS[:12].astype(np.int32), 4, sampler=Sampler())
    return _rows_of(jh.repeat(loader), workdir, steps)


class Means(jh.SummarySaverHook):
    pass


def rising_scores(state, batch):
    count = state + 1.0
    return count, {"loss": 1 / count, "accuracy": count, "gain": count, "spread": count}


def directions_left_to_the_default(workdir, steps):
    """In jobs-2 it recorded "min" for accuracy and gain, and "max" for the disputed spread."""
    hooks = [
        jh.EarlyStoppingHook("accuracy", patience=6, every_steps=1),
        jh.EarlyStoppingHook("gain", patience=99, every_steps=1),
        jh.EarlyStoppingHook("spread", patience=99, best="min", every_steps=1),
        jh.EarlyStoppingHook("spread", patience=99, best="max", every_steps=5),
        Means(reduce="mean", every_steps=2),
    ]
    return _train(None, workdir, steps, hooks, step_fn=rising_scores, state=0.0, every_steps=99)


def directions_given(workdir, steps):
    """In jobs-3 its record says that the lower accuracy was meant, and that curves are means."""
    hooks = [
        jh.EarlyStoppingHook("accuracy", patience=99, best="min", every_steps=5),
        Means(reduce="mean", every_steps=2),
    ]
    return _train(None, workdir, steps, hooks, step_fn=rising_scores, state=0.0, every_steps=99)


def _rows_of(batches, workdir, steps):
    """The rows that all starts of the job have trained on, in order."""

    def step(seen, ids):
        return jnp.concatenate([seen[len(ids) :], ids.astype(jnp.int32)]), {"loss": 0.0}

    result = _train(batches, workdir, steps, [], step_fn=step, state=np.zeros(64, np.int32))
    return [row for row in result.state.tolist() if row]


def _train(batches, workdir, steps, hooks, every_steps=4, **settings):
    hooks = [*hooks, jh.CheckpointSaverHook(every_steps=every_steps, keep=1)]
    return probe.train(
        batches, workdir=workdir, steps=steps, hooks=hooks, default_hooks=False, **settings
    )
