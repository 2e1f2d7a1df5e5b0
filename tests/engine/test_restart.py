import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys, jax, jax.numpy as jnp
import jaxhooks as jh
from tests import probe

misses = []
jax.monitoring.register_event_listener(lambda event, **_: misses.append(event.endswith("_misses")))

def build():
    return probe.state() | {"key": jax.random.key(0), "rate": 0.5, "big": jnp.ones((8, 8))}

def step(state, batch, key):
    new, metrics = probe.step(state, batch)
    return state | new, metrics

jh.train(step, build, probe.batches_from, steps=int(sys.argv[2]), workdir=sys.argv[1], seed=0)
print(sum(misses))
"""


@pytest.mark.slow
def test_a_restart_with_the_compilation_cache_compiles_nothing(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def compilations(steps):
        command = [sys.executable, "-c", SCRIPT, tmp_path / "run", str(steps)]
        root = Path(__file__).parents[2]
        return int(subprocess.check_output(command, cwd=root, env=os.environ | cache))

    assert compilations(10) > 0
    assert compilations(37) == 0
