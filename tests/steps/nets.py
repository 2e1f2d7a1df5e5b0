"""A model that needs no library but Flax, and its input."""

import numpy as np
from flax import nnx

X = np.random.default_rng(0).normal(2, 1, (8, 4)).astype("f4")


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 2, rngs=rngs)])

    def __call__(self, x):
        return self.layers[0](self.drop(self.norm(x)))
