"""Shares out the time of a profiler's trace among a step's lines.

All of this process's devices make one timeline. Each moment goes in equal parts to the operations
that compute in it. It goes to a collective only if none does, so waiting for a slower device counts
as that device's work. A loop gets the moments between its operations, and the rest is idle.
"""

import bisect
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxhooks.debug.costing.hlo import CONTAINERS, Hlo
from jaxhooks.debug.costing.sources import NO_SOURCE
from jaxhooks.debug.costing.tables import NO_LINE, Tallies, TimeTable

_MOST_SLOWDOWN = 2
_IDLE = "idle"
_END = "end: "  # a CPU's event for the end of an operation that went on in other threads
_COMPUTING, _COLLECTIVE, _CONTAINER = range(3)


class _Span(NamedTuple):
    start: float
    end: float
    operation: str
    device: object
    program: object


def time_table(hlo: Hlo, folder: Path, untraced_secs: float = math.inf) -> TimeTable:
    """From the trace that JAX has written under `folder`, with a dispatch for each step.

    If a step takes less than that when it is not traced, all times are scaled down to it.
    """
    (path,) = folder.rglob("*.xplane.pb")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of JAX 0.12's own class for stats
        spans = _spans(hlo, jax.profiler.ProfileData.from_file(str(path)))
    if not spans:
        return TimeTable(missing="No times: this backend's trace names none of the operations.")
    steps = _count_steps(hlo, spans)
    tallies = Tallies()
    parts = dict.fromkeys(("forward", "backward", "optimizer", "collectives", "other", _IDLE), 0.0)
    times = _exclusive_times(hlo, spans)
    traced_secs = sum(times.values()) / 1e9 / steps
    slowdown = max(1, traced_secs / untraced_secs)
    for name, nanoseconds in times.items():
        secs = nanoseconds / 1e9 / steps / slowdown
        instruction = hlo.by_name.get(name)
        if instruction is None or _is_loop_over_steps(hlo, instruction):
            parts[_IDLE] += secs
            tallies.add(secs, NO_SOURCE, "", _IDLE)
            continue
        for (source, operation), share in hlo.shares_of_work(instruction).items():
            parts["collectives" if hlo.is_collective(instruction) else source.phase] += secs * share
            row = "optimizer" if source.phase == "optimizer" else NO_LINE
            tallies.add(secs * share, source, operation, row)
    missing = hlo.missing
    if slowdown > _MOST_SLOWDOWN:
        missing += (
            f"Tracing slowed the step {slowdown:.0f} times, so tiny operations weigh too much."
        )
    return TimeTable(tallies.by_line(), parts, tallies.by_module(), missing)


def _is_loop_over_steps(hlo: Hlo, instruction: Any) -> bool:
    """Its own moments are those in which no operation of a step runs."""
    return instruction.opcode in CONTAINERS and hlo.source(instruction) == NO_SOURCE


def _spans(hlo: Hlo, profile: Any) -> list[_Span]:
    """Those of the step's program. A job with several shapes has several of that name."""
    spans: dict[Any, _Span] = {}
    ends: dict[Any, tuple[float, Any]] = {}
    starts: dict[Any, list[float]] = {}  # by thread and device
    for number, (thread, name, event, stats) in enumerate(_events(profile)):
        end = event.start_ns + event.duration_ns
        if event.name.startswith(_END):
            ends[stats.get("_c")] = end, thread
        elif name and name in hlo.by_name and stats.get("hlo_module") in (hlo.module.name, None):
            device = stats.get("device_ordinal", thread[0])
            span = _Span(event.start_ns, end, name, device, stats.get("program_id"))
            spans[stats.get("_p", (number,))] = span
            bisect.insort(starts.setdefault((thread, device), []), span.start)
    for key in ends.keys() & spans.keys():
        span, (end, thread) = spans[key], ends[key]
        # The thread that finishes an operation may run the next ones before it notes that end.
        own = starts.get((thread, span.device), [])
        later = bisect.bisect_right(own, span.end)
        is_loop = hlo.by_name[span.operation].opcode in CONTAINERS
        end = end if is_loop else min([end, *own[later : later + 1]])
        spans[key] = span._replace(end=max(span.end, end))
    first = min(spans.values(), key=lambda span: span.start, default=None)
    return [span for span in spans.values() if first and span.program == first.program]


def _count_steps(hlo: Hlo, spans: list[_Span]) -> int:
    """How often one device has run the outermost operations, which a step runs once."""
    outermost = {each.name for each in hlo.computations[hlo.module.entry_id].instructions}
    runs = Counter((x.device, x.operation) for x in spans if x.operation in outermost)
    return min(runs.values(), default=1)


def _events(profile: Any) -> Iterator[tuple[tuple[str, int], str | None, Any, dict[str, Any]]]:
    """Each event with its plane and line, and its operation's name. An accelerator has a plane."""
    planes = list(profile.planes)
    of_devices = [plane for plane in planes if re.match("/device:[GT]PU", plane.name)]
    for plane in of_devices or planes:
        for number, line in enumerate(plane.lines):
            for event in line.events:
                stats = dict(event.stats)
                name = stats.get("hlo_op")
                if name is None and line.name == "XLA Ops":  # a TPU's, named by their text
                    name = event.name.removeprefix("%").partition(" ")[0]
                yield (plane.name, number), name, event, stats


def _exclusive_times(hlo: Hlo, spans: list[_Span]) -> dict[str, float]:
    """Nanoseconds by operation, which add up to the time from the first start to the last end."""
    ranks = {name: _rank(hlo, name) for name in {span.operation for span in spans}}
    edges = [(span.start, 1, span.operation) for span in spans]
    edges += [(span.end, -1, span.operation) for span in spans]
    running: list[Counter[str]] = [Counter() for _ in range(_CONTAINER + 1)]
    times: dict[str, float] = dict.fromkeys([*ranks, _IDLE], 0.0)
    before = min(span.start for span in spans)
    for now, change, name in sorted(edges):
        if now > before:
            active = next(filter(None, running), None) or Counter([_IDLE])
            for each, count in active.items():
                times[each] += (now - before) * count / active.total()
            before = now
        own = running[ranks[name]]
        own[name] += change
        if not own[name]:
            del own[name]
    return times


def _rank(hlo: Hlo, name: str) -> int:
    instruction = hlo.by_name[name]
    if instruction.opcode in CONTAINERS:
        return _CONTAINER
    return _COLLECTIVE if hlo.is_collective(instruction) else _COMPUTING
