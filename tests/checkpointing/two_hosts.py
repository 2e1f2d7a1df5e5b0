"""What each of two processes does in the test of `save_safetensors`."""

import jax
import numpy as np

import jaxhooks as jh
from tests.cluster.processes import note


def main(folder):
    jh.initialize()
    split = jax.NamedSharding(jh.make_mesh(), jax.P("data"))
    ones = jax.make_array_from_callback((4,), split, np.ones(4, "f4").__getitem__)
    tree = dict.fromkeys("abcd", ones)
    jh.save_safetensors(tree, folder / "model", dtype="float16", max_shard_bytes=16)
    try:
        jh.save_safetensors(tree, folder / "model", dtype="float16", transform=lambda _, x: x * 1e6)
    except (ValueError, jh.PeerError) as error:
        note(error=str(error))
