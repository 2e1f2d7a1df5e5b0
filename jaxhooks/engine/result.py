"""How training ended."""

import functools
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from jaxhooks.engine.records import Record
from jaxhooks.summaries.reading import history
from jaxhooks.summaries.series import History
from jaxhooks.trees import PyTree


@dataclass(frozen=True)
class Ending:
    """What a result holds besides.

    Attributes:
        record: what a checkpoint would, or why there is none.
        curves: or the workdir that has them.
    """

    record: Record | str
    curves: History | epath.Path


@dataclass(frozen=True)
class Result:
    """How training ended. Another job can go on from it, with `start_from`.

    Attributes:
        state: the state after `step` steps.
        metrics: those of that step, on the host, with what hooks added there.
        stop_reason: "steps", "data", "nan", or the reason that a hook gave.
    """

    state: PyTree
    step: int
    metrics: dict[str, Any]
    stop_reason: str
    _ending: Ending | None = field(default=None, repr=False, compare=False, kw_only=True)

    @functools.cached_property
    def history(self) -> History:
        """The job's curves, as `jh.history` gives them. With no workdir only the chief has any."""
        curves = self._ending.curves if self._ending else History({}, {})
        return curves if isinstance(curves, History) else history(curves)
