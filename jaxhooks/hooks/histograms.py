"""Histograms and norms of the state and of the gradients, computed on the devices."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.debug.watch.instrument import Instrument
from jaxhooks.devices.transfers import fetched
from jaxhooks.notices import notice
from jaxhooks.population.members import curve_name
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context, Hook, state_as_values
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords
from jaxhooks.protocol.views import Program
from jaxhooks.summaries.writer import BUCKETS, Histogram, bucket_edges
from jaxhooks.ties import untied
from jaxhooks.trees import PyTree, slash_name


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
    [array] = fetched([array])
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


def write_spreads(ctx: Context, step: int, spreads: Mapping[str, Spread]) -> None:
    """Writes each as `histogram/<name>` and `norm/<name>`, in a population for each member."""
    spreads = jax.device_get(dict(spreads))
    writer = ctx.writer
    if ctx.population:
        spreads = {
            curve_name(name, member): Spread(*(part[member] for part in spread))
            for name, spread in spreads.items()
            for member in np.flatnonzero(ctx.population.alive).tolist()
        }
    writer.histograms(step, {f"histogram/{name}": _histogram(s) for name, s in spreads.items()})
    writer.scalars(step, {f"norm/{name}": spread.norm for name, spread in spreads.items()})


def _histogram(spread: Spread) -> Histogram:
    low = float(spread.low)
    high = float(spread.high)
    norm = float(spread.finite_norm)
    counts = np.asarray(spread.counts, np.int64)
    if not counts.any():
        return Histogram(counts=counts[:0], edges=np.zeros(0), sum=0.0, sum_squares=0.0)
    if low == high:
        counts = counts.sum(keepdims=True)
    edges = bucket_edges(low, high)
    return Histogram(counts=counts, edges=edges, sum=float(spread.sum), sum_squares=norm * norm)


class HistogramHook(Hook):
    """Writes `histogram/<name>` and `norm/<name>` for floating-point leaves of the state.

    Both are computed on the devices, so a sharded state is never gathered.

    A histogram has the finite values in 30 buckets, and a norm is NaN if any value is not finite.
    Complex leaves are passed over. The first time that it is due, it compiles a reduction for each
    shape.

    Args:
        leaves: a regular expression to search for in names such as `params/Dense_0/kernel`.
            The default takes every floating-point leaf, the optimizer's too.
    """

    needs_workdir = "or_writers"

    def __init__(self, leaves: str = "", **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        wanted = f"leaves must be a regular expression, such as '^params/', but is {leaves!r}"
        if not isinstance(leaves, str):
            raise TypeError(f"{wanted}.")
        try:
            self._pattern = re.compile(leaves)
        except re.error as error:
            raise ValueError(f"{wanted}: {error}.") from None

    def begin(self, ctx: Context) -> None:
        names = list(_floating_leaves(state_as_values(ctx)[0]))
        if not any(map(self._pattern.search, names)):
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise ValueError(
                f"HistogramHook's leaves={self._pattern.pattern!r} matches no floating-point leaf "
                f"of the state. Those are: {listed or 'none'}."
            )

    def at_pause(self, ctx: Context) -> None:
        leaves = _floating_leaves(state_as_values(ctx)[0])
        # Every process takes part in the reductions. Leaves of one shape share a compilation.
        spread: Callable[[jax.Array], Spread] = spread_of
        if ctx.population:
            spread = jax.jit(_spread_of_rows, out_shardings=jax.NamedSharding(ctx.mesh, jax.P()))
        spreads = {name: spread(leaves[name]) for name in leaves if self._pattern.search(name)}
        write_spreads(ctx, ctx.step, spreads)


def _floating_leaves(state: PyTree) -> dict[str, jax.Array]:
    return {
        slash_name(path) or "state": leaf
        for path, leaf in jax.tree.leaves_with_path(untied(state))
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
    }


class GradientHook(Hook):
    """Writes `histogram/grads/<name>` and `norm/grads/<name>` for each parameter's gradient.

    It warns, once for each, of parameters whose gradient is all zeros. A step that is due is
    computed twice, and the others cost nothing. `make_step` marks its gradients; in a step of your
    own, call `jh.debug.tap("grads", grads)`.
    """

    needs_workdir = "or_writers"

    def __init__(self, **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        if self.schedule.at_end:
            raise ValueError(
                "GradientHook cannot take at_end=True: at a stop there is no step left to look "
                "into. Give every_steps or every_secs."
            )

    def begin(self, ctx: Context) -> None:
        self._instrument = Instrument()
        self._noted: set[str] = set()

    def on_compile(self, ctx: Context, program: Program) -> None:
        if not self._gradients(program.call):
            raise ValueError(
                "GradientHook finds no gradients in the step. Build it with make_step, or call "
                "jh.debug.tap('grads', grads) in it."
            )

    def before_step(self, ctx: Context, call: StepCall) -> None:
        spread = _spread_of_slots if ctx.population else _spread
        spreads = self._instrument.read(call, dict.fromkeys(self._gradients(call), spread))
        write_spreads(ctx, call.step, spreads)
        zero = {name for name, s in spreads.items() if not np.any([s.low, s.high, s.norm])}
        zero -= self._noted
        self._noted |= zero
        if zero:
            notice(
                "zero-gradient",
                f"These gradients are all zeros at step {call.step}: {', '.join(sorted(zero))}. "
                "If the loss does not depend on those parameters, freeze or remove them.",
            )

    def _gradients(self, call: StepCall) -> list[str]:
        return [tap.name for tap in self._instrument.gradients(call)]


def _spread(gradient: jax.Array) -> Spread:
    spread: Spread = spread_of(jnp.abs(gradient) if jnp.iscomplexobj(gradient) else gradient)
    return spread


_spread_of_rows = jax.vmap(_spread)


def _spread_of_slots(gradient: jax.Array) -> Spread:
    """A population's taps have an axis of devices, and one of the slots on each."""
    spread: Spread = _spread_of_rows(jax.lax.collapse(gradient, 0, 2))
    return spread
