"""A small transformer that predicts the next byte."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.cli.demo.corpus import CONTEXT

_TEMPERATURE = 0.7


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


def sample(params: Any, prompt: np.ndarray, length: int) -> str:
    """The text that the model goes on with after `CONTEXT` bytes of `prompt`."""

    @jax.jit
    def generate(params: Any) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = jnp.asarray(Transformer().apply({"params": params}, window[None]))[0, -1]
            byte = jax.random.categorical(key, logits / _TEMPERATURE).astype(jnp.uint8)
            return jnp.append(window[1:], byte), byte

        keys = jax.random.split(jax.random.key(0), length)
        return jax.lax.scan(extend, jnp.asarray(prompt), keys)[1]

    text = bytes(np.asarray(generate(params))).decode(errors="replace")
    # An untrained model writes escape codes, which must not reach the terminal.
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
