"""A large state is saved without filling the pool of pinned memory."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P
from orbax.checkpoint._src.serialization import replica_slices

import jaxhooks as jh
from jaxhooks.checkpointing import arrays, saving
from tests import probe

pytestmark = pytest.mark.gpu

LEAF_BYTES = 4096


def step(state, batch):
    key, _ = jax.random.split(state["key"])
    leaves = [leaf + 1 for leaf in state["leaves"]]
    return {"leaves": leaves, "key": key}, {"loss": leaves[0].sum()}


def state():
    leaves = [jnp.arange(LEAF_BYTES // 4, dtype=jnp.float32) * i for i in range(10)]
    return {"leaves": leaves, "key": jax.random.key(0)}


@pytest.fixture
def transfers(monkeypatch):
    """For each of Orbax's transfers: its bytes, and whether it writes from pinned memory."""
    seen, transfer = [], replica_slices.transfer_arrays_to_host

    def note(leaves, *arguments, **options):
        lies_there = any(leaf.sharding.memory_kind == "pinned_host" for leaf in leaves)
        is_pinned = options["enable_pinned_host_transfer"] or lies_there
        seen.append((sum(leaf.nbytes for leaf in leaves), is_pinned))
        return transfer(leaves, *arguments, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", note)
    monkeypatch.setattr(arrays, "_MOST_PINNED_BYTES", 6 * LEAF_BYTES)
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 3 * LEAF_BYTES)
    return seen


@pytest.mark.parametrize(
    ("shape", "chunk"), [((1024, 1024), (512, 512)), ((16381, 64), (16381, 64))]
)
def test_a_large_leaf_is_stored_in_chunks_unless_they_would_be_tiny(
    shape, chunk, monkeypatch, tmp_path
):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 2**20)
    w = np.random.default_rng(0).standard_normal(shape, np.float32)
    probe.train(state=probe.state() | {"w": w}, steps=1, workdir=tmp_path)
    with ocp.PyTreeCheckpointer() as orbax:
        stored = orbax.metadata(tmp_path / "checkpoints/0/state").item_metadata.tree["w"]
    assert stored.storage.chunk_shape == chunk
    assert stored.sharding.axis_names == ["data"]
    np.testing.assert_array_equal(jh.restore(tmp_path, step=0)["w"], w)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_large_state_leaves_the_devices_in_pieces(memory, transfers, mesh, monkeypatch, tmp_path):
    copied, copy = [], saving._own_copy
    monkeypatch.setattr(
        saving, "_own_copy", lambda leaf: copied.append(leaf.sharding) or copy(leaf)
    )
    rules = [("leaves", NamedSharding(mesh, P("data"), memory_kind=memory))]
    job = {"mesh": mesh, "sharding": rules, "hooks": [jh.CheckpointSaverHook(every_steps=2)]}
    for steps in (3, 6):
        result = jh.train(step, state, None, steps=steps, workdir=tmp_path, **job)

    assert max(size for size, _ in transfers) < 4 * LEAF_BYTES
    assert not any(is_pinned for _, is_pinned in transfers)
    assert "pinned_host" not in {sharding.memory_kind for sharding in copied}
    wanted = jh.train(step, state, None, steps=6, mesh=mesh).state
    probe.assert_same_bits(result.state, wanted)
    with ocp.PyTreeCheckpointer() as orbax:  # which needs its notes on shardings and keys
        probe.assert_same_bits(orbax.restore(tmp_path / "checkpoints/6/state"), wanted)


def test_a_small_state_leaves_them_at_once(transfers, tmp_path):
    small = [np.ones(LEAF_BYTES // 4, np.float32)] * 5
    negate = lambda leaves, _: ([-leaf for leaf in leaves], {"loss": 0.0})  # noqa: E731
    jh.train(negate, small, None, steps=1, workdir=tmp_path)
    assert {size for size, _ in transfers} == {5 * LEAF_BYTES}
