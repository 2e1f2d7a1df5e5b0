"""The journal of where a job's time has gone, summed over its starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from etils import epath

from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

KINDS = {
    "stepping": "taking steps",
    "starting": "restoring and placing the state",
    "compiling": "compiling the step",
    "data": "waiting for data",
    "saving": "saving",
    "hooks": "in hooks",
    "lost": "taking steps that a restart or a rollback undid",
}
_JOURNAL = "goodput.json"
_FORMAT = Format(1)
_MOST_MARKS = 100


@dataclass(frozen=True)
class Goodput:
    """Where a job's wall time has gone, over all its starts.

    Attributes:
        seconds: by each of `KINDS`.
        starts: how many starts they sum.
        marks: for recent steps that training could go back to, the "stepping" seconds until there.
    """

    seconds: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    starts: int = 0
    marks: tuple[tuple[int, float], ...] = ()

    @property
    def fraction(self) -> float:
        """The share of all the time that went into steps which still count."""
        total = sum(self.seconds.values())
        return self.seconds["stepping"] / total if total > 0 else 0.0

    def plus(self, seconds: Mapping[str, float]) -> Self:
        summed = {kind: self.seconds[kind] + seconds.get(kind, 0.0) for kind in KINDS}
        return replace(self, seconds=summed)

    def marked(self, step: int) -> Self:
        """Notes that the time so far has brought training to `step`."""
        earlier = [mark for mark in self.marks if mark[0] < step][1 - _MOST_MARKS :]
        return replace(self, marks=(*earlier, (step, self.seconds["stepping"])))

    def back_at(self, step: int) -> Self:
        """Counts the steps after `step` as lost. None are, if it is newer than every mark."""
        stepping = self.seconds["stepping"]
        kept = next((secs for at, secs in self.marks if at >= step), stepping) if step else 0.0
        return self.plus({"stepping": kept - stepping, "lost": stepping - kept}).marked(step)


def read_goodput(workdir: epath.Path) -> Goodput | None:
    """The journal, or None if it is missing or damaged. A newer format is a RuntimeError.

    Steps that a killed job took after its last checkpoint count as lost only once it has resumed.
    """
    return _FORMAT.read_if_intact(workdir / _JOURNAL, _from_fields)


def _from_fields(fields: dict[str, Any]) -> Goodput:
    return Goodput(
        {kind: float(fields["seconds"][kind]) for kind in KINDS},
        int(fields["starts"]),
        tuple((int(step), float(secs)) for step, secs in fields["marks"]),
    )


def write_goodput(workdir: epath.Path, goodput: Goodput) -> None:
    files.write(workdir / _JOURNAL, _FORMAT.encode(vars(goodput)))
