"""Which dimensions of an export's batch are free, and whether a batch fits them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from jaxhooks import checks
from jaxhooks.escaping import some_of
from jaxhooks.trees import PyTree, describe, is_traced, slash_name, spec_of

Shapes = str | Mapping[str, str] | None
ROWS = "batch"


class FreeShapes:
    """The free dimensions of an export, from its `shapes` and `constraints`."""

    def __init__(self, shapes: Shapes, constraints: str | Iterable[str]) -> None:
        self._shapes = {"": shapes} if isinstance(shapes, str) else shapes or {}
        if not isinstance(self._shapes, Mapping) or not all(
            isinstance(text, str) for pair in self._shapes.items() for text in pair
        ):
            raise TypeError(
                "shapes must be a dict from the names of the batch's arrays to their dimensions, "
                f"such as {{'ids': 'batch, length'}}, but is {shapes!r}."
            )
        if "None" in dimensions_in(self._shapes.values()):
            raise ValueError(
                f"shapes is {shapes!r}, but a free dimension needs a name in the place of None, as "
                "in 'batch, length'."
            )
        self.constraints = checks.names("constraints", constraints)

    def require_arrays_in(self, batches: Collection[PyTree]) -> None:
        known = {
            slash_name(path) for each in batches for path, _ in jax.tree.leaves_with_path(each)
        }
        for name in self._shapes.keys() - known:
            if known == {""}:
                fix = f"The batch is one array, so write shapes={self._shapes[name]!r}"
            else:
                fix = f"Give a dict with some of the names {some_of(sorted(known))}"
            what = f"names {name!r}, which no example batch has" if name else "names no array"
            raise ValueError(f"shapes {what}. {fix}.")

    def require_constraints_on(self, batches: Collection[PyTree]) -> None:
        free = [dimensions_in(self._texts(batch)) for batch in batches]
        for constraint in self.constraints:
            named = dimensions_in([constraint])
            if not any(named <= each for each in free):
                unknown = named.difference(*free) or named
                raise ValueError(
                    f"constraints speaks of {some_of(sorted(unknown))} in {constraint!r}, but the "
                    f"free dimensions are {' or '.join(str(sorted(each)) for each in free)}. Use "
                    "the names that shapes gives to one batch."
                )

    def _texts(self, batch: PyTree) -> list[str]:
        return [
            self._shapes.get(slash_name(path), f"{ROWS}, ..." if getattr(leaf, "ndim", 0) else "")
            for path, leaf in jax.tree.leaves_with_path(batch)
        ]

    def specs_of(self, batch: PyTree) -> list[jax.ShapeDtypeStruct]:
        """The spec of each array of a batch in plain form. One that is not named has free rows."""
        entries = jax.tree.leaves_with_path(batch)
        for path, leaf in entries:
            if not path and isinstance(leaf, Iterable) and not is_traced(leaf):
                raise TypeError(
                    f"The example is {leaf!r:.60}, but must be one batch of arrays. Of a source, "
                    "give next(iter(batches))."
                )
            if not is_traced(leaf):
                raise TypeError(
                    f"batch{keystr(path)} is {leaf!r:.60}, but must be an array of numbers. "
                    "Encode it as numbers, or leave it out."
                )
        given = [(f"batch{keystr(path)}", spec_of(leaf)) for path, leaf in entries]
        if not any(spec.ndim for _, spec in given):
            raise ValueError(
                f"A batch must hold an array with a row for each example, but is {batch!r:.60}."
            )
        texts = self._texts(batch)
        own = [each for each in self.constraints if dimensions_in([each]) <= dimensions_in(texts)]
        try:
            scope = jax.export.SymbolicScope(own)
        except ValueError as error:
            raise ValueError(
                f"constraints cannot be read: {error}. Write, for example, ['length <= 1024']."
            ) from None
        specs = [_free(*each, text, scope) for each, text in zip(given, texts, strict=True)]
        check_free_sizes([(*each, spec) for each, spec in zip(given, specs, strict=True)])
        return specs


def fixed_shapes(batch: PyTree) -> Shapes:
    """The `shapes` that leaves no size of a plain batch free."""
    shapes = {
        slash_name(path): ", ".join(map(str, leaf.shape))
        for path, leaf in jax.tree.leaves_with_path(batch)
    }
    return shapes.get("", shapes)


def dimensions_in(texts: Iterable[str]) -> set[str]:
    """The names in the texts of shapes or constraints, but those of functions such as `max`."""
    return {name for text in texts for name in re.findall(r"\b[^\W\d_]\w*\b(?!\s*\()", text)}


def with_sizes(dimension: str, sizes: Mapping[str, int]) -> int:
    """The size of a dimension such as "2*half + 1", given those of the names in it."""
    text = re.sub(r"\w+", lambda word: str(sizes.get(word[0], word[0])), dimension)
    return int(jax.export.symbolic_shape(text)[0])


def _free(name: str, example: Any, text: str, scope: Any) -> jax.ShapeDtypeStruct:
    try:
        shape = jax.export.symbolic_shape(text, like=example.shape, scope=scope)
        if len(shape) != example.ndim:
            raise ValueError(f"the array has {example.ndim} dimensions, and the text {len(shape)}")
    except ValueError as error:
        raise ValueError(
            f"shapes gives {text!r} to {name}, a {describe(example)}: {str(error).rstrip('.')}. "
            "Give each dimension a name if it is free, and otherwise its size or _."
        ) from None
    return jax.ShapeDtypeStruct(shape, example.dtype)


def has_fixed_sizes(array: Any, spec: jax.ShapeDtypeStruct) -> bool:
    pairs = zip(array.shape, spec.shape, strict=False)
    return array.ndim == spec.ndim and all(type(dim) is not int or n == dim for n, dim in pairs)


def check_free_sizes(entries: Sequence[tuple[str, Any, jax.ShapeDtypeStruct]]) -> dict[str, int]:
    """The size of each free dimension. An entry is an array's name, the array and its spec."""
    found: dict[str, tuple[str, int]] = {}
    for name, array, spec in entries:
        for size, dim in zip(array.shape, spec.shape, strict=True):
            first, first_size = found.setdefault(str(dim), (name, size))
            if size != first_size:
                same = "equally many rows" if str(dim) == ROWS else f"the same {dim}"
                raise ValueError(
                    f"A batch's arrays must have {same}, but {first} has {first_size} and {name} "
                    f"has {size}."
                )
    return {dim: size for dim, (_, size) in found.items() if not dim.isdecimal()}
