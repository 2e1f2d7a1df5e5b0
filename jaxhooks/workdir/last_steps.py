"""The steps since a job's last summary, when it ends early. They are those that led to a failure.

They are no point of its curves, since a resume must give the curves of an uninterrupted job.
"""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from jaxhooks import exact_json
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_FILE = "logs/train/last_steps.json"
_FORMAT = Format(1)


class LastSteps(NamedTuple):
    """`curves` has each one's value at `step`, and its least and greatest since its last point."""

    step: int
    curves: Mapping[str, tuple[float, float, float]]


def write_last_steps(workdir: epath.Path, last: LastSteps) -> None:
    curves = exact_json.encode({name: [*numbers] for name, numbers in last.curves.items()})
    fields = {"step": last.step, "time": time.time(), "curves": curves}
    files.write(workdir / _FILE, _FORMAT.encode(fields))


def read_last_steps(workdir: epath.Path, since: float) -> LastSteps | None:
    """None unless they were written after that time."""

    def build(fields: dict[str, Any]) -> LastSteps | None:
        numbers = exact_json.decode(fields["curves"]).items()
        curves = {name: (float(x), float(low), float(high)) for name, (x, low, high) in numbers}
        return LastSteps(int(fields["step"]), curves) if fields["time"] >= since else None

    return _FORMAT.read_if_intact(workdir / _FILE, build)
