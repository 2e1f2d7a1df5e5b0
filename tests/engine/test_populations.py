"""Many members as one job: each as if it were alone, through failures, stops and resumes."""

import itertools
import pickle
import re
import shutil
import signal
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxhooks as jh
from tests import members
from tests.members import alone, assert_close, assert_same, configs, curves, train

pytestmark = pytest.mark.gpu


def no_origins():
    return jh.NanTensorHook(time_limit=0)


def stopper(stops):
    """`stops` says at which step each member stops."""

    def stop(ctx):
        for member in (m for m, step in stops.items() if step == ctx.step):
            ctx.request_stop("enough", member=member)

    return jh.CallbackHook(stop, every_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "devices"), [(3, 1), (5, 4), (8, 8), (1, 2)])
def test_each_member_agrees_with_its_config_trained_alone(count, devices, mesh_of):
    result = train(configs(count), steps=20, mesh=mesh_of(devices))
    assert result.state["w"].shape == (count, 5)
    assert result.metrics["loss"].shape == (count,)
    assert [member.config for member in result.members] == configs(count)
    for member in result.members[::4]:
        own = alone(member.config, steps=20)
        assert_close(member.state, own.state)
        assert member.state["name"] == "tiny"
        assert jax.typeof(member.state["count"]).weak_type
        assert member.metrics == pytest.approx(own.metrics, rel=1e-5)
        assert (member.failed_at, member.stopped_at, member.origin) == (None, None, None)


@pytest.mark.slow
@pytest.mark.devices(8)
def test_members_spread_over_the_devices_and_never_communicate():
    class Spy(jh.Hook):
        def on_compile(self, ctx, program):
            self.program = program

    mesh = jax.make_mesh((2, 4), ("data", "model"))  # whose axes are Explicit
    result = train(configs(11), steps=3, mesh=mesh, hooks=[spy := Spy()])
    text = spy.program.compiled.as_text()
    assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", text)
    assert "f32[2,5]" in text  # two seats on each device
    assert spy.program.metrics["loss"].shape == (11,)
    assert_close(result.members[10].state, alone(configs(11)[10], steps=3).state)


@pytest.mark.slow
def test_without_seeds_of_their_own_members_get_the_jobs_keys_and_one_state():
    own = [{"rate": rate, "last": members.NEVER} for rate in (0.1, 0.2)]
    result = train(own, state=members.init(7), steps=5, seed=7)
    assert_close(result.members[1].state, alone(own[1] | {"seed": 7}, steps=5).state)


def test_settings_promote_as_python_numbers_and_large_seeds_keep_their_keys():
    def step(w, batch, member, key):
        drawn = jax.random.bits(key) * member["on"]
        return w * member["rate"] + member["shift"], {"loss": w, "drawn": drawn}

    own = jh.grid(seed=[2**32 - 1], rate=np.float32([0.5]), shift=[1], on=[False, True])
    result = train(own, None, step_fn=step, state=lambda: jnp.bfloat16(4), steps=1)
    assert result.state.dtype == jnp.bfloat16
    assert result.state.tolist() == [3, 3]
    drawn = jax.random.bits(jax.random.fold_in(jax.random.key(2**32 - 1), 1))
    assert result.metrics["drawn"].tolist() == [0, drawn]


@pytest.mark.slow
@pytest.mark.parametrize("is_seekable", [True, False])
def test_a_member_that_diverges_is_retired_and_traced_and_the_others_do_not_notice(
    is_seekable, mesh, tmp_path, caplog
):
    data = members.batches_from if is_seekable else members.batches_from(0)
    result = train(configs(5, m0=7, m3=30), data, steps=40, mesh=mesh, workdir=tmp_path)
    healthy = train(configs(5), steps=40, mesh=mesh)
    assert [member.failed_at for member in result.members] == [7, None, None, 30, None]
    for index in (1, 2, 4):
        assert_same(result.members[index].state, healthy.members[index].state)
    for failed in (result.members[0], result.members[3]):
        assert failed.state is None
        assert np.isnan(failed.metrics["loss"])
        assert (failed.origin.step, failed.origin.operation) == (failed.failed_at, "sqrt")
        assert (failed.origin.file, failed.origin.inputs[0].shape) == (members.__file__, ())
    assert "Retired member 3 (seed=13, rate=0.125, last=29): At step 30 the metric" in caplog.text
    assert "3 of 5 members go on" in caplog.text
    assert "not reproducible" not in caplog.text
    assert jh.checkpoints(tmp_path) == [0, 40]
    assert np.isfinite(jh.restore(tmp_path)["w"]).all()

    kept = jh.debug.load_failed_step(tmp_path)
    assert (kept.step, kept.state["w"].shape) == (7, (5,))
    assert np.isnan(members.step(kept.state, kept.batch, **kept.keywords)[1]["loss"])


