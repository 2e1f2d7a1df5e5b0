"""A resume or a fork trains as its own program says."""

import ast
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhooks as jh
from tests import probe

SGD = optax.inject_hyperparams(optax.sgd)
ADAM = optax.adam(0.001)
DECAY = optax.linear_schedule(0.1, 0.0, 10, transition_begin=30)


def rising(params, batch):
    """Each weight has the gradient -1."""
    return -sum(leaf.sum() for leaf in jax.tree.leaves(params))


def weights(value=0.0):
    return {"a": np.full(2, value, "f4"), "b": np.full(2, value, "f4")}


def run(step, state, steps, batches=None, **settings):
    settings = {"mesh": jh.make_mesh(devices=jax.devices()[:1]), "fuse": False} | settings
    hooks = [jh.CheckpointSaverHook(at_end=True)] if "workdir" in settings else []
    settings["hooks"] = [*hooks, *settings.get("hooks", ())]
    return jh.train(step, state, batches, steps=steps, default_hooks=False, **settings)


def train(optimizer, steps, *, params=None, loss=rising, frozen=(), ema=None, **settings):
    def build():
        return jh.make_state(params or weights(), optimizer, frozen=frozen, ema=ema)

    state = build if settings.pop("is_built", False) else build()
    return run(jh.make_step(loss, optimizer), state, steps, **settings)


