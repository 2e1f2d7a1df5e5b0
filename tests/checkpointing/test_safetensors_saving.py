"""Casts, transforms and shards, and what becomes of the files that a folder already holds."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import jaxhooks as jh
from tests import probe
from tests.checkpointing import two_hosts
from tests.checkpointing.test_safetensors import FROM_TORCH, LEAVES, NAMES, OURS, THEIRS
from tests.cluster.processes import run_cluster
from tests.storage import cases
from tests.storage.servers import run_with_bucket

INDEX = "model.safetensors.index.json"
BYTES_FOR = {1: None, 2: 32, 4: 16}  # the max_shard_bytes that cuts `model` into so many files
OLD_AND_NEW = list(itertools.product(BYTES_FOR, repeat=2))


def model(value):
    return {name: np.full(4, value, "f4") for name in "abcd"}


def names_for(count):
    shards = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    return [*shards, INDEX] if count > 1 else ["model.safetensors"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def header_of(path):
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    return length, json.loads(content[8 : 8 + length])


@settings(max_examples=40)
@given(
    st.dictionaries(NAMES, LEAVES, min_size=1, max_size=6),
    st.sampled_from([None, "float16", jnp.bfloat16, np.float32]),
    st.integers(1, 200),
)
def test_any_tree_is_cast_transposed_and_cut_into_aligned_shards(
    tmp_path_factory, tree, dtype, most
):
    folder = tmp_path_factory.mktemp("shards")
    jh.save_safetensors(tree, folder, dtype=dtype, transform=lambda _, x: x.T, max_shard_bytes=most)
    wanted = {
        name: x.T.astype(dtype) if dtype and jnp.issubdtype(x.dtype, jnp.floating) else x.T
        for name, x in tree.items()
    }
    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    assert sorted(os.listdir(folder)) == names_for(len(shards))
    probe.assert_same_bits(jh.restore(folder), wanted)
    for path, tensors in shards.items():
        assert len(tensors) == 1 or sum(x.nbytes for x in tensors.values()) <= most
        length, header = header_of(path)
        assert header["__metadata__"]["format"] == "pt"
        for name, x in tensors.items():
            assert (8 + length + header[name]["data_offsets"][0]) % x.itemsize == 0
    if len(shards) > 1:
        index = json.loads((folder / INDEX).read_text())
        assert index["weight_map"] == {name: path.name for path in shards for name in shards[path]}
        assert index["metadata"]["total_size"] == sum(x.nbytes for x in wanted.values())


def test_the_rename_and_transform_that_read_a_file_write_it_again(tmp_path):
    save_file(THEIRS, tmp_path / "theirs.safetensors")
    ours = jh.restore(tmp_path / "theirs.safetensors", OURS, **FROM_TORCH)
    jh.save_safetensors(ours, tmp_path / "ours.safetensors", **FROM_TORCH)
    probe.assert_same_bits(load_file(tmp_path / "ours.safetensors"), THEIRS)


def test_a_transform_runs_once_a_leaf_and_may_work_in_place(tmp_path):
    def doubled(name, array):
        seen.append(name)
        array *= 2
        return array

    tree, seen = {"host": np.ones(2, "f4"), "device": jnp.ones(2)}, []
    jh.save_safetensors(tree, tmp_path, str.upper, transform=doubled, max_shard_bytes=8)
    assert sorted(seen) == ["device", "host"]
    assert [x.tolist() for x in jh.restore(tmp_path).values()] == [[2, 2]] * 2
    assert [x.tolist() for x in tree.values()] == [[1, 1]] * 2


def test_odd_arrays_are_written_as_the_library_would(tmp_path):
    tree = {
        "swapped": np.arange(3, dtype=">i4"),
        "deep": np.ones((1,) * 64, "f4"),
        "é\n": np.ones(1, jnp.float8_e4m3fn),
        "e5m2": np.ones(3, jnp.float8_e5m2),
        "empty": np.ones((0, 2**40), "f2"),
    }
    jh.save_safetensors(tree, tmp_path / "ours.safetensors")
    save_file(tree, tmp_path / "theirs.safetensors")
    ours, theirs = (dict(deserialize(content)) for content in contents(tmp_path).values())
    assert ours == theirs


def test_a_cast_keeps_what_is_not_finite_and_refuses_to_make_more(tmp_path):
    jh.save_safetensors({"mask": np.float32([-np.inf, np.nan, 1])}, tmp_path, dtype="float16")
    before = contents(tmp_path)
    np.testing.assert_array_equal(jh.restore(tmp_path)["mask"], [-np.inf, np.nan, 1])
    large = np.ones((1000, 300), "f4")
    large[-1, -1] = 1e5
    for array, dtype in [(large.T, "float16"), (np.float32([np.inf]), "float8_e4m3fn")]:
        with pytest.raises(ValueError, match=rf"'w' holds (100000|inf), .* range of {dtype}"):
            jh.save_safetensors(model(1) | {"w": array}, tmp_path, dtype=dtype, max_shard_bytes=8)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), OLD_AND_NEW)
def test_a_save_replaces_an_earlier_one_and_touches_nothing_else(old, new, tmp_path):
    others = {"config.json": b"{}", "model.fp16.safetensors": b"?", "pytorch_model.bin": b"?"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    jh.save_safetensors(model(1), tmp_path, max_shard_bytes=BYTES_FOR[old])
    jh.save_safetensors(model(2), tmp_path, max_shard_bytes=BYTES_FOR[new])
    assert sorted(os.listdir(tmp_path)) == sorted([*others, *names_for(new)])
    assert others.items() <= contents(tmp_path).items()
    probe.assert_same_bits(jh.restore(tmp_path / names_for(new)[-1]), model(2))


@pytest.mark.parametrize(("old", "new"), OLD_AND_NEW)
def test_a_save_that_fails_at_any_move_leaves_the_old_the_new_or_nothing_that_loads(
    old, new, tmp_path, monkeypatch
):
    def failing(action):
        def act(path, *rest, **options):
            if str(path).endswith((".safetensors", INDEX)) or rest:
                left.pop()  # raises once it is empty
            return action(path, *rest, **options)

        return act

    for moves in itertools.count():
        jh.save_safetensors(model(1), tmp_path, max_shard_bytes=BYTES_FOR[old])
        left = [None] * moves
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing(os.replace))
            patch.setattr(os, "unlink", failing(os.unlink))
            try:
                jh.save_safetensors(model(2), tmp_path, max_shard_bytes=BYTES_FOR[new])
                break
            except IndexError:
                pass
        if {"model.safetensors", INDEX} & set(os.listdir(tmp_path)):
            probe.assert_same_bits(jh.restore(tmp_path), model(1))
        else:
            assert (old, new) != (1, 1)
            with pytest.raises((ValueError, FileNotFoundError, jh.CheckpointError)):
                jh.restore(tmp_path)
    assert moves >= len(names_for(new))
    probe.assert_same_bits(jh.restore(tmp_path), model(2))


@pytest.mark.parametrize("theirs", [*names_for(1), *names_for(2)[1:]])
@pytest.mark.parametrize("count", [1, 2])
def test_another_programs_file_is_neither_removed_nor_left_to_be_loaded(theirs, count, tmp_path):
    jh.save_safetensors(model(1), tmp_path, max_shard_bytes=32)
    if theirs == INDEX:
        (tmp_path / theirs).write_text(json.dumps({"metadata": {}, "weight_map": {}}, indent=2))
    else:
        save_file(model(3), tmp_path / theirs, {"format": "pt"})
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"holds '{theirs}' of an earlier save"):
        jh.save_safetensors(model(2), tmp_path, max_shard_bytes=BYTES_FOR[count])
    assert contents(tmp_path) == before


def test_a_named_file_of_another_program_is_replaced_but_not_by_shards(tmp_path):
    save_file(model(1), path := tmp_path / "adapter.safetensors")
    with pytest.raises(FileExistsError, match=r"'adapter\.safetensors' of an earlier save"):
        jh.save_safetensors(model(2), path, max_shard_bytes=32)
    probe.assert_same_bits(jh.restore(tmp_path), model(1))
    jh.save_safetensors(model(2), path, max_shard_bytes=64)
    probe.assert_same_bits(load_file(path), model(2))
    jh.save_safetensors(model(3), path, max_shard_bytes=32)
    probe.assert_same_bits(jh.restore(tmp_path / "adapter.safetensors.index.json"), model(3))


def test_saves_side_by_side_never_mix_their_shards(tmp_path):
    def save(value):
        jh.save_safetensors(model(value), tmp_path, max_shard_bytes=BYTES_FOR[[1, 2, 4][value % 3]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save, range(30)))
    found = jh.restore(tmp_path)
    probe.assert_same_bits(found, model(found["a"][0]))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("", {"dtype": "int8"}, "dtype is 'int8', but must be a float"),
        ("", {"dtype": "bf16"}, "dtype is 'bf16', .* such as 'bfloat16'"),
        ("", {"max_shard_bytes": "5GB"}, "is .5GB.. Give a number"),
        ("", {"rename": lambda name: None}, "rename gives None for each"),
        ("", {"transform": lambda name, x: x.T if "kernel" in name else x}, "leaves: 'a', 'b'"),
        ("", {"max_shard_bytes": 5e9}, "Write 5000000000"),
        ("", {"transform": {}}, "transform must be a function"),
        ("", {"transform": lambda name, x: None if name == "d" else x}, "gives None for 'd'"),
        ("model-1-of-2.safetensors", {"max_shard_bytes": 8}, "Give their folder"),
        ("model.bin", {}, r"must end in \.safetensors"),
    ],
)
def test_bad_options_are_refused_and_harm_no_file(name, options, words, tmp_path):
    jh.save_safetensors(model(1), tmp_path)
    before = contents(tmp_path)
    with pytest.raises((TypeError, ValueError), match=words):
        jh.save_safetensors(model(2), tmp_path / name, **options)
    assert contents(tmp_path) == before


WRITE_LARGE = """
import sys, jax, jaxhooks as jh
jax.config.update("jax_num_cpu_devices", 2)
def memory(kind):
    return 1024 * int(open("/proc/self/status").read().split(kind)[1].split()[0])
