"""`Fork` and `restore` read what Orbax and Flax have written for another program."""

import json
import pickle
import shutil
import warnings

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import checkpoints
from flax.training.train_state import TrainState
from orbax.checkpoint import v1

import jaxhooks as jh
from jaxhooks.trees import as_numbers

ROWS = np.random.default_rng(0).normal(size=(8, 8, 8)).astype("f4")
BATCHES = list(ROWS)
OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 8)))
MODEL = nn.Dense(8)


def loss_fn(params, batch):
    return jnp.mean((MODEL.apply({"params": params}, batch) - batch[::-1]) ** 2)


def linen_state():
    params = {"kernel": np.eye(8, dtype="f4"), "bias": np.zeros(8, "f4")}
    return TrainState.create(apply_fn=None, params=params, tx=OPTIMIZER)


@jax.jit
def linen_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
    return state.apply_gradients(grads=grads), {"loss": loss}


def adopt(source, step=None, *, state=None, batches=BATCHES, steps=6, fork=(), **settings):
    start = jh.Fork(source, step, **dict(fork))
    state = linen_state() if state is None else state
    return jh.train(linen_step, state, batches, steps=steps, start_from=start, **settings)


def taken(state, source, step=3, *, reset=(), **settings):
    """What a fork makes of `state`."""
    settings |= {"steps": step, "start_from": jh.Fork(source, step, reset)}
    return jh.train(lambda same, _: (same, {"loss": 0.0}), state, None, **settings).state


def assert_same(tree, other, **tolerance):
    for leaf, expected in zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True):
        assert jnp.asarray(leaf).dtype == jnp.asarray(expected).dtype
        leaf, expected = (np.asarray(as_numbers(x), "f8") for x in (leaf, expected))
        np.testing.assert_allclose(leaf, expected, **(tolerance or {"rtol": 0}))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def save(path, tree):
    ocp.PyTreeCheckpointer().save(path, tree)
    return path


@pytest.fixture(scope="module")
def plain():
    """The states of a script that knows nothing of jaxhooks, by the number of steps done."""
    states = [linen_state()]
    for batch in BATCHES[:6]:
        states.append(linen_step(states[-1], batch)[0])
    return states


@pytest.fixture(scope="module")
def saved(plain, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    state = plain[3]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(root / "standard", state)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    ocp.Checkpointer(handler).save(root / "zarr3", {"model": state, "note": "text"})
    v1.save(root / "v1", state)
    with ocp.CheckpointManager(root / "manager") as manager:
        for step in (2, 3):
            manager.save(step, args=ocp.args.StandardSave(plain[step]))
    options = ocp.CheckpointManagerOptions(step_prefix="run", step_format_fixed_length=4)
    with ocp.CheckpointManager(root / "items", options=options) as manager:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state),
            best=ocp.args.StandardSave(plain[1].params),
            key=ocp.args.JaxRandomKeySave(jax.random.key(7)),
            seen=ocp.args.ArraySave(np.arange(3, dtype="i4")),
            config=ocp.args.JsonSave({"rate": 0.1}),
        )
        manager.save(3, args=items)
    (root / "state.msgpack").write_bytes(flax.serialization.to_bytes(state))
    checkpoints.save_checkpoint(root / "flax", state, 3)
    with flax.config.temp_flip_flag("use_orbax_checkpointing", False), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for step, each in ((3, state), (2, plain[2])):
            checkpoints.save_checkpoint(root / f"old{step}", each, step)
    shutil.copytree(root / "old2", root / "old3", dirs_exist_ok=True)
    return root


