"""Spares a program its compilation, if an earlier one computed the same.

Within a process, a program is known by its jaxpr. The function's identity, on which `jax.jit`
relies, would miss a change to a variable that it closes over, and a function that is defined anew
for each job. Between processes, a job's `CompileCache` keeps programs.
"""

import contextlib
import functools
import hashlib
import os
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh

from jaxhooks.background import in_background
from jaxhooks.devices.transfers import unguarded
from jaxhooks.jaxprs.fingerprints import exact_key
from jaxhooks.jaxprs.primitives import HOST_CALLS
from jaxhooks.jaxprs.structure import primitives_in
from jaxhooks.programs.cache_keys import apart_from_caller, key_of_program
from jaxhooks.programs.compile_cache import CompileCache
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
    mesh: Mesh,
    options: CompilerOptions | None = None,
) -> Stages:
    """`form` is all that the result of `lower` depends on, beside `jaxpr` and JAX's settings."""
    # Processes must all compile or all load, and only those of a job's step agree on that.
    cache = None if mesh.is_multi_process else CompileCache.current()
    return Compilation(lower, jaxpr, form, mesh, options, cache).finish()


class Compilation:
    """A program that is lowered, and has been looked for in this process and in `cache`.

    Attributes:
        stored_key: its key in the cache's folder, if it can be kept there.
    """

    def __init__(
        self,
        lower: Callable[[], jax.stages.Lowered],
        jaxpr: ClosedJaxpr,
        form: Hashable,
        mesh: Mesh,
        options: CompilerOptions | None,
        cache: CompileCache | None,
    ) -> None:
        self._options = options
        self._cache = cache
        self._known = _Known.current().programs
        self._key: Hashable
        digests = _Digests()
        try:
            self._key = exact_key(jaxpr, digests), form, repr(options), repr(jax.config.values)
            stages = self._known.get(self._key)
        except TypeError:  # it holds something that cannot be compared
            self._key = None
            stages = None
        with apart_from_caller():
            self.lowered = stages.lowered if stages else lower()
        self._compiled = stages.compiled if stages else None
        self._is_from_folder = False
        self.stored_key: str | None = None
        if cache and cache.folder and self._key and not stages and _can_be_stored(jaxpr):
            devices = list(mesh.devices.flat)
            rest = form, options, digests.of_all.digest()
            self.stored_key = key_of_program(self.lowered, devices, rest)
            self._compiled = cache.find(self.stored_key, devices)
            self._is_from_folder = self._compiled is not None

    @property
    def is_found(self) -> bool:
        return self._compiled is not None

    @property
    def can_be_found_again(self) -> bool:
        return self._key is not None

    def forget_stored(self) -> None:
        """For a program that another process lacks. GPUs share the work of a compilation."""
        if self._is_from_folder:
            self._compiled = None

    def finish(self, meanwhile: Callable[[], None] | None = None) -> Stages:
        """Compiles it, unless it was found. `meanwhile` is called on this thread in any case."""
        cache, compiled = self._cache, self._compiled
        with cache.compiling() if cache else contextlib.nullcontext():
            if compiled is None:
                began = time.monotonic()
                compiled = _compile_beside(self.lowered, self._options, meanwhile)
                if cache and self.stored_key:
                    cache.keep(self.stored_key, compiled, time.monotonic() - began)
            elif meanwhile:
                meanwhile()
        stages, known = Stages(self.lowered, compiled), self._known
        if self._key is not None:
            known.pop(self._key, None)
            known[self._key] = stages
        while len(known) > _MOST_PROGRAMS:
            known.pop(next(iter(known)), None)
        return stages


def _can_be_stored(jaxpr: ClosedJaxpr) -> bool:
    """Not if it calls Python, and not if the user wants to see what the compiler does."""
    calls_python = {*HOST_CALLS, "custom_partitioning"} & {*primitives_in(jaxpr.jaxpr)}
    return not (calls_python or "--xla_dump" in os.environ.get("XLA_FLAGS", ""))


def _compile_beside(
    lowered: jax.stages.Lowered,
    options: CompilerOptions | None,
    meanwhile: Callable[[], None] | None,
) -> jax.stages.Compiled:
    if meanwhile is None:
        return compile_with(lowered, options)
    is_logged = jax.config.values["jax_log_compiles"]  # each thread has its own

    def compile_it() -> jax.stages.Compiled:
        with jax.log_compiles(is_logged):
            return compile_with(lowered, options)

    compiling = in_background(compile_it, "jaxhooks-compile")
    try:
        meanwhile()
    finally:
        compiling.exception()  # waits for it
    return compiling.result()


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
        self.of_all = hashlib.sha256()
        self._bytes = 0

    def __call__(self, value: Any) -> bytes:
        if isinstance(value, jax.Ref):
            raise TypeError("Another reference may hold the same values.")
        self._bytes += getattr(value, "nbytes", 0)
        if self._bytes > _MOST_CONSTANT_BYTES:
            raise TypeError("The constants are too large.")
        with unguarded("device_to_host"):
            array = np.asarray(as_numbers(value))
        digest = hashlib.sha256(array.tobytes()).digest()
        self.of_all.update(digest)
        return digest