split = jax.NamedSharding(jh.make_mesh(), jax.P("data"))
tree = {str(n): jax.numpy.ones((4096, 2560), device=split) for n in range(12)}
save, _ = jh.save_safetensors, jax.block_until_ready(tree)
before = memory("VmRSS:")
save(tree, sys.argv[1], dtype="bfloat16", transform=lambda _, x: x.T)
print((memory("VmHWM:") - before) / tree["0"].nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_host_holds_one_tensor_and_its_copy_at_a_time(tmp_path):
    assert float(subprocess.check_output([sys.executable, "-c", WRITE_LARGE, tmp_path])) < 3


@pytest.mark.slow
def test_transformers_loads_each_save_and_computes_the_same(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 6, "intermediate_size": 7, "vocab_size": 11, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=1)
    config.save_pretrained(tmp_path)
    ids = torch.tensor([[1, 5, 9]])
    for seed, most in enumerate([None, 200, 500, None]):
        torch.manual_seed(seed)
        theirs = AutoModelForCausalLM.from_config(config)
        ours = {name: jnp.asarray(x.numpy().T) for name, x in theirs.state_dict().items()}
        jh.save_safetensors(
            ours, tmp_path, dtype="bfloat16", transform=lambda _, x: x.T, max_shard_bytes=most
        )
        assert (tmp_path / INDEX).exists() == bool(most)
        loaded, found = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(found.values())
        for name, x in theirs.state_dict().items():
            assert torch.equal(loaded.state_dict()[name], x.to(torch.bfloat16))
        assert torch.allclose(loaded(ids).logits.float(), theirs(ids).logits, atol=0.01)


@pytest.mark.slow
def test_two_processes_write_shards_and_both_hear_of_a_refusal(tmp_path):
    for outcome in run_cluster(two_hosts.main, tmp_path):
        assert outcome.status == 0
        assert "'a' holds 1e+06" in outcome.notes["error"]
    assert sorted(os.listdir(tmp_path / "model")) == names_for(2)
    assert [x.tolist() for x in jh.restore(tmp_path / "model").values()] == [[1] * 4] * 4


def in_a_bucket():
    folder = cases.address("model")
    found = []
    for value, count in enumerate([4, 2, 1]):
        jh.save_safetensors(model(value), folder, max_shard_bytes=BYTES_FOR[count])
        values = {float(x[0]) for x in jh.restore(folder).values()}
        found.append([sorted(path.name for path in folder.iterdir()), [*values]])
    return {"found": found}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["flat", "zonal", "s3"])
def test_shards_replace_each_other_in_a_bucket(kind, tmp_path):
    if kind == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    found = run_with_bucket(in_a_bucket, tmp_path, kind)["found"]
    assert found == [[names_for(count), [value]] for value, count in enumerate([4, 2, 1])]
