import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as arrays
from jax.sharding import NamedSharding, PartitionSpec as P
from safetensors.numpy import load_file, save_file

import jaxhooks as jh
from tests import probe
from tests.checkpointing.stored import save
from tests.steps.test_tied_weights import Tied, table_of

THEIRS = {"fc.weight": np.arange(24, dtype="f4").reshape(3, 8), "fc.bias": np.ones(3, "f4")}
OURS = {"fc": {"kernel": np.zeros((8, 3), "f4"), "bias": np.zeros(3, "f4")}}
FROM_TORCH = {
    "rename": lambda name: name.replace("/", ".").replace("kernel", "weight"),
    "transform": lambda name, array: array.T if name.endswith("kernel") else array,
}


def write_shards(folder):
    places = {name: f"model-{n}-of-2.safetensors" for n, name in enumerate(THEIRS, 1)}
    for name, file in places.items():
        save_file({name: THEIRS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture(params=["file", "folder", "shards", "index", "workdir"])
def source(request, tmp_path):
    if request.param == "workdir":
        save(tmp_path, 1, jax.device_put(THEIRS))
        return tmp_path
    if request.param in ("shards", "index"):
        write_shards(tmp_path)
        return tmp_path if request.param == "shards" else tmp_path / "model.safetensors.index.json"
    save_file(THEIRS, tmp_path / "model.safetensors")
    return tmp_path if request.param == "folder" else tmp_path / "model.safetensors"


def test_weights_are_renamed_transposed_and_put_in_place(source, mesh_of):
    split = NamedSharding(mesh_of(8), P("data"))
    like = {"fc": OURS["fc"] | {"kernel": jax.ShapeDtypeStruct((8, 3), "f4", sharding=split)}}
    found = jh.restore(source, like, **FROM_TORCH)["fc"]
    probe.assert_same_bits(found, {"kernel": THEIRS["fc.weight"].T, "bias": THEIRS["fc.bias"]})
    assert found["kernel"].sharding == split
    probe.assert_same_bits(jh.restore(source), THEIRS)
    assert jh.restore(source, transform=lambda _, x: x.T)["fc.weight"].shape == (8, 3)


def test_a_mismatch_names_every_tensor(source):
    like = {"fc": OURS["fc"] | {"bias": np.zeros(3, jnp.bfloat16)}, "head": np.zeros(2, "f4")}
    with pytest.raises(ValueError) as caught:
        jh.restore(source, like, rename=FROM_TORCH["rename"])
    lines = str(caught.value).replace("checkpoint,", "file,").splitlines()
    assert lines[1:4] == [
        "  fc/bias (as 'fc.bias'): float32[3] in the file, bfloat16[3] here",
        "  fc/kernel (as 'fc.weight'): float32[3,8] in the file, float32[8,3] here",
        "  head (as 'head'): absent in the file, float32[2] here",
    ]
    with pytest.raises(ValueError, match=r"fc/kernel \(as 'fc.weight'\): float32\[3,8\]"):
        jh.restore(source, OURS, **FROM_TORCH | {"transform": lambda _, x: x})


def test_new_leaves_can_keep_their_values_but_not_all_of_them(source, caplog):
    def build():
        return OURS | {"head": jnp.full(2, 7.0)}

    for like in (build(), build):
        found = jh.restore(source, like, missing="keep", **FROM_TORCH)
        assert found["head"].tolist() == [7, 7] and found["fc"]["bias"].tolist() == [1, 1, 1]
    assert "keep their values: 'head'" in caplog.text
    with pytest.raises(ValueError, match=r"like\['head'\].* shapes but no values"):
        jh.restore(source, jax.eval_shape(build), missing="keep", **FROM_TORCH)
    with pytest.raises(ValueError, match="fc/bias: absent"):
        jh.restore(source, build, missing="keep")


DTYPES = ["f2", "f4", jnp.bfloat16, "i1", "u1", "i4", "u4", "?", "c8"]
LEAVES = st.builds(
    lambda shape, dtype, flip: (np.arange(np.prod(shape)).reshape(shape).astype(dtype).T)[
        (slice(None, None, -1),) if flip and shape else ...
    ],
    arrays.array_shapes(min_dims=0, min_side=0),
    st.sampled_from(DTYPES),
    st.booleans(),
)
NAMES = st.text("ab.é ", min_size=1, max_size=3)
TREES = st.recursive(LEAVES, lambda inner: st.dictionaries(NAMES, inner, min_size=1), max_leaves=5)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(NAMES, TREES, min_size=1, max_size=3))
def test_any_tree_comes_back_whatever_its_dtypes_and_strides(tmp_path, tree):
    jh.save_safetensors(tree, path := tmp_path / "new" / "a.safetensors")
    for found in (jh.restore(path), jh.restore(path, tree)):
        assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, tree)
        probe.assert_same_bits(found, tree)


