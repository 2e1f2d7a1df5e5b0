"""What is in an array, in a dozen numbers that are computed on the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.devices.reductions import reduce_together
from jaxhooks.trees import as_numbers, describe, is_traced

COUNTS = ("nan", "neg_inf", "negative", "zero", "positive", "pos_inf")
STATISTICS = ("min", "max", "mean", "variance")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NumericSummary:
    """How many elements of each kind an array has, and statistics of the finite ones.

    The six counts add up to `count`. With no finite element, `min` is inf, `max` is -inf, and
    `mean` and `variance` are NaN. It is a pytree whose `dtype` and `shape` are static.

    The numbers match those of TensorFlow's debugger. They are computed in float32, scaled so that
    the mean cannot overflow, or in float64 if x64 is on.
    """

    nan: Any
    neg_inf: Any
    negative: Any
    zero: Any
    positive: Any
    pos_inf: Any
    min: Any
    max: Any
    mean: Any
    variance: Any
    dtype: np.dtype[Any] = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        """One line, such as `float32[3]: 1 NaN, min -2, max 4, mean 1, std 3`."""
        if np.ndim(self.mean) or isinstance(self.mean, jax.core.Tracer):
            return repr(self)
        if self.count == 1:
            only = math.inf if self.pos_inf else -math.inf if self.neg_inf else self.mean
            return f"{describe(self)}: {float(only):.7g}"
        kinds = {"NaN": self.nan, "-inf": self.neg_inf, "+inf": self.pos_inf, "zero": self.zero}
        parts = [f"{int(number)} {kind}" for kind, number in kinds.items() if number]
        if self.min <= self.max:
            std = math.sqrt(self.variance)
            figures = {"min": self.min, "max": self.max, "mean": self.mean, "std": std}
            parts += [f"{label} {float(figure):.4g}" for label, figure in figures.items()]
        return f"{describe(self)}: {', '.join(parts) or 'empty'}"


def numeric_summary(x: Any) -> NumericSummary:
    """The summary of an array, computed where the array is. It also works under `jit` and `vmap`.

    Complex numbers count by their magnitude, and random keys by their bits.
    """
    if not (is_traced(x) or isinstance(x, bool | complex)):
        raise TypeError(
            f"numeric_summary takes one array, but got a {type(x).__name__}. "
            "For a pytree, use jax.tree.map(numeric_summary, tree)."
        )
    summary: NumericSummary = _summarise(x)
    return summary


@jax.jit
def _summarise(array: jax.Array) -> NumericSummary:
    array = as_numbers(array)
    x = (abs(array) if jnp.iscomplexobj(array) else array).astype(float)
    finite = jnp.isfinite(x)
    kinds = {
        "nan": jnp.isnan(x),
        "neg_inf": jnp.isneginf(x),
        "negative": finite & (x < 0),
        "zero": x == 0,
        "positive": finite & (x > 0),
        "pos_inf": jnp.isposinf(x),
    }
    counter = jnp.int32 if x.size < 2**31 else float
    low, high, *counts = reduce_together(
        [
            (jnp.where(finite, x, jnp.inf), math.inf, jnp.minimum),
            (jnp.where(finite, x, -jnp.inf), -math.inf, jnp.maximum),
            *((mask.astype(counter), 0, jnp.add) for mask in kinds.values()),
        ]
    )
    if x.dtype == jnp.float64:
        mean, variance = jnp.mean(x, where=finite), jnp.var(x, where=finite)
    else:
        # Sums of large values would overflow. Dividing by a power of two loses no digit.
        _, exponent = jnp.frexp(jnp.maximum(abs(low), abs(high)))
        scale = jnp.ldexp(1.0, jnp.clip(exponent, -100, 100))
        scaled = x / scale
        # The clip gives a constant array its exact mean, and so no variance.
        centre = jnp.clip(jnp.mean(scaled, where=finite), low / scale, high / scale)
        mean = centre * scale
        variance = jnp.mean(jnp.square(scaled - centre), where=finite) * scale * scale
    return NumericSummary(
        **dict(zip(kinds, counts, strict=True)),
        min=low,
        max=high,
        mean=mean,
        variance=variance,
        dtype=array.dtype,
        shape=array.shape,
    )
