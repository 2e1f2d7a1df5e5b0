"""Saves what a user's PyTorch sampler carries from one epoch to the next.

That is its random generators, and those of its numbers and collections that change as it is read.
Any other attribute is a setting, and stays as today's program gives it.
"""

import random
import sys
from collections import deque
from typing import Any

import numpy as np

from jaxhooks import exact_json
from jaxhooks.data.foreign import is_stateful_loader, samplers_of
from jaxhooks.exact_json import Json
from jaxhooks.extras import loaded

_GENERATORS = ("random", "numpy", "numpy's legacy", "torch")
_CONTAINERS = list, tuple, set, deque


class SamplerMemory:
    """The attributes of a loader's samplers, each under the name `"number.attribute"`."""

    def __init__(self, loader: Any, saved_elsewhere: list[Any]) -> None:
        self._samplers = samplers_without_state(loader)
        dataset = loader.dataset
        numpys_global = np.random.rand.__self__  # type: ignore[attr-defined]
        tables = [value for value in _attributes(dataset).values() if _is_collection(value)]
        self._left_out = [dataset, *tables, numpys_global, *saved_elsewhere]
        self._given = self.read()
        values = self._values()
        self._outlines = {name: _outline(values[name]) for name in self._given}
        self._changing = {name for name, (kind, _) in self._given.items() if kind in _GENERATORS}

    def read(self) -> dict[str, Json]:
        """A copy of each attribute that a checkpoint can hold."""
        found = {}
        for name, value in self._values().items():
            try:
                found[name] = _pack(value)
            except (TypeError, OverflowError, RecursionError):
                continue
        return found

    def note_changes(self, now: dict[str, Json]) -> None:
        self._changing.update(name for name in now if now[name] != self._given.get(name))

    def state_of(self, attributes: dict[str, Json]) -> Json:
        """What `restore` needs of `attributes`: those that are known to change."""
        names = sorted(self._changing & attributes.keys())
        return {name: [self._outlines.get(name), attributes[name]] for name in names}

    def restore(self, state: Json) -> None:
        for name, (first_outline, packed) in state.items():
            number, attribute = name.split(".", 1)
            if int(number) >= len(self._samplers):
                continue
            sampler = self._samplers[int(number)]
            value = _unpack(packed, getattr(sampler, attribute, None))
            # A list that begins with other rows is that of other data, or of another share.
            if self._outlines.get(name) in (first_outline, _outline(value)):
                setattr(sampler, attribute, value)
                self._outlines[name] = first_outline
                self._changing.add(name)

    def _values(self) -> dict[str, Any]:
        return {
            f"{number}.{attribute}": value
            for number, sampler in enumerate(self._samplers)
            for attribute, value in _attributes(sampler).items()
            if not (_is_features(value) or any(value is other for other in self._left_out))
        }


def samplers_without_state(loader: Any) -> list[Any]:
    """The samplers that are not PyTorch's own, and whose `state_dict` the loader does not save."""
    asked = [loader.sampler, loader.batch_sampler] if is_stateful_loader(loader) else []
    return [
        sampler
        for sampler in samplers_of(loader)
        if type(sampler).__module__.split(".")[0] not in ("torch", "torchdata", "builtins")
        and not (hasattr(sampler, "state_dict") and any(sampler is each for each in asked))
    ]


def _attributes(holder: Any) -> dict[str, Any]:
    slots = [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]
    in_slots = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    in_slots.pop("__dict__", None)
    return in_slots | getattr(holder, "__dict__", {})


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float) or isinstance(value, np.number)


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, *loaded("torch", "Tensor"))


def _is_collection(value: Any) -> bool:
    return type(value) in (*_CONTAINERS, dict) or (_is_array(value) and value.ndim > 0)


def _is_features(value: Any) -> bool:
    """Whether it is a table of real numbers, which is data, and may be too large to copy."""
    return _is_array(value) and value.ndim > 1 and "float" in str(value.dtype)


def _outline(value: Any) -> list[int] | None:
    """A collection's length and the sum of its whole numbers, which no shuffle changes."""
    return [len(value), _total(value)] if _is_collection(value) else None


def _total(value: Any) -> int:
    if isinstance(value, int | np.integer):
        return int(value)
    if _is_array(value):
        return int(value.sum()) if "int" in str(value.dtype) else 0
    if isinstance(value, dict):
        return _total([*value.values()])
    return sum(map(_total, value)) if isinstance(value, _CONTAINERS) else 0


def _pack(value: Any) -> Json:
    """Encodes a value's kind and contents. Raises a TypeError if it holds more than numbers."""
    if _is_scalar(value) or _is_array(value):
        return ["plain", exact_json.encode(value)]
    if type(value) is list and set(map(type, value)) in ({int}, {float}, {np.int64}):
        return ["numbers", exact_json.encode(np.array(value, type(value[0])))]
    if type(value) in _CONTAINERS:
        return [type(value).__name__, [_pack(item) for item in value]]
    if isinstance(value, dict):
        return ["dict", [[exact_json.encode(key), _pack(item)] for key, item in value.items()]]
    if type(value) is random.Random:
        return ["random", exact_json.encode(value.getstate())]
    if isinstance(value, np.random.Generator):
        return ["numpy", exact_json.encode(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return ["numpy's legacy", exact_json.encode(value.get_state(legacy=False))]
    if isinstance(value, loaded("torch", "Generator")):
        return ["torch", exact_json.encode(value.get_state())]
    raise TypeError(f"a {type(value).__name__} is not saved")


def _unpack(packed: Json, present: Any = None) -> Any:
    """The value that was packed. A generator that is `present` is set, as others may share it."""
    kind, contents = packed
    if kind == "deque":
        return deque(map(_unpack, contents), getattr(present, "maxlen", None))
    if kind in ("list", "tuple", "set"):
        return {"list": list, "tuple": tuple, "set": set}[kind](map(_unpack, contents))
    if kind == "dict":
        entries = present.copy() if isinstance(present, dict) else {}  # it may be a defaultdict
        entries.clear()
        entries.update({exact_json.decode(key): _unpack(item) for key, item in contents})
        return entries
    value = exact_json.decode(contents)
    if kind in _GENERATORS:
        return _generator_at(value, kind, present)
    return value.tolist() if kind == "numbers" else value


def _generator_at(state: Any, kind: str, present: Any) -> Any:
    generator: Any
    if kind == "random":
        generator = present if type(present) is random.Random else random.Random()
        generator.setstate(state)
    elif kind == "torch":
        torch = sys.modules["torch"]
        generator = present if isinstance(present, torch.Generator) else torch.Generator()
        generator.set_state(state)
    elif kind == "numpy":
        is_there = isinstance(present, np.random.Generator)
        generator = present if is_there else np.random.Generator(_bits_for(state))
        generator.bit_generator.state = state
    else:
        is_there = isinstance(present, np.random.RandomState)
        generator = present if is_there else np.random.RandomState(_bits_for(state))
        generator.set_state(state)
    return generator


def _bits_for(state: Any) -> Any:
    """A new bit generator of the kind that has such states."""
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    return kinds[state["bit_generator"]]()
