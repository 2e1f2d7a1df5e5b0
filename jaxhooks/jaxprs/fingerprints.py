"""Digests of what a jaxpr computes, which other processes and other meshes arrive at too.

A value is known by the operation that made it, and by that operation's inputs. So names, source
lines, the order of independent operations and whatever no output depends on do not count. Nor does
where an array lies, which only `exact_key` tells apart.
"""

import enum
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.ref import AbstractRef

from jaxhooks.jaxprs.primitives import CALLS, CUSTOM_DERIVATIVES
from jaxhooks.jaxprs.structure import bodies_of, consts_of, is_jaxpr, opened

# Workdirs store fingerprints, so a change to these makes an unchanged program look changed.
_IDENTITIES = {
    *("sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "pvary", "device_put"),
    *("copy", "name"),
}
_is_incidental = functools.cache(
    re.compile("name$|shard|layout|mesh|specs|debug|weak|src_info|metadata").search
)
_ADDRESS = re.compile("0x[0-9a-f]+")
_DIGEST = re.compile("#[0-9a-f]+")


def bytes_digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:16]


def text_digest(*parts: object) -> str:
    return bytes_digest("\0".join(map(str, parts)).encode(errors="replace"))


def is_number(digest: str) -> bool:
    return "#" not in digest


class Fingerprint:
    """What a jaxpr computes. A value that is one known number is written as that number.

    Args:
        inputs: a digest for each of the jaxpr's inputs.
        digest: gives that of a constant.

    Attributes:
        outputs: a digest for each.
        operations, numbers: the primitives and the literal floats in it, to show what has changed.
        parts: its constants, and its operations with their options, whatever their order.
    """

    def __init__(self, jaxpr: Any, inputs: Sequence[str], digest: Callable[[Any], str]) -> None:
        self._digest = digest
        self.operations: set[str] = set()
        self.numbers: set[str] = set()
        self.parts: set[str] = set()
        self._texts: dict[int, str] = {}  # by the id of an equation or a constant
        self.outputs = self._evaluate(jaxpr, inputs)[: len(opened(jaxpr).outvars)]

    @property
    def depends_on_mesh(self) -> bool:
        """Inside a `shard_map`, shapes and counts are those of one device."""
        return bool(self.operations & {"shard_map", "custom_partitioning"})

    def _evaluate(self, closed: Any, inputs: Sequence[str]) -> list[str]:
        """The outputs, and then what the references among the inputs hold in the end."""
        jaxpr = opened(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts_of(closed), strict=False):
            values[var] = self._constant(value, var.aval)

        def read(atom: Any) -> str:
            if isinstance(atom, Literal):
                return self._constant(atom.val, atom.aval)
            return values.get(atom, "#")

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip([*equation.outvars, *_references(equation)], results, strict=False))
        return list(map(read, [*jaxpr.outvars, *_references(jaxpr)]))

    def _apply(self, equation: JaxprEqn, inputs: list[str]) -> list[str]:
        name = equation.primitive.name
        params = equation.params
        if name in CALLS:
            return self._evaluate(bodies_of(equation)[0], inputs)
        if name in _IDENTITIES:
            return inputs
        known = _known_result(equation, inputs)
        if known is not None:
            return [known]
        self.operations.add(name)
        if id(equation) not in self._texts:
            kept = [(key, params[key]) for key in sorted(params) if not _is_incidental(key)]
            forms = [getattr(var.aval, "shape", None) for var in equation.outvars]
            self._texts[id(equation)] = f"{name}{self._text(kept)}{forms}"
            self.parts.add(_DIGEST.sub("", self._texts[id(equation)]))  # less inner programs
        digest = text_digest(self._texts[id(equation)], *inputs)
        return [f"{digest}.{i}" for i in range(len(equation.outvars) + len(_references(equation)))]

    def _constant(self, value: Any, aval: Any) -> str:
        if id(value) not in self._texts:
            is_float = isinstance(value, float) and isinstance(aval.dtype, np.dtype)
            text = self._digest(np.asarray(value, aval.dtype) if is_float else value)
            self._texts[id(value)] = text
            self.parts.add(text)
            if is_number(text) and not text.lstrip("-").isalnum():
                self.numbers.add(text)
        return self._texts[id(value)]

    def _text(self, param: Any) -> str:
        """Objects of other kinds, such as functions, have no text that would last."""
        if is_jaxpr(param):
            inputs = [f"#{i}" for i in range(len(opened(param).invars))]
            return text_digest(*self._evaluate(param, inputs))
        if isinstance(param, list | tuple):
            return f"({','.join(map(self._text, param))})"
        if isinstance(param, str):
            return _ADDRESS.sub("", param)
        if isinstance(param, np.ndarray):
            return self._digest(param)
        plain = isinstance(param, int | float | np.generic | np.dtype | enum.Enum)
        return str(param) if plain else ""


def _known_result(equation: JaxprEqn, inputs: list[str]) -> str | None:
    """Sees through casts of a number, and the select with which `make_state` ties shardings."""
    name = equation.primitive.name
    if name == "select_n" and inputs[0] in ("False", "True"):
        return inputs[1 + (inputs[0] == "True")]
    if name == "broadcast_in_dim" and inputs[0] in ("False", "True"):
        return inputs[0]
    if name != "convert_element_type":
        return None
    old, new = equation.invars[0].aval.dtype, equation.params["new_dtype"]  # type: ignore[attr-defined]
    if old == new:  # only its weak type or its sharding changes
        return inputs[0]
    return cast_number(inputs[0], new) if not equation.outvars[0].aval.shape else None  # type: ignore[attr-defined]


def cast_number(digest: str, dtype: Any) -> str | None:
    """The digest of a real number as a float of that dtype. None for anything else."""
    if not (is_number(digest) and jnp.issubdtype(dtype, jnp.floating)):
        return None
    try:
        with np.errstate(over="ignore"):
            return str(np.asarray(float(digest), dtype))
    except ValueError:
        return None


def _references(holder: Any) -> list[Any]:
    """The inputs of an equation or a jaxpr that it may write to."""
    return [var for var in holder.invars if isinstance(var.aval, AbstractRef)]


def exact_key(part: Any, digest: Callable[[Any], bytes]) -> Hashable:
    """A key that is equal for jaxprs that compile to the same program in this process.

    A jaxpr's text would be slow to make, and leaves out the values of its constants.
    """
    if isinstance(part, list | tuple):
        return tuple(exact_key(each, digest) for each in part)
    if isinstance(part, float | complex | np.generic):
        return repr(part)  # or 0.0 would equal -0.0
    if not is_jaxpr(part):
        return part  # type: ignore[no-any-return]
    jaxpr = opened(part)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, digest(atom.val)
        if atom in numbers:
            return numbers[atom]
        numbers[atom] = len(numbers)
        return atom.aval  # type: ignore[no-any-return]

    content: list[Hashable] = [tuple(map(digest, consts_of(part)))]
    content.append(tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])))
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in CUSTOM_DERIVATIVES:  # their rules are new, and never run
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        operation = equation.primitive, _in_words(equation.ctx), atoms
        content.append((*operation, *params, exact_key([*params.values()], digest)))
    return *content, tuple(map(name, jaxpr.outvars))


_in_words = functools.lru_cache(maxsize=16)(repr)  # operations share a few contexts
