"""Sends summaries to MLflow."""

import re
import signal
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxhooks import extras
from jaxhooks.config import as_text, flattened
from jaxhooks.errors import FAILURES
from jaxhooks.summaries.tracker import Call, TrackedRun, TrackerWriter, settings_of
from jaxhooks.summaries.writer import JobInfo

_ID = "jaxhooks.id"  # a tag, since MLflow chooses a run's id itself
_MOST_LETTERS, _MOST_VALUE_LETTERS = 250, 6000


class MlflowWriter(TrackerWriter):
    """Makes a job one MLflow run through all its starts. MLflow has no histograms.

    Args:
        experiment: its name. It is made if there is none.
        tracking_uri: by default MLflow's own, as `MLFLOW_TRACKING_URI` sets it.
        run_name: by default the workdir's name.
    """

    def __init__(
        self,
        experiment: str = "Default",
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        extras.require("mlflow", "mlflow", "MlflowWriter")
        import mlflow  # here, since on the thread it would hold up steps

        if not isinstance(experiment, str) or not experiment:
            raise TypeError(f"experiment must be the name of one, but is {experiment!r}.")
        self._uri = str(tracking_uri or mlflow.get_tracking_uri())
        self._experiment, self._run_name, self._tags = experiment, run_name, dict(tags or {})

    def _open(self, info: JobInfo) -> TrackedRun:
        from mlflow import MlflowClient

        client = MlflowClient(self._uri)
        experiment = _experiment_id(client, self._experiment)
        if found := client.search_runs([experiment], f"tags.`{_ID}` = '{info.id}'", max_results=1):
            client.update_run((run := found[0]).info.run_id, status="RUNNING")
        else:
            name = self._run_name or (info.workdir.name if info.workdir else None)
            run = client.create_run(experiment, tags=self._tags | {_ID: info.id}, run_name=name)
        opened = _MlflowRun(client, run.info.run_id)
        opened.send_config(info, run.data.params)
        return opened


class _MlflowRun:
    buffers = False

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self.place = client, run_id

    def send_config(self, info: JobInfo, logged: Mapping[str, str]) -> None:
        """A parameter cannot change, so a new value gets a name that says since when it holds."""
        from mlflow.entities import Param

        params = {}
        for name, value in flattened(settings_of(info)).items():
            key, text = _key(name, _MOST_LETTERS - 32), as_text(value)[:_MOST_VALUE_LETTERS]
            versions = [
                k for k in logged if re.fullmatch(rf"{re.escape(key)}( from step \d+\.*)?", k)
            ]
            if versions and logged[max(versions, key=lambda k: (len(k), k))] == text:
                continue
            key += f" from step {info.step}" if versions else ""
            while key in logged:
                key += "."
            params[key] = text
        self._client.log_batch(
            self.place, params=[*map(Param, params, params.values())], synchronous=True
        )

    def send_scalars(self, calls: Sequence[Call]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_key(name), float(value), int(call.time * 1000), call.step)
            for call in calls
            for name, value in call.values.items()
        ]
        self._client.log_batch(self.place, metrics, synchronous=True)

    def send_media(self, call: Call) -> None:
        for name, value in call.values.items():
            if call.kind == "images":
                self._client.log_image(self.place, value, f"images/{_key(name)}/{call.step}.png")
            elif call.kind == "text":
                self._client.log_text(self.place, value, f"text/{_key(name)}/{call.step}.md")

    def finish(self, reason: str) -> None:
        status = "KILLED" if reason in signal.Signals.__members__ else "FINISHED"
        self._client.set_tag(self.place, "stop_reason", reason, synchronous=True)
        self._client.set_terminated(self.place, "FAILED" if reason in FAILURES else status)


def _experiment_id(client: Any, name: str) -> str:
    """If jobs race to make it, the losers raise, and find it at their next try."""
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))


def _key(name: str, most: int = _MOST_LETTERS) -> str:
    """MLflow takes few characters in a name, and only one that is a plain relative path."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    # A bare cut could end in a slash, or make two names one.
    return key if len(key) <= most else f"{key[: most - 8]}{zlib.crc32(key.encode()):08x}"
