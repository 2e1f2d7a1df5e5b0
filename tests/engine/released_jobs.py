"""The jobs whose workdirs are kept in tests/fixtures: in jobs-1 at step 12, else mostly at step 5.

Every later version must resume those folders as they are, so never make them again.
"""

import jax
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
    import grain

    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(jnp.isin(metrics["loss"], np.array([7, 21])), jnp.nan, 1)}

    dataset = grain.MapDataset.range(1, 100).map(probe.batch).to_iter_dataset()
    return _train(dataset, workdir, steps, [jh.NanTensorHook(action="rollback")], step_fn=step)


def unshuffled_with_rows_left_over(workdir, steps):
    """In jobs-2, rows 9 and 10 were dropped from each epoch."""
    return _rows_of(jh.epochs(IDS[:10], 4, shuffle=False), workdir, steps)


def scheduled_sizes(workdir, steps):
    """In jobs-5 one change of the batch size lies before its checkpoint, and one after."""
    return _rows_of(jh.epochs(IDS[:14], {0: 2, 3: 4, 7: 6}), workdir, steps)


def many_rows():
    """They are too many for a new job to permute at once. An epoch has two batches."""
    return jh.epochs(np.arange(2**22 + 3, dtype=np.int32), 2**21, seed=7)


def note_ends(seen, ids):
    return jnp.concatenate([seen[2:], ids[:1], ids[-1:]]), {"loss": 0.0}


def ends_of_batches(batches, workdir, steps, hooks=(), step_fn=note_ends, **settings):
    """The first and last row of each batch so far. Its fixtures are `many_rows` at step 1."""
    state = np.zeros(16, np.int32)
    result = _train(batches, workdir, steps, hooks, step_fn=step_fn, state=state, **settings)
    return result.state[-2 * steps :].tolist()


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


def noisy_step(state, batch, key):
    """The probe's step with a random draw. A batch that is marked as bad gives NaN."""
    state, metrics = probe.step(state, batch)
    state["hash"] += jax.random.bits(key, dtype=jnp.uint32)
    return state, {"loss": jnp.where(batch["is_bad"].any(), jnp.nan, metrics["loss"])}


def marked_batches(bad=()):
    def batches_from(done):
        for batch in probe.batches_from(done):
            yield batch | {"is_bad": np.isin(batch["id"], bad)}

    return batches_from


def rolled_back(workdir, steps, hooks=()):
    """In jobs-2 it is at step 8. Batch 7 sent it back to step 4, and batch 14 is still to come."""
    hooks = [*hooks, jh.NanTensorHook(action="rollback"), jh.SummarySaverHook(every_steps=1)]
    return _train(
        marked_batches([7, 14]), workdir, steps, hooks, step_fn=noisy_step, seed=1, keep=9
    )


def steered_members(workdir, steps):
    """The fixture has step 6, and the command `jaxhooks set gain=7 --member 2 --at 1000`."""

    def step(total, batch, member):
        return total * 31 + member["gain"].astype("uint32"), {"loss": 1.0 * member["gain"]}

    def change(ctx):
        if ctx.step == 4:
            ctx.copy_member(1, 0)
            ctx.set({"gain": 5}, 0)

    hooks = [jh.CallbackHook(change, every_steps=4), jh.CheckpointSaverHook(keep=1)]
    job = {"members": jh.grid(gain=[1, 2, 3]), "hooks": hooks, "default_hooks": False}
    return probe.train(step_fn=step, state=np.uint32(0), steps=steps, workdir=workdir, **job)


def forked(workdir, steps, hooks=()):
    """In jobs-2 it is at step 8. It was forked at step 3 from a job with another seed."""
    parent = probe.train(marked_batches(), step_fn=noisy_step, steps=3, seed=1)
    hooks = [*hooks, jh.SummarySaverHook(every_steps=1)]
    given = {"step_fn": noisy_step, "seed": 2, "start_from": parent, "keep": 9}
    return _train(marked_batches(), workdir, steps, hooks, **given)


def population(workdir, steps):
    """Member 1 fails at step 3, before the checkpoint in jobs-2, and member 2 at step 7."""

    def step(state, batch, member):
        state, metrics = probe.step(state, batch)
        loss = jnp.where(metrics["loss"] == member["fails_at"], jnp.nan, metrics["loss"])
        return state, {"loss": loss}

    hooks = [jh.NanTensorHook(), jh.SummarySaverHook(reduce="mean", every_steps=2)]
    members = [{"fails_at": step} for step in (99, 3, 7)]
    return _train(probe.batches_from, workdir, steps, hooks, step_fn=step, members=members)


class SaveAgain(jh.Hook):
    """Saves the step that the job resumes from once more, with another count."""

    def begin(self, ctx):
        ctx.replace_state(ctx.state | {"count": 98})
        ctx.request_save()


def saved_twice_in_a_bucket(workdir, steps, hooks=()):
    """In jobs-2 it is a copy of a bucket in which `SaveAgain` has replaced step 5."""
    return _train(probe.batches_from, workdir, steps, hooks)


def steered_step(state, batch, key, offset):
    state, metrics = noisy_step(state, batch, key)
    return state | {"hash": state["hash"] + offset}, metrics


class Offsets(jh.Hook):
    """Feeds a number that grows at each of its pauses."""

    schedule = jh.Schedule(every_steps=2)
    offset = 0

    def at_pause(self, ctx):
        self.offset += 5

    def feed(self, step):
        return {"offset": np.uint32(self.offset)}

    def get_state(self):
        return self.offset

    def set_state(self, saved):
        self.offset = saved


def steering_hooks():
    def double(ctx):
        ctx.replace_state(ctx.state | {"hash": 2 * ctx.state["hash"]})

    return [jh.CallbackHook(double, every_steps=3), Offsets()]


def steered(workdir, steps, hooks=()):
    """In jobs-3 it is at step 8, and its journal has values that hooks have set and fed."""
    hooks = [*hooks, *steering_hooks()]
    return _train(marked_batches(), workdir, steps, hooks, step_fn=steered_step, seed=1)


def _rows_of(batches, workdir, steps):
    """The rows that all starts of the job have trained on, in order."""

    def step(seen, ids):
        return jnp.concatenate([seen[len(ids) :], ids.astype(jnp.int32)]), {"loss": 0.0}

    result = _train(batches, workdir, steps, [], step_fn=step, state=np.zeros(64, np.int32))
    return [row for row in result.state.tolist() if row]


def _train(batches, workdir, steps, hooks, every_steps=4, keep=1, **settings):
    hooks = [*hooks, jh.CheckpointSaverHook(every_steps=every_steps, keep=keep)]
    return probe.train(
        batches, workdir=workdir, steps=steps, hooks=hooks, default_hooks=False, **settings
    )
