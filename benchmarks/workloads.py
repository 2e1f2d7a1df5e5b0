"""The models that are timed. All are classifiers, trained with Adam on random data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxhooks as jh

LEARNING_RATE = 1e-3
BIASES = 329  # with two dense layers and Adam's count and moments, 1,000 leaves


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    layers: int = 2
    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(axis=1))


class Embedder(nn.Module):
    """Most look-ups are of a few rows, so the terms of its gradient's scatter collide."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = (x**4).astype(int) % 1024
        return nn.Dense(10)(nn.tanh(nn.Embed(1024, 64)(tokens)).mean(axis=1))


class ManyLeaves(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        biases = [self.param(f"bias{i}", nn.initializers.zeros, (32,)) for i in range(BIASES)]
        return nn.Dense(10)(nn.relu(nn.Dense(32)(x) + sum(biases) / BIASES))


@dataclass(frozen=True)
class Workload:
    name: str
    model: nn.Module
    shape: tuple[int, ...]  # of one batch
    count: int  # of batches. They repeat, and one pass over them is one scan.

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and labels, with an axis for the batch and one for the row."""
        random = np.random.default_rng(0)
        x = random.standard_normal((self.count, *self.shape), np.float32)
        return x, random.integers(0, 10, x.shape[:2], np.int32)

    @functools.cached_property
    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(*self.arrays, strict=True))

    def epochs(self) -> Any:
        """The same rows, shuffled anew for each pass."""
        return jh.epochs(tuple(np.concatenate(array) for array in self.arrays), self.shape[0])

    @functools.cached_property
    def state(self) -> Any:
        """On the host, so that each contender makes its own copy."""
        params = self.model.init(jax.random.key(0), self.arrays[0][0])
        return jax.device_get((params, optax.adam(LEARNING_RATE).init(params)))

    @functools.cached_property
    def step(self) -> Callable[[Any, Any], Any]:
        def loss_fn(params: Any, batch: Any) -> jax.Array:
            logits = self.model.apply(params, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        def step(state: Any, batch: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
            updates, moments = optax.adam(LEARNING_RATE).update(grads, state[1])
            return (optax.apply_updates(state[0], updates), moments), {"loss": loss}

        return step


WORKLOADS = {
    "tiny": Workload("Tiny MLP", MLP((32,)), (32, 64), 1024),
    "mlp": Workload("MLP", MLP((256, 256)), (128, 784), 64),
    "conv": Workload("Convolutional net", ConvNet(), (32, 28, 28, 1), 16),
    "transformer": Workload("Transformer", Transformer(), (16, 32, 64), 16),
    # Its dispatch takes several steps' time, which a short scan would hide by paying it too.
    "leaves": Workload("1,000 leaves", ManyLeaves(), (32, 64), 32),
}
EMBEDDING = Workload("Embedding", Embedder(), (64, 128), 16)


def large_workload() -> Workload:
    """A step of some milliseconds on the kind of device that JAX finds."""
    width, rows = (1024, 256) if jax.default_backend() == "cpu" else (4096, 1024)
    return Workload(f"MLP of width {width}", MLP((width,) * 3), (rows, 512), 8)