@pytest.mark.slow
def test_only_the_first_three_get_an_origin_and_keep_it_through_a_resume(tmp_path):
    own = configs(6, m0=9, m1=3, m2=3, m3=4, m4=15)
    first = train(own, steps=12, workdir=tmp_path)
    second = train(own, steps=20, workdir=tmp_path)
    assert [bool(member.origin) for member in second.members] == [0, 1, 1, 1, 0, 0]
    assert [member.failed_at for member in second.members] == [9, 3, 3, 4, 15, None]
    assert str(second.members[3].origin) == str(first.members[3].origin)


@pytest.mark.slow
def test_the_job_raises_only_when_no_member_is_left(tmp_path):
    with pytest.raises(jh.NanLossDuringTrainingError, match=r"member 1 \(seed=11") as caught:
        train(configs(2, m0=3, m1=25), steps=99, workdir=tmp_path)
    assert (caught.value.step, caught.value.origin.step) == (25, 3)
    assert jh.checkpoints(tmp_path) == [0]


def test_a_state_that_is_spoiled_beside_a_finite_loss_is_never_saved(tmp_path, mesh):
    def step(state, batch, member):
        return state + jnp.log(member["last"] - batch["number"] + 0.5), {"loss": 1.0}

    hooks = [jh.CheckpointSaverHook(every_steps=10)]
    settings = {"step_fn": step, "state": jnp.zeros(2), "workdir": tmp_path, "hooks": hooks}
    result = train([{"last": 99}, {"last": 12}], steps=30, mesh=mesh, **settings)
    assert [member.failed_at for member in result.members] == [None, 20]
    assert (result.members[1].origin.step, result.members[1].origin.operation) == (13, "log")
    assert jh.checkpoints(tmp_path) == [0, 10, 20, 30]
    assert np.isfinite(jh.restore(tmp_path, step=20)).all()


def test_a_retired_member_no_longer_computes_with_its_nans():
    seen = []

    def step(state, batch, member):
        state = state + jnp.sqrt(member["last"] - batch["number"] + 0.0)
        jax.debug.callback(lambda n, x: seen.append((int(n), float(x))), batch["number"], state)
        return state, {"loss": state}

    own = [{"last": 2}, {"last": 99}]
    train(own, step_fn=step, state=0.0, steps=30, steps_per_run=2, hooks=[no_origins()])
    assert {number for number, x in seen if np.isnan(x)} <= {3, 4, 5, 6}
    assert len(seen) == 60


@pytest.mark.slow
@settings(max_examples=6)
@given(
    fails=st.dictionaries(st.sampled_from(["m0", "m1", "m2"]), st.integers(1, 12)),
    stops=st.dictionaries(st.integers(0, 3), st.integers(1, 12), max_size=3),
    cuts=st.sets(st.integers(1, 11), max_size=2),
    devices=st.sampled_from([1, 2]),
)
def test_resumes_on_any_mesh_change_nothing(fails, stops, cuts, devices, tmp_path_factory, mesh_of):
    def job(workdir, steps, devices):
        hooks = [no_origins(), stopper(stops), jh.SummarySaverHook(every_steps=1)]
        given = {"workdir": workdir, "hooks": hooks, "default_hooks": False}
        hooks.append(jh.CheckpointSaverHook(at_end=True))
        return train(configs(5, **fails), steps=steps, mesh=mesh_of(devices), **given)

    whole, workdir = job(tmp_path_factory.mktemp("whole"), 12, 1), tmp_path_factory.mktemp("cut")
    for steps in [*sorted(cuts), 12]:
        result = job(workdir, steps, devices if steps < 12 else 1)
    assert_close(result.state, whole.state, rtol=0 if devices == 1 else 1e-5)
    for member, other in zip(result.members, whole.members, strict=True):
        fails_at, stops_at = fails.get(f"m{member.index}", 99), stops.get(member.index, 99)
        assert member.failed_at == (fails_at if fails_at <= min(stops_at, 12) else None)
        assert member.stopped_at == (stops_at if stops_at < fails_at else None)
        assert member.history["loss"].steps.tolist() == [*range(1, min(fails_at, stops_at, 12) + 1)]
        assert member.metrics == pytest.approx(other.metrics, nan_ok=True)
    if devices == 1:
        assert curves(result.history) == curves(whole.history)