SOURCES = {
    "standard": 3,
    "zarr3": 3,
    "v1": 3,
    "state.msgpack": 3,
    "manager": None,
    "manager/3": None,
    "manager/3/default": None,
    "items": None,
    "flax": None,
    "old3": None,
    "old3/checkpoint_3": None,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_job_goes_on_as_the_plain_script_would(source, saved, plain):
    before = contents(saved)
    assert_same(jh.restore(saved / source, linen_state()), plain[3])
    result = adopt(saved / source, SOURCES[source])
    assert result.step == 6
    assert_same(result.state, plain[6], atol=1e-6)
    assert contents(saved) == before


@pytest.mark.devices(8)
@pytest.mark.parametrize("source", ["manager", "old3"])
@pytest.mark.slow
def test_an_earlier_step_goes_on_over_any_mesh(source, saved, plain, mesh_of):
    sharding = {"kernel": jax.P("data"), ".*": jax.P()}
    result = adopt(saved / source, 2, mesh=mesh_of(8), sharding=sharding)
    assert result.state.params["kernel"].addressable_data(0).shape == (1, 8)
    assert_same(result.state, plain[6], atol=1e-5)


@pytest.mark.slow
def test_an_adopted_job_resumes_without_its_source(saved, plain, tmp_path):
    source = shutil.copytree(saved / "manager", tmp_path / "theirs")
    adopt(source, steps=4, workdir=tmp_path / "ours")
    shutil.rmtree(source)
    assert_same(adopt(source, workdir=tmp_path / "ours").state, plain[6], atol=1e-6)


@pytest.mark.parametrize(
    "batches",
    [
        lambda: jh.epochs(ROWS.reshape(64, 8), 8, shuffle=False),
        lambda: iter(BATCHES),
        lambda: lambda done: BATCHES[done:],
        lambda: jh.repeat([*BATCHES[4:6], *BATCHES[2:4]]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*data-reread")
def test_the_data_goes_on_after_a_batch_for_each_step(batches, saved, plain):
    assert_same(adopt(saved / "manager", batches=batches()).state, plain[6], atol=1e-6)


def test_batches_that_end_before_the_step_are_refused_or_restarted(saved, plain):
    with pytest.raises(ValueError, match=r'has done 3 steps.*jh.repeat.*data="restart"'):
        adopt(saved / "manager", batches=BATCHES[3:6])
    result = adopt(saved / "manager", batches=BATCHES[3:6], fork={"data": "restart"})
    assert_same(result.state, plain[6], atol=1e-6)


@pytest.mark.slow
def test_make_step_takes_over_a_linen_state(saved, plain):
    state = jh.make_state(linen_state().params, OPTIMIZER)
    step = jh.make_step(loss_fn, OPTIMIZER)
    result = jh.train(step, state, BATCHES, steps=6, start_from=jh.Fork(saved / "items"))
    assert_same(result.state.params, plain[6].params, atol=1e-6)


@pytest.mark.slow
def test_a_hyperparameter_keeps_what_the_script_has_made_of_it(tmp_path):
    optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
    state = TrainState.create(apply_fn=None, params=linen_state().params, tx=optimizer)
    later = linen_step(state, BATCHES[0])[0]
    later.opt_state.hyperparams["learning_rate"] = jnp.float32(0.5)
    result = adopt(save(tmp_path / "1", later), state=state, steps=2)
    assert_same(result.state, linen_step(later, BATCHES[1])[0], atol=1e-6)


# The step


@pytest.mark.parametrize("name", ["standard", "resnet_3", "steps/epoch_3"])
def test_a_source_that_names_no_step_needs_one(name, saved, tmp_path):
    shutil.copytree(saved / "standard", tmp_path / name)
    with pytest.raises(ValueError, match=rf"gives no step.* is 3\. .*{name}', step=N"):
        adopt(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize("name", ["2", "96"])
def test_a_name_that_the_counts_contradict_is_refused(name, saved, plain, tmp_path):
    shutil.copytree(saved / "manager/3", tmp_path / name)
    with pytest.raises(ValueError, match=rf"named for step {name}, .*/{name}', step=3\)"):
        adopt(tmp_path)
    assert_same(adopt(tmp_path / name, 3).state, plain[6], atol=1e-6)


def test_counts_may_lag_behind_the_step(tmp_path):
    state = {"opt_state": optax.adam(0.1).init(np.ones(2, "f4")), "seen": {"count": 640}}
    save(tmp_path / "5", state)
    assert_same(taken(state, tmp_path, 5), state)


def test_unfinished_steps_are_passed_over(saved, plain, tmp_path):
    source = shutil.copytree(saved / "manager", tmp_path / "steps")
    (source / "3").rename(source / "3.orbax-checkpoint-tmp-17")
    copied = shutil.copytree(saved / "manager/3", source / "4")  # as a bucket has one
    (copied / "commit_success.txt").unlink()
    notes = json.loads((copied / "_CHECKPOINT_METADATA").read_text())
    (copied / "_CHECKPOINT_METADATA").write_text(
        json.dumps(notes | {"commit_timestamp_nsecs": None})
    )
    assert_same(jh.restore(source, linen_state()), plain[2])
    with pytest.raises(FileNotFoundError, match=r"of step 4\. It has the steps \[2\]"):
        jh.restore(source, step=4)
    for name in ("3.orbax-checkpoint-tmp-17", "4", "4/default"):
        with pytest.raises(jh.CheckpointError, match="has not finished"):
            adopt(source / name)


def test_steps_of_two_prefixes_are_not_mixed(saved, tmp_path):
    for name in ("best_2", "checkpoint_3"):
        shutil.copy(saved / "state.msgpack", tmp_path / name)
    with pytest.raises(ValueError, match="begin with 'best_', 'checkpoint_'"):
        jh.restore(tmp_path)


# The leaves


def test_a_leaf_that_the_source_lacks_must_be_reset(saved, plain):
    params = linen_state().params
    state = {"params": {"kernel": params["kernel"], "offset": params["bias"]}}
    with pytest.raises(ValueError, match=r"has 'params/offset', which .* lacks.*'params/bias'"):
        taken(state, saved / "manager")
    state = taken(state, saved / "manager", reset="offset")
    assert_same(state, [plain[3].params["kernel"], params["bias"]])


def test_a_new_weights_moments_need_no_reset_but_another_model_does(saved, plain):
    params = linen_state().params | {"new": np.ones(2, "f4")}
    state = {"params": params, "opt_state": OPTIMIZER.init(params)}
    found = taken(state, saved / "manager", reset="^params/new")
    assert_same(found["opt_state"][1][0].nu["bias"], plain[3].opt_state[1][0].nu["bias"])
    with pytest.raises(ValueError, match="has 'teacher/new', which"):
        taken(state | {"teacher": {"new": params["new"]}}, saved / "manager", reset="^params/new")


@pytest.mark.slow
def test_weights_alone_need_the_optimizer_reset(plain, tmp_path):
    source = save(tmp_path / "3", {"params": plain[3].params, "step": 3})
    with pytest.raises(ValueError, match=r"'opt_state/1/0/mu/bias'.* lacks"):
        adopt(source)
    state = adopt(source, steps=4, fork={"reset": "^opt_state/1/0/"}).state
    assert (state.opt_state[1][0].count, state.opt_state[1][2].count) == (1, 4)


def test_another_shape_or_dtype_is_named(saved):
    params = {"kernel": np.ones((8, 4), "f4"), "bias": jnp.zeros(8, jnp.bfloat16)}
    state = linen_state().replace(params=params)
    for read in (lambda path: adopt(path, state=state), lambda path: jh.restore(path, state)):
        with pytest.raises(ValueError, match=r"params/bias: float32\[8\].*\n.*params/kernel"):
            read(saved / "manager")


def test_items_are_read_under_their_names(saved, plain):
    whole = jh.restore(saved / "items")
    assert whole.keys() == {"state", "best", "key", "seen"}
    assert_same(whole["state"]["opt_state"]["1"]["0"]["mu"], plain[3].opt_state[1][0].mu)
    like = {"best": linen_state().params, "key": jax.random.key(0), "seen": np.zeros(3, "i4")}
    expected = [plain[1].params, jax.random.key(7), np.arange(3)]
    assert_same(jh.restore(saved / "items", like), expected)
    assert_same(taken(like, saved / "items"), expected)


def test_a_state_that_fits_two_parts_is_refused(saved, plain, tmp_path):
    source = save(tmp_path / "3", {"online": plain[3], "target": plain[3]})
    with pytest.raises(ValueError, match=r"several parts.*'online', 'target'"):
        adopt(source)
    with pytest.raises(ValueError, match=r"several parts.*: 'best', 'state/params'\. "):
        taken(plain[0].params, saved / "items")
    assert_same(taken(plain[0].params, saved / "items/run_0003/best"), plain[1].params)
    assert_same(taken(plain[0].params, saved / "manager"), plain[3].params)


@pytest.mark.slow
def test_other_names_are_mapped_by_restore(saved, plain):
    def step(state, batch):
        new, metrics = linen_step(state["mine"], batch)
        return {"mine": new}, metrics

    source = saved / "items"
    like = {"mine": linen_state()}
    state = jh.restore(source, like, rename=lambda name: name.replace("mine", "state"))
    result = jh.train(step, state, BATCHES, steps=6, start_from=jh.Fork(source, reset="."))
    assert_same(result.state, plain[6], atol=1e-6)


@pytest.mark.parametrize("library", ["orbax", "flax"])
@pytest.mark.slow
def test_every_kind_of_leaf_is_read(library, tmp_path, mesh):
    def tree(n):
        return {
            "half": jnp.full(8, n, jnp.bfloat16),
            "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"), 8)],
            "numbers": (n, n / 2, np.float32(n), np.full(2, n, np.int64)),
            "a.b": {3: jax.random.PRNGKey(n)},
            "nothing": None,
        }

    source = tmp_path / "theirs"
    if library == "orbax":
        assert jh.restore(save(source, tree(3)))["keys"]["0"] == jax.random.key(3)
    else:  # which cannot store a typed key
        source.write_bytes(flax.serialization.to_bytes(jax.tree.map(as_numbers, tree(3))))
    assert_same(jh.restore(source, tree(0)), tree(3))
    settings = {"mesh": mesh, "sharding": {"half|keys/1": jax.P("data"), ".*": jax.P()}}
    assert_same(taken(tree(0), source, **settings), tree(3))


def test_a_number_that_32_bits_cannot_hold_is_refused(tmp_path):
    source = save(tmp_path / "3", {"tokens": 2**40})
    assert jh.restore(source, {"tokens": 0}) == {"tokens": 2**40}
    with pytest.raises(ValueError, match="tokens holds the int64 value"):
        taken({"tokens": 0}, source)


@pytest.mark.slow
def test_nnx_states_and_pure_dicts_go_on_alike(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)}

    @jax.jit
    def step(state, batch):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(batch) ** 2))(state["model"])
        state["optimizer"].update(state["model"], grads)
        return state, {"loss": loss}

    second = step(step(build(), BATCHES[0])[0], BATCHES[1])[0]
    for name, convert in {"states": lambda x: x, "pure": nnx.to_pure_dict}.items():
        with ocp.CheckpointManager(tmp_path / name) as manager:
            items = {k: ocp.args.StandardSave(convert(nnx.state(x))) for k, x in second.items()}
            manager.save(2, args=ocp.args.Composite(**items))
        assert_same(jh.restore(tmp_path / name, build()["model"]), second["model"])
        result = jh.train(step, build(), BATCHES, steps=3, start_from=jh.Fork(tmp_path / name))
        assert_same(result.state, step(second, BATCHES[2])[0], atol=1e-6)
    pure = nnx.to_pure_dict(nnx.state(build()["model"]))
    assert_same(jh.restore(tmp_path / "states", pure), second["model"])


