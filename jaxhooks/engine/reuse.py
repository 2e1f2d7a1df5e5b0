"""Spares a second evaluation or prediction its compilation, if it computes the same.

The function is traced each time and known by its jaxpr. Its identity, on which `jax.jit` relies,
would miss a change to a variable that it closes over.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxhooks.engine.state import primitives_in

_MOST_PROGRAMS = 16
_Compiled = TypeVar("_Compiled")

_programs: dict[Hashable, Any] = {}  # the most recently used last


def compiled_once(
    jaxpr: ClosedJaxpr, details: Hashable, build: Callable[[], _Compiled]
) -> _Compiled:
    """What `build` gives, or gave for the same jaxpr and `details`, such as its shardings."""
    # Any two callbacks print alike, and a program holds on to its own.
    if any("callback" in name for name in primitives_in(jaxpr.jaxpr)):
        return build()
    key = _digest(jaxpr), details
    program: _Compiled = _programs.pop(key, None) or build()
    _programs[key] = program
    for stale in list(_programs)[:-_MOST_PROGRAMS]:
        _programs.pop(stale, None)
    return program


def _digest(jaxpr: ClosedJaxpr) -> bytes:
    digest = hashlib.sha256(str(jaxpr).encode())
    for value in _values(jaxpr):  # the text leaves out arrays
        is_key = jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        digest.update(
            np.asarray(jax.device_get(jax.random.key_data(value) if is_key else value)).tobytes()
        )
    return digest.digest()


def _values(part: Any) -> Iterator[Any]:
    """Every value that is built into a jaxpr, or into those inside it."""
    if isinstance(part, Literal):
        yield part.val
    elif isinstance(part, Jaxpr | ClosedJaxpr):
        yield from getattr(part, "consts", ())
        jaxpr = getattr(part, "jaxpr", part)
        inputs = [[*equation.invars, *equation.params.values()] for equation in jaxpr.eqns]
        yield from _values([inputs, jaxpr.outvars])
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _values(item)
