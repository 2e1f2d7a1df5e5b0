"""The workloads in Keras on JAX, trained by `fit` with `TerminateOnNaN`."""

import functools
import os
import time
from typing import Any

import numpy as np
from jax.sharding import Mesh

from benchmarks import workloads
from benchmarks.contenders import Contender

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers


class _Biases(keras.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.biases = [self.add_weight(shape[1:], "zeros") for _ in range(workloads.BIASES)]

    def call(self, x: Any) -> Any:
        return x + sum(bias.value for bias in self.biases) / workloads.BIASES


def _features(model: Any, x: Any) -> Any:
    match model:
        case workloads.MLP():
            for width in model.widths:
                x = layers.Dense(width, "relu")(x)
        case workloads.ConvNet():
            for features in (16, 32):
                x = layers.Conv2D(features, 3, strides=2, padding="same", activation="relu")(x)
            x = layers.Flatten()(x)
        case workloads.Transformer():
            for _ in range(2):
                normed = layers.LayerNormalization()(x)
                x += layers.MultiHeadAttention(4, 16)(normed, normed)
                x += layers.Dense(64)(layers.Dense(256, "relu")(layers.LayerNormalization()(x)))
            x = layers.GlobalAveragePooling1D()(x)
        case workloads.ManyLeaves():
            x = layers.ReLU()(_Biases()(layers.Dense(32)(x)))
    return x


class Fit(Contender):
    def __init__(self, work: workloads.Workload, mesh: Mesh, steps_per_execution: int) -> None:
        if mesh.size > 1:
            devices = list(mesh.devices.flat)
            keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
        inputs = keras.Input(work.shape[1:])
        self._model = keras.Model(inputs, layers.Dense(10)(_features(work.model, inputs)))
        self._model.compile(
            keras.optimizers.Adam(workloads.LEARNING_RATE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            steps_per_execution=steps_per_execution,
        )
        self._rows = work.shape[0]
        self._arrays = functools.cache(
            lambda passes: [np.concatenate([*array] * passes) for array in work.arrays]
        )

    def train(self, passes: int) -> None:
        self.seconds(passes)

    def seconds(self, passes: int) -> float:
        """Of one long epoch, without what `fit` spends before and after it."""
        marks: list[float] = []

        def mark(*_: object) -> None:
            marks.append(time.perf_counter())

        watch = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        callbacks = [keras.callbacks.TerminateOnNaN(), watch]
        x, y = self._arrays(passes)
        self._model.fit(x, y, self._rows, shuffle=False, verbose=0, callbacks=callbacks)
        return marks[1] - marks[0]
