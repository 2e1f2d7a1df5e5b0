"""Replays the steps around a spike, and says what has caused it."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.debug.dataset_rows import dataset_sentence, in_dataset, rows_in_words
from jaxhooks.debug.spikes.lines import LinePeaks
from jaxhooks.debug.spikes.rows import Culprits, RowMixer, as_number, measure_of, search
from jaxhooks.debug.watch.instrument import Instrument
from jaxhooks.debug.watch.taps import tap
from jaxhooks.devices.transfers import fetched
from jaxhooks.escaping import printable
from jaxhooks.programs.tracing import StepCall
from jaxhooks.protocol.hook import Context
from jaxhooks.trees import PyTree, Skeleton, slash_name, spec_of

STEPS_BACK = 10
_LEAST_JUMP = 3  # of a gradient's norm or a line's peak, over its median in the steps before
_CALM = 0.25  # a value is normal while it is less than this share of the way up to the spike
_LEAST_RUNS = 64  # that the search for rows may take. With many rows, a third as many as those.
_MOST_LISTED = 8
_CHANGES = "jaxhooks-changes"


@dataclass(frozen=True)
class Explanation:
    """As the fields of `Spike`, and in `text`, the lines of a report."""

    text: str
    rows: tuple[int, ...] = ()
    update: int | None = None
    layers: tuple[str, ...] = ()
    dataset_rows: tuple[int, ...] = ()


class Explainer:
    """Keeps what it has compiled, for a job's later spikes."""

    def __init__(self, metric: str) -> None:
        self._metric, self._instrument = metric, Instrument()
        self._with_changes = functools.cache(_with_changes)

    def explain(
        self,
        ctx: Context,
        step: int,
        median: float,
        threshold: float,
        keep: Callable[[StepCall], str],
        time_limit: float,
    ) -> Explanation:
        """`keep` gets the step, and says where it is kept. Raises `ReplayError`."""
        inquiry = _Inquiry(self._instrument, self._with_changes, self._metric, step, median)
        kept = []

        def look(call: StepCall) -> None:
            if inquiry.spiked is None:
                kept.append(keep(call))
                inquiry.begin(call)
            else:
                inquiry.follow(call, ctx.settings.batch_sharding, threshold)

        ctx.look_back([step, *range(max(1, step - STEPS_BACK), step + 1)], look, time_limit)
        found = inquiry.conclusion(threshold, functools.partial(in_dataset, ctx, step))
        return replace(found, text="\n".join(filter(None, [found.text, *kept])))