def test_a_signal_saves_and_the_resume_goes_on_bit_for_bit(tmp_path):
    own = configs(3, m1=4)
    interrupt = jh.CallbackHook(lambda ctx: signal.raise_signal(signal.SIGINT), every_steps=9)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(own, steps=16, workdir=tmp_path, hooks=[interrupt, no_origins()])
    assert (caught.value.result.step, caught.value.result.members[1].failed_at) == (9, 4)
    assert_same(train(own, steps=16, workdir=tmp_path).state, train(own, steps=16).state)


def test_a_stopped_member_keeps_its_state_and_the_job_stops_with_the_last(tmp_path, mesh, caplog):
    def job():
        hooks = [stopper({0: 4, 2: 9}), no_origins()]
        return train(configs(3, m1=6), steps=99, mesh=mesh, workdir=tmp_path, hooks=hooks)

    for result in (job(), job()):
        assert (result.step, result.stop_reason) == (9, "enough")
        assert [member.stopped_at for member in result.members] == [4, None, 9]
        assert result.metrics["number"].tolist() == [4, 0, 9]
        assert result.members[0].history["loss"].steps.tolist() == [4]
        assert_close(result.members[0].state, alone(configs(3)[0], steps=4).state)
    assert "members=[...]), as all have stopped" in caplog.text


@pytest.mark.slow
def test_a_resume_with_other_members_lists_the_difference_and_harms_nothing(tmp_path):
    own = jh.grid(seed=[1, 2], rate=[0.1], last=[99])
    train(own, steps=2, workdir=tmp_path / "many")
    before = jh.history(tmp_path / "many")
    others = {
        r"member 1 was \(seed=2, rate=0.1, last=99\) and is \(seed=2, rate=0.3": [
            own[0],
            own[1] | {"rate": 0.3},
        ],
        r"2 members, and this start has 1 member:\n  member 1 \(seed=2.*\) is gone": own[:1],
        r"member 2 \(seed=1.*\) is new": own + own[:1],
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            train(other, steps=4, workdir=tmp_path / "many")
    with pytest.raises(ValueError, match="2 members, and this start has no members"):
        alone(own[0], steps=4, workdir=tmp_path / "many")
    after = jh.history(tmp_path / "many")
    assert (curves(after), after.members) == (curves(before), own)

    alone(own[0], steps=1, workdir=tmp_path / "one")
    with pytest.raises(ValueError, match="no members, and this start has 2 members"):
        train(own, steps=4, workdir=tmp_path / "one")


def stored_job(workdir, steps):
    hooks = [
        jh.NanTensorHook(),
        jh.SummarySaverHook(every_steps=2),
        jh.EvalHook(members.score, members.HELD_OUT, every_steps=3),
        jh.EarlyStoppingHook(patience=9),
        jh.CheckpointSaverHook(at_end=True, keep=1),
        stopper({2: 4}),
    ]
    given = {"workdir": workdir, "hooks": hooks, "default_hooks": False}
    return train(configs(3, m0=2), steps=steps, **given), hooks[3]


def test_a_stored_population_opens_and_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/population-1", tmp_path / "old")
    assert jh.history(tmp_path / "old", member=2)["loss"].steps.tolist() == [2, 4]
    (old, old_stopper), (new, stopper) = (stored_job(tmp_path / n, 12) for n in ("old", "new"))
    assert_close(old.state, new.state)
    assert list(map(repr, old.members)) == list(map(repr, new.members))
    assert old.members[2].metrics == pytest.approx(new.members[2].metrics)
    assert (old.members[0].origin.operation, old_stopper.best_step) == ("sqrt", stopper.best_step)


def test_a_resume_of_the_same_job_has_nothing_to_tell(tmp_path, caplog):
    for steps in (3, 6):
        train(configs(3), steps=steps, workdir=tmp_path)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_population_forks_with_its_fates_and_with_other_settings(tmp_path):
    own = configs(3, m0=2)
    parent = train(own, steps=5, workdir=tmp_path, hooks=[no_origins()])
    whole = train(own, steps=9, hooks=[no_origins()])
    for start in (parent, jh.Fork(tmp_path)):
        child = train(own, steps=9, start_from=start)
        assert child.members[0].failed_at == 2
        assert_same(child.state, whole.state)
    slower = train([each | {"rate": 0.0} for each in own], steps=9, start_from=parent)
    assert np.allclose(slower.state["w"], parent.state["w"], atol=0.1)
    with pytest.raises(ValueError, match=r"has 3 members, and this job has none.*members=\[i\]"):
        alone(own[1], steps=9, start_from=parent)
    with pytest.raises(ValueError, match="has 3 members, and this job has 2"):
        train([each | {"rate": 0.0} for each in own[1:]], steps=9, start_from=jh.Fork(tmp_path))
    with pytest.raises(ValueError, match=r"members \[0\], which have all failed"):
        train(own[:1], steps=9, start_from=parent)


def test_a_hook_can_copy_one_members_state_to_another(mesh):
    def exploit(ctx):
        if ctx.step == 6:
            ctx.replace_state(ctx.state | {"w": ctx.state["w"].at[2].set(ctx.state["w"][1])})

    own = [each | {"seed": 1, "rate": 0.1} for each in configs(3)]
    state = lambda: members.init(1) | {"w": jnp.zeros(5)}  # noqa: E731
    hooks = [stopper({0: 3}), jh.CallbackHook(exploit, every_steps=3)]
    own[2]["last"] += 1
    result = train(own, state=state, steps=9, mesh=mesh, hooks=hooks)
    assert result.state["count"].tolist() == [3, 9, 9]
    assert_same(result.members[1].state, result.members[2].state)


def test_a_result_can_be_pickled():
    result = train(configs(2, m0=2), steps=3, hooks=[no_origins()])
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy.members) == repr(result.members)
    assert_same(copy.best("loss").state, result.members[1].state)


