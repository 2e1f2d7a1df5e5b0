"""What a job has recorded, and whether a replay gives the same."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from etils import epath

from jaxhooks import exact_json
from jaxhooks.checkpointing.loading import check_leaves, match_leaves
from jaxhooks.checkpointing.manifest import Manifest
from jaxhooks.data.orders import MOST_PERMUTED
from jaxhooks.data.positions import Position
from jaxhooks.engine.journal import ChangedMembers, Event, Journal, ReplacedState, SetValues
from jaxhooks.errors import FAILURES, DamagedCheckpointError
from jaxhooks.exact_json import Json
from jaxhooks.hooks.reporting import reductions_in
from jaxhooks.population.members import curve_name
from jaxhooks.protocol.views import Run
from jaxhooks.reader import WorkdirReader
from jaxhooks.summaries.series import Series
from jaxhooks.trees import PyTree, Skeleton
from jaxhooks.workdir.lock import Start


class Evidence:
    """What a workdir held when this object was made. It is empty for a job with no workdir.

    Attributes:
        checkpoints: the complete ones, by step.
        journal: the newest checkpoint's.
        wraps: False if `jh.epochs` gave the job no rows that were left over from an epoch.
        most_permuted: which order of rows the job has from `jh.epochs`.
        first_rows: a sample of this process's first batch, if that is known.
        windows: how the job's summaries reduce the steps since their last point.
    """

    def __init__(self, workdir: epath.Path | None, member: int | None) -> None:
        self.checkpoints: dict[int, Manifest] = {}
        self.curves: Mapping[str, Series] = {}
        self.journal = Journal()
        self.windows = {"last", "mean"}
        self.start: Start | None = None
        self.wraps = True
        self.most_permuted: int | None = MOST_PERMUTED
        self.first_rows: list[int] = []
        self._reader = None if workdir is None else WorkdirReader(workdir)
        if self._reader is None:
            return
        whole = self._reader.history
        self.curves = whole if member is None else whole.member(member)
        self.start = self._reader.start
        self.checkpoints = self._reader.checkpoints
        record = self._reader.record
        if record:
            self.journal = Journal.from_json(record.get("course"))
            cut = record["data"][0].get("cut") or {}  # older checkpoints lack it, or its `wraps`
            self.wraps = "wraps" in cut
            self.most_permuted = Position.from_json(record["data"][0]).most_permuted
            if len(record["data"]) == jax.process_count():
                self.first_rows = record["data"][jax.process_index()].get("first_rows", [])
            self.windows = reductions_in(record["hooks"])

    @property
    def last_step(self) -> int:
        steps = [*self.checkpoints, *(int(curve.steps[-1]) for curve in self.curves.values())]
        return max([*steps, (self.start and self.start.last_step) or 0])

    @property
    def has_failed(self) -> bool:
        return self.start is not None and self.start.reason in FAILURES

    def events_after(self, step: int) -> list[Event]:
        """Those that the checkpoint of that step, or the initial state, does not yet include."""
        record = self._reader.record_at(step) if self._reader else {}
        known = Journal.from_json(record.get("course"))
        # The journal may since have forgotten the values that were set there.
        forgotten = [ReplacedState(event.step) for event in known.of_kind(SetValues)]
        included = [*map(_comparable, [*known.events, *forgotten])]
        later = (event for event in self.journal.events if event.step >= step)
        made = len(known.changes_of_members(step))
        return [
            replace(event, changes=event.changes[made:])
            if isinstance(event, ChangedMembers) and event.step == step
            else event
            for event in later
            if _comparable(event) not in included
        ]

    def replacement(self, first: int, last: int) -> int | None:
        """A step up to `last` after which a hook replaced the state, unknown to `first`'s save."""
        events = (each for each in self.events_after(first) if isinstance(each, ReplacedState))
        return next((each.step for each in events if each.step <= last), None)

    def is_state_changed_at(self, step: int) -> bool:
        """Whether a hook changed it after that step, perhaps after its checkpoint was saved."""
        events = (event for event in self.journal.events if event.step == step)
        return any(
            isinstance(event, ReplacedState | SetValues | ChangedMembers) for event in events
        )


def _comparable(event: Event) -> tuple[type, Json]:
    if isinstance(event, ChangedMembers):  # later changes of a step come after the earlier ones
        return ChangedMembers, [event.step, len(event.changes)]
    return type(event), exact_json.encode(vars(event))


