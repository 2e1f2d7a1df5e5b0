"""A job with two taps whose values are known for every step. Run as a script, it never ends."""

import sys

import numpy as np

import jaxhooks as jh
from tests import probe

LONG = 120  # seconds; only a failing test waits so long


def step(state, batch):
    hidden = jh.debug.tap("hidden", batch["id"][:3] * np.float32([1, 2, 3]))
    jh.debug.tap("other", -hidden)
    return probe.step(state, batch)


def hidden(number):
    return [number, 2 * number, 3 * number]


def train(*hooks, **settings):
    return probe.train(**{"step_fn": step, "default_hooks": False, "hooks": hooks} | settings)


if __name__ == "__main__":
    train(jh.debug.GrpcDebugHook(sys.argv[1], name="probe"), steps=None)