def test_keys_numbers_and_64_bits_come_back(tmp_path):
    tree = {"key": jax.random.key(3), "count": 4, "wide": np.array([2**40]), "label": "a"}
    jh.save_safetensors(tree, path := tmp_path / "a.safetensors")
    assert jh.restore(path)["wide"].tolist() == [2**40]
    found = jh.restore(path, {"key": jax.random.key(0), "count": 0, "label": "a"})
    assert (found["key"], found["count"], found["label"]) == (tree["key"], 4, "a")
    with pytest.raises(ValueError, match="wide holds the int64 value 1099511627776"):
        jh.restore(path, tree)
    assert path.stat().st_mode & 0o777 == tmp_path.stat().st_mode & 0o664


@pytest.mark.slow
def test_a_tied_weight_is_written_under_both_names_and_read_under_either(tmp_path):
    model, path = Tied(seed=1), tmp_path / "a.safetensors"
    jh.save_safetensors(model, path)
    assert {"dense/kernel/value", "embed/embedding/value"} <= load_file(path).keys()
    for left_out in ("dense/kernel/value", "embed/embedding/value"):
        jh.save_safetensors(model, path, lambda name, out=left_out: None if name == out else name)
        probe.assert_same_bits(table_of(jh.restore(path, Tied)), table_of(model))
    untied = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
    both = jh.restore(path, [untied, nnx.clone(untied)], rename=lambda _: "dense/kernel/value")
    probe.assert_same_bits(both, [table_of(model)] * 2)


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard, _: cut(shard, -1), r"model-2-of-2.* is damaged.*'fc.bias'"),
        (lambda shard, _: cut(shard, 0), r"model-2-of-2.* is damaged.*'fc.bias'"),
        (lambda shard, _: shard.unlink(), r"model-2-of-2.* is missing.*'fc.bias'"),
        (lambda shard, _: save_file({"x": np.ones(1)}, shard), "it lacks 'fc.bias'"),
        (lambda _, index: cut(index, 20), "The index .* is damaged: it is not JSON"),
        (lambda _, index: index.write_text("{}"), "it has no weight_map"),
        (lambda _, index: index.write_text('{"weight_map": {}}'), "it names no tensor"),
        (lambda shard, _: shard.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda _, index: index.write_text("[" * 200_000), "nested too deeply"),
        (lambda _, index: index.write_text('{"weight_map": {"w": "../w"}}'), "no file beside it"),
    ],
)
def test_damaged_shards_are_named_with_their_tensors(damage, words, tmp_path):
    write_shards(tmp_path)
    damage(tmp_path / "model-2-of-2.safetensors", tmp_path / "model.safetensors.index.json")
    with pytest.raises(jh.CheckpointError, match=words):
        jh.restore(tmp_path, OURS, **FROM_TORCH)


@pytest.mark.parametrize("other", ["model.safetensors", "model-00003-of-00003.safetensors"])
def test_two_saves_in_one_folder_are_both_named_and_each_can_be_chosen(other, tmp_path):
    new = {name: -array for name, array in THEIRS.items()}
    save_file(new, write_shards(tmp_path) / other)
    for like in (None, THEIRS):
        with pytest.raises(jh.CheckpointError, match=rf"'model.safetensors.index.json'.*'{other}'"):
            jh.restore(tmp_path, like)
    probe.assert_same_bits(jh.restore(tmp_path / other, THEIRS), new)
    probe.assert_same_bits(jh.restore(tmp_path / "model.safetensors.index.json"), THEIRS)


