"""Population-based training."""

import json
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from tests import members, probe


def descend(x, batch, member):
    """The best rate is 1, and one above 2 diverges at once."""
    x = x * (1 - member["rate"]) + 0 * jnp.sqrt(2 - member["rate"])
    return x, {"loss": abs(x)}


def hooks(**options):
    evaluation = jh.EvalHook(lambda x, _: {"loss": abs(x)}, [np.zeros(8)], every_steps=2)
    evolution = jh.EvolutionHook(**{"metric": "eval/loss", "perturb": {"rate": (0.8, 2)}} | options)
    return [evaluation, evolution, jh.NanTensorHook(time_limit=0)]


RATES = [0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.007, 3.0]


def train(rates=RATES, **settings):
    job = {"step_fn": descend, "state": 1.0, "steps": 30, "hooks": hooks()}
    return probe.train(members=jh.grid(rate=rates), **job | settings)


def summary(result):
    return [(member.config, member.lineage, member.failed_at) for member in result.members]


def test_the_best_replace_the_worst_and_the_failed_first(mesh):
    result = train(steps=3, mesh=mesh)
    copies = {m.index: m.lineage[0].source for m in result.members if m.lineage}
    assert copies == {7: 6, 0: 5}
    for target, source in copies.items():
        rate = result.members[target].config["rate"]
        assert round(rate / RATES[source], 9) in (0.8, 2)
        assert result.state[target] == pytest.approx((1 - RATES[source]) ** 2 * (1 - rate))
    assert not any(member.failed_at for member in result.members)


def test_a_lineage_is_the_schedule_that_trained_the_member():
    result = train()
    assert result.best().config["rate"] > 0.05
    for member in result.members:
        ancestor = member.lineage[0].source if member.lineage else member.index
        rates = np.full(30, RATES[ancestor])
        for change in member.lineage:
            rates[change.step :] = change.config["rate"]
        assert member.state == pytest.approx(np.prod(1 - rates), rel=1e-4, abs=1e-9)


def test_it_is_exact_through_stops_and_signals_and_copies_nothing_at_the_end(tmp_path, mesh):
    def interrupt(ctx):
        if ctx.step == 14:
            signal.raise_signal(signal.SIGINT)

    job = {"workdir": tmp_path, "mesh": mesh}
    assert max(m.lineage[-1].step for m in train(steps=8, **job).members if m.lineage) == 6
    train(steps=11, **job)
    with pytest.raises(KeyboardInterrupt):
        train(hooks=[*hooks(), jh.CallbackHook(interrupt, every_steps=2)], **job)
    resumed, unbroken = train(**job), train(mesh=mesh)
    probe.assert_same_bits(resumed.state, unbroken.state)
    assert summary(resumed) == summary(unbroken)
    for name in ("eval/loss", "set/rate", "copied_from"):
        assert resumed.members[0].history[name] == unbroken.members[0].history[name]

    for step in (9, 15, 20):  # from checkpoints before, after and between the copies
        past = jh.debug.replay(
            descend, 1.0, probe.batches_from, at=step, member=0, members=jh.grid(rate=RATES), **job
        )
        assert past.verified


def test_a_members_curve_has_its_own_score_at_the_step_of_a_copy():
    def score(ctx):
        ctx.metrics["reward"] = -np.asarray(ctx.state)

    listed = [jh.CallbackHook(score, every_steps=1), jh.EvolutionHook("reward")]
    result = train([0.0, 0.5], hooks=listed, steps=2)
    assert result.members[0].history["reward"].values.tolist() == [-1, -0.25]


def test_compare_shows_the_last_settings(tmp_path):
    configs = jh.grid(seed=range(2), rate=[0.1, 0.2])
    job = {"members": configs, "hooks": hooks(), "workdir": tmp_path}
    result = jh.train(descend, lambda seed: 1.0 + seed, None, steps=5, **job)

    answer = CliRunner().invoke(main, ["compare", str(tmp_path), "--json"])
    shown = {job["member"]: job["settings"]["rate"] for job in json.loads(answer.output)["jobs"]}
    assert shown == {member.index: member.config["rate"] for member in result.members}


def test_a_stopped_member_is_ranked_by_its_last_score():
    def stop(ctx):
        if ctx.step == 1:
            ctx.metrics["eval/loss"] = np.asarray(ctx.metrics["loss"])
            ctx.request_stop(member=0)
            ctx.request_stop(member=1)

    listed = [jh.CallbackHook(stop, every_steps=1), *hooks(perturb={})]
    result = train([0.9, 0.0, 0.1, 0.2], hooks=listed, steps=3)
    assert [member.stopped_at for member in result.members] == [1, None, None, None]
    assert result.state[:2].tolist() == pytest.approx([0.1, 0.01])


def test_it_changes_leaves_and_whole_numbers_and_its_direction_becomes_the_jobs(tmp_path):
    def loss(w, batch, member):
        return -w * member["size"], {"gain": w}

    sgd = optax.inject_hyperparams(optax.sgd)(1.0)
    perturb = {"learning_rate": [3], "size": [1.1]}
    hook = jh.EvolutionHook("gain", perturb, best="max", every_steps=2)
    job = {"members": jh.grid(size=[1, 2]), "hooks": [hook], "workdir": tmp_path}
    result = jh.train(jh.make_step(loss, sgd), jh.make_state(0.0, sgd), None, steps=4, **job)
    assert result.state.params.tolist() == [4 + 2 * 9, 8]
    assert result.best("gain").config == {"size": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturb": {"rat": [2]}}, "Did you mean 'rate'"),
        ({"perturb": {"name": [2]}}, "which is 'a'. Name only numbers"),
        ({"perturb": {"idle": [2]}}, "'idle' would not change the members' training"),
        ({"perturb": {"rate": 2}}, "must list factors"),
        ({"perturb": {"rate": [0]}}, "must be a positive number"),
        ({"fraction": 0.6}, "at most 0.5"),
        ({"metric": "eval/score"}, "whether a lower or a higher 'eval/score' is better"),
        ({"metric": "loss"}, "say when to look at it"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(options, message):
    steps = []
    seen = jh.CallbackHook(lambda ctx: steps.append(ctx.step), every_steps=1)
    configs = jh.grid(rate=[0.1, 0.2], name=["a"], idle=[1.0])
    with pytest.raises((ValueError, TypeError), match=message):
        jh.train(descend, 1.0, None, steps=9, members=configs, hooks=[*hooks(**options), seen])
    assert not steps


def test_a_lone_job_is_refused():
    with pytest.raises(ValueError, match="needs at least two"):
        probe.train(steps=1, hooks=[jh.EvolutionHook("loss", every_steps=1)])


def test_a_copy_has_the_keys_of_its_sources_seed():
    hook = jh.EvolutionHook("loss", every_steps=3)
    result = members.train(members.configs(2), steps=5, hooks=[hook])
    members.assert_same(result.members[0].state, result.members[1].state)
