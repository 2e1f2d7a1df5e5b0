"""Makes checkpoints without training, and damages them."""

from pathlib import Path

import jax
import jax.numpy as jnp
from etils import epath

from jaxhooks.checkpointing.store import CheckpointStore
from jaxhooks.trees import Skeleton, is_key, spec_of


def state_of(step):
    return {"params": {"w": jnp.full(4, step, jnp.float32)}, "count": jnp.asarray(step)}


def save(workdir, step, state=None, *, keep=None, metrics=None):
    checkpoints = CheckpointStore(epath.Path(workdir))
    state = state_of(step) if state is None else state
    checkpoints.save(step, state, {"step": step}, metrics=metrics or {}, keep=keep)
    checkpoints.wait()


def abstract(state):
    skeleton, leaves = Skeleton.split(state)
    return skeleton.fill(spec_of(leaf, leaf.sharding) for leaf in leaves)


def resume(workdir, state=None, **options):
    like = abstract(state_of(0) if state is None else state)
    return CheckpointStore(epath.Path(workdir)).resume(like, **options)


def folders(workdir):
    return {path.name for path in Path(workdir, "checkpoints").iterdir()}


def files_of(workdir, step):
    return sorted(p for p in Path(workdir, "checkpoints", str(step)).rglob("*") if p.is_file())


def largest_file(workdir, step):
    return max(files_of(workdir, step), key=lambda path: path.stat().st_size)


def flip(path, where=0.5, bit=0):
    content = bytearray(path.read_bytes())
    content[int(where * len(content))] ^= 1 << bit
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def bits(tree):
    """What two equal states share: each leaf's type and bytes, or the static leaf itself."""

    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return repr(leaf)
        data = jax.device_get(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return f"{leaf.dtype} {leaf.shape} {jax.typeof(leaf).weak_type} {data.tobytes().hex()}"

    return [(path, of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]
