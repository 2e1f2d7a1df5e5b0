import threading
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import example, given, settings, strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import jaxhooks as jh
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.errors import CheckpointError
from jaxhooks.trees import Skeleton
from tests.checkpointing.stored import (
    abstract,
    bits,
    flip,
    folders,
    largest_file,
    resume,
    save,
    state_of,
)


def on_device(tree):
    skeleton, leaves = Skeleton.split(tree)
    return skeleton.fill(map(jnp.asarray, leaves))


def linen_state(seed):
    params = {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (4,))}}
    return TrainState.create(apply_fn=None, params=params, tx=_ADAM)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def nnx_state(seed):
    model = Model(nnx.Rngs(seed))
    return model, nnx.Optimizer(model, _ADAM, wrt=nnx.Param)


def nnx_layers(seed):
    return nnx.Sequential(Model(nnx.Rngs(seed)), nnx.relu)


def equinox_state(seed):
    return eqx.nn.MLP(4, 4, 4, depth=1, key=jax.random.key(seed))


_ADAM = optax.adam(0.1)


@pytest.mark.parametrize("build", [linen_state, nnx_state, nnx_layers, equinox_state])
def test_a_model_comes_back_as_its_own_class_from_a_state_or_a_builder(tmp_path, build):
    save(tmp_path, 1, on_device(build(1)))
    for like in (build(2), lambda: build(2)):
        restored = jh.restore(tmp_path, like)
        assert type(restored) is type(build(1))
        assert bits(restored) == bits(build(1))


@pytest.mark.parametrize("build", [linen_state, nnx_state])
def test_plain_orbax_reads_the_state_into_the_users_own_classes(tmp_path, build):
    import orbax.checkpoint as ocp

    state = on_device(build(1))
    save(tmp_path, 1, state)
    with ocp.StandardCheckpointer() as orbax:
        restored = orbax.restore(tmp_path / "checkpoints/1/state", on_device(build(2)))
    strong = [name.replace("True", "False") for _, name in bits(state)]
    assert [name for _, name in bits(restored)] == strong


names = st.sampled_from(["a", "b", "a.b", "a/b", "0", "", "..", "é ü", "$", "a%2Eb", ".zarray"])
trees = st.recursive(
    st.sampled_from([0, 0, 0, None, "text", True]),
    lambda inner: (
        st.dictionaries(names, inner, max_size=3)
        | st.dictionaries(st.integers(0, 11), inner, max_size=2)
        | st.lists(inner, max_size=2)
        | st.tuples(inner)
    ),
    max_leaves=6,
)


@settings(max_examples=30)
@given(trees)
@example({"a.b": 0, "a": {"b": 0}, "a%2Eb": 0})
@example({"": 0, "..": 0, "a": 0, "a/b": 0, "a/0": 0, "a/.zarray": 0, "b": {"": 0}})
@example([0] * 12)
@example(0)
@example({})
def test_any_plain_tree_comes_back_without_like(tmp_path_factory, tree):
    skeleton, leaves = Skeleton.split(tree)
    state = skeleton.fill(jnp.full(4, i + 1, jnp.float32) for i in range(len(leaves)))
    workdir = tmp_path_factory.mktemp("tree")
    save(workdir, 1, [state] if state is None else state)
    restored = jh.restore(workdir)
    assert bits(restored) == bits(state)
    assert state is None or jax.tree.structure(restored) == jax.tree.structure(state)


def test_a_resume_gives_exactly_the_types_and_shardings_that_are_asked_for(tmp_path, mesh_of):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 8)
    state = {"keys": keys, "none": keys[:0], "weak": jnp.full(8, 2.0), "i4": jnp.ones(8, jnp.int4)}
    save(tmp_path, 1, jax.device_put(state, NamedSharding(mesh_of(8), PartitionSpec("data"))))
    sharding = NamedSharding(mesh_of(2), PartitionSpec("data"))
    leaves = resume(tmp_path, jax.device_put(state, sharding)).leaves
    assert bits(leaves) == bits(jax.tree.leaves(state))
    assert all(leaf.sharding.is_equivalent_to(sharding, 1) for leaf in leaves)


