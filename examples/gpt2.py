"""Fine-tunes DistilGPT2 with low-rank adapters, and ships it for `transformers` and in int8.

    pip install ".[safetensors,int8]" huggingface_hub tokenizers
    python examples/gpt2.py runs/gpt2 [TEXT_FILE]

The text is by default Python's own language reference. The pretrained model goes in `constants`, so
a checkpoint holds only the adapters.
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import jaxhooks as jh

MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "merges.txt", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
LENGTH, ROWS, RANK, NEW_TOKENS = 64, 4, 8, 16
PROMPT = "A class definition"


class Block(nnx.Module):
    """Its parts have the names that they have in the file."""

    def __init__(self, width, heads, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs * width, outputs * width, rngs=rngs)

        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=linear(1, 3), c_proj=linear(1, 1))
        self.mlp = nnx.Dict(c_fc=linear(1, 4), c_proj=linear(4, 1))

    def __call__(self, x):
        parts = jnp.split(self.attn.c_attn(self.ln_1(x)), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += self.attn.c_proj(attended.reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(width, config["n_head"], rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def hidden(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def __call__(self, ids):
        return self.wte.attend(self.hidden(ids))


def name_in_file(name):
    """From `h/0/ln_1/scale/value` to `transformer.h.0.ln_1.weight`."""
    *path, kind, _ = name.split("/")
    return ".".join(["transformer", *path, "bias" if kind == "bias" else "weight"])


def download():
    return snapshot_download(MODEL, allow_patterns=["model.safetensors", *FILES])


def load(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    like = lambda: GPT2(config, nnx.Rngs(0))  # noqa: E731, and only traced
    return jh.restore(folder, like, rename=name_in_file, transform=lambda _, x: x.astype("f4"))


def new_adapters(base):
    """One for each block's queries, keys and values. At first they change nothing."""
    inputs, outputs = base.h[0].attn.c_attn.kernel.shape
    down = jax.random.normal(jax.random.key(0), (len(base.h), inputs, RANK)) / np.sqrt(inputs)
    return {"down": down, "up": jnp.zeros((len(base.h), RANK, outputs))}


def adapted(base, adapters):
    model = nnx.clone(base)
    for block, down, up in zip(model.h, adapters["down"], adapters["up"], strict=True):
        block.attn.c_attn.kernel[...] += down @ up
    return model


def score(model, ids):
    """The loss of each token after the first."""
    following = jnp.roll(ids, -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(model(ids), following)[:, :-1]


@jax.jit
def generate(model, ids):
    """Adds the likeliest token, `NEW_TOKENS` times."""

    def add_token(ids, place):
        logits = model.wte.attend(jnp.take(model.hidden(ids), place - 1, axis=1))
        return ids.at[:, place].set(logits.argmax(axis=1)), None

    places = ids.shape[1] + jnp.arange(NEW_TOKENS)
    return jax.lax.scan(add_token, jnp.pad(ids, ((0, 0), (0, NEW_TOKENS))), places)[0]


def loss_fn(adapters, ids, base):
    return score(adapted(base, adapters), ids).mean()


def eval_fn(state, ids, base):
    return {"loss": loss_fn(state.params, ids, base)}


def default_text():
    from pydoc_data.topics import topics

    # Topics repeat each other, which would flatter the held-out loss.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n".join(" ".join(part.split()) for part in dict.fromkeys(paragraphs))


def cut(ids, most_held_out):
    """Rows to train on, and batches from the text's last tenth to hold out."""
    rows = np.int32(ids[: len(ids) // LENGTH * LENGTH]).reshape(-1, LENGTH)
    if len(rows) < 10 * ROWS:
        sys.exit(f"The text has {len(ids)} tokens. Give one of at least {10 * ROWS * LENGTH}.")
    train, held_out = np.split(rows, [len(rows) - len(rows) // 10])
    held_out = held_out[:: max(1, len(held_out) // most_held_out)][:most_held_out]
    return train, [held_out[first : first + ROWS] for first in range(0, len(held_out), ROWS)]


def fine_tune(base, tokenizer, train, held_out, workdir, steps):
    """Returns the model of the step with the least held-out loss."""
    prompt = np.int32([tokenizer.encode(PROMPT).ids])

    def sample(ctx):
        model = adapted(ctx.constants["base"], ctx.state.params)
        text = tokenizer.decode(generate(model, prompt)[0].tolist())
        ctx.writer.text(ctx.step, {"sample": text})
        print(f"step {ctx.step}: {text!r}")

    optimizer, often = optax.adam(3e-3), {"first_step": 0, "every_steps": max(1, steps // 4)}
    jh.train(
        jh.make_step(loss_fn, optimizer),
        jh.make_state(new_adapters(base), optimizer),
        jh.epochs(train, ROWS),
        steps=steps,
        workdir=workdir,
        mesh=jh.make_mesh(devices=jax.devices()[:1]),
        constants={"base": base},
        hooks=[
            jh.EvalHook(eval_fn, held_out, **often),
            jh.CallbackHook(sample, **often),
            jh.CheckpointSaverHook(keep=1, keep_best="eval/loss"),
        ],
    )
    best = jh.restore(workdir, step=jh.best_checkpoint(workdir))
    return adapted(base, best["params"])


def main(workdir, text_file=None, steps=60, most_held_out=32):
    folder = download()
    base, tokenizer = load(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")
    text = Path(text_file).read_text(encoding="utf-8-sig") if text_file else default_text()
    train, held_out = cut(tokenizer.encode(text).ids, most_held_out)
    model = fine_tune(base, tokenizer, train, held_out, workdir, steps)

    for_transformers, export = Path(workdir, "transformers"), Path(workdir, "int8")
    jh.save_safetensors(
        model, for_transformers, name_in_file, dtype="float16", max_shard_bytes=100_000_000
    )
    for name in FILES:
        shutil.copyfile(Path(folder, name), for_transformers / name)
    if not export.exists():
        jh.export(
            {"score": score, "generate": generate},
            model,
            held_out[0],
            export,
            shapes="batch, length",
            constraints=[f"length <= {base.wpe.num_embeddings - NEW_TOKENS}"],
            quantize="int8",
            assets=[f"{folder}/tokenizer.json"],
        )

    shipped, losses = jh.load_export(export), jh.history(workdir)["eval/loss"].values
    perplexities = {
        "pretrained": np.exp(losses[0]),
        "fine-tuned": np.exp(losses.min()),
        "in int8": np.exp(np.concatenate(list(map(shipped, held_out))).mean()),
    }
    print("Held-out perplexity:", ", ".join(f"{p:.1f} {name}" for name, p in perplexities.items()))
    ids = shipped.signatures["generate"](np.int32([tokenizer.encode(PROMPT).ids]))
    print(f"The export writes: {tokenizer.decode(ids[0].tolist())!r}")
    return perplexities


if __name__ == "__main__":
    main(*sys.argv[1:3] or ["runs/gpt2"])
