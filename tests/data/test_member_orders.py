"""`jh.epochs(..., seed="member")` gives each member the batches of a job of its own."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxhooks as jh
from tests import members, probe

IDS = np.arange(1, 23, dtype=np.uint32)
SIZES = {0: 3, 7: 5}
DATA = jh.epochs(IDS, SIZES, seed="member")
# The first fails at step 3, the second is stopped at step 5, and two share a seed.
CONFIGS = [
    {"seed": seed, "last": last} for seed, last in [(7, 2), (1, 99), (2, 99), (7, 99), (40, 99)]
]


def step(state, ids, member):
    digest = state["hash"] * 31 + (ids * (1 + jnp.arange(len(ids), dtype=ids.dtype)) ** 3).sum()
    loss = jnp.sqrt(member["last"] - state["count"] - 0.5)
    return {"hash": digest, "count": state["count"] + 1}, {"loss": loss}


STATE = {"hash": np.uint32(0), "count": 0}


def batches_of(seed, steps):
    return [*itertools.islice(jh.epochs(IDS, SIZES, seed=seed), steps)]


def hash_after(seed, steps):
    batches = batches_of(seed, steps)
    return int(probe.hash_of((ids * np.arange(1, len(ids) + 1) ** 3).sum() for ids in batches))


EXPECTED = [None, hash_after(1, 5), *(hash_after(seed, 12) for seed in (2, 7, 40))]


def train(configs=CONFIGS, hooks=(), **settings):
    def stop(ctx):
        if ctx.step == 5:
            ctx.request_stop(member=1)

    hooks = [jh.CallbackHook(stop, every_steps=5), *hooks]
    return members.train(configs, DATA, step_fn=step, state=STATE, hooks=hooks, **settings)


def hashes(result):
    return [member.state and int(member.state["hash"]) for member in result.members]


class Slots(jh.Hook):
    """Notes the batch of each slot before step 6, and the shape of what a device has of it."""

    schedule = jh.Schedule(every_steps=6)
    batches = None

    def before_step(self, ctx, call):
        if call.step == 6:
            self.batches = np.asarray(call.batch).tolist()
            self.shapes = {shard.data.shape for shard in call.batch.addressable_shards}

    def after_run(self, ctx, run):
        assert set(run.batch_sizes) <= {*SIZES.values()}


@pytest.mark.slow
def test_each_member_has_its_order_through_a_resume_on_other_devices(tmp_path, mesh_of):
    slots = Slots()
    first = train(steps=6, workdir=tmp_path, mesh=mesh_of(2), hooks=[slots])
    assert first.members[0].origin.operation == "sqrt"
    # The slots that are failed, stopped and spare repeat the first member that is alive.
    assert slots.batches == [batches_of(seed, 6)[-1].tolist() for seed in (2, 2, 2, 7, 40, 2)]
    assert slots.shapes == {(3, 3)}
    assert hashes(train(steps=12, workdir=tmp_path)) == EXPECTED

    job = {"members": CONFIGS, "workdir": tmp_path, "mesh": members.one_device()}
    past = jh.debug.replay(step, STATE, DATA, at=9, member=4, **job)
    assert past.verified and past.batch.tolist() == batches_of(40, 9)[-1].tolist()


@pytest.mark.slow
def test_the_members_of_a_fork_keep_their_orders_in_other_places():
    parent = train(steps=6)
    fork = train([CONFIGS[4], CONFIGS[2]], steps=12, start_from=parent)
    assert hashes(fork) == [EXPECTED[4], EXPECTED[2]]


def test_members_may_differ_in_nothing_but_their_order(caplog):
    seeds = jh.grid(seed=[1, 2], last=[99])
    assert hashes(train(seeds, steps=2)) == [hash_after(1, 2), hash_after(2, 2)]
    assert "The members differ in" not in caplog.text


def score(state, ids):
    return {"loss": ids.mean()}


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: train(None), r"has no members. Give it members=jh.grid\(seed="),
        (lambda: train([{"last": 1}]), r"settings are \['last'\]. Give each a 'seed'"),
        (lambda: jh.evaluate(score, None, DATA, steps=1), "For an evaluation, .* leave seed out"),
        (lambda: jh.evaluate(score, None, lambda done: DATA, steps=1), "leave seed out"),
        (lambda: next(iter(DATA)), "with nothing wrapped round it"),
        (lambda: jh.epochs(IDS, 2, shuffle=False, seed="member"), "but also shuffle=False"),
        (lambda: jh.epochs(IDS, 2, seed="members"), 'a whole number or "member"'),
    ],
)
def test_where_there_is_no_seed_to_go_by_it_is_refused(use, words):
    with pytest.raises((TypeError, ValueError), match=words):
        use()
