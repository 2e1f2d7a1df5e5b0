"""Starts JAX's profiler."""

from pathlib import Path

import jax


def start_trace(folder: Path) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it slows the host, and buries the device's events
    jax.profiler.start_trace(folder, profiler_options=options)
