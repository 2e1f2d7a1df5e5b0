"""Finds the lines of the forward pass at which a spike's values grow beyond their usual size.

Each time that the step leaves a line, the greatest magnitude of that line's last result is noted.
"""

import itertools
import linecache
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxhooks.debug.spikes.rows import as_number
from jaxhooks.debug.watch.choice import OPS, Watchable
from jaxhooks.debug.watch.instrument import Instrument
from jaxhooks.escaping import printable
from jaxhooks.jaxprs.sites import is_users_file
from jaxhooks.programs.tracing import StepCall

_MOST_RESULTS = 128  # each adds a reduction to compile
_MOST_BYTES = 256 << 20  # of a result, which in a scan is stacked before it is reduced


class LinePeaks:
    """The peaks of the lines' results, in some consecutive steps."""

    def __init__(self, instrument: Instrument) -> None:
        self._instrument = instrument
        self._results: dict[str, Watchable] = {}
        self.by_step: dict[int, dict[str, float]] = {}

    def note(self, call: StepCall) -> None:
        results = _results_of_lines(self._instrument.watchables(call, operations=True))
        self._results |= results
        peaks = self._instrument.read(call, dict.fromkeys(results, _peak), in_one_program=True)
        self.by_step[call.step] = {name: as_number(peak) for name, peak in peaks.items()}

    def in_words(self, jumps: Mapping[str, float]) -> list[str]:
        """Names the first line whose result has jumped, and a later one that adds much to that."""
        names = [name for name in self._results if name in jumps]
        if not names:
            return []
        first = names[0]
        most = max(names, key=jumps.__getitem__)
        lines = self._describe("The first values that jumped", first, jumps[first])
        is_elsewhere = self._results[most].traceback[-1] != self._results[first].traceback[-1]
        if is_elsewhere and jumps[most] > 2 * jumps[first]:
            lines += self._describe("Those that jumped most", most, jumps[most])
        return lines

    def _describe(self, lead: str, name: str, times: float) -> list[str]:
        file, line, _ = self._results[name].traceback[-1]
        module = name.removeprefix(OPS).rpartition("/")[0].strip("/")
        within = f", in {module}" if module else ""
        how = f"{times:,.0f} times their usual size" if math.isfinite(times) else "usually zero"
        source = linecache.getline(file, line).strip() or "(no source)"
        return [printable(f"{lead} ({how}) are at {file}:{line}{within}:"), f"    {source}"]


def _results_of_lines(watchables: list[Watchable]) -> dict[str, Watchable]:
    candidates = [
        item
        for item in watchables
        if item.phase == "forward" and item.traceback and 0 < item.nbytes <= _MOST_BYTES
        if jnp.issubdtype(item.dtype, jnp.floating) and is_users_file(item.traceback[-1].file)
    ]
    visits = itertools.groupby(candidates, key=lambda item: item.traceback)
    lasts = [[*operations][-1] for _, operations in visits]
    if len(lasts) > _MOST_RESULTS:
        lasts = [lasts[i] for i in np.linspace(0, len(lasts) - 1, _MOST_RESULTS).astype(int)]
    return {item.name: item for item in lasts}


def _peak(value: jax.Array) -> jax.Array:
    """Among the finite elements, since a mask may be infinite at every step."""
    return jnp.where(jnp.isfinite(value), abs(value), 0).max()