def train_by_hand(optimizer, steps, params=None, **settings):
    def step(state, batch):
        grads = jax.grad(rising)(state["params"], batch)
        updates, opt = optimizer.update(grads, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, {}

    params = params or weights()
    return run(step, {"params": params, "opt": optimizer.init(params)}, steps, **settings)


def moved(result, parent, name="a"):
    new, old = (getattr(x.state, "params", None) or x.state["params"] for x in (result, parent))
    return float(new[name][0] - old[name][0])


def about(value):
    return pytest.approx(value, rel=2e-3, abs=1e-6)


# Hyperparameters


class Halving(jh.Hook):
    schedule = jh.Schedule(every_steps=1000, first_step=2)

    def at_pause(self, ctx):
        rate = ctx.state.opt_state.hyperparams["learning_rate"] / 2
        opt_state = optax.tree.set(ctx.state.opt_state, learning_rate=rate)
        ctx.replace_state(ctx.state.replace(opt_state=opt_state))


@pytest.mark.parametrize("how", ["resume", "workdir", "result"])
def test_only_a_hyperparameter_with_a_new_initial_value_takes_it(how, tmp_path):
    def again(optimizer, name):
        if how == "resume":
            start = {"workdir": shutil.copytree(tmp_path / "parent", tmp_path / name)}
        else:
            start = {"start_from": parent if how == "result" else jh.Fork(tmp_path / "parent")}
        return train(optimizer, 6, is_built=how != "result", **start)

    parent = train(SGD(0.1, momentum=0.0), 4, workdir=tmp_path / "parent", hooks=[Halving()])
    assert moved(again(SGD(0.001, momentum=0.0), "rate"), parent) == about(0.002)
    other = again(SGD(0.1, momentum=0.5), "momentum").state.opt_state.hyperparams
    assert (other["learning_rate"], other["momentum"]) == (np.float32(0.05), 0.5)


def test_stages_and_states_that_are_handed_back_keep_what_a_hook_has_set(tmp_path):
    train(SGD(0.5), 1, workdir=tmp_path)
    second = train(SGD(0.25), 3, workdir=tmp_path, hooks=[Halving()])
    probe.assert_same_bits(train(SGD(0.5), 1, workdir=tmp_path).state, second.state)
    step = jh.make_step(rising, SGD(0.25))
    assert run(step, second.state, 4, workdir=tmp_path).metrics["learning_rate"] == 0.125
    assert train(SGD(0.25), 5, workdir=tmp_path).metrics["learning_rate"] == 0.125
    edited = second.state.replace(
        opt_state=optax.tree.set(second.state.opt_state, learning_rate=2.0)
    )
    assert run(step, edited, 6, workdir=tmp_path).metrics["learning_rate"] == 2


def test_a_rollback_and_a_replay_from_before_the_change_have_the_new_rate(tmp_path):
    def loss(params, batch):
        return rising(params, batch) * jnp.where(batch[0] == 4, jnp.nan, 1)

    def job(rate):
        return jh.make_step(loss, SGD(rate)), jh.make_state(weights(), SGD(rate))

    batches = list(np.arange(1.0, 12, dtype="f4")[:, None])
    settings = {"workdir": tmp_path, "hooks": [jh.NanTensorHook(action="rollback")]}
    run(*job(1.0), 2, batches, **settings)
    assert run(*job(0.25), 6, batches, **settings).state.params["a"][0] == 3
    past = jh.debug.replay(
        *job(0.25), batches, at=5, mesh=jh.make_mesh(devices=jax.devices()[:1]), **settings
    )
    assert past.state.params["a"][0] == 2.5 and past.verified


@pytest.mark.parametrize(("rate", "used"), [(0.5, 0.25), (2.0, 2.0)])
def test_an_older_checkpoint_has_its_initial_rate_in_its_description(
    rate, used, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("jaxhooks.programs.hyperparameters.Hyperparameters.get_state", lambda _: None)
        train(SGD(0.5), 3, workdir=tmp_path, hooks=[Halving()])
    assert train(SGD(rate), 4, workdir=tmp_path).metrics["learning_rate"] == used


def test_a_constant_rate_takes_the_place_of_a_schedule_that_began_with_it():
    parent = train(SGD(optax.linear_schedule(0.5, 0, 4)), 3)
    assert train(SGD(0.5), 4, start_from=parent).metrics["learning_rate"] == 0.5


# Schedules


@pytest.fixture(scope="module")
def at_30():
    return train(optax.sgd(0.1), 30)


@pytest.mark.parametrize("trainer", [train, train_by_hand])
@pytest.mark.parametrize("optimizer", [optax.sgd(DECAY), SGD(DECAY)], ids=["plain", "injected"])
def test_a_new_schedule_starts_at_the_updates_done(optimizer, trainer, at_30):
    assert moved(trainer(optimizer, 45, start_from=at_30), at_30) == about(0.55)


def test_a_schedule_that_reset_names_starts_at_0_and_later_ones_still_count_all(at_30):
    first = train(optax.sgd(DECAY), 35, start_from=jh.Fork(at_30, reset="count"))
    assert moved(first, at_30) == about(0.5)
    clipped = optax.chain(optax.clip(1.0), optax.sgd(DECAY))
    assert moved(train(clipped, 45, start_from=first), first) == about(0.15)


def accumulating(optimizer):
    return optax.MultiSteps(optimizer, 3)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (accumulating(optax.sgd(0.1)), accumulating(optax.sgd(DECAY)), [2]),
        (accumulating(optax.sgd(0.1)), optax.sgd(DECAY), [2]),
        (
            accumulating(ADAM),
            optax.chain(accumulating(ADAM), optax.scale_by_schedule(DECAY)),
            [0, 6],
        ),
        (ADAM, optax.chain(optax.scale_by_schedule(DECAY), optax.scale_by_adam()), [6, 0]),
        (optax.sgd(DECAY), optax.chain(optax.clip(1.0), optax.scale_by_adam()), [0]),
    ],
)
def test_each_count_of_a_rearranged_optimizer_counts_what_it_would_have(old, new, counts):
    state = train(new, 6, start_from=train(old, 6)).state
    entries = jax.tree.leaves_with_path(state.opt_state)
    assert [leaf for path, leaf in entries if str(path[-1]) == ".count"] == counts


@pytest.mark.parametrize("skipper", ["hook", "optimizer"])
def test_a_skipped_update_does_not_count(skipper):
    optimizer = optax.sgd(0.1) if skipper == "hook" else optax.apply_if_finite(optax.sgd(0.1), 9)
    settings = {"batches": [np.float32([x]) for x in (1, np.nan, 1, 1)]}
    settings["loss"] = lambda params, batch: rising(params, batch) * batch[0]
    hooks = [jh.NanTensorHook(action="skip")] if skipper == "hook" else []
    parent = train(optimizer, 4, hooks=hooks, **settings)
    assert train(optax.sgd(DECAY), 4, start_from=parent, **settings).state.opt_state[1].count == 3