class _Inquiry:
    """Sees the step that spiked, and then each step up to it in order."""

    def __init__(
        self,
        instrument: Instrument,
        with_changes: Callable[[Any], Any],
        metric: str,
        step: int,
        median: float,
    ) -> None:
        self.spiked: StepCall | None = None  # its batch and keywords outlast the replay
        self._instrument, self._with_changes = instrument, with_changes
        self._metric, self._step, self._median = metric, step, median
        self._values: dict[int, float] = {}  # of the spike's batch, on the state that a step got
        self._norms: dict[int, dict[str, float]] = {}
        self._are_gradients = True
        self._peaks = LinePeaks(instrument)
        self._earlier_batch: PyTree = None
        self._culprits: Culprits | None = None
        self._rows = 0
        self._are_rows_of_dataset = False
        self._with_earlier_batch = math.nan

    def begin(self, call: StepCall) -> None:
        self.spiked = replace(call, state=None)

    def follow(self, call: StepCall, batch_sharding: Any, threshold: float) -> None:
        assert self.spiked is not None
        self._values[call.step] = self._measure(replace(self.spiked, state=call.state))
        self._norms[call.step] = self._norms_of(call)
        self._peaks.note(call)
        if call.step < self._step:
            self._earlier_batch = call.batch
        elif self._values[call.step] > threshold and self._update(threshold) is None:
            mixer = RowMixer(self._instrument, call, batch_sharding)
            measure, self._rows = functools.partial(mixer.measure, self._metric), mixer.rows
            self._are_rows_of_dataset = mixer.is_by_first_axis
            most_runs = max(_LEAST_RUNS, mixer.rows // 3)
            self._culprits = search(measure, mixer.rows, most_runs, self._calm)
            if not self._culprits.rows and len(self._values) > 1:
                self._with_earlier_batch = self._measure(replace(call, batch=self._earlier_batch))

    def conclusion(
        self, threshold: float, in_dataset: Callable[[tuple[int, ...]], tuple[int, ...]]
    ) -> Explanation:
        step, update, value = self._step, self._update(threshold), self._values[self._step]
        if value <= threshold:
            return Explanation(
                f"Replayed, the step gives {value:g}, so training is not reproducible: the batches "
                "or what hooks feed may have changed, or a device may be faulty."
            )
        rows, cause = self._blame_batch() if update is None else ((), self._blame_update(update))
        dataset_rows = in_dataset(rows) if rows and self._are_rows_of_dataset else ()
        at = update if update is not None and _jumps(self._norms, update, update) else step
        jumps = _jumps(self._norms, at, update or step)
        what = "gradients" if self._are_gradients else "changes of the state"
        lines = [cause, dataset_sentence(dataset_rows)] if dataset_rows else [cause]
        if jumps:
            listed = _some(
                f"{printable(name)} ({times:,.0f} times)" for name, times in jumps.items()
            )
            lines.append(f"The {what} that jumped at step {at}: {listed}.")
        lines += self._peaks.in_words(_jumps(self._peaks.by_step, step, update or step))
        return Explanation("\n".join(lines), rows, update, (*jumps,), dataset_rows)

    @property
    def _calm(self) -> float:
        return self._median + _CALM * (self._values[self._step] - self._median)

    def _update(self, threshold: float) -> int | None:
        """The step after which the spike's batch has risen most, if it was normal before."""
        calm = [step for step, value in self._values.items() if value < self._calm]
        if not calm or self._values[self._step] <= self._median:
            return None
        floor = abs(self._median)  # so that what is as good as normal counts as that
        above = {at: max(value - self._median, floor) for at, value in self._values.items()}
        update = max(range(min(calm), self._step), key=lambda at: above[at + 1] / above[at])
        # Keys in the state, as of dropout, can make a bad batch seem far better at one step.
        before = [value for at, value in self._values.items() if at <= update]
        return update if np.median(before) <= threshold else None

    def _blame_update(self, update: int) -> str:
        return (
            f"The update of step {update} has caused it. The batch of step {self._step} gives "
            f"{self._values[update]:g} before that update, and {self._values[update + 1]:g} after."
        )

    def _blame_batch(self) -> tuple[tuple[int, ...], str]:
        found, before = self._culprits, self._with_earlier_batch
        if found and found.rows:
            rows = rows_in_words(found.rows)
            more = "" if found.is_complete else ", and perhaps others"
            return found.rows, (
                f"The batch has caused it: {rows} of its {self._rows}{more}. "
                f"A batch of some of its other rows gives {found.rest:g}."
            )
        if before < self._calm:
            rows_named = tuple(range(self._rows))
            return rows_named, f"The whole batch has caused it: the one before gives {before:g}."
        if len(self._values) == 1:
            return (), "No rows stand out, and the steps before it cannot be replayed."
        return (), (
            f"Neither the batch nor one of the {len(self._values) - 1} updates before it has "
            "caused it. Look at the step's key, at what hooks feed, and at earlier updates."
        )

    def _measure(self, call: StepCall) -> float:
        return measure_of(self._instrument, call, self._metric)

    def _norms_of(self, call: StepCall) -> dict[str, float]:
        """Of the gradients if the step marks them, as `make_step` does, or else of its changes."""
        names = [item.name for item in self._instrument.gradients(call)]
        if not names:
            call, self._are_gradients = replace(call, fn=self._with_changes(call.fn)), False
            names = [w.name for w in self._instrument.watchables(call) if _CHANGES in w.name]
        norms = self._instrument.read(call, dict.fromkeys(names, _norm))
        return {name.partition("/")[2] or name: as_number(norm) for name, norm in norms.items()}


def _jumps(sizes: Mapping[int, Mapping[str, float]], step: int, before: int) -> dict[str, float]:
    """By how many times each of that step's sizes exceeds its usual, the most first."""
    earlier = [each for at, each in sizes.items() if at < before]
    jumps = {}
    for name, size in sizes[step].items():
        usual = float(np.median([each[name] for each in earlier if name in each] or [np.inf]))
        if size > _LEAST_JUMP * usual:
            jumps[name] = size / usual if usual else math.inf
    return dict(sorted(jumps.items(), key=lambda jump: -jump[1]))


def _with_changes(step_fn: Callable[..., Any]) -> Callable[..., Any]:
    def step(state: PyTree, batch: PyTree, **keywords: Any) -> Any:
        skeleton, before = Skeleton.split(state)
        state, metrics = step_fn(state, batch, **keywords)
        after = Skeleton.split(state)[1]
        for path, old, new in zip(skeleton.traced_paths, before, after, strict=True):
            if jnp.issubdtype(spec_of(old).dtype, jnp.inexact):
                tap(f"{_CHANGES}/{slash_name(path) or 'state'}", jnp.subtract(*fetched([new, old])))
        return state, metrics

    return step


def _norm(value: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(abs(value).astype(jnp.float32)).sum())


def _some(words: Iterable[str]) -> str:
    listed = list(words)
    more = f" and {len(listed) - _MOST_LISTED} more" if listed[_MOST_LISTED:] else ""
    return ", ".join(listed[:_MOST_LISTED]) + more