def test_an_offloaded_leaf_stays_in_host_memory(tmp_path, mesh_of):
    sharding = NamedSharding(mesh_of(2), PartitionSpec("data"), memory_kind="pinned_host")
    state = {"moment": jax.device_put(np.arange(4, dtype=np.float32), sharding)}
    save(tmp_path, 1, state)
    (leaf,) = resume(tmp_path, state).leaves
    assert leaf.sharding == sharding
    assert jax.device_get(leaf).tolist() == [0, 1, 2, 3]


def test_wide_dtypes_come_back_although_x64_is_off(tmp_path):
    with jax.enable_x64(True):
        save(tmp_path, 1, {"w": jnp.array([0.1, 0.2], jnp.float64)})
    assert np.asarray(jh.restore(tmp_path)["w"]).tolist() == [0.1, 0.2]


def test_like_may_be_any_part_of_the_state(tmp_path):
    state = on_device(linen_state(1))
    save(tmp_path, 1, state)
    params = linen_state(2).params
    assert bits(jh.restore(tmp_path, {"params": params})) == bits({"params": state.params})
    assert bits(jh.restore(tmp_path, abstract(params))) == bits(state.params)
    assert bits(jh.restore(tmp_path, {"step": 7})) == bits({"step": 0})
    with pytest.raises(ValueError, match=r"head: absent in the checkpoint, float32\[4\] here"):
        jh.restore(tmp_path, {"params": params, "head": np.ones(4)})


def test_a_part_that_fits_two_places_is_refused(tmp_path):
    params = state_of(1)["params"]
    save(tmp_path, 1, {"params": params, "ema": params})
    with pytest.raises(ValueError, match="fits several parts of the checkpoint: ema, params"):
        jh.restore(tmp_path, params)


def test_a_copy_nearer_the_root_is_not_taken_for_the_weights(tmp_path):
    params, other = state_of(1)["params"], state_of(2)["params"]
    save(tmp_path, 1, {"state": {"params": params}, "ema": other})
    with pytest.raises(ValueError, match="several parts of the checkpoint: ema, state/params"):
        jh.restore(tmp_path, params)
    save(tmp_path, 2, {"params": params, "ema": {"params": other}})
    assert bits(jh.restore(tmp_path, other)) == bits(params)


def test_a_step_or_a_name_in_the_place_of_like_is_refused(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(TypeError, match="but is 1\\. For that step, write step=1"):
        jh.restore(tmp_path, 1)
    for like in ("params", {"params": None}):
        with pytest.raises(ValueError, match="holds no array, so nothing would be restored"):
            jh.restore(tmp_path, like)


def test_like_gives_the_shardings_and_without_them_arrays_are_free_to_move(tmp_path, mesh_of):
    save(tmp_path, 1)
    sharding = NamedSharding(mesh_of(2), PartitionSpec("data"))
    like = {"w": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=sharding)}
    assert jh.restore(tmp_path, like)["w"].sharding == sharding
    with jax.set_mesh(mesh_of(2)):
        built = jh.restore(
            tmp_path, lambda: {"w": jax.lax.with_sharding_constraint(jnp.ones(4), sharding.spec)}
        )
    assert built["w"].sharding == sharding
    assert not jh.restore(tmp_path)["params"]["w"].committed


def test_restore_takes_a_step_and_names_those_that_exist(tmp_path):
    assert jh.latest_checkpoint(tmp_path / "nowhere") is None
    with pytest.raises(FileNotFoundError, match=r"has no checkpoint after 0\.01 s"):
        jh.restore(tmp_path, wait_secs=0.01)
    for step in (0, 9, 10):
        save(tmp_path, step)
    assert jh.latest_checkpoint(tmp_path) == jh.restore(tmp_path)["count"] == 10
    assert jh.restore(tmp_path, step=0)["count"] == 0
    with pytest.raises(FileNotFoundError, match=r"of step 3\. It has the steps \[0, 9, 10\]"):
        jh.restore(tmp_path, step=3)
    with pytest.raises(ValueError, match="step must be a whole number of at least 0, but is -1"):
        jh.restore(tmp_path, step=-1)
    with pytest.raises(ValueError, match="wait_secs must be a positive number of seconds"):
        jh.restore(tmp_path, wait_secs=-1)


