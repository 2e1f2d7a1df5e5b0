import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhooks as jh
from tests import probe
from tests.checkpointing.stored import flip, largest_file

ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype("f4")
ADAM = optax.adam(0.1)


def loss_fn(params, x, key):
    hidden = jnp.tanh(x @ params["body"]) + 0.01 * jax.random.normal(key, (4,))
    return jnp.mean((hidden @ params["head"] - 1) ** 2), {"rows": len(x)}


def weights(outputs=1):
    return {"body": jnp.eye(4) + 0.1, "head": jnp.full((4, outputs), 0.1)}


def train(optimizer=ADAM, params=None, options=None, **settings):
    def build():
        return jh.make_state(params or weights(), optimizer, **options or {})

    state = build if settings.pop("is_built", False) else build()
    hooks = [jh.CounterHook("rows"), *settings.pop("hooks", ())]
    step, data = jh.make_step(loss_fn, optimizer), jh.epochs(ROWS, 8)
    return jh.train(step, state, data, seed=1, hooks=hooks, **settings)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("parent")
    train(steps=12, workdir=workdir, hooks=[jh.CheckpointSaverHook(every_steps=4)])
    return workdir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_with_nothing_changed_equals_its_parent_and_only_reads_it(parent, tmp_path, caplog):
    before = contents(parent)
    assert jh.checkpoints(parent) == [0, 4, 8, 12]
    for step in (0, 8, None):
        fork = train(steps=12, start_from=jh.Fork(parent, step), workdir=tmp_path / str(step))
        probe.assert_same_bits(fork.state, jh.restore(parent, fork.state))
        assert fork.history["total/rows"].values.tolist() == [96]
    assert contents(parent) == before
    notices = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(notices) == 1 and "starts from step 12, and stops there" in notices[0]


@pytest.mark.parametrize("is_built", [False, True])
def test_a_result_goes_on_twice_with_no_workdir_and_stays_usable(is_built):
    whole, first = train(steps=12), train(steps=7)
    for start in (first, pickle.loads(pickle.dumps(first))):
        again = train(steps=12, start_from=start, is_built=is_built)
        probe.assert_same_bits(again.state, whole.state)
        assert again.history["total/rows"] == whole.history["total/rows"]
    probe.assert_same_bits(first.state, train(steps=7).state)


def test_a_result_goes_on_on_another_mesh_and_in_a_loop(mesh_of):
    first = probe.train(steps=3)
    second = probe.train(steps=5, start_from=first, mesh=mesh_of(8))
    with jh.Loop(probe.step, probe.state(), start_from=second) as loop:
        loop.advance(probe.batch(loop.step + 1))
    assert probe.train(steps=8, start_from=loop.result).state["hash"] == probe.hash_after(8)


