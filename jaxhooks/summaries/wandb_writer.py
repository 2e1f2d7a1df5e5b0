"""Sends summaries to Weights & Biases."""

import contextlib
import inspect
import os
import signal
import struct
import sys
from collections.abc import Mapping
from typing import Any

from jaxhooks import extras
from jaxhooks.errors import FAILURES
from jaxhooks.redaction import redacted
from jaxhooks.summaries.sent_note import note_path
from jaxhooks.summaries.tracked_run import Call, TrackedRun, tell_of_refusal
from jaxhooks.summaries.tracker import TrackerWriter
from jaxhooks.summaries.writer import JobInfo
from jaxhooks.workdir import files

# W&B drops a point whose own step is lower than one that it has seen, as after a rollback.
STEP = "global_step"
_TAKEN = {STEP, "_step", "_runtime", "_timestamp"}  # names that each row has
_ONLINE = "online"  # a receipt. That of an offline run is the path of its file.

# Of an offline run's file.
_HEADER_BYTES = 7
_BLOCK_BYTES = 1 << 15
_FRAGMENT = struct.Struct("<IHB")
_ENDS_A_RECORD = (1, 4)


class WandbWriter(TrackerWriter):
    """Makes a job one W&B run through all its starts, with curves over `global_step`.

    The other keywords are those of `wandb.init`, such as `entity`, `name`, `tags` and `mode`.

    The axis is `global_step` because W&B drops a point whose own step goes back. Names of W&B's own
    get " (metric)" added. A failed job ends with exit code 1, and one with a signal as preempted or
    killed. After a kill it asks W&B how many rows it has, and sends the rest. If the command line
    has a secret, W&B records no metadata.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        extras.require("wandb", "wandb", "WandbWriter")
        import wandb  # here, since on the thread it would hold up steps

        self._options = {"project": project, **options}
        try:
            inspect.signature(wandb.init).bind(**self._options)
        except TypeError as error:
            raise TypeError(
                f"WandbWriter takes the keywords of wandb.init, which {error}."
            ) from None
        if "config" in options:
            raise TypeError("Give config= to train, which records it and passes it on to W&B.")
        if redacted(sys.argv) != sys.argv:  # W&B's metadata would have the whole command line
            given = options.get("settings") or {}
            settings = wandb.Settings(**given) if isinstance(given, dict) else given.model_copy()
            settings.x_disable_meta = True
            self._options["settings"] = settings

    def _open(self, info: JobInfo) -> TrackedRun:
        return _WandbRun(self._keywords(info))

    def _keywords(self, info: JobInfo) -> dict[str, Any]:
        """The keywords of `wandb.init`. A default holds only if the user has chosen in no way."""
        keywords = {
            "id": info.id,
            "name": self._chosen("run_name", "WANDB_NAME") or (info.workdir and info.workdir.name),
            "resume": "allow",
            "reinit": "create_new",  # leaves alone any run of the user's
        }
        if not self._has_run(info):
            keywords["id"] = self._chosen("run_id", "WANDB_RUN_ID") or info.id
            keywords["resume"] = self._chosen("resume", "WANDB_RESUME") or "allow"
        return keywords | self._options

    def _chosen(self, setting: str, variable: str) -> Any:
        return dict(self._options.get("settings") or {}).get(setting) or os.environ.get(variable)

    def _has_run(self, info: JobInfo) -> bool:
        """Whether an earlier start has made a run with the job's own id in this project."""
        if info.workdir is None:
            return False
        project = self._options["project"] or self._chosen("project", "WANDB_PROJECT")
        return files.exists(note_path(info.workdir, type(self).__name__, f"{project}/{info.id}"))


class _WandbRun:
    buffers = True

    def __init__(self, keywords: dict[str, Any]) -> None:
        import wandb

        try:
            run = wandb.init(**keywords)
        except Exception as error:
            if f"{keywords.get('id')} is in use" not in str(error):
                raise
            # A launcher that has used W&B lends us its service, which outlives a killed start.
            getattr(wandb, "attach")(keywords["id"]).finish(exit_code=1)  # noqa: B009, not in stubs
            run = wandb.init(**keywords)
        self._run = run
        run.define_metric(STEP, hidden=True)
        run.define_metric("*", step_metric=STEP)
        self.place = "disabled" if run.disabled else f"{run.project}/{run.id}"
        self.receipt: str | None = None
        if not run.disabled:
            self.receipt = os.path.abspath(run.settings.sync_file) if run.offline else _ONLINE
        self._rows_on_server = 0
        if run.resumed and run.settings.mode != "shared":  # a shared run does not count its rows
            run.log({}, commit=False)  # until a row is begun, `step` is 0
            self._rows_on_server = run.step
        self.rows: int = self._rows_on_server

    def is_another_run(self, receipt: str | None) -> bool:
        """Whether the receipt is of a run of the same name in another entity or server."""
        return receipt == self.receipt == _ONLINE and not self._run.resumed

    def stored_rows(self, receipt: str | None) -> int:
        if receipt is None or receipt == _ONLINE:
            return self._rows_on_server
        return _rows_in_offline_file(receipt)

    def send_config(self, call: Call) -> None:
        self._run.config.update(call.values, allow_val_change=True)

    def send_scalars(self, calls: list[Call]) -> None:
        for call in calls:
            self._log(call.step, call.values)

    def send_media(self, call: Call) -> None:
        import wandb

        for name, value in call.values.items():
            try:
                if call.kind == "images":
                    self._log(call.step, {name: wandb.Image(value)})
                elif call.kind == "text":
                    self._log(call.step, {name: value})
                elif value.counts.size:
                    pair = value.counts, value.edges
                    self._log(call.step, {name: wandb.Histogram(np_histogram=pair)})
            except Exception as error:  # the client does its own retrying, so this is a refusal
                tell_of_refusal("WandbWriter", name, error)

    def finish(self, reason: str) -> None:
        self._run.summary["stop_reason"] = reason
        code = int(reason in FAILURES)
        if reason == "SIGINT":
            code = 255  # as W&B's own handler gives it
        elif reason in signal.Signals.__members__:
            self._run.mark_preempting()
            code = 128 + signal.Signals[reason]
        self._run.finish(exit_code=code)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        row = {f"{name} (metric)" if name in _TAKEN else name: x for name, x in values.items()}
        self._run.log(row | {STEP: step})
        self.rows += 1


def _rows_in_offline_file(path: str) -> int:
    """How many rows are whole in the file of an offline run, which a kill may have cut short.

    W&B has no public reader of it. After a header, it is a LevelDB log: blocks of fragments, each
    with a checksum, a length, and a kind that says whether it ends a record.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    rows = 0
    record = b""
    # What cannot be read is sent again.
    with contextlib.suppress(Exception), open(path, "rb") as file:
        file.seek(_HEADER_BYTES)
        while True:
            room = -file.tell() % _BLOCK_BYTES
            if room < _FRAGMENT.size:
                file.seek(room, os.SEEK_CUR)
            _, length, kind = _FRAGMENT.unpack(file.read(_FRAGMENT.size))
            fragment = file.read(length)
            if len(fragment) < length:
                break
            record += fragment
            if kind in _ENDS_A_RECORD:
                rows += Record.FromString(record).HasField("history")
                record = b""
    return rows
