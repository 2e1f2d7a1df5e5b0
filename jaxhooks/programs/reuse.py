"""Spares a program its compilation, if an earlier one in this process computed the same.

A program is known by its jaxpr. The function's identity, on which `jax.jit` relies, would miss a
change to a variable that it closes over, and a function that is defined anew for each job.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxhooks.devices.transfers import unguarded
from jaxhooks.jaxprs.fingerprints import exact_key
from jaxhooks.trees import as_numbers

CompilerOptions = Mapping[str, str | bool | int | float]

_MOST_PROGRAMS = 16
_MOST_CONSTANT_BYTES = 16 << 20  # of the arrays that a program closes over, and so keeps alive


class Stages(NamedTuple):
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled


class _Known:
    """Only JAX's cache of traces keeps it alive, so that `jax.clear_caches` frees it too."""

    _current: ClassVar[weakref.WeakSet["_Known"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.programs: dict[Hashable, Stages] = {}  # the most recently used last

    @classmethod
    def current(cls) -> "_Known":
        known = next(iter(cls._current), None) or cls()
        cls._current.add(known)
        _keep_alive.trace(known)
        return known


@functools.partial(jax.jit, static_argnums=0)
def _keep_alive(known: _Known) -> None:
    pass


def compile_once(
    lower: Callable[[], jax.stages.Lowered],
    jaxpr: ClosedJaxpr,
    form: Hashable,
    options: CompilerOptions | None = None,
) -> Stages:
    """`form` is all that the result of `lower` depends on, beside `jaxpr` and JAX's settings."""
    key: Hashable
    known = _Known.current().programs
    try:
        key = exact_key(jaxpr, _Digests()), form, repr(options), repr(jax.config.values)
        stages = known.pop(key, None)
    except TypeError:  # it holds something that cannot be compared
        key = stages = None
    if stages is None:
        lowered = lower()
        stages = Stages(lowered, compile_with(lowered, options))
    if key is not None:
        known[key] = stages
    while len(known) > _MOST_PROGRAMS:
        known.pop(next(iter(known)), None)
    return stages


def compile_with(
    lowered: jax.stages.Lowered, options: CompilerOptions | None
) -> jax.stages.Compiled:
    given: Any = dict(options) if options else None  # JAX's annotation leaves out numbers
    try:
        return lowered.compile(given)
    except jax.errors.JaxRuntimeError as error:
        if any(name in str(error) for name in options or ()):
            error.add_note(f"Correct compiler_options={given}: they are XLA's flags, with no `--`.")
        raise


class _Digests:
    """Hashes one program's constants. Raises `TypeError` if that program should not be kept."""

    def __init__(self) -> None:
        self._bytes = 0

    def __call__(self, value: Any) -> bytes:
        if isinstance(value, jax.Ref):
            raise TypeError("Another reference may hold the same values.")
        self._bytes += getattr(value, "nbytes", 0)
        if self._bytes > _MOST_CONSTANT_BYTES:
            raise TypeError("The constants are too large.")
        with unguarded("device_to_host"):
            array = np.asarray(as_numbers(value))
        return hashlib.sha256(array.tobytes()).digest()
