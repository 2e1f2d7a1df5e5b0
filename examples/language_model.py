"""A Flax NNX transformer that learns a text byte by byte, with FSDP and a Grain pipeline.

    python examples/language_model.py runs/lm

Stop it and start it again: it goes on with the very next batch.
"""

import sys
from pathlib import Path

import grain
import jax
import numpy as np
import optax
from flax import nnx

import jaxhooks as jh

LENGTH, WIDTH, HEADS, BATCH_SIZE = 32, 32, 2, 32


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.mix = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        q, k, v = jax.numpy.unstack(self.qkv(self.attention_norm(x)), axis=2)
        x += self.mix(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class LanguageModel(nnx.Module):
    def __init__(self, layers, rngs):
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((LENGTH, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(layers)))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.norm(self.blocks(self.embed(tokens) + self.positions[...])))


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_batches(text, mesh):
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
    shard = jh.data_shard(mesh)
    shuffled = grain.MapDataset.source(windows).shuffle(seed=0).repeat()
    mine = shuffled[shard.index :: shard.count].batch(BATCH_SIZE // shard.count)
    return mine.to_iter_dataset(grain.ReadOptions(num_threads=0))  # the engine reads ahead itself


def main(workdir, steps=1000, layers=2):
    jh.initialize()
    mesh = jh.make_mesh()
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    result = jh.train(
        jh.make_step(loss_fn, optimizer, grad_norm=True),
        # A function, so that the state is born sharded and no device ever holds all of it.
        lambda: jh.make_state(LanguageModel(layers, nnx.Rngs(0)), optimizer),
        make_batches(Path(__file__).read_bytes(), mesh),
        steps=steps,
        workdir=workdir,
        mesh=mesh,
        sharding="fsdp",
        hooks=[jh.LoggingTensorHook(every_steps=100, reduce="mean")],
    )
    return result


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/lm")