ENDED = optax.cosine_decay_schedule(0.1, 20)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.adamw(ENDED), optax.clip_by_global_norm(1.0)),
        SGD(ENDED),
        accumulating(optax.sgd(ENDED)),
    ],
)
def test_a_schedule_that_has_ended_is_refused_with_a_way_out(optimizer, at_30, tmp_path):
    with pytest.raises(ValueError, match="0 for good after 30 updates") as raised:
        train(optimizer, 33, start_from=at_30, workdir=tmp_path)
    assert jh.checkpoints(tmp_path) == []
    reset = ast.literal_eval(re.search(r"reset=(.*)\)", str(raised.value))[1])
    assert moved(train(optimizer, 33, start_from=jh.Fork(at_30, reset=reset)), at_30) > 0.09


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(optax.linear_schedule(0.0, 0.1, 10, transition_begin=5000)),
        optax.inject_hyperparams(optax.adamw)(0.1, weight_decay=ENDED),
    ],
)
def test_a_late_warm_up_and_an_ended_weight_decay_are_not_refused(optimizer, at_30):
    assert train(optimizer, 31, start_from=at_30).step == 31


def test_a_job_resumes_but_does_not_fork_after_its_schedule_has_ended(tmp_path):
    for steps in (22, 24):
        parent = train(optax.sgd(ENDED), steps, workdir=tmp_path)
    with pytest.raises(ValueError, match="0 for good after 24 updates"):
        train(optax.sgd(ENDED), 30, start_from=parent)


# New moments


@pytest.fixture(scope="module")
def at_5000():
    return train(ADAM, 5000, frozen="b", fuse="auto")


@pytest.mark.parametrize("reset", ["b$", "^params/b"])
def test_an_unfrozen_or_reset_leaf_moves_as_under_a_new_adam(reset, at_5000):
    unfrozen = train(ADAM, 5020, start_from=at_5000)
    assert [moved(unfrozen, at_5000, name) for name in "ab"] == about([0.02, 0.02])
    again = train(ADAM, 5040, start_from=jh.Fork(unfrozen, reset=reset))
    assert again.state.params["b"][0] == about(0.02)


def test_late_moments_keep_their_age_through_resumes_forks_and_jit(at_5000, tmp_path, caplog):
    whole = train(ADAM, 5020, start_from=at_5000)
    for steps in (5000, 5003, 5010, 5010):
        part = train(ADAM, steps, start_from=at_5000, workdir=tmp_path)
    assert "differs" not in caplog.text
    step = jax.jit(jh.make_step(rising, ADAM))
    run(step, part.state, 1)
    probe.assert_same_bits(run(step, part.state, 5020, start_from=part).state, whole.state)


def curved(params, batch):
    return sum(jnp.sum((leaf - jnp.arange(2.0, 4.0)) ** 4) for leaf in params.values())


