"""Sends summaries to MLflow."""

import os
import re
import signal
from collections.abc import Mapping
from typing import Any

from jaxhooks import extras
from jaxhooks.config import as_text, flattened
from jaxhooks.errors import FAILURES
from jaxhooks.summaries.mlflow_keys import NAMES_TAG, MlflowKeys
from jaxhooks.summaries.tracked_run import Call, TrackedRun, tell_of_refusal
from jaxhooks.summaries.tracker import TrackerWriter
from jaxhooks.summaries.writer import JobInfo

_ID = "jaxhooks.id"  # a tag, since MLflow chooses a run's id itself
_DEFAULT_EXPERIMENT = "Default"
_MOST_VALUE_LETTERS = 6000
_SINCE = re.compile(r" from step \d+\.*$")


class MlflowWriter(TrackerWriter):
    """Makes a job one MLflow run through all its starts. MLflow has no histograms.

    A failed job ends as FAILED, and one with a signal as KILLED. A setting that changes adds a
    parameter such as "rate from step 500". Images and text are artifacts. `_` replaces what MLflow
    refuses in a name, and of two that then clash the later gets a checksum. On a file store `loss`
    also clashes with `loss/aux`, and an interrupted request can give points twice.

    Args:
        experiment: its name. It is made if there is none. By default MLflow's own, as
            `mlflow.set_experiment` or `MLFLOW_EXPERIMENT_NAME` sets it.
        tracking_uri: by default MLflow's own, as `MLFLOW_TRACKING_URI` sets it.
        run_name: by default the workdir's name.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        extras.require("mlflow", "mlflow", "MlflowWriter")
        import mlflow  # here, since on the thread it would hold up steps

        if experiment is not None and not (isinstance(experiment, str) and experiment):
            raise TypeError(f"experiment must be the name of one, but is {experiment!r}.")
        self._uri = str(tracking_uri or mlflow.get_tracking_uri())
        self._run_name = run_name
        self._tags = dict(tags or {})
        self._has_default_experiment = experiment is None
        variables = os.environ if experiment is None else {}
        self._experiment = (
            experiment or variables.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
        )
        self._experiment_id = variables.get("MLFLOW_EXPERIMENT_ID")  # `set_experiment` sets it
        self._offered_run = variables.get("MLFLOW_RUN_ID")  # `mlflow run` sets it

    def _open(self, info: JobInfo) -> TrackedRun:
        from mlflow import MlflowClient

        client = MlflowClient(self._uri)
        experiment = self._experiment_id or _experiment_id(client, self._experiment)
        tags = self._tags | {_ID: info.id, NAMES_TAG: "1"}
        run = self._earlier_run(client, experiment, info) or self._adopted_run(client, tags)
        if run:
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            name = self._run_name or (info.workdir.name if info.workdir else None)
            run = client.create_run(experiment, tags=tags, run_name=name)
        return _MlflowRun(client, run)

    def _earlier_run(self, client: Any, experiment: str, info: JobInfo) -> Any:
        """A job that began in the default experiment stays there, unless the program names one."""
        experiments = {experiment}
        if self._has_default_experiment:
            default = client.get_experiment_by_name(_DEFAULT_EXPERIMENT)
            experiments |= {default.experiment_id} if default else set()
        found = client.search_runs([*experiments], f"tags.`{_ID}` = '{info.id}'", max_results=1)
        return found[0] if found else None

    def _adopted_run(self, client: Any, tags: dict[str, str]) -> Any:
        """The run that the environment names, unless it is another job's."""
        from mlflow.entities import RunTag

        if not self._offered_run:
            return None
        if client.get_run(self._offered_run).data.tags.get(_ID, tags[_ID]) != tags[_ID]:
            return None
        listed = [RunTag(key, str(value)) for key, value in tags.items()]
        client.log_batch(self._offered_run, tags=listed, synchronous=True)
        client.update_run(self._offered_run, name=self._run_name)
        return client.get_run(self._offered_run)


