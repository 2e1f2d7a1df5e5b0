"""All that the page knows of one job, whether from a workdir or from a result."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from jaxhooks.errors import FAILURES
from jaxhooks.goal import Directions
from jaxhooks.notices import Notice
from jaxhooks.reader import WorkdirReader
from jaxhooks.reports.endings import start_in_words
from jaxhooks.summaries.json_lines import Rewind, log_names
from jaxhooks.summaries.series import History, is_event, is_timing, joined, series_of
from jaxhooks.workdir.goodput import Goodput
from jaxhooks.workdir.last_steps import LastSteps
from jaxhooks.workdir.lock import Start
from jaxhooks.workdir.traces import StoredCosts


@dataclass(frozen=True, kw_only=True)
class Facts:
    """One job.

    Attributes:
        state: one word: "running", "finished", "failed", "interrupted" or "unknown".
        status: a sentence on that, and any lines of detail.
        record: that of its newest checkpoint, or of its result. It may be empty.
        logs: the names of its logs, such as "eval".
        failure_reports: as `WorkdirReader` has them.
    """

    name: str
    history: History
    state: str
    status: Sequence[str]
    start: Start | None = None
    record: Mapping[str, Any] = field(default_factory=dict)
    notices: Sequence[Notice] = ()
    logs: Sequence[str] = ("eval",)
    rewinds: Sequence[Rewind] = ()
    failure_reports: Mapping[str, Sequence[str]] = field(default_factory=dict)
    goodput: Goodput | None = None
    has_trace: bool = False
    costs: StoredCosts | None = None

    @classmethod
    def read(cls, name: str, reader: WorkdirReader) -> Self:
        start = reader.start
        hold = asdict(reader.hold) if reader.hold else None
        status = start_in_words(reader.is_running, asdict(start) if start else None, hold)
        return cls(
            name=name,
            history=_with_last_steps(reader.history, reader.last_steps),
            state="running" if reader.is_running else state_after(start),
            status=status,
            start=start,
            record=reader.record,
            notices=reader.notices,
            logs=log_names(reader.path),
            rewinds=reader.logs.rewinds,
            failure_reports=reader.failure_reports,
            goodput=reader.goodput,
            has_trace=reader.newest_trace is not None,
            costs=reader.costs,
        )

    @functools.cached_property
    def directions(self) -> Directions:
        return Directions.of(self.record)

    @property
    def first_step(self) -> int:
        """That of its fork, or else 0."""
        return int((self.record.get("course") or {}).get("forked_at") or 0)

    @property
    def main_curve(self) -> str | None:
        """The loss, by that or a longer name, or else the likeliest to matter."""
        names = [name for name in self.history if not (is_timing(name) or is_event(name))]
        losses = [
            name for name in names if name.lower().endswith("loss") and not self.is_score(name)
        ]
        return next(iter([*losses, *filter(self.is_score, names), *names]), None)

    def hook_states(self, *keys: str) -> list[dict[str, Any]]:
        """Those saved states that have the keys, still encoded. A subclass's count too."""
        states = self.record.get("hooks", {}).values()
        return [state for state in states if isinstance(state, dict) and state.keys() >= {*keys}]

    def is_score(self, curve: str) -> bool:
        """Whether an evaluation or another hook has added that metric."""
        added = (self.record.get("scores") or {}).get("min", {})
        is_in_other_log = any(curve.startswith(f"{log}/") for log in self.logs if log != "train")
        return is_in_other_log or curve in added or curve in self.directions.kept


def state_after(start: Start | None) -> str:
    if start is None or start.reason is None:
        return "unknown"
    if start.reason in FAILURES:
        return "failed"
    return "finished" if start.has_finished and start.reason != "command" else "interrupted"


def _with_last_steps(history: History, last: LastSteps | None) -> History:
    if last is None:
        return history
    curves = dict(history)
    for name, numbers in last.curves.items():
        point = series_of([last.step], *([number] for number in numbers))
        curves[name] = joined(point, curves[name]) if name in curves else point
    return History(curves, history.config, history.members)