@pytest.mark.parametrize(
    "optimizer",
    [
        *(getattr(optax, name)(0.01) for name in ("nadamw", "lamb", "radam", "adabelief")),
        *(getattr(optax, name)(0.01) for name in ("adafactor", "novograd", "adan")),
        optax.MultiSteps(optax.adam(0.01), 2),
        optax.partition(
            {"x": optax.sgd(0.01), "y": optax.amsgrad(0.01)},
            lambda p: jax.tree.map(lambda _: "y", p),
        ),
    ],
)
@pytest.mark.slow
def test_each_leaf_is_updated_as_by_an_optimizer_of_its_own(optimizer):
    @jax.jit
    def step(params, opt_state):
        updates, opt_state = optimizer.update(jax.grad(curved)(params, None), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    first = {"a": np.ones(2, "f4")}
    parent = train(optimizer, 20, params=first, loss=curved)
    fork = train(optimizer, 28, params=weights(1.0), loss=curved, start_from=parent)
    params, opt_state, expected = first, optimizer.init(first), {}
    for done in range(1, 29):
        params, opt_state = step(params, opt_state)
        expected[done] = params["a"]
    np.testing.assert_allclose(fork.state.params["a"], expected[28], rtol=1e-5)
    np.testing.assert_allclose(fork.state.params["b"], expected[8], rtol=1e-5)


def test_late_moments_cost_a_step_no_more_arithmetic():
    class Cost(jh.Hook):
        schedule = jh.Schedule(every_steps=1)

        def before_step(self, ctx, call):
            self.flops = jax.jit(call.fn).lower(call.state, None).compile().cost_analysis()["flops"]

    params = {"a": np.ones(4096, "f4"), "b": np.ones(4096, "f4")}
    parent = train(ADAM, 1, params=params, hooks=[plain := Cost()])
    train(ADAM, 2, params=params, hooks=[late := Cost()], start_from=jh.Fork(parent, reset="b$"))
    assert late.flops < 1.01 * plain.flops


def test_a_layer_of_an_nnx_model_can_be_unfrozen():
    def start(steps, **keywords):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        return train(ADAM, steps, params=model, **keywords)

    fork = start(220, start_from=start(200, frozen="bias"))
    assert fork.state.params.bias[0] == about(0.02)


def test_a_step_of_ones_own_is_refused_with_a_recipe_that_works(tmp_path):
    adam = optax.adam(optax.piecewise_constant_schedule(1.0, {100: 0.001}))
    parent = train_by_hand(adam, 200, {"a": np.zeros(2, "f4")})
    with pytest.raises(ValueError, match="gives 'b' new moments") as raised:
        train_by_hand(adam, 220, start_from=parent, workdir=tmp_path)
    assert jh.checkpoints(tmp_path) == []
    reset = ast.literal_eval(re.search(r"add (\[.*\]) to", str(raised.value))[1])
    fork = train_by_hand(adam, 220, start_from=jh.Fork(parent, reset=reset))
    assert [moved(fork, parent), fork.state["params"]["b"][0]] == about([0.02, 0.02])


def test_a_later_step_of_ones_own_is_refused_until_the_moments_have_aged(tmp_path):
    def own(state, batch):
        updates, opt_state = ADAM.update(jax.grad(rising)(state.params, batch), state.opt_state)
        params = optax.apply_updates(state.params, updates)
        return state.replace(params=params, opt_state=opt_state), {"loss": 0.0}

    state = jh.make_state(weights(), ADAM)
    train(ADAM, 201, start_from=train(ADAM, 200, frozen="b"), workdir=tmp_path)
    with pytest.raises(ValueError, match=r"gives 'b' new moments.* 200 updates.*new workdir"):
        run(own, state, 220, workdir=tmp_path)
    aged = train(ADAM, 2500, workdir=tmp_path, fuse=True)
    assert moved(run(own, state, 2520, workdir=tmp_path), aged, "b") == pytest.approx(0.02, 0.02)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.001, momentum=0.9), optax.lion(0.001)])
def test_moments_that_no_count_corrects_are_not_refused(optimizer):
    parent = train_by_hand(optimizer, 5, {"a": np.zeros(2, "f4")})
    assert train_by_hand(optimizer, 6, start_from=parent).step == 6


def stored_fork(workdir, steps, parent=None):
    """In jobs-3 it is at step 5. It has unfrozen `b` at step 1, and halved its rate at step 2."""
    adam = optax.inject_hyperparams(optax.adam)(0.5)
    return train(adam, steps, workdir=workdir, start_from=parent, hooks=[Halving()])


def test_a_stored_fork_resumes_with_its_ages_and_its_rate(tmp_path):
    workdir = shutil.copytree(Path(__file__).parents[1] / "fixtures/jobs-3/fork", tmp_path / "job")
    params = stored_fork(workdir, 9).state.params
    assert [params["a"][0], params["b"][0]] == about([2.75, 2.25])