def test_a_loop_takes_members_too(mesh):
    own = configs(3, m2=2)
    with jh.Loop(members.step, members.init, members=own, steps=40, mesh=mesh) as loop:
        while not loop.should_stop:
            metrics = loop.advance(members.batch(loop.step + 1))
            assert metrics["loss"].shape == (3,)
    assert loop.result.members[2].origin.step == 2
    assert_close(loop.result.members[1].state, alone(own[1], steps=40).state)


def test_a_halt_of_the_whole_job_takes_back_the_failures_after_it():
    class Halter(jh.Hook):
        def after_run(self, ctx, run):
            if 5 in run.steps:
                ctx.request_halt(5, "it was asked to")

        def on_halt(self, ctx):
            ctx.request_stop()

    hooks = [Halter(), no_origins()]
    result = train(configs(3, m0=3, m1=7), steps=20, steps_per_run=10, hooks=hooks)
    assert (result.step, [member.failed_at for member in result.members]) == (5, [3, None, None])
    assert "failed_at" not in result.members[1].history
    assert_close(result.members[1].state, alone(configs(3)[1], steps=5).state)


def test_an_error_in_the_data_saves_the_members_that_are_left(tmp_path):
    def data(done):
        yield from itertools.islice(members.batches_from(done), 6 - done)
        raise OSError("no more")

    with pytest.raises(OSError, match="no more"):
        train(configs(2, m0=6), data, workdir=tmp_path)
    assert jh.latest_checkpoint(tmp_path) == 6
    assert train(configs(2, m0=6), steps=8, workdir=tmp_path).members[0].failed_at == 6


@pytest.mark.slow
def test_hundreds_of_members_need_no_more_threads_or_files_than_two(tmp_path):
    def count(size):
        threads = []
        look = jh.CallbackHook(lambda ctx: threads.extend(threading.enumerate()), at_end=True)
        train(configs(size), steps=2, workdir=(workdir := tmp_path / str(size)), hooks=[look])
        own = [t for t in threads if re.match("jaxhooks-(?!save|prov|prefetch|compile)", t.name)]
        return len(own), len([*(workdir / "logs").rglob("*")])

    assert count(300) == count(2)
    assert len(jh.history(tmp_path / "300", member=299)["loss"]) == 1