def test_restore_passes_over_damage_with_a_warning_and_moves_nothing(tmp_path):
    for step in (1, 2):
        save(tmp_path, step)
    flip(largest_file(tmp_path, 2))
    with pytest.warns(UserWarning, match=r"checkpoints/2 is damaged: .* Restoring step 1 instead"):
        assert jh.restore(tmp_path)["count"] == 1
    with pytest.raises(CheckpointError, match="checkpoints/2 is damaged"):
        jh.restore(tmp_path, step=2)
    assert jh.checkpoints(tmp_path) == [1]
    assert folders(tmp_path) == {"1", "2"}


def test_restore_waits_for_a_first_checkpoint(tmp_path, monkeypatch):
    sleep, waiter = time.sleep, threading.current_thread()

    def save_meanwhile(seconds):
        save(tmp_path, 3) if threading.current_thread() is waiter else sleep(seconds)

    monkeypatch.setattr(time, "sleep", save_meanwhile)
    assert jh.restore(tmp_path, wait_secs=500)["count"] == 3


@pytest.mark.parametrize("next_step", [2, 1], ids=["deleted", "replaced"])
def test_a_checkpoint_that_changes_in_mid_read_is_not_taken_for_damaged(
    tmp_path, monkeypatch, next_step
):
    save(tmp_path, 1)
    read = Manifest.read_complete

    def read_and_be_overtaken(folder):
        manifest = read(folder)
        monkeypatch.undo()
        save(tmp_path, next_step, state_of(99), keep=lambda checkpoints: [])
        return manifest

    monkeypatch.setattr(Manifest, "read_complete", read_and_be_overtaken)
    assert jh.restore(tmp_path)["count"] == 99


@pytest.mark.parametrize("name", ["run[1]", "a*?", "50%25 a|b#c", "a.orbax-checkpoint-tmp"])
def test_no_character_in_a_workdirs_name_is_special(tmp_path, name):
    save(tmp_path / name, 1)
    assert bits(resume(tmp_path / name).leaves) == bits(jax.tree.leaves(state_of(1)))


def test_a_state_that_is_read_in_several_groups_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxhooks.checkpointing.loading._FEW_ELEMENTS", 8)
    state = [jnp.full(4, i, jnp.float32) for i in range(5)]
    save(tmp_path, 1, state)
    assert bits(resume(tmp_path, state).leaves) == bits(state)


def differences(error):
    return [line.strip() for line in str(error.value).splitlines()[1:-1]]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"params": x}], ids=["bare", "named"])
def test_a_part_that_differs_is_refused_for_the_leaves_that_differ_alone(tmp_path, wrap):
    params = {"body": {name: jnp.ones(4) for name in "abc"}}
    save(tmp_path, 1, {"params": params, "opt_state": _ADAM.init(params)})
    new = "params/head: absent in the checkpoint, float32[2] here"
    with pytest.raises(ValueError, match="does not match") as error:
        jh.restore(tmp_path, wrap(params | {"head": np.ones(2)}))
    assert differences(error) == [new]
    with pytest.raises(ValueError, match="does not match") as error:
        jh.restore(tmp_path, wrap({"body": params["body"] | {"b": np.ones(5)}, "head": np.ones(2)}))
    assert differences(error) == [
        "params/body/b: float32[4] in the checkpoint, float32[5] here",
        new,
    ]


def test_a_list_of_many_differences_is_cut_short(tmp_path):
    save(tmp_path, 1, {"w": jnp.ones(4)})
    like = abstract({"w": jnp.ones(4), "new": [jnp.ones(4)] * 1000})
    for read in (jh.restore, resume):
        with pytest.raises(ValueError, match="does not match") as error:
            read(tmp_path, like)
        assert differences(error)[9:] == [
            "new/9: absent in the checkpoint, float32[4] here",
            "and 990 more",
        ]


def test_wide_leaves_are_not_narrowed_to_fit_like_and_the_error_has_the_cure(tmp_path):
    state = {"seen": np.array([2**32 + 5])}
    with jax.enable_x64(True):
        save(tmp_path, 1, on_device(state))
    with pytest.raises(ValueError, match=r"(?s)seen: int64\[1\] in the checkpoint.*jax_enable_x64"):
        jh.restore(tmp_path, state)