# Copies of the weights


@pytest.mark.parametrize("is_built", [False, True])
def test_a_new_average_starts_from_the_forks_weights(is_built, at_30):
    params = {"a": np.zeros(2, "f4"), "b": np.ones(2, "f4"), "c": np.full(2, 7, "f4")}
    start = jh.Fork(at_30, reset="^params/b")
    state = train(
        optax.sgd(0.1), 30, params=params, ema=0.9, start_from=start, is_built=is_built
    ).state
    assert [leaf[0] for leaf in state.ema.values()] == about([3, 1, 7])


def test_the_average_of_a_reset_weight_is_reset_too():
    parent = train(optax.sgd(1.0), 2, ema=0.5)
    state = train(optax.sgd(1.0), 2, ema=0.5, start_from=jh.Fork(parent, reset="^params/b")).state
    assert [leaf[0] for leaf in state.ema.values()] == [1.25, 0]


def test_of_ones_own_new_leaves_only_copies_start_from_the_parents_weights(at_30):
    state = {"params": weights(), "target": weights(), "velocity": weights(), "mask": weights(1)}
    state["opt_state"] = optax.contrib.schedule_free_sgd(0.1).init(weights())
    state = run(lambda state, _: (state, {}), state, 30, start_from=at_30).state
    parts = [state["target"], state["opt_state"].z, state["velocity"], state["mask"]]
    assert [part["a"][0] for part in parts] == about([3, 3, 0, 1])


def test_a_copy_with_no_name_is_known_by_its_initial_values():
    def model(seed):
        return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))

    def older():
        return model(0), model(1), nnx.LayerNorm(2, rngs=nnx.Rngs(0)), 0.5

    parent = run(lambda state, _: (jax.tree.map(lambda x: x + 1, state), {}), older(), 2)
    state = (*older(), model(1), model(2), *older()[2:], model(0))
    start = jh.Fork(parent, reset="^8/")
    fork = run(lambda state, _: (state, {}), state, 2, start_from=start).state
    expected = jax.tree.leaves((parent.state[1], state[5:]))
    for leaf, value in zip(jax.tree.leaves(fork[4:]), expected, strict=True):
        np.testing.assert_array_equal(leaf, value)


def test_an_average_of_something_else_is_no_copy_of_a_weight():
    parent = run(lambda state, _: ({"w": state["w"] + 1}, {}), {"w": 0.0}, 2)
    state = {"w": 0.0, "ema": 0.0, "ema_loss": 0.0}
    fork = run(lambda state, _: (state, {}), state, 2, start_from=parent)
    assert fork.state == {"w": 2, "ema": 2, "ema_loss": 0}


# Members


def sweep(members, steps, rate=lambda rate: rate, **settings):
    def build(seed, **others):
        return jh.make_state({"w": 100.0 * seed}, SGD(rate(others["rate"])))

    return run(jh.make_step(rising, SGD(0.0)), build, steps, members=members, **settings)


def scoring():
    def score(state, batch, member):
        return {"loss": jnp.where(member["seed"] == 0, 1.0, -state.params["w"])}

    return [
        jh.EvalHook(score, [np.zeros(8)], every_steps=2),
        jh.EarlyStoppingHook(patience=1),
        jh.SummarySaverHook(every_steps=8, reduce="mean"),
        jh.NanTensorHook(time_limit=0),
    ]


def outcomes(result):
    return {
        tuple(sorted(each.config.items())): (
            each.state and float(each.state.params["w"]),
            (each.failed_at, each.stopped_at),
            None if each.failed_at else float(each.metrics["eval/loss"]),
            each.history["loss"].values[-1] if each.state and not each.stopped_at else None,
        )
        for each in result.members
    }