def test_other_settings_of_the_same_number_compile_no_step(compilations):
    train(configs(3), steps=2)
    compilations.clear()
    train([each | {"rate": 0.01} for each in configs(3)], steps=2)
    assert compilations == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": []}, "members is empty"),
        ({"members": 4}, "must be a list of dicts.*jh.grid"),
        ({"members": {"seed": [1, 2]}}, "must be a list of dicts.*jh.grid"),
        ({"members": [1, 2]}, r"members\[0\] must be a dict"),
        ({"members": [{"seed": 1}, {"sed": 2}]}, r"members\[1\] has the keys \['sed'\]"),
        ({"members": [{"act": None}]}, r"members\[0\]\['act'\] is None, which is not a number"),
        ({"members": [{"act": "relu"}, {"act": 1}]}, "a number in all members, or a label in all"),
        ({"members": [{"rate": None}]}, "not a number"),
        ({"members": [{"rate": np.ones(2)}]}, "not a number"),
        ({"members": [{"rate": 1j}]}, "not a number"),
        ({"members": [{"seed": 1.5}]}, r"members\[0\]\['seed'\] must be a whole number"),
        ({"members": [{"seed": 2**40}]}, "'seed' goes from.*32 bits"),
        ({"members": itertools.repeat({"seed": 1})}, "more than 65,536 members"),
        ({"members": [{"sead": 1}]}, r"takes \(seed\).*\['sead'\].*missing.*'seed'"),
        ({"seed": 0}, "each member has a seed of its own"),
        ({"sharding": "fsdp"}, "Leave sharding= out"),
        ({"constants": {"member": 1}}, "named 'member'"),
        ({"hooks": [jh.NanTensorHook(action="skip")]}, "skips updates"),
        ({"hooks": [jh.NanTensorHook(action="rollback")]}, "leave action out"),
        ({"state": lambda last: jnp.zeros(last)}, "setting 'last' is used .* as a shape"),
        ({"state": lambda seed, rate: np.random.default_rng(seed).random()}, "setting 'seed' is"),
        ({"step_fn": lambda s, b, member: (s, {"n": jnp.arange(member["last"])})}, "'last' is"),
        (
            {"step_fn": lambda s, b, member: (s, {"n": 1 if member["rate"] else 0})},
            "'rate' is used",
        ),
        ({"step_fn": lambda s, b: s}, r"must return \(state, metrics\)"),
        ({"step_fn": lambda s, b: (s | {"w": s["w"][:2]}, {})}, r"state\['w'\]: was"),
        ({"step_fn": lambda s: s}, r"takes \(s\), but is called with"),
    ],
)
def test_bad_input_is_refused_before_step_1(settings, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**{"members": configs(2, m0=4, m1=4), "steps": 1, "workdir": tmp_path} | settings)
    assert jh.checkpoints(tmp_path) == []


def test_a_step_that_cannot_be_vmapped_is_not_blamed_on_a_setting():
    def step(state, batch):
        return state | {"w": jax.pure_callback(np.sin, state["w"], state["w"])}, {"loss": 0.0}

    with pytest.raises(NotImplementedError, match=r"(?s)vmap_method.*population .* jax.vmap"):
        train(configs(2), step_fn=step, steps=1)


def test_a_setting_that_changes_nothing_gets_a_notice(caplog):
    train([each | {"idle": i, "same": 1} for i, each in enumerate(configs(2))], steps=1)
    assert "The members differ in 'idle', but neither" in caplog.text


def test_grid_gives_the_product_with_the_last_keyword_fastest():
    assert jh.grid(a=range(2), b=np.array([0.5, 2])) == [
        {"a": a, "b": b} for a in (0, 1) for b in (0.5, 2.0)
    ]
    for values, message in [
        ({}, "needs a setting"),
        ({"a": 3}, "put it in a list"),
        ({"a": "ab"}, "must be a list of values"),
        ({"a": []}, "a is empty"),
        ({"a": itertools.count()}, "more than 65,536"),
        (dict.fromkeys("abcdefghij", range(100)), "more than 65,536"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jh.grid(**values)


def test_a_save_that_finds_a_failed_member_calls_before_save_once(tmp_path):
    def step(state, batch, member):
        count, w = state[0] + 1, state[1] + 1
        return (count, jnp.where(count == member["nan_at"], jnp.nan, w)), {"loss": 1.0}

    class Halve(jh.Hook):
        def before_save(self, ctx):
            ctx.replace_state((ctx.state[0], ctx.state[1] / 2))

    hooks = [Halve(), jh.CheckpointSaverHook(every_steps=4)]
    job = {"workdir": tmp_path, "members": jh.grid(nan_at=[3, -1]), "default_hooks": False}
    result = jh.train(step, (0, 0.0), None, steps=8, hooks=hooks, **job)
    assert (result.members[0].failed_at, result.members[1].state[1]) == (4, 3)
