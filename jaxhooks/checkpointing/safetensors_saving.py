"""Writes a pytree's arrays as safetensors, for other libraries."""

import contextlib
import gc
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jaxhooks import checks
from jaxhooks.checkpointing.filling import Options, Rename, Transform, renamed
from jaxhooks.checkpointing.safetensors_commits import commit, earlier_files
from jaxhooks.checkpointing.safetensors_drafts import CODES, Drafts
from jaxhooks.checkpointing.safetensors_shards import SUFFIX, is_shard
from jaxhooks.cluster.peers import compile_alike, joined
from jaxhooks.escaping import some_of
from jaxhooks.refs import values_of
from jaxhooks.trees import PyTree, as_numbers, is_traced, leaf_names, slash_name, spec_of
from jaxhooks.workdir.paths import PathLike, resolve_file
from jaxhooks.workdir.scratch import scratch_folder

_FILE_IN_A_FOLDER = "model" + SUFFIX  # where `transformers` looks
_OTHER_FILES = (".bin", ".ckpt", ".json", ".npz", ".pt", ".pth", ".safetensor", ".st")
_VALUES_AT_ONCE = 1 << 18  # in the check of a cast


def save_safetensors(
    tree: PyTree,
    path: PathLike,
    rename: Rename | None = None,
    *,
    dtype: DTypeLike | None = None,
    transform: Transform | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes the arrays of `tree` as safetensors, with one tensor at a time on the host.

    A leaf's name is its path joined with slashes. Tied weights are written under each of their
    names. With several processes all must call it, and the first writes.

    Args:
        path: A `.safetensors` file, or a folder, in which the file is `model.safetensors`.
        rename: A function from a leaf's name to its tensor's, or to None to leave the leaf out.
        dtype: What every float is cast to, after `transform`. A value beyond its range is an error.
        transform: `transform(name, array)` is applied to a NumPy copy of each array, as for a
            transpose. `name` is the leaf's, as in `restore`. It is an error if it touches none.
        max_shard_bytes: If the tensors take more, they are written as shards of at most that, such
            as `model-00001-of-00003.safetensors`, with an index. A larger tensor has its own shard.

    An earlier save of the same name is replaced, once the new files are complete on a local disk.
    If another program wrote any of its files, the call is refused, unless that is the file that
    `path` names and one file takes its place. A lone file is replaced at one stroke. A kill while
    shards are moved or uploaded leaves a folder that does not load. In a bucket, two saves to one
    folder must not overlap.

    Examples:
        >>> jh.save_safetensors({"head": {"w": jnp.ones(2)}}, "model.safetensors")
        >>> jh.restore("model.safetensors", {"head": {"w": jnp.zeros(2)}})["head"]["w"].tolist()
        [1.0, 1.0]
        >>> weights = {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}
        >>> jh.save_safetensors(weights, "shards", dtype="bfloat16", max_shard_bytes=12)
        >>> jh.restore("shards")["w"].dtype.name
        'bfloat16'
    """
    given = resolve_file(path, "path")
    target = _target_file(given)
    is_named = target == given
    options = Options(rename, transform)
    float_dtype = None if dtype is None else _float_dtype(dtype)
    most_bytes = _most_bytes(max_shard_bytes, target)
    leaves = _by_name(values_of(tree), rename)
    is_idle = transform is not None
    compile_alike()
    with joined() as peers, contextlib.ExitStack() as stack:
        with peers.raising_together(Exception):
            if peers.is_chief:
                earlier_files(target, may_replace_target=is_named)
                beside = None if "://" in str(target) else target.parent
                folder = stack.enter_context(scratch_folder("safetensors", beside))
                drafts = Drafts(folder, list(leaves), most_bytes)
                stack.callback(drafts.close)
        for name, (own_name, leaf) in leaves.items():
            array = _on_host(leaf)
            with peers.raising_together(Exception):
                if peers.is_chief:
                    if transform is not None:
                        array, has_acted = _transformed(options, own_name, array)
                        is_idle = is_idle and not has_acted
                    drafts.add(name, _cast(own_name, array, float_dtype))
            del array
            gc.collect(0)  # JAX 0.12 frees a host copy only at a collection, of any generation
        with peers.raising_together(Exception):
            if peers.is_chief:
                if is_idle:
                    raise ValueError(
                        "transform gave back every array as it came, so it may be looking for "
                        "other names. It gets those of the leaves: "
                        f"{some_of([own for own, _ in leaves.values()], 4)}. Match those, or leave "
                        "transform out."
                    )
                drafts.finish()
                commit(drafts, target, is_named=is_named)


def _target_file(path: epath.Path) -> epath.Path:
    """The file that `path` is or is to hold. Shards are named after it."""
    if path.name.endswith(SUFFIX) and not os.path.isdir(path):
        return path
    if os.path.isfile(path) or (path.name.endswith(_OTHER_FILES) and not os.path.isdir(path)):
        raise ValueError(
            f"path is {str(path)!r}, but must end in {SUFFIX}, as readers expect, or be a folder."
        )
    return path / _FILE_IN_A_FOLDER


def _float_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] | None = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in CODES or not jnp.issubdtype(found, jnp.floating):
        raise ValueError(
            f"dtype is {dtype!r}, but must be a float that safetensors holds, such as 'bfloat16' "
            "or 'float16'. To make integers, round them in transform=."
        )
    return found


def _most_bytes(max_shard_bytes: int | None, target: epath.Path) -> float:
    if max_shard_bytes is None:
        return math.inf
    if is_shard(target.name):
        raise ValueError(
            f"path names the shard {target.name!r}, but with max_shard_bytes the shards are named "
            "for you. Give their folder."
        )
    if isinstance(max_shard_bytes, str):
        raise TypeError(f"max_shard_bytes is {max_shard_bytes!r}. Give a number, as in 5 * 10**9.")
    return checks.whole_number("max_shard_bytes", max_shard_bytes)


def _by_name(tree: PyTree, rename: Rename | None) -> dict[str, tuple[str, Any]]:
    """By the name of each tensor, the name of its leaf and the leaf."""
    leaves: dict[str, tuple[str, Any]] = {}
    firsts = leaf_names(tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_traced(leaf):
            continue
        ours = slash_name(path)
        name = renamed(rename, ours)
        if name is None:
            continue
        if name in ("", "__metadata__"):
            raise ValueError(f"A tensor cannot be named {name!r}. Put it in a dict, or rename it.")
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(f"{name!r} has a shape but no values. Give arrays.")
        owner, owners_leaf = leaves.setdefault(name, (ours, leaf))
        if owners_leaf is not leaf or firsts[owner] != firsts[ours]:
            raise ValueError(
                f"{owner!r} and {ours!r} would both be the tensor {name!r}. "
                "Have rename give each its own name, or None to leave one out."
            )
    if not leaves:
        fix = "Give the weights first, as in save_safetensors(result.state.params, path)"
        if any(map(is_traced, jax.tree.leaves(tree))):
            fix = "rename gives None for each. Have it return the tensor's name"
        raise ValueError(f"There is no array to write in this {type(tree).__name__}. {fix}.")
    return leaves


def _on_host(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf, spec_of(leaf).dtype if type(leaf) in (int, float) else None)
    leaf = as_numbers(leaf)
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    # An array keeps its host copy for as long as it lives, so a second name for it is fetched.
    shards = [shard.data for shard in leaf.addressable_shards]
    alias = jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)
    return np.asarray(jax.device_get(alias))


def _transformed(options: Options, name: str, array: np.ndarray) -> tuple[np.ndarray, bool]:
    """What `transform` makes of the array, and whether it has done anything."""
    copy = array.copy()  # since it may work in place
    result = options.transformed(name, copy)
    return result, result is not copy or not np.array_equal(copy, array)


def _cast(name: str, array: np.ndarray, dtype: np.dtype[Any] | None) -> np.ndarray:
    """The array as it is to be stored: with floats in `dtype`, and in this machine's byte order."""
    if dtype is None or dtype == array.dtype or not jnp.issubdtype(array.dtype, jnp.floating):
        if array.dtype.name not in CODES:
            raise TypeError(f"{name!r} is {array.dtype}, which safetensors cannot hold. Cast it.")
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype, order="C")
        for start in range(0, cast.size, _VALUES_AT_ONCE):
            part = slice(start, start + _VALUES_AT_ONCE)
            is_finite = np.isfinite(cast.reshape(-1)[part])
            if is_finite.all():
                continue
            before = array.flat[part]
            stays_infinite = np.isinf(before) & np.isinf(cast.reshape(-1)[part])
            lost = before[~is_finite & ~stays_infinite & ~np.isnan(before)]
            if lost.size:
                raise ValueError(
                    f"{name!r} holds {float(lost[0]):g}, which is beyond the range of {dtype}. "
                    "Give a wider dtype, such as 'bfloat16', or clip it in transform=."
                )
    return cast