class _EarlierPoints:
    """What earlier starts have sent. A kill may have come between a request and the note of it."""

    def __init__(self, client: Any, run: Any) -> None:
        self._client = client
        self._run_id = run.info.run_id
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._curves: dict[str, dict[int, str]] = {}

    def has(self, point: Any) -> bool:
        """Reads a curve at most once, and only if a start goes back before its end."""
        if point.step > self._last_steps.get(point.key, -1):
            return False
        if point.key not in self._curves:
            history = self._client.get_metric_history(self._run_id, point.key)
            in_order = sorted(history, key=lambda old: old.timestamp)
            curve = {old.step: repr(old.value) for old in in_order if old.step >= point.step}
            self._curves[point.key] = curve
        curve = self._curves[point.key]
        if curve.get(point.step) != repr(point.value):
            curve.pop(point.step, None)  # the new point supersedes it
        return point.step in curve


class _MlflowRun:
    buffers = False
    receipt: str | None = None

    def __init__(self, client: Any, run: Any) -> None:
        self.place: str = run.info.run_id
        self.rows = 0
        self._client = client
        self._job_id = run.data.tags[_ID]
        self._keys = MlflowKeys(client, run, self._check_run)
        self._earlier = _EarlierPoints(client, run)
        self._params: dict[str, str] = run.data.params
        in_order = sorted(self._params, key=lambda key: (len(key), key))
        self._latest_values = {_SINCE.sub("", key): self._params[key] for key in in_order}

    def is_another_run(self, receipt: str | None) -> bool:
        return False

    def stored_rows(self, receipt: str | None) -> int:
        return 0

    def send_config(self, call: Call) -> None:
        """A parameter cannot change, so a new value gets a name that says since when it holds."""
        from mlflow.entities import Param

        params = []
        for name, value in flattened(call.values).items():
            key = self._keys.of_param(name)
            text = as_text(value)[:_MOST_VALUE_LETTERS]
            if self._latest_values.get(key) == text:
                continue
            if key in self._params:
                key += f" from step {call.step}"
            while key in self._params:
                key += "."
            params.append(Param(key, text))
        self._log("params", params)

    def send_scalars(self, calls: list[Call]) -> None:
        """A point keeps its time, so a database takes it only once, however often it is sent."""
        from mlflow.entities import Metric

        metrics = [
            Metric(self._keys.of_metric(name), float(value), round(call.time * 1000), call.step)
            for call in calls
            for name, value in call.values.items()
        ]
        self._log("metrics", [metric for metric in metrics if not self._earlier.has(metric)])
        self.rows += len(calls)

    def send_media(self, call: Call) -> None:
        if call.kind == "histograms":
            return
        for name, value in call.values.items():
            path = f"{call.kind}/{self._keys.of_artifact(name)}/{call.step}"
            try:
                if call.kind == "images":
                    self._client.log_image(self.place, value, f"{path}.png")
                else:
                    self._client.log_text(self.place, value, f"{path}.md")
            except Exception as error:  # a broken store of artifacts must not hold up the curves
                self._check_run()
                tell_of_refusal("MlflowWriter", name, error)

    def finish(self, reason: str) -> None:
        status = "KILLED" if reason in signal.Signals.__members__ else "FINISHED"
        self._client.set_tag(self.place, "stop_reason", reason, synchronous=True)
        self._client.set_terminated(self.place, "FAILED" if reason in FAILURES else status)

    def _log(self, kind: str, entries: list[Any]) -> None:
        """Logs "metrics" or "params". If MLflow refuses them, it logs all but those to blame."""
        from mlflow.exceptions import MlflowException

        try:
            self._client.log_batch(self.place, **{kind: entries}, synchronous=True)
        except MlflowException as error:
            if error.get_http_status_code() != 400:
                raise
            self._check_run()
            if len(entries) == 1:
                tell_of_refusal("MlflowWriter", entries[0].key, error)
            else:
                self._log(kind, entries[: len(entries) // 2])
                self._log(kind, entries[len(entries) // 2 :])

    def _check_run(self) -> None:
        """Raises if the run takes nothing at present. Then no value is to blame for an error."""
        self._client.set_tag(self.place, _ID, self._job_id, synchronous=True)


def _experiment_id(client: Any, name: str) -> str:
    """Finds or creates an experiment. The losers of a race raise, and find it at their next try."""
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))