# What is not read


def test_a_pickle_is_refused_unopened(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / "checkpoint_3").write_bytes(pickle.dumps(Trap()))
    for read in (jh.restore, adopt):
        with pytest.raises(jh.CheckpointError, match="never unpickles"):
            read(tmp_path / "checkpoint_3")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("zarr3", "model.params.kernel/c/0/0"),
        ("standard", "manifest.ocdbt"),
        ("standard", "_METADATA"),
        ("standard", "d/*"),
    ],
)
def test_a_lost_file_does_not_become_zeros(source, lost, saved, tmp_path):
    copy = shutil.copytree(saved / source, tmp_path / "3")
    for path in copy.glob(lost):
        path.unlink()
    with pytest.raises(jh.CheckpointError, match=r"is damaged|has no _METADATA"):
        adopt(copy)


def test_a_truncated_file_is_refused(saved, tmp_path):
    (tmp_path / "checkpoint_3").write_bytes((saved / "state.msgpack").read_bytes()[:-9])
    with pytest.raises(jh.CheckpointError, match="is damaged"):
        adopt(tmp_path)


def test_options_for_a_workdir_are_refused(saved):
    for options in ({"wait_secs": 5}, {"member": 0}):
        with pytest.raises(ValueError, match="mean nothing there"):
            jh.restore(saved / "manager", **options)
    with pytest.raises(ValueError, match="is a single checkpoint"):
        jh.restore(saved / "manager/3", step=2)