def test_other_models_may_lie_beside_the_shards(tmp_path):
    write_shards(tmp_path)
    for name in ("adapter_model", "consolidated", "model.fp16"):
        jh.save_safetensors({"fc.bias": np.zeros(3)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "._model.safetensors.index.json").write_bytes(b"\0")
    jh.save_safetensors({"fc.bias": THEIRS["fc.bias"]}, tmp_path / "model-2-of-2.safetensors")
    probe.assert_same_bits(jh.restore(tmp_path), THEIRS)


@pytest.mark.parametrize("left", ["*", "*.json", "*-of-*"])
def test_no_file_is_written_beside_the_shards_of_an_earlier_save(left, tmp_path):
    kept = set(write_shards(tmp_path).glob(left))
    for path in set(tmp_path.iterdir()) - kept:
        path.unlink()
    with pytest.raises(FileExistsError, match=f"{min(kept).name}.* of an earlier save"):
        jh.save_safetensors(THEIRS, tmp_path / "model.safetensors")
    assert set(tmp_path.iterdir()) == kept


@pytest.mark.parametrize("form", ["folder", "shard", "index"])
def test_some_of_the_shards_give_only_the_tensors_that_are_asked_for(form, tmp_path):
    index = write_shards(tmp_path) / "model.safetensors.index.json"
    shard = tmp_path / "model-2-of-2.safetensors"
    (tmp_path / "model-1-of-2.safetensors").unlink()
    index.unlink()
    if form == "index":
        index.write_text(json.dumps({"weight_map": {"fc.bias": shard.name}}))
    path = shard if form == "shard" else tmp_path
    for options in ({}, {"like": THEIRS, "missing": "keep"}):
        with pytest.raises(jh.CheckpointError, match=r"one shard of 2|1 of a model's 2 shards"):
            jh.restore(path, **options)
    with pytest.raises(ValueError, match=r"fc\.weight: absent"):
        jh.restore(path, THEIRS)
    assert jh.restore(path, {"fc.bias": np.zeros(3, "f4")})["fc.bias"].tolist() == [1, 1, 1]


def test_the_only_shard_of_a_model_needs_no_index(tmp_path):
    save_file(THEIRS, tmp_path / "model-00001-of-00001.safetensors")
    probe.assert_same_bits(jh.restore(tmp_path), THEIRS)


def test_tensors_that_the_index_omits_are_read_and_it_decides_between_two(tmp_path):
    write_shards(tmp_path)
    stale = {name: 0 * array for name, array in THEIRS.items()}
    for number, name in enumerate(THEIRS, 1):
        own = {name: THEIRS[name], f"extra{number}": THEIRS[name]}
        save_file(stale | own, tmp_path / f"model-{number}-of-2.safetensors")
    extras = {"extra1": THEIRS["fc.weight"], "extra2": THEIRS["fc.bias"]}
    probe.assert_same_bits(jh.restore(tmp_path), THEIRS | extras)


def untied_model():
    model = Tied(seed=1)
    model.dense.kernel = nnx.Param(model.embed.embedding[...].T)
    return model


@pytest.mark.parametrize("name", ["model.safetensors", "workdir"])
def test_different_tensors_for_a_tied_weight_are_refused(name, tmp_path):
    model, path = untied_model(), tmp_path / name
    if name == "workdir":
        save(path, 1, model)
    else:
        jh.save_safetensors(model, path)
    with pytest.raises(ValueError, match="ties 'dense/kernel/value' to 'embed/embedding/value'"):
        jh.restore(path, Tied)
    for options in (
        {"rename": lambda name: None if "kernel" in name else name},
        {"transform": lambda name, x: x.T if "kernel" in name else x},
    ):
        found = jh.restore(path, Tied, **options)
        np.testing.assert_array_equal(found.dense.kernel[...], model.embed.embedding[...])


@pytest.mark.slow
def test_a_fork_does_not_tie_two_different_weights_of_its_parent(tmp_path):
    def step(model, batch):
        model.adapter.lora_a[...] += 1
        return model, {"loss": 0.0}

    def train(model, steps, **options):
        return jh.train(step, model, None, steps=steps, **options)

    result = train(untied_model, 1, workdir=tmp_path)
    for parent in (result, tmp_path):
        with pytest.raises(ValueError, match=r"ties 'dense/kernel/value' to .* reset="):
            train(Tied, 2, start_from=jh.Fork(parent))
    child = train(Tied, 2, start_from=jh.Fork(tmp_path, reset="dense/kernel"))
    probe.assert_same_bits(table_of(child.state), table_of(Tied()))


def test_equal_tensors_for_a_tied_weight_pass_whatever_they_hold(tmp_path):
    model, path = Tied(seed=1), tmp_path / "model.safetensors"
    model.embed.embedding[0, 0] = np.nan
    jh.save_safetensors(model, path)
    found = jh.restore(path, Tied, transform=lambda name, x: x.T if "embedding" in name else x)
    np.testing.assert_array_equal(found.dense.kernel[...], model.embed.embedding[...])


def test_a_file_that_was_cut_short_names_the_tensors_that_are_lost(tmp_path):
    save_file(THEIRS, path := tmp_path / "a.safetensors")
    cut(path, -1)
    with pytest.raises(jh.CheckpointError, match=r"so the tensors 'fc.weight' cannot be read"):
        jh.restore(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_may_be_saved_by_an_editor(encoding, tmp_path):
    index = write_shards(tmp_path) / "model.safetensors.index.json"
    index.write_text(f"\n{index.read_text()}\n\n", encoding, newline="\r\n")
    probe.assert_same_bits(jh.restore(tmp_path), THEIRS)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: jh.restore(p.with_name("b.safetensors")), "b.safetensors does not exist"),
        (lambda p: jh.restore(p, step=3), "step, wait_secs and member mean nothing"),
        (lambda p: jh.restore(p, rename=str), "Give that too"),
        (lambda p: jh.restore(p, THEIRS, rename={}), "rename must be a function"),
        (lambda p: jh.restore(p, THEIRS, missing="skip"), "missing must be one of"),
        (lambda p: jh.restore(p, THEIRS, transform=lambda *_: None), "gives None for 'fc.bias'"),
        (lambda p: jh.restore(p, OURS), "The file also has 'fc.bias', 'fc.weight'"),
        (lambda p: jh.save_safetensors(THEIRS, p, lambda _: "w"), "would both be the tensor 'w'"),
        (lambda p: jh.save_safetensors({"z": np.ones(1, "c16")}, p), "'z' is complex128"),
        (lambda p: jh.save_safetensors({}, p), "no array to write"),
        (lambda p: jh.save_safetensors(np.ones(2), p), "Put it in a dict"),
        (lambda p: jh.save_safetensors(THEIRS, p.with_suffix(".pt")), "must end in .safetensors"),
    ],
)
def test_bad_arguments_are_refused_and_harm_no_file(call, words, tmp_path):
    save_file(THEIRS, path := tmp_path / "a.safetensors")
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=words):
        call(path)
    probe.assert_same_bits(load_file(path), THEIRS)


