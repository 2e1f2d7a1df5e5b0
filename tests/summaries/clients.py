"""Reads back what W&B and MLflow have stored."""

import json
import struct

import jaxhooks as jh


class Wandb:
    """Reads what an offline run would upload."""

    def __init__(self, folder):
        self.folder = folder

    def writer(self, **options):
        options = {"project": "p", "dir": self.folder, "settings": {"console": "off"}} | options
        return jh.WandbWriter(**options)

    def records(self, kind):
        from wandb.proto.wandb_internal_pb2 import Record

        # A folder's name has its start only to the second, and then a random id.
        files = self.folder.glob("wandb/offline-run-*/*.wandb")
        for path in sorted(files, key=lambda path: path.stat().st_mtime_ns):
            data, at, parts = path.read_bytes(), 7, b""
            while at + 7 <= len(data):  # LevelDB's log, in blocks of 32 KiB
                if (room := -at % 32768) < 7:
                    at += room
                _, length, part = struct.unpack_from("<IHB", data, at)
                parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
                if part in (1, 4) and at <= len(data):
                    record, parts = Record.FromString(parts), b""
                    yield from [getattr(record, kind)] if record.HasField(kind) else []

    def rows(self):
        return [_plain(record.item) for record in self.records("history")]

    def ids(self):
        return {record.run_id for record in self.records("run")}

    def curve(self, name):
        (defined, *_) = [record for record in self.records("metric") if record.glob_name == "*"]
        return [(row[defined.step_metric], row[name]) for row in self.rows() if name in row]

    def config(self):
        return _plain(item for record in self.records("config") for item in record.update)

    def status(self):
        code = [*self.records("exit")][-1].exit_code
        return {0: "FINISHED", 1: "FAILED", 143: "KILLED"}[code]


def _plain(items):
    return {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


class Mlflow:
    experiment = "it's e"

    def __init__(self, folder):
        self.uri = f"sqlite:///{folder}/mlflow.db"

    def writer(self):
        return jh.MlflowWriter(experiment=self.experiment, tracking_uri=self.uri)

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def runs(self):
        return self.client.search_runs(
            [self.client.get_experiment_by_name(self.experiment).experiment_id]
        )

    def ids(self):
        return {run.info.run_id for run in self.runs()}

    def curve(self, name):
        found = self.client.get_metric_history(self.runs()[0].info.run_id, name)
        return [(m.step, m.value) for m in sorted(found, key=lambda m: (m.timestamp, m.step))]

    def config(self):
        return self.runs()[0].data.params

    def status(self):
        return self.runs()[0].info.status


class MlflowFiles(Mlflow):
    """A file store, which takes no time to make."""

    experiment = "e"  # it cannot look up a name with a quote

    def __init__(self, folder):
        self.uri = (folder / "mlruns").as_uri()
