"""`ctx.set` and `ctx.copy_member`, and the resumes, forks and replays that follow them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhooks as jh
from jaxhooks.engine import timeline
from tests import members, probe


def at(**actions):
    """`s3=f` calls `f(ctx)` after step 3."""
    return jh.CallbackHook(
        lambda ctx: actions.get(f"s{ctx.step}", lambda _: None)(ctx), every_steps=1
    )


def setting(values, member=None):
    return lambda ctx: ctx.set(values, member)


def copying(source, target):
    return lambda ctx: ctx.copy_member(source, target)


def adding(total, batch, member):
    """The total tells each rate that it has been trained with. It is NaN after `last`."""
    total = total + member["rate"] + 0 * jnp.sqrt(member["last"] - 1.0 * batch["id"].max())
    return total, {"loss": total}


def population(*rates, lasts=()):
    lasts = [*lasts, *[99] * len(rates)]
    return [{"rate": rate, "last": last} for rate, last in zip(rates, lasts, strict=False)]


def train(configs, *hooks, **settings):
    settings = {"step_fn": adding, "state": 0.0, "steps": 10} | settings
    return probe.train(members=configs, hooks=hooks, **settings)


def with_optimizer(optimizer):
    return jh.make_step(lambda w, batch: w.sum(), optimizer), jh.make_state(jnp.zeros(2), optimizer)


# A lone job


def test_a_rate_is_set_after_its_step_with_no_compilation_and_a_replay_follows(
    tmp_path, mesh, caplog
):
    class Compiles(jh.Hook):
        count = 0

        def on_compile(self, ctx, program):
            self.count += 1

    step, state = with_optimizer(optax.inject_hyperparams(optax.sgd)(1.0))
    hooks = [at(s3=setting({"learning_rate": 10})), compiles := Compiles()]
    job = {"hooks": hooks, "workdir": tmp_path, "mesh": mesh}
    with caplog.at_level("INFO", "jaxhooks"):
        jh.train(step, state, None, steps=5, **job)
    assert "After step 3, set learning_rate=10." in caplog.text and compiles.count == 1
    result = jh.train(step, state, None, steps=6, **job)
    assert result.state.params.tolist() == [-33, -33]
    curve = result.history["set/learning_rate"]
    assert (curve.steps.tolist(), curve.values.tolist()) == ([3], [10])
    past = jh.debug.replay(step, state, None, at=5, **job)
    assert past.verified and past.state.params.tolist() == [-13, -13]


def test_a_variable_of_nnx_is_found_without_its_last_key():
    class Model(nnx.Module):
        def __init__(self):
            self.gain, self.total = nnx.Variable(jnp.float32(1)), nnx.Variable(jnp.float32(0))

    def step(model, batch):
        model.total[...] += model.gain[...]
        return model, {"loss": 0.0}

    result = train(None, at(s1=setting({"gain": 5})), step_fn=step, state=Model(), steps=2)
    assert result.state.total[...] == 6


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rat": 1}, "nothing called 'rat'.*Did you mean 'rate'"),
        ({"ate": 1}, "nothing called 'ate'"),
        ({"n": 1}, "end of 2 names.*'state/a/n', 'state/b/n'"),
        ({"w": 1}, r"state/w, which is a float32\[3\]"),
        ({"rate": "fast"}, "holds a number"),
        ({"rate": True}, "holds a number"),
        ({"rate": [1.0]}, "holds a number"),
        ({"rate": np.nan}, "finite value"),
        ({"rate": 1e39}, "fits float32"),
        ({"rate": 1e-60}, "round that to 0"),
        ({"rate": 2.0, "a/n": 0.5}, "holds a whole number"),
        ({"a/n": 2**31}, "fits int32"),
        ({"on": 1}, "true or false"),
        ({"shown": 1.0}, "writes state/shown anew without reading it"),
        (["rate"], "takes a dict"),
    ],
)
def test_a_wrong_name_or_value_is_refused_and_nothing_is_set(values, message):
    def attempt(ctx):
        with pytest.raises((ValueError, TypeError), match=message):
            ctx.set(values)

    def step(state, batch):
        return state | {"shown": 2 * state["rate"]}, {"loss": 0.0}

    state = {"rate": 1.0, "shown": 0.0, "on": np.True_, "w": np.ones(3, "f4")}
    state |= {"a": {"n": 0}, "b": {"n": 0}}
    job = {"step_fn": step, "state": state, "steps": 1, "default_hooks": False}
    assert train(None, at(s1=attempt), **job).state["rate"] == 1


def test_a_rate_that_a_schedule_writes_is_refused_even_before_the_first_step():
    class Early(jh.Hook):
        def begin(self, ctx):
            ctx.set({"hyperparams/learning_rate": 1.0})

    step, state = with_optimizer(optax.inject_hyperparams(optax.sgd)(lambda count: 0.1))
    with pytest.raises(ValueError, match="as a schedule does"):
        jh.train(step, state, None, steps=1, hooks=[Early()])


# Members


def test_a_setting_is_set_in_one_member_or_in_all_that_are_alive(mesh):
    stop = lambda ctx: ctx.request_stop(member=2)  # noqa: E731
    hook = at(s2=setting({"rate": 10}, 0), s4=stop, s8=setting({"rate": 100.0}))
    result = train(population(1.0, 2.0, 3.0), hook, mesh=mesh)
    assert result.state.tolist() == [2 + 60 + 200, 16 + 200, 12]
    assert [member.config["rate"] for member in result.members] == [100, 100, 3]
    lineage = result.members[0].lineage
    assert [(each.step, each.config["rate"]) for each in lineage] == [(2, 10), (8, 100)]
    assert result.members[2].lineage == ()
    assert result.members[0].history["set/rate"].steps.tolist() == [2, 8]
    assert pickle.loads(pickle.dumps(result)).members[0].lineage == lineage


@pytest.mark.parametrize("keeps_copies", [True, False])
def test_a_copy_revives_members_and_lasts_through_a_resume_and_a_replay(
    tmp_path, mesh, keeps_copies, monkeypatch
):
    def revive(ctx):
        ctx.copy_member(2, 0)  # from one that has stopped, to one that has failed
        ctx.set({"rate": 10 * ctx.population.configs[0]["rate"], "last": 8}, 0)
        ctx.copy_member(1, 2)

    if not keeps_copies:
        monkeypatch.setattr(timeline, "SMALL_STATE_BYTES", 0)
    hook = at(s4=lambda ctx: ctx.request_stop(member=2), s6=revive)
    configs, job = population(1.0, 2.0, 3.0, lasts=[2]), {"workdir": tmp_path, "mesh": mesh}
    first = train(configs, hook, steps=7, **job)
    assert first.state.tolist() == [12 + 30, 14, 14]
    assert [(m.failed_at, m.stopped_at, m.origin) for m in first.members] == 3 * [(None,) * 3]
    assert first.members[0].lineage == (jh.Change(6, 0, 2, {"rate": 30.0, "last": 8}),)
    assert first.history.member(2)["copied_from"].values.tolist() == [1]

    past = jh.debug.replay(
        adding, 0.0, probe.batches_from, at=7, member=0, members=configs, hooks=[hook], **job
    )
    assert past.verified and past.state == 12 and past.metrics["loss"] == 42
    unbroken = train(configs, hook, mesh=mesh)
    for result in (train(configs, hook, **job), unbroken):
        assert result.state.tolist() == [0, 20, 20]
        assert (result.members[0].failed_at, result.members[0].origin.operation) == (9, "sqrt")


def test_a_copy_has_its_sources_scores_and_is_not_stopped_for_the_targets(tmp_path):
    evaluation = jh.EvalHook(lambda x, b: {"loss": x}, [np.zeros(2)], every_steps=2)
    hooks = evaluation, jh.EarlyStoppingHook(patience=1), at(s4=copying(0, 1))
    result = train(population(-1.0, 1.0), *hooks, workdir=tmp_path, steps=4)
    assert result.members[1].stopped_at is None
    assert result.metrics["eval/loss"].tolist() == result.state.tolist() == [-4, -4]
    assert jh.best_checkpoint(tmp_path, "eval/loss", member=1) == 4


def built_job():
    sgd = optax.inject_hyperparams(optax.sgd)

    def init(seed, rate):
        return jh.make_state(0 * jax.random.normal(jax.random.key(seed)), sgd(2 * rate))

    return {"step_fn": jh.make_step(lambda w, batch: w, sgd(0.0)), "state": init, "steps": 4}


def test_an_optimizers_rate_follows_the_setting_that_built_it(mesh):
    hook = at(s1=setting({"rate": 10.0}, 0), s2=setting({"learning_rate": 7}, 1))
    result = train(jh.grid(seed=[0], rate=[1.0, 2.0]), hook, mesh=mesh, **built_job())
    assert result.state.params.tolist() == [-2 - 60, -8 - 14]
    (change,) = result.members[1].lineage
    assert (change.step, change.config["rate"], [*change.leaves.values()]) == (2, 2.0, [7.0])


def test_a_setting_follows_the_rate_that_is_nothing_but_that_setting(tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)
    job = built_job() | {"state": lambda rate: jh.make_state(0.0, sgd(rate))}
    configs = jh.grid(rate=[1.0, 2.0])
    parent = train(configs, at(s2=setting({"learning_rate": 7}, 1)), workdir=tmp_path, **job)
    assert [member.config["rate"] for member in parent.members] == [1, 7]
    assert jh.history(tmp_path, member=1).config["rate"] == 7

    fork = {"start_from": jh.Fork(tmp_path, members=[1, 1]), "steps": 5}
    result = train(jh.grid(rate=[2.0, 3.0]), **job | fork)
    assert result.state.params.tolist() == [-18 - 2, -18 - 3]


class AtBegin(jh.Hook):
    def __init__(self, action):
        self._action = action

    def begin(self, ctx):
        self._action(ctx)


@pytest.mark.parametrize(
    ("action", "total"),
    [
        (setting({"rate": 10}), 4 + 60),
        (lambda ctx: ctx.replace_state(ctx.state | {"rate": 10}), 4 + 60),
        (setting({"rate": 1}), 10),
    ],
)
def test_a_rollback_keeps_what_a_hook_has_changed_at_a_resume(tmp_path, caplog, action, total):
    def step(state, batch):
        loss = jnp.where(batch["id"].max() == 7, jnp.nan, 0.0)
        return state | {"total": state["total"] + state["rate"]}, {"loss": loss}

    job = {"step_fn": step, "state": {"total": 0, "rate": 1}, "workdir": tmp_path, "steps": 10}
    stop = at(s4=lambda ctx: ctx.request_stop())
    probe.train(hooks=[stop, jh.NanTensorHook(action="rollback")], **job)
    result = probe.train(hooks=[AtBegin(action), jh.NanTensorHook(action="rollback")], **job)
    assert result.state["total"] == total
    assert f"Rolled back to step {0 if total == 10 else 4}" in caplog.text


def test_a_leaf_follows_its_setting_unless_training_has_changed_it():
    def step(state, batch):
        return state | {"x": state["x"] + state["gain"]}, {"loss": 0.0}

    job = {"step_fn": step, "state": lambda start, gain: {"x": start, "gain": gain}, "steps": 3}
    configs = jh.grid(start=[0.0], gain=[1.0, 2.0])
    assert train(configs, at(s1=setting({"gain": 10})), **job).state["x"].tolist() == [21, 22]
    with pytest.raises(ValueError, match=r"'start' would not change.*set that: 'state/x'"):
        train(configs, at(s1=setting({"start": 10})), **job)


@pytest.mark.parametrize(
    ("rates", "parents", "expected"),
    [
        ([1.0, 2.0], None, [10, 2]),  # as given, so as the parent left them
        ([2.0, 1.0], None, [2, 10]),
        ([10.0], None, [10]),  # by its last settings
        ([3.0, 2.0], None, [3, 2]),
        ([1.0, 5.0, 10.0], [0, 0, 0], [1, 5, 10]),  # as they are written
    ],
)
def test_a_fork_trains_with_the_settings_that_it_reports(rates, parents, expected):
    configs = jh.grid(seed=[0], rate=[1.0, 2.0])
    parent = train(configs, at(s1=setting({"rate": 10.0}, 0)), **built_job())
    fork = {"start_from": jh.Fork(parent, members=parents), "steps": 5}
    result = train(jh.grid(seed=[0], rate=rates), **built_job() | fork)
    assert [member.config["rate"] for member in result.members] == expected
    used = result.state.opt_state.hyperparams["learning_rate"]
    assert used.tolist() == [2 * rate for rate in expected]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (copying(0, 1), "nothing to copy from member 0 .* failed at step 2"),
        (copying(1, 3), "has the members 0 to 2"),
        (setting({"rate": 1}, 0), "member 0 .* has failed or stopped"),
        (setting({"last": 0.5}), "holds a whole number"),
        (setting({"rates": 1}), "Did you mean 'rate'"),
    ],
)
def test_a_wrong_change_of_members_is_refused(action, message):
    hooks = at(s3=action), jh.NanTensorHook(time_limit=0)
    with pytest.raises((ValueError, TypeError), match=message):
        train(population(1.0, 2.0, 3.0, lasts=[1]), *hooks)


def test_any_copies_and_changes_give_what_plain_python_does(mesh):
    draw = np.random.default_rng(0)
    moves = draw.integers(0, 5, (8, 3, 3)).tolist()
    totals, rates = [0.0] * 5, [1.0, 2.0, 3.0, 4.0, 5.0]
    for of_step in moves:
        totals = [total + rate for total, rate in zip(totals, rates, strict=True)]
        for source, target, rate in of_step:
            totals[target], rates[target] = totals[source], rate or rates[source]

    def move(ctx):
        for source, target, rate in moves[ctx.step - 1]:
            ctx.copy_member(source, target)
            ctx.set({"rate": rate} if rate else {}, target)

    hook = jh.CallbackHook(move, every_steps=1)
    result = train(population(1.0, 2.0, 3.0, 4.0, 5.0), hook, steps=8, mesh=mesh)
    assert result.state.tolist() == totals
    assert [member.config["rate"] for member in result.members] == rates


# Labels


def test_a_string_labels_a_member_and_the_step_does_not_get_it(tmp_path, caplog):
    names = ["slow", "fast"]
    configs = [each | {"name": name} for each, name in zip(members.configs(2), names, strict=True)]
    members.train(configs, steps=2, workdir=tmp_path)
    result = members.train(configs, steps=3, workdir=tmp_path)
    members.assert_close(result.state, members.train(members.configs(2), steps=3).state)
    assert [member.config["name"] for member in result.members] == names
    assert [config["name"] for config in jh.history(tmp_path).members] == names
    assert "idle" not in caplog.text and "differ" not in caplog.text


def test_a_label_that_is_meant_to_change_the_training_is_refused():
    configs = jh.grid(kind=["adam", "sgd"], rate=[1.0], last=[9])
    with pytest.raises(ValueError, match=r"would be identical.*Number the choices"):
        train(configs)
    with pytest.raises(TypeError, match="'kind' is a string, and so only a label"):
        train(configs, state=lambda kind: 0.0)
    with pytest.raises(KeyError, match="'kind' is a string, and so only a label"):
        train(configs, step_fn=lambda x, batch, member: (member["kind"], {}))