def test_a_fork_needs_no_parent_from_its_first_step_on(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")

    class Orphaning(jh.Hook):
        schedule = jh.Schedule(every_steps=1000, first_step=5)

        def before_step(self, ctx, call):
            assert jh.checkpoints(ctx.workdir) == [4]
            shutil.rmtree(copy)
            raise RuntimeError("killed")

    settings = {"steps": 12, "workdir": tmp_path / "fork", "start_from": jh.Fork(copy, 4)}
    with pytest.raises(RuntimeError, match="killed"):
        train(hooks=[Orphaning()], **settings)
    resumed = train(**settings).state
    probe.assert_same_bits(resumed, jh.restore(parent, resumed))


@pytest.mark.parametrize("action", ["stop", "rollback"])
def test_a_nan_right_after_a_fork_goes_back_without_the_parent(action, tmp_path):
    def step(state, batch):
        state, metrics = probe.step(state, batch)
        return state, {"loss": jnp.where(metrics["loss"] == 6, jnp.nan, 0.0)}

    probe.train(steps=3, workdir=tmp_path / "a")
    hooks = [jh.NanTensorHook(action=action), jh.Hook()]
    hooks[1].begin = lambda ctx: shutil.rmtree(tmp_path / "a")
    workdir = tmp_path / "b" if action == "rollback" else None
    start = jh.Fork(tmp_path / "a")
    result = probe.train(step_fn=step, steps=7, start_from=start, hooks=hooks, workdir=workdir)
    batches = [1, 2, 3, 4, 5] if action == "stop" else [1, 2, 3, 7, 8, 9, 10]
    assert result.state["hash"] == probe.hash_of(batches)


def state_at_the_fork(parent, reset=(), **settings):
    return train(steps=8, start_from=jh.Fork(parent, 8, reset), **settings).state


@pytest.mark.parametrize("is_built", [False, True])
def test_another_optimizer_starts_afresh_on_the_parents_weights(parent, is_built, caplog):
    optimizer = optax.sgd(0.1, momentum=0.9)
    state = state_at_the_fork(parent, optimizer=optimizer, is_built=is_built)
    probe.assert_same_bits(state.params, jh.restore(parent, step=8)["params"])
    probe.assert_same_bits(state.opt_state, optimizer.init(weights()))
    (line,) = [record.message for record in caplog.records if "Going on" in record.message]
    assert "initial values: 'opt_state/0/trace/body', 'opt_state/0/trace/head'" in line
    assert "left behind: 'opt_state/0/count', 'opt_state/0/mu/body'" in line


def test_a_new_head_must_be_named_in_reset(parent):
    with pytest.raises(ValueError, match=r"params/head: float32\[4,1\] in the parent(?s:.*)reset="):
        state_at_the_fork(parent, params=weights(outputs=3))
    state, saved = state_at_the_fork(parent, "head", params=weights(3)), jh.restore(parent, step=8)
    probe.assert_same_bits(state.params, weights(3) | {"body": saved["params"]["body"]})
    assert not state.opt_state[0].mu["head"].any() and state.opt_state[0].mu["body"].all()


def test_a_layer_can_be_unfrozen():
    first = train(options={"frozen": "body"}, steps=4)
    second = train(start_from=first, steps=6)
    probe.assert_same_bits(first.state.params["body"], weights()["body"])
    assert not np.array_equal(second.state.params["body"], weights()["body"])
    assert second.state.opt_state[0].count == 6


def test_a_resumed_fork_tells_of_no_change(parent, tmp_path, caplog):
    for steps in (10, 12):
        start = jh.Fork(parent, 8, reset="head")
        train(params=weights(3), steps=steps, start_from=start, workdir=tmp_path, config={"a": 1})
    assert "Resuming from step 10" in caplog.text and "differs" not in caplog.text


def test_a_leaf_that_the_step_promotes_is_taken_over():
    def step(total, batch):
        return total + batch["id"].mean(), {"loss": 0.0}

    first = probe.train(step_fn=step, state=0, steps=2)
    assert probe.train(step_fn=step, state=0, steps=3, start_from=first).state == 6


def test_a_released_workdir_can_be_forked():
    workdir = Path(__file__).parents[1] / "fixtures" / "workdir-1"
    saved, step = jh.restore(workdir), jh.latest_checkpoint(workdir)
    with jh.Loop(lambda state, _: (state, {}), saved, start_from=jh.Fork(workdir)) as loop:
        assert loop.step == step


class Unsavable(jh.Hook):
    kept = None

    def end(self, ctx):
        self.has_ended = True

    def after_run(self, ctx, run):
        self.kept = object()

    def get_state(self):
        return self.kept


def test_a_hook_that_cannot_be_saved_fails_only_a_fork():
    result = probe.train(steps=2, hooks=[hook := Unsavable()])
    assert hook.has_ended
    with pytest.raises(ValueError, match=r"cannot go on from this result.*Unsavable.get_state"):
        probe.train(steps=4, start_from=result)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda parent: str(parent), r"write jh.Fork\(workdir\)"),
        (lambda parent: jh.Fork(parent, 5), r"no checkpoint of step 5.*\[0, 4, 8, 12\]"),
        (lambda parent: jh.Fork(parent / "typo"), r"typo has no checkpoint. Check the path\."),
        (lambda parent: jh.Fork(parent, -1), "step must be a whole number"),
        (lambda parent: jh.Fork(parent, reset="tail"), "reset='tail' matches no leaf"),
        (lambda parent: jh.Fork(parent, reset="("), "not a regular expression"),
        (lambda _: probe.train(steps=1), "no leaf in common"),
        (lambda _: jh.Fork(probe.train(steps=1), 0), "has only step 1"),
        (lambda _: jh.Result(train(steps=1).state, 1, {}, "steps"), "no job has returned it"),
    ],
)
def test_a_bad_start_is_refused_and_leaves_no_checkpoint(start, words, parent, tmp_path):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=words):
        train(steps=20, start_from=start(parent), workdir=tmp_path)
    assert jh.checkpoints(tmp_path) == []


def test_a_damaged_step_is_not_forked(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    flip(largest_file(copy, 8))
    with pytest.raises(jh.CheckpointError, match="damaged"):
        train(steps=9, start_from=jh.Fork(copy, 8))


def test_a_fork_of_the_jobs_own_workdir_can_only_resume(tmp_path, caplog):
    probe.train(steps=4, workdir=tmp_path)
    for fork in (jh.Fork(tmp_path, 0), jh.Fork(tmp_path, reset="hash")):
        with pytest.raises(ValueError, match=r"own workdir.*Give it a new workdir"):
            probe.train(steps=6, workdir=tmp_path, start_from=fork)
    result = probe.train(steps=6, workdir=tmp_path, start_from=jh.Fork(tmp_path, 4))
    assert result.state["hash"] == probe.hash_after(6) and "own workdir" in caplog.text
