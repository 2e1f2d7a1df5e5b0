"""The report of a job that has just returned, for a notebook."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from etils import epath

from jaxhooks.notices import Notice
from jaxhooks.reader import WorkdirReader
from jaxhooks.reports.endings import reason_in_words
from jaxhooks.reports.facts import Facts, state_after
from jaxhooks.reports.page import page_of
from jaxhooks.summaries.series import History
from jaxhooks.workdir.lock import Start


def view_of_result(
    step: int,
    stop_reason: str,
    *,
    history: History,
    record: Mapping[str, Any],
    notices: Sequence[Notice],
    workdir: epath.Path | None,
) -> str:
    """The workdir adds what it has, unless it is gone or its job has gone on since."""
    stop = Start(0, 0.0, last_step=step, reason=stop_reason)
    facts = Facts(
        name="Result",
        history=history,
        state=state_after(stop),
        status=[f"Stopped at step {step}: {reason_in_words(stop_reason)}."],
        start=stop,
        record=record,
        notices=notices,
    )
    if workdir is not None:
        facts = replace(facts, name=str(workdir))
        with contextlib.suppress(OSError):
            reader = WorkdirReader(workdir)
            if reader.start and reader.start.last_step == step and reader.history == history:
                facts = replace(Facts.read(facts.name, reader), record=record)
    return page_of([facts], is_whole=False)
