"""Spares a second evaluation or prediction its compilation, if it computes the same.

The function is traced each time and known by its jaxpr. Its identity, on which `jax.jit` relies,
would miss a change to a variable that it closes over.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from jax.extend.core import Literal

from jaxhooks.devices.transfers import unguarded
from jaxhooks.trees import as_numbers

_MOST_PROGRAMS = 16
_WITH_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_Compiled = TypeVar("_Compiled")

_programs: dict[Hashable, Any] = {}  # the most recently used last


def compiled_once(jaxpr: Any, details: Hashable, build: Callable[[], _Compiled]) -> _Compiled:
    """What `build` gives, or gave for the same jaxpr and `details`, such as its shardings."""
    key = _content(jaxpr), details
    try:
        hash(key)
    except TypeError:  # a library's own primitive, with a parameter that cannot be hashed
        return build()
    program: _Compiled = _programs.pop(key, None) or build()
    _programs[key] = program
    while len(_programs) > _MOST_PROGRAMS:
        _programs.pop(next(iter(_programs)), None)
    return program


def _content(part: Any) -> Hashable:
    """Equal for jaxprs that compute the same. Their text is slow to make, and leaves out values."""
    if isinstance(part, list | tuple):
        return tuple(map(_content, part))
    if not hasattr(part, "eqns"):  # a jaxpr, open or closed: newer JAX has one class for both
        return part  # type: ignore[no-any-return]
    jaxpr: Any = getattr(part, "jaxpr", part)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _digest(atom.val)
        if atom in numbers:
            return numbers[atom]
        numbers[atom] = len(numbers)
        return atom.aval  # type: ignore[no-any-return]

    content: list[Hashable] = [tuple(map(_digest, getattr(part, "consts", ())))]
    content.append(tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])))
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in _WITH_DERIVATIVES:  # their rules are new, and never run
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        content.append((equation.primitive, atoms, *params, *map(_content, params.values())))
    return *content, tuple(map(name, jaxpr.outvars))


def _digest(value: Any) -> bytes:
    with unguarded("device_to_host"):
        array = np.asarray(as_numbers(value))
    return hashlib.sha256(array.tobytes()).digest()
