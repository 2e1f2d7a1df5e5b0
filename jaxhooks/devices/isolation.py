"""Keeps the caller's JAX settings away from a job's own work."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import jax
from jax.sharding import Mesh


def is_debugging_nans() -> bool:
    return bool(jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"])


def isolation_for(mesh: Mesh) -> Callable[[], AbstractContextManager[object]]:
    """Makes the contexts in which a job on `mesh` works.

    They do as little as they can, since a `Loop` enters one at every step.
    """
    ambient = jax.sharding.get_mesh()
    if not ambient.empty and ambient != mesh:  # JAX would refuse any work on the job's arrays
        return isolated_jax_config
    return _without_nan_checks if is_debugging_nans() else contextlib.nullcontext


@contextlib.contextmanager
def isolated_jax_config() -> Iterator[None]:
    with jax.set_mesh(None), _without_nan_checks():
        yield


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects that all stay, and so sets off full collections in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _without_nan_checks() -> Iterator[None]:
    """JAX's checks would raise after the state was donated. The job's guard does their work."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