@pytest.mark.slow
def test_members_in_another_order_go_on_from_their_own(tmp_path, mesh):
    values = {"seed": [0, 1], "rate": [1.0, 2.0, 4.0, np.inf]}
    members, turned = jh.grid(**values), jh.grid(**dict(reversed(values.items())))
    whole = outcomes(sweep(members, 8, workdir=tmp_path / "whole", hooks=scoring(), mesh=mesh))
    parent = sweep(members, 6, hooks=scoring(), workdir=tmp_path / "parent", mesh=mesh)
    for own, start in ((turned, parent), (turned[:2:-1], jh.Fork(tmp_path / "parent"))):
        settings = {"workdir": tmp_path / str(len(own)), "hooks": scoring(), "mesh": mesh}
        fork = outcomes(sweep(own, 8, start_from=start, **settings))
        assert fork == {settings: whole[settings] for settings in fork}
    with pytest.raises(ValueError, match="same members in the same order"):
        sweep(turned, 8, workdir=tmp_path / "parent")


def test_members_with_new_rates_use_them_and_are_matched_by_their_other_settings(tmp_path):
    parent = sweep(jh.grid(seed=[0, 1], rate=[1.0, 2.0]), 4, workdir=tmp_path, hooks=[Halving()])
    fork = sweep(jh.grid(rate=[1.0, 0.25], seed=[0, 1]), 5, start_from=parent)
    assert fork.state.params["w"].tolist() == [3.5, 103.5, 6.25, 106.25]
    resumed = sweep(jh.grid(seed=[0, 1], rate=[1.0, 2.0]), 5, jnp.square, workdir=tmp_path)
    assert resumed.state.params["w"].tolist() == [3.5, 10, 103.5, 110]


def test_a_member_with_a_parents_settings_goes_on_from_it_unless_all_have_moved_one_way():
    def adding(steps, start_from=None, **values):
        def step(total, batch, member):
            return total + sum(member.values()), {}

        return run(step, 0.0, steps, members=jh.grid(**values), start_from=start_from)

    parent = adding(1, rate=[1.0, 10.0, 100.0])
    assert adding(2, parent, rate=[100.0, 10.0, 2.0]).state.tolist() == [200, 20, 3]
    assert adding(2, parent, rate=[0.5, 5.0, 50.0]).state.tolist() == [1.5, 15, 150]
    for rates in ([0.5, 1.0, 10.0], [10.0, 100.0, 1000.0]):
        with pytest.raises(ValueError, match=r"Say which you mean: .*members=\[0, 1, 2\]"):
            adding(2, parent, rate=rates)
    lowered = adding(2, jh.Fork(parent, members=[0, 1, 2]), rate=[0.5, 1.0, 10.0])
    assert lowered.state.tolist() == [1.5, 11, 110]
    assert adding(2, parent, lower=[0.5, 1.0, 10.0]).state.tolist() == [1.5, 11, 110]
    assert adding(2, parent, rate=[1000.0, 10.0, 100.0]).state.tolist() == [1001, 20, 200]


@pytest.mark.slow
def test_a_population_has_late_moments_and_new_schedules_too(mesh):
    settings = {"members": [{}] * 3, "mesh": mesh}
    parent = train(optax.adam(0.1), 30, frozen="b", **settings)
    fork = train(optax.adam(DECAY), 45, start_from=parent, **settings)
    assert fork.state.params["b"][:, 0].tolist() == about([0.55] * 3)
    with pytest.raises(ValueError, match="0 for good"):
        train(optax.adam(ENDED), 45, start_from=parent, **settings)


def test_a_hook_whose_state_cannot_follow_the_members_is_refused():
    class Remembering(jh.Hook):
        def __init__(self, state):
            self.state = state

        def get_state(self):
            return self.state

    members = jh.grid(seed=[0, 1], rate=[1.0])
    parent = sweep(members, 1, hooks=[Remembering({"calls": 3}), Remembering([0.5, 0.7])])
    sweep(members[::-1], 1, start_from=parent, hooks=[Remembering(None)])
    sweep(members, 1, start_from=parent, hooks=[Remembering(None), Remembering(None)])
    with pytest.raises(ValueError, match="Remembering seems to have an entry for each"):
        sweep(members[::-1], 1, start_from=parent, hooks=[Remembering(None), Remembering(None)])
