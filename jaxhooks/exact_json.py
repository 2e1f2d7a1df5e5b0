"""Exact JSON copies of small values: hook state, iterator state and metrics.

What JSON lacks is written as `{"$": kind, ...}`. Nothing is pickled, so reading runs no code.
JAX is imported only for a value of its own, since the reader of a workdir does without it.
"""

import base64
import importlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxhooks.extras import loaded

Json = Any  # what `json` can write

_TAG = "$"


def encode(value: Any, name: str = "value") -> Json:
    """A copy of `value` that `json` can write. Errors call the value `name`.

    Subclasses of the built-in types, such as named tuples, come back as their base type.
    """
    try:
        return _encode(value, name)
    except RecursionError:
        raise ValueError(
            f"{name} holds itself, or is nested past Python's limit on recursion. Flatten it."
        ) from None


def _encode(value: Any, name: str) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        return _encode_array(value, name)
    if isinstance(value, loaded("jax", "Array")):
        return _encode_jax_array(value, name)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {_TAG: "tuple", "value": items}
    if isinstance(value, Mapping):
        pairs = [
            [_encode(key, f"a key of {name}"), _encode(item, f"{name}[{key!r}]")]
            for key, item in value.items()
        ]
        if all(isinstance(key, str) and key != _TAG for key, _ in pairs):
            return dict(pairs)
        return {_TAG: "dict", "value": pairs}
    if isinstance(value, loaded("torch", "Tensor")):  # as in the state of a shuffling loader
        return {_TAG: "torch", "value": _encode_array(value.numpy(force=True), name)}
    raise _unsavable(name, f"a {type(value).__name__}")


def decode(encoded: Json) -> Any:
    """The value of which `encode` made `encoded`."""
    match encoded:
        case list():
            return [decode(item) for item in encoded]
        case {"$": "float", "value": text}:
            return float(text)
        case {"$": "bytes", "value": text}:
            return base64.b64decode(text)
        case {"$": "tuple", "value": items}:
            return tuple(decode(items))
        case {"$": "dict", "value": pairs}:
            return dict(decode(pairs))
        case {"$": "ndarray", "dtype": dtype, "shape": shape, "value": text}:
            return np.ndarray(shape, _dtype(dtype), bytearray(base64.b64decode(text)))
        case {"$": "scalar", "value": array}:
            return decode(array)[()]
        case {"$": "jax", "value": array, "weak": weak}:
            import jax

            from jaxhooks.trees import with_weak_type

            return with_weak_type(jax.device_put(decode(array)), weak)
        case {"$": "key", "impl": impl, "value": array}:
            import jax

            return jax.random.wrap_key_data(decode(array), impl=impl)
        case {"$": "torch", "value": array}:
            return importlib.import_module("torch").from_numpy(decode(array))
        case dict():
            return {key: decode(item) for key, item in encoded.items()}
    return encoded


def _dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import jax.numpy as jnp  # which teaches NumPy the names of bfloat16 and its kin

        return jnp.dtype(name)


def _encode_jax_array(array: Any, name: str) -> dict[str, Any]:
    import jax

    from jaxhooks.trees import is_key

    if is_key(array):
        data = _encode_array(jax.device_get(jax.random.key_data(array)), name)
        return {_TAG: "key", "impl": str(jax.random.key_impl(array)), "value": data}
    data = _encode_array(jax.device_get(array), name)
    return {_TAG: "jax", "weak": jax.typeof(array).weak_type, "value": data}


def _encode_array(array: Any, name: str) -> dict[str, Any]:
    if isinstance(array, np.generic):
        return {_TAG: "scalar", "value": _encode_array(np.asarray(array), name)}
    if array.dtype.hasobject or array.dtype.names:
        raise _unsavable(name, f"an array of {array.dtype}")
    # bfloat16 and its kin have a name, but no code of their own.
    dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
    text = base64.b64encode(array.tobytes()).decode()
    return {_TAG: "ndarray", "dtype": dtype, "shape": list(array.shape), "value": text}


def _unsavable(name: str, what: str) -> TypeError:
    return TypeError(
        f"{name} is {what}, which a checkpoint cannot hold. Use dicts, lists, tuples, strings, "
        "bytes, numbers, None and numeric arrays."
    )
