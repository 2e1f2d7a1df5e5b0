"""`Fork(members=)` keeps, repeats, revives and adds members."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxhooks as jh

RATES = jh.grid(rate=[1.0, 10.0, 100.0])


def adding(total, batch, member):
    total += member["rate"]
    return total, {"loss": total}


def add(members, steps, start_from=None, **settings):
    settings |= {"members": members, "steps": steps, "start_from": start_from}
    return jh.train(adding, 0.0, None, **settings)


def add_alone(steps, start_from=None, **settings):
    def step(total, batch):
        return adding(total, batch, {"rate": 1.0})

    return jh.train(step, 0.0, None, steps=steps, start_from=start_from, **settings)


def scoring(**schedule):
    return jh.EvalHook(lambda total, batch: {"loss": total}, [np.zeros(8)], **schedule)


@pytest.fixture(scope="module")
def parent():
    return add(RATES, 2)


def test_members_are_kept_repeated_and_added(parent):
    fork = add(jh.grid(rate=[1.0, 2.0, 3.0, 4.0]), 3, jh.Fork(parent, members=[2, None, 2, 0]))
    assert fork.state.tolist() == [201, 2, 203, 6]


def test_successive_halving_narrows_to_the_best():
    members, start = jh.grid(rate=[3.0, 1.0, 4.0, 2.0]), None
    for steps in (1, 2, 4):
        result = add(members, steps, start)
        kept = np.argsort(result.metrics["loss"])[: max(1, len(members) // 2)]
        members, start = [members[i] for i in kept], jh.Fork(result, members=kept)
    assert (result.state.tolist(), members) == ([4], [{"rate": 1.0}])


def test_a_lone_job_becomes_members_and_a_member_a_lone_job(parent):
    lone = add_alone(3, jh.Fork(parent, members=[1]))
    assert (lone.state, lone.members) == (21, ())
    assert add(RATES, 4, jh.Fork(lone, members=[0, None, 0])).state.tolist() == [22, 10, 121]
    with pytest.raises(ValueError, match=r"has no members.*members=\[0\] \* 3"):
        add(RATES, 4, lone)


@pytest.mark.filterwarnings("ignore:.*no-step")
def test_scores_follow_the_members_and_a_fresh_one_has_none(parent):
    fork = add(RATES, 2, jh.Fork(parent, members=[None, 2, 1]))
    np.testing.assert_equal(fork.metrics["loss"], [np.nan, 200, 20])
    assert fork.best("loss").index == 2


@pytest.mark.parametrize(
    ("members", "means"), [([1, 0, 0], [18.25, 9.25, 76.75]), ([1, None, 0], [21.5, 15, 152])]
)
def test_a_window_of_means_has_no_steps_of_another_member(members, means):
    lines = []
    hooks = [jh.LoggingTensorHook(every_steps=4, reduce="mean", formatter=lines.append)]
    add(RATES, 4, jh.Fork(add(RATES, 2, hooks=hooks), members=members), hooks=hooks)
    assert lines[-1]["loss"].tolist() == means


def test_a_stopped_member_trains_on_only_if_it_is_named():
    def hooks():
        return [jh.EarlyStoppingHook("loss", patience=2, every_steps=1)]

    members = jh.grid(rate=[1.0, -1.0])
    parent = add(members, 5, hooks=hooks())
    assert add(members, 9, parent, hooks=hooks()).state.tolist() == [3, -9]
    (stopping,) = hooks()
    fork = add(members, 9, jh.Fork(parent, members=[0, 1]), hooks=[stopping])
    assert [member.stopped_at for member in fork.members] == [7, None]
    assert (fork.state.tolist(), stopping.best_step) == ([5, -9], [1, 9])

    fork = add(members, 9, jh.Fork(parent, members=[None, 1]), hooks=[stopping])
    assert (fork.members[0].stopped_at, stopping.best_step) == (8, [6, 9])
    lone = add_alone(9, jh.Fork(parent, members=[0]), hooks=[stopping])
    assert (lone.step, stopping.best_step) == (7, 1)
    fork = add(members, 12, jh.Fork(lone, members=[0, 0]), hooks=[stopping])
    assert ([each.stopped_at for each in fork.members], stopping.best_step) == ([9, 9], [1, 1])


def test_a_population_that_has_stopped_whole_is_revived_from_its_workdir(tmp_path):
    hooks = [jh.EarlyStoppingHook("loss", patience=2, every_steps=1)]
    assert add(RATES, 9, hooks=hooks, workdir=tmp_path).step == 3
    fork = add(RATES[:2], 9, jh.Fork(tmp_path, members=[2, 1]), hooks=hooks)
    assert (fork.step, fork.state.tolist()) == (5, [302, 50])


@pytest.mark.parametrize(
    ("members", "error", "words"),
    [
        (2, TypeError, "must list, for each"),
        (RATES, TypeError, r"members\[0\] must be a whole number"),
        ([0, -1, 0], ValueError, r"members\[1\] must be a whole number of at least 0"),
        (np.array([True, False, True]), TypeError, "whole number"),
        ([], ValueError, "is empty"),
        ([0, 1], ValueError, "names 2 parents, but this job has 3 members"),
        ([0, 1, 3], ValueError, r"members\[2\] is 3, but start_from has the members 0 to 2"),
    ],
)
def test_a_bad_choice_is_refused(members, error, words, parent):
    with pytest.raises(error, match=words):
        add(RATES, 3, jh.Fork(parent, members=members))


@pytest.mark.filterwarnings("ignore:.*member-retired")
def test_a_failed_parent_is_refused_and_a_fresh_member_can_take_its_place():
    failed = add(jh.grid(rate=[1.0, np.inf, 1.0]), 2, hooks=[jh.NanTensorHook(time_limit=0)])
    with pytest.raises(ValueError, match=r"member 1 \(rate=inf\) failed at step 1.*None"):
        add(RATES, 3, jh.Fork(failed, members=[0, 1, 2]))
    assert add(RATES, 3, jh.Fork(failed, members=[0, None, 2])).state.tolist() == [3, 10, 102]


def test_members_that_one_parent_would_make_identical_are_refused():
    def train(steps, start_from=None):
        def step(state, batch):
            return state | {"total": state["total"] + state["rate"]}, {"loss": 0.0}

        settings = {"members": RATES, "steps": steps, "start_from": start_from}
        return jh.train(step, lambda rate: {"total": 0.0, "rate": rate}, None, **settings)

    parent = train(1)
    with pytest.raises(ValueError, match=r"member 1 .* and member 2 .* identical.*'rate'.*reset="):
        train(2, jh.Fork(parent, members=[0, 1, 1]))
    fork = train(2, jh.Fork(parent, reset="rate", members=[0, 1, 1]))
    assert fork.state["total"].tolist() == [2, 20, 110]


# With an optimizer


def optimizer_of(rate):
    schedule = optax.linear_schedule(1.0, 0.1, 10)
    return optax.chain(optax.adam(schedule), optax.inject_hyperparams(optax.scale)(rate))


def loss_fn(params, batch, key):
    return jnp.sum((params["a"] + params["b"] - jax.random.normal(key, (8,))) ** 2)


def build(rate, seed, frozen=()):
    params = {"a": jax.random.normal(jax.random.key(seed), (8,)), "b": jnp.zeros(8)}
    return jh.make_state(params, optimizer_of(rate), frozen=frozen)


def fit(members, steps, start_from=None, state=build, **settings):
    step = jh.make_step(loss_fn, optimizer_of(1.0))
    settings |= {"members": members, "steps": steps, "start_from": start_from}
    return jh.train(step, state, None, **settings)


def assert_close(state, other):
    for leaf, expected in zip(jax.tree.leaves(state), jax.tree.leaves(other), strict=True):
        np.testing.assert_allclose(leaf, expected, atol=1e-5)


@pytest.mark.slow
def test_each_member_trains_as_a_job_of_its_own_would(tmp_path):
    members = jh.grid(rate=[0.1, 0.2], seed=[3])
    fit(members, 3, workdir=tmp_path / "parent")
    own = [{"rate": 0.5, "seed": 3}, {"rate": 0.3, "seed": 4}]
    for steps in (4, 6):
        start = jh.Fork(tmp_path / "parent", members=[1, None])
        fork = fit(own, steps, start, workdir=tmp_path / "fork")
    start = jh.Fork(tmp_path / "parent", members=[1])
    assert_close(fork.members[0].state, fit(None, 6, start, build(0.5, 3), seed=3).state)

    fresh = build(0.3, 4)
    step = jax.jit(jh.make_step(loss_fn, optimizer_of(1.0)))
    for number in range(3, 6):
        fresh, _ = step(fresh, None, key=jax.random.fold_in(jax.random.key(4), number + 1))
    assert_close(fork.members[1].state, fresh)


@pytest.mark.slow
def test_a_fresh_member_cannot_share_the_age_of_late_moments():
    members = jh.grid(rate=[0.1], seed=[0, 1])
    parent = fit(members, 3, state=lambda rate, seed: build(rate, seed, frozen="b"))
    with pytest.raises(ValueError, match=r"'b' began at the count 3.*add '\^opt_state/0/0/'"):
        fit(members, 4, jh.Fork(parent, members=[0, None]))
    fork = fit(members, 4, jh.Fork(parent, reset="^opt_state/0/0/", members=[0, None]))
    adam, schedule = fork.state.opt_state[0]
    assert (adam.count.tolist(), schedule.count.tolist()) == ([1, 1], [4, 1])


@pytest.mark.slow
@pytest.mark.devices(8)
def test_keys_and_shardings_pass_between_lone_jobs_and_members(tmp_path):
    def train(steps, fork, **settings):
        def step(state, batch):
            return state | {"w": state["w"] + 1}, {"loss": 0.0}

        def state():
            return {"w": jnp.zeros(8), "key": jax.random.key(0)}

        return jh.train(step, state, None, steps=steps, start_from=fork, mesh=mesh, **settings)

    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,))
    ocp.PyTreeCheckpointer().save(tmp_path / "1", {"w": jnp.arange(8.0), "key": jax.random.key(5)})
    many = train(2, jh.Fork(tmp_path, members=[0] * 7 + [None]), members=[{}] * 8)
    assert many.state["w"][:, 3].tolist() == [4] * 7 + [1]
    assert jax.random.key_data(many.state["key"])[:, 1].tolist() == [5] * 7 + [0]
    lone = train(3, jh.Fork(many, members=[2]), sharding={"w": jax.P("data"), ".*": jax.P()})
    assert lone.state["w"].addressable_data(3).tolist() == [5]


@pytest.mark.slow
def test_the_best_step_is_that_of_the_members_own_line(tmp_path):
    def settings(name):
        saver = jh.CheckpointSaverHook(keep_best="eval/loss")
        return {"workdir": tmp_path / name, "hooks": [scoring(every_steps=1), saver]}

    members = jh.grid(rate=[1.0, 2.0])
    lone = add_alone(2, **settings("lone"))
    many = add(members, 4, jh.Fork(lone, members=[0, None]), **settings("many"))
    assert jh.best_checkpoint(tmp_path / "many", member=1) == 3
    with pytest.raises(ValueError, match="is 1, at step 1, but that is a step of the job from"):
        jh.best_checkpoint(tmp_path / "many", member=0)
    add_alone(5, jh.Fork(many, members=[1]), **settings("one"))
    with pytest.raises(ValueError, match="is 2, at step 3, but that is a step of the job from"):
        jh.best_checkpoint(tmp_path / "one")
