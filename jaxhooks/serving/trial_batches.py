"""Makes batches of several sizes from an export's example, to check the export on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.serving.shapes import dimensions_in, with_sizes
from jaxhooks.trees import describe

Sizes = Mapping[str, int]  # by the name of each free dimension


def trial_batches(
    example: Sequence[Any], specs: Sequence[Any], constraints: Sequence[str]
) -> list[list[np.ndarray]]:
    """The example, and for each free dimension a batch with the least other size that is found.

    `example` and `specs` are a batch's arrays in order. All batches keep the `constraints`, so an
    example that breaks one is resized first.
    """
    own = _sizes_of(example, specs)
    bounds = [int(number) for number in re.findall(r"\b\d+\b", " ".join(constraints))]
    specs = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
    identity = jax.jit(jax.export.export(jax.jit(lambda *arrays: arrays))(*specs).call)

    def fits(sizes: Sizes) -> bool:
        try:
            fixed = [jax.ShapeDtypeStruct(_shape(spec, sizes), spec.dtype) for spec in specs]
            if constraints:
                identity.lower(*fixed).compile()  # which is when JAX checks them
        except ValueError:
            return False
        return True

    nearby = [other for name in own for other in _variations(own, name, bounds)]
    usual = next(filter(fits, [own, *nearby]), None)
    if usual is None:
        raise ValueError(
            f"The example batch is {', '.join(map(describe, example))}, which breaks the "
            f"constraints {[*constraints]}. The export is checked on it, so give one that keeps "
            "them."
        )
    chosen = [usual]
    for name in usual:
        other = next(filter(fits, _variations(usual, name, bounds)), None)
        if other is not None and other not in chosen:
            chosen.append(other)
    values = list(map(_values, example, specs))
    return [
        [_resized(array, _shape(spec, sizes)) for array, spec in zip(values, specs, strict=True)]
        for sizes in chosen
    ]


def _variations(sizes: Sizes, name: str, bounds: Sequence[int]) -> Iterator[Sizes]:
    """`sizes` with others for `name`, the least first. Last come those that change all sizes."""
    size = sizes[name]
    others = {1, 2, size // 2, size - 1, size + 1, 2 * size, *bounds}
    for other in sorted(others - {0, size}):
        yield {**sizes, name: other}
    yield {each: 2 * value for each, value in sizes.items()}


def _sizes_of(example: Sequence[Any], specs: Sequence[Any]) -> Sizes:
    """The example's free sizes. JAX takes only dimensions that give them one by one, linearly."""
    dimensions = [
        (str(dimension), size)
        for array, spec in zip(example, specs, strict=True)
        for dimension, size in zip(spec.shape, np.shape(array), strict=True)
    ]
    sizes: dict[str, int] = {}
    for _ in dimensions:
        for text, size in dimensions:
            unknown = dimensions_in([text]) - sizes.keys()
            if len(unknown) == 1:
                (name,) = unknown
                at_1, at_2, at_3 = (with_sizes(text, sizes | {name: n}) for n in (1, 2, 3))
                if at_2 - at_1 == at_3 - at_2 != 0:
                    sizes[name] = max(1, 1 + (size - at_1) // (at_2 - at_1))
    return sizes


def _shape(spec: Any, sizes: Sizes) -> tuple[int, ...]:
    return tuple(with_sizes(str(dimension), sizes) for dimension in spec.shape)


def _values(leaf: Any, spec: Any) -> np.ndarray:
    """An array of the example on the host. Where this process has no values, some are made up."""
    is_elsewhere = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    if not is_elsewhere and not isinstance(leaf, jax.ShapeDtypeStruct) and np.size(leaf):
        return np.asarray(jax.device_get(leaf)).astype(spec.dtype)
    fractions = np.random.default_rng(0).random([max(1, size) for size in leaf.shape])
    is_whole = not jnp.issubdtype(spec.dtype, jnp.inexact)
    return np.asarray(np.round(fractions) if is_whole else fractions).astype(spec.dtype)


def _resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cuts or repeats an array along each axis, so that it holds only the example's values."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