READ_LARGE = """
import sys, jax, jaxhooks as jh
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
like = {str(n): jax.ShapeDtypeStruct((2048, 2048), "f4") for n in range(32)}
restore, _ = jh.restore, jax.numpy.ones(1) + 1
before = peak()
restore(sys.argv[1], like, transform=(lambda _, x: x.T) if sys.argv[2] == "True" else None)
print((peak() - before) / (32 * 2048 * 2048 * 4))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("transposes", [False, True])
def test_there_is_never_a_second_copy(transposes, tmp_path):
    array, path = np.ones((2048, 2048), "f4"), tmp_path / "a.safetensors"
    save_file({str(n): array for n in range(32)}, path)
    shown = subprocess.check_output([sys.executable, "-c", READ_LARGE, path, str(transposes)])
    assert 0.9 < float(shown) < 1.3


@pytest.mark.slow
def test_pytorch_loads_what_is_written_and_computes_the_same(tmp_path):
    import torch
    from safetensors import torch as library

    theirs, x, path = torch.nn.Linear(4, 3), np.ones((2, 4), "f4"), tmp_path / "a.safetensors"
    library.save_model(theirs, path)
    rename = {"kernel/value": "weight", "bias/value": "bias"}.get
    ours = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    ours = jh.restore(path, ours, rename=rename, transform=lambda _, array: array.T)
    np.testing.assert_allclose(ours(x), theirs(torch.from_numpy(x)).detach(), atol=1e-6)

    jh.save_safetensors(jax.tree.map(lambda w: w.T.astype(jnp.bfloat16), ours), path, rename)
    again = torch.nn.Linear(4, 3, dtype=torch.bfloat16)
    library.load_model(again, path)
    assert torch.equal(again.weight, theirs.weight.to(torch.bfloat16))


def test_transform_gets_the_name_under_which_a_tied_weight_was_found(tmp_path):
    model, path = Tied(1), tmp_path / "model.safetensors"
    jh.save_safetensors(model, path, rename=lambda name: None if "kernel" in name else name)
    back = jh.restore(path, Tied, transform=lambda name, x: x.T if "kernel" in name else x)
    np.testing.assert_array_equal(back.dense.kernel[...], model.embed.embedding[...])


def test_a_fused_tensor_is_split_by_a_transform_that_works_in_place(tmp_path):
    def doubled_half(name, array):
        array *= 2
        return array[:2] if name == "q" else array[2:]

    jh.save_safetensors({"qk": np.arange(4, dtype="f4")}, tmp_path / "model.safetensors")
    like = {"q": np.zeros(2, "f4"), "k": np.zeros(2, "f4")}
    back = jh.restore(tmp_path, like, rename=lambda _: "qk", transform=doubled_half)
    assert (back["q"].tolist(), back["k"].tolist()) == ([0, 2], [4, 6])
