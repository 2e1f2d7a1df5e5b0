"""The demo's training job."""

import math
import shlex
import sys
import textwrap
from typing import Any

import click
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh
from jaxhooks.cli.demo.corpus import CONTEXT, Corpus
from jaxhooks.trees import PyTree

_TEMPERATURE = 0.7
_BATCH_SIZE = 16
_REPORT_EVERY = 250


class Transformer(nn.Module):
    width: int = 64
    layers: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        tokens = tokens.astype(jnp.int32)
        previous = jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)))  # a head start for a short job
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(256, self.width)(previous)
        x += nn.Embed(CONTEXT, self.width)(jnp.arange(CONTEXT))
        mask = jnp.tri(CONTEXT, dtype=bool)[None, None]
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(self.heads)(nn.RMSNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(256)(nn.RMSNorm()(x))


def sample(params: PyTree, prompt: np.ndarray, length: int) -> str:
    """The text that the model goes on with after `CONTEXT` bytes of `prompt`."""

    @jax.jit
    def generate(params: PyTree) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = jnp.asarray(Transformer().apply({"params": params}, window[None]))[0, -1]
            byte = jax.random.categorical(key, logits / _TEMPERATURE).astype(jnp.uint8)
            return jnp.append(window[1:], byte), byte

        keys = jax.random.split(jax.random.key(0), length)
        return jax.lax.scan(extend, jnp.asarray(prompt), keys)[1]

    text = bytes(np.asarray(generate(params))).decode(errors="replace")
    # An untrained model writes escape codes, which must not reach the terminal.
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def loss_fn(params: PyTree, rows: jax.Array) -> Any:
    logits = Transformer().apply({"params": params}, rows[:, :-1])
    targets = rows[:, 1:].astype(np.int32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def eval_fn(state: jh.TrainState, rows: jax.Array) -> dict[str, Any]:
    return {"loss": loss_fn(state.params, rows)}


def job(corpus: Corpus | None = None, steps: int = 2000) -> dict[str, Any]:
    """The arguments of `jh.train`. `jaxhooks check` and `jaxhooks bench` can take this too."""
    rows = (corpus or Corpus.default()).train_rows()
    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 20, steps, 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.05))

    def build_state() -> jh.TrainState:
        variables = Transformer().init(jax.random.key(0), np.zeros((1, CONTEXT), np.uint8))
        return jh.make_state(variables["params"], optimizer)

    return {
        "step_fn": jh.make_step(loss_fn, optimizer, grad_norm=True),
        "state": build_state,
        "batches": jh.epochs(rows, math.lcm(_BATCH_SIZE, jax.device_count())),
        "steps": steps,
    }


class SameText(jh.Hook):
    """Refuses to resume a workdir on another text."""

    def __init__(self, corpus: Corpus) -> None:
        self._fingerprint = corpus.fingerprint

    def get_state(self) -> str:
        return self._fingerprint

    def set_state(self, saved: str) -> None:
        if saved != self._fingerprint:
            raise ValueError("The workdir was trained on another text. Give a new --workdir.")


def run(corpus: Corpus, workdir: str, steps: int) -> None:
    click.echo(f"Training on {len(corpus.train):,} bytes, with {len(corpus.held_out):,} held out.")
    held_out = jh.epochs(corpus.held_out_rows(), 64 * jax.device_count(), epochs=1, shuffle=False)
    hooks = [
        SameText(corpus),
        jh.EvalHook(eval_fn, held_out, every_steps=_REPORT_EVERY, at_end=True),
        jh.HistogramHook("^params/.*(kernel|embedding)", every_steps=_REPORT_EVERY),
        jh.SummarySaverHook(every_steps=20, reduce="mean"),
        jh.ProfilerHook(every_steps=10_000, first_step=100),
        jh.CheckpointSaverHook(every_steps=_REPORT_EVERY, keep=2),
    ]
    result = jh.train(**job(corpus, steps), workdir=workdir, hooks=hooks)

    loss, baseline = result.metrics["eval/loss"], corpus.bigram_loss()
    text = sample(result.state.params, corpus.held_out[:CONTEXT], length=400)
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(f"\nHeld-out loss after {result.step} steps: {loss:.3f} nats a byte")
    click.echo(f"Bigram baseline: {baseline:.3f} nats a byte\n\nA sample:\n")
    click.echo(textwrap.indent(text, "    ").encode(encoding, "replace").decode(encoding))
    click.echo(f"\nTo open TensorBoard: {_program()} tensorboard {shlex.quote(workdir)}")


def _program() -> str:
    """This command as it was called, since its environment may not be on the PATH."""
    if sys.argv[0].endswith("__main__.py"):
        return f"{shlex.quote(sys.executable)} -m jaxhooks"
    return shlex.quote(sys.argv[0])