class Verifier:
    """Compares a replay from the step `first` with the evidence.

    Attributes:
        confirmed: the last step at which something was the same as in the job, or 0.
        difference: the first that was found, in words.
    """

    def __init__(self, evidence: Evidence, first: int, member: int | None) -> None:
        self.confirmed = 0
        self.difference = ""
        self._evidence = evidence
        self._first = first
        self._member = member
        self._names: set[str] = set()
        self._sums: dict[str, tuple[float, list[tuple[int, float]]]] = {}

    def next_chance(self, step: int) -> int | None:
        """The first step from that one on for which the job has recorded anything."""
        curves = self._evidence.curves
        skipped = int("mean" in self._evidence.windows)
        found = [at for at in self._evidence.checkpoints if at >= step]
        for steps in (curves[name].steps for name in self._names if name in curves):
            later = steps[bisect.bisect_right(steps, self._first) + skipped :]
            found += later[later >= step][:1].tolist() or steps[steps >= step][:1].tolist()
        return min(found, default=None)

    def compare_metrics(self, run: Run) -> None:
        found: list[tuple[int, str, float, float]] = []
        for name, rows in run.metrics.items():
            rows = rows if self._member is None else rows[:, self._member]
            if rows[0].size == 1 and rows.dtype.kind != "c":
                self._names.add(name)
                values = rows.ravel().astype(np.float64)
                found += self._with_curve(name, run.steps, values)
                found += self._with_checkpoints(name, run.steps, values)
        if found and not self.difference:
            step, name, value, recorded = min(found)
            self.difference = (
                f"at step {step} the metric {name!r} is {value:.9g}, and the job recorded "
                f"{recorded:.9g}"
            )

    def compare_state(self, step: int, state: PyTree) -> None:
        manifest = self._evidence.checkpoints.get(step)
        # In a population, the other members do not count.
        if manifest and not self._evidence.is_state_changed_at(step) and self._member is None:
            try:
                numbers = match_leaves(manifest, state)
                check_leaves(manifest, dict(zip(numbers, Skeleton.split(state)[1], strict=True)))
                self.confirmed = step
            except (DamagedCheckpointError, ValueError) as error:
                leaf = str(error).removesuffix(" fails its checksum")
                leaf = leaf if isinstance(error, DamagedCheckpointError) else "the state"
                self.difference = self.difference or f"at step {step} {leaf} is not as it was saved"

    def _with_checkpoints(
        self, name: str, steps: np.ndarray, values: np.ndarray
    ) -> list[tuple[int, str, float, float]]:
        key = name if self._member is None else curve_name(name, self._member)
        found = []
        for step, manifest in self._evidence.checkpoints.items():
            is_copied = self._evidence.journal.changes_of_members(step)  # with its source's metrics
            if steps[0] <= step <= steps[-1] and key in manifest.metrics and not is_copied:
                value = float(values[step - steps[0]])
                recorded = manifest.metrics[key]
                if _are_same(value, recorded):
                    self.confirmed = max(self.confirmed, step)
                else:
                    found.append((step, name, value, recorded))
        return found

    def _with_curve(
        self, name: str, steps: np.ndarray, values: np.ndarray
    ) -> list[tuple[int, str, float, float]]:
        """A point is that step's value, or the mean since one of the last two points."""
        curve = self._evidence.curves.get(name)
        if curve is None:
            return []
        windows = self._evidence.windows
        found = []
        total, marks = self._sums.get(name, (0.0, [(self._first, 0.0)]))
        with np.errstate(invalid="ignore", over="ignore"):
            sums = total + values.cumsum()
        for at in range(*np.searchsorted(curve.steps, [steps[0], steps[-1] + 1])):
            step = int(curve.steps[at])
            recorded = float(curve.values[at])
            value = float(values[step - steps[0]])
            so_far = float(sums[step - steps[0]])
            means = [(so_far - then) / (step - since) for since, then in marks[::-1]]
            is_mean = "mean" in windows and any(math.isclose(x, recorded) for x in means)
            can_tell = "mean" not in windows or (len(marks) > 1 and math.isfinite(so_far))
            if _are_same(value, recorded) or is_mean:
                self.confirmed = max(self.confirmed, step)
            elif can_tell and "function" not in windows:
                found.append((step, name, value if "last" in windows else means[0], recorded))
            marks = [marks[-1], (step, so_far)]
        self._sums[name] = float(sums[-1]), marks
        return found


def _are_same(value: float, recorded: float) -> bool:
    return value == recorded or (math.isnan(value) and math.isnan(recorded))
