"""What is done about a NaN that ends a job: replay to it, keep that step, and find the origin."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from jaxhooks.debug.nan.diagnosis import find_origin
from jaxhooks.debug.nan.failed_step import keep_failed_step, keep_report
from jaxhooks.debug.nan.origin import NoOrigin, Origin
from jaxhooks.errors import ReplayError
from jaxhooks.log import logger
from jaxhooks.programs.signature import StepCall
from jaxhooks.protocol.context import Context


@dataclass(frozen=True)
class Findings:
    report: str
    origin: Origin | None = None
    is_rewound: bool = False  # whether the job's state is now the last good one


def investigate(
    ctx: Context, lead: str, metrics: Sequence[str], time_limit: float, must_rewind: bool
) -> Findings:
    """In `on_halt`, finds out what it can. No failure here hides the NaN: the report tells of it.

    With `must_rewind` the replay has no time limit, and the search has all of it.
    """
    if not (time_limit or must_rewind):
        return Findings(lead)
    if ctx.is_chief:
        logger.warning("%s Replaying to find where that began.", lead)
    began = time.monotonic()
    try:
        call = ctx.rewind(None if must_rewind else time_limit)
    except ReplayError as error:
        return Findings(
            f"{lead}\n\nIts origin and the last good state are unknown, because {error}."
        )
    seconds_left = time_limit if must_rewind else time_limit - (time.monotonic() - began)
    kept = _keep(ctx, call)  # first, since a search could run out of memory
    origin, found = _search(ctx, call, metrics, seconds_left) if time_limit else (None, "")
    report = "\n\n".join(filter(None, [lead, found, kept]))
    if ctx.workdir is not None and ctx.is_chief:
        with suppress(OSError):  # `_keep` has met the same fault, and says so
            keep_report(ctx.workdir, report)
    return Findings(report, origin, is_rewound=True)


def _keep(ctx: Context, call: StepCall) -> str:
    if ctx.workdir is None:
        return ""
    try:
        keep_failed_step(ctx.workdir, call, ctx.constants)
    except Exception as error:
        return f"Step {call.step} could not be kept in the workdir: {error}"
    return f"To run step {call.step} alone, use jh.debug.load_failed_step({str(ctx.workdir)!r})."


def _search(
    ctx: Context, call: StepCall, metrics: Sequence[str], seconds: float
) -> tuple[Origin | None, str]:
    was_stopping = ctx.stop_requested
    try:
        origin = find_origin(call, metrics, seconds, lambda: ctx.stop_requested > was_stopping)
    except NoOrigin as error:
        reason = str(error)
    except Exception as error:
        reason = f"the search failed with {type(error).__name__}: {error}"
    else:
        return origin, str(origin)
    return (
        None,
        f"Step {call.step} was the first to go bad. The origin is unknown, because {reason}.",
    )
