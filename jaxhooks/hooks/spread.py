"""A histogram and a norm of an array, computed where its shards are."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.summaries.conversion import BUCKETS, bucket_edges
from jaxhooks.summaries.writer import Histogram, Writer


class Spread(NamedTuple):
    """A few numbers that describe an array's finite values."""

    counts: jax.Array  # in equal buckets from `low` to `high`
    low: jax.Array
    high: jax.Array
    sum: jax.Array
    finite_norm: jax.Array
    norm: jax.Array  # NaN unless every value is finite


@jax.jit
def spread_of(array: jax.Array) -> Spread:
    """Reduces an array of real numbers without gathering it. Also works inside `jit`."""
    values = array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)
    finite = jnp.isfinite(values)
    low = values.min(where=finite, initial=jnp.inf)
    high = values.max(where=finite, initial=-jnp.inf)

    # Near 1, no difference or square overflows. The limits keep 1 / scale a normal number too.
    tiny = np.finfo(values.dtype).tiny
    scale = jnp.clip(jnp.maximum(-low, high), tiny, 1 / tiny)
    scaled = jnp.where(finite, values / scale, 0)
    width = jnp.maximum(high / scale - low / scale, tiny)
    bucket = jnp.clip((scaled - low / scale) / width * BUCKETS, 0, BUCKETS - 1).astype(jnp.int8)
    bucket = jnp.where(finite, bucket, -1)

    # A pass for each bucket: `jnp.histogram` flattens, which gathers, and scatters slowly on TPUs.
    count_type = jnp.int32 if array.size < 2**31 else jnp.float32
    counts = jax.lax.map(
        lambda index: (bucket == index).sum(dtype=count_type), jnp.arange(BUCKETS, dtype=jnp.int8)
    )
    finite_norm = jnp.sqrt(jnp.square(scaled).sum()) * scale
    norm = jnp.where(finite.all(), finite_norm, jnp.nan)
    return Spread(counts, low, high, scaled.sum() * scale, finite_norm, norm)


def write_spreads(writer: Writer, step: int, spreads: Mapping[str, Spread]) -> None:
    """Writes each spread as `histogram/<name>` and `norm/<name>`."""
    spreads = jax.device_get(dict(spreads))
    writer.histograms(step, {f"histogram/{name}": _histogram(s) for name, s in spreads.items()})
    writer.scalars(step, {f"norm/{name}": spread.norm for name, spread in spreads.items()})


def _histogram(spread: Spread) -> Histogram:
    low, high, norm = float(spread.low), float(spread.high), float(spread.finite_norm)
    counts = np.asarray(spread.counts, np.int64)
    if not counts.any():
        return Histogram(counts=counts[:0], edges=np.zeros(0), sum=0.0, sum_squares=0.0)
    if low == high:
        counts = counts.sum(keepdims=True)
    edges = bucket_edges(low, high)
    return Histogram(counts=counts, edges=edges, sum=float(spread.sum), sum_squares=norm * norm)
