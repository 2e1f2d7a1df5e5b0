"""Keeps the step that went bad in the workdir, to be run alone.

nan/report.txt            the error's message
nan/checkpoints/<step>/   a checkpoint of {"state": ..., "batch": ..., "keywords": ...}
spikes/<step>/            the same two, for each of the last few loss spikes
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Protocol

import jax
from etils import epath

from jaxhooks.checkpointing.store import CheckpointStore
from jaxhooks.errors import CheckpointError
from jaxhooks.trees import PyTree
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format
from jaxhooks.workdir.failure_reports import NAN, SPIKES, write_report

FORMAT = Format(1, CheckpointError)


class StepArguments(Protocol):
    """A step's number and what it was called with, as a `StepCall` has them."""

    @property
    def step(self) -> int: ...
    @property
    def state(self) -> PyTree: ...
    @property
    def batch(self) -> PyTree: ...
    @property
    def keywords(self) -> Mapping[str, PyTree]: ...


def keep_failed_step(
    workdir: epath.Path | None,
    call: StepArguments,
    constants: Collection[str],
    folder: str = NAN,
) -> str:
    """Replaces the step in that folder, and says how that went. Every process must call it."""
    if workdir is None:
        return ""
    keywords = {name: value for name, value in call.keywords.items() if name not in constants}
    parts = {"state": call.state, "batch": call.batch, "keywords": keywords}
    try:
        checkpoints = CheckpointStore(workdir / folder)
        checkpoints.clear()
        checkpoints.save(call.step, parts, {"format": FORMAT.version}, metrics={}, keep=None)
        checkpoints.wait()
    except Exception as error:
        return f"Step {call.step} could not be kept in the workdir: {error}"
    arguments = repr(str(workdir)) + ("" if folder == NAN else f", step={call.step}")
    return f"To run step {call.step} alone, use jh.debug.load_failed_step({arguments})."


def keep_report(workdir: epath.Path | None, report: str, folder: str = NAN) -> None:
    if workdir is not None and jax.process_index() == 0:
        with contextlib.suppress(OSError):  # `keep_failed_step` has met the same fault, and says so
            write_report(workdir, folder, report)


def spike_folder(step: int) -> str:
    return f"{SPIKES}/{step}"


def kept_spikes(workdir: epath.Path) -> list[int]:
    """Their steps, ascending."""
    names = {path.partition("/")[0] for path in files.sizes(workdir / SPIKES)}
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal())
