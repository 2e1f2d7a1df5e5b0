"""W&B offline and MLflow with a local store, through their real clients."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks import periodic
from tests import probe
from tests.summaries.readers import wait_until
from tests.summaries.test_history import FIXTURES, evaluation, points, spoiled_at_7

pytestmark = pytest.mark.slow


class Wandb:
    """Reads what an offline run would upload."""

    def __init__(self, folder):
        self.folder = folder

    def writer(self):
        return jh.WandbWriter(project="p", dir=self.folder, settings={"console": "off"})

    def records(self, kind):
        from wandb.proto.wandb_internal_pb2 import Record

        for path in sorted(self.folder.glob("wandb/offline-run-*/*.wandb")):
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
    def __init__(self, folder):
        self.uri = f"sqlite:///{folder}/mlflow.db"

    def writer(self):
        return jh.MlflowWriter(experiment="it's e", tracking_uri=self.uri)

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def runs(self):
        return self.client.search_runs([self.client.get_experiment_by_name("it's e").experiment_id])

    def ids(self):
        return {run.info.run_id for run in self.runs()}

    def curve(self, name):
        found = self.client.get_metric_history(self.runs()[0].info.run_id, name)
        return [(m.step, m.value) for m in sorted(found, key=lambda m: (m.timestamp, m.step))]

    def config(self):
        return self.runs()[0].data.params

    def status(self):
        return self.runs()[0].info.status


@pytest.fixture(params=[Wandb, Mlflow])
def tracker(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow keeps artifacts there
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    return request.param(tmp_path)


def job(writer, workdir, *more, **settings):
    hooks = [
        jh.SummarySaverHook(every_steps=1),
        jh.NanTensorHook(action="rollback"),
        jh.CheckpointSaverHook(every_steps=4),
        evaluation(5),
        *more,
    ]
    settings = {"steps": 20, "step_fn": spoiled_at_7, "config": {"rate": 0.5}} | settings
    return probe.train(workdir=workdir, hooks=hooks, writers=[writer] * bool(writer), **settings)


def die_at_step_14(kind, folder, how):
    def die(ctx):
        wait_until(lambda: jh.latest_checkpoint(ctx.workdir) == 12)
        if how == "caught up":  # W&B's note stays behind, since its client buffers
            notes, step = Path(ctx.workdir, "trackers"), {"Wandb": b": -1", "Mlflow": b": 12"}[kind]
            wait_until(lambda: any(step in note.read_bytes() for note in notes.glob("*.json")))
        os.kill(os.getpid(), signal.SIGKILL)

    writer = globals()[kind](Path(folder)).writer()
    job(writer, Path(folder, "job"), jh.CallbackHook(die, every_steps=14))


@pytest.mark.parametrize("how", ["at once", "caught up"])
def test_a_job_that_rolls_back_and_is_killed_stays_one_run_with_every_point(tracker, how, tmp_path):
    kill_and_resume(tracker, how, tmp_path, WANDB_SERVICE="")


@pytest.mark.parametrize("tracker", [Wandb], indirect=True)
def test_it_stays_one_run_under_a_launcher_whose_service_outlives_the_kill(tracker, tmp_path):
    import wandb

    wandb.setup()
    kill_and_resume(tracker, "caught up", tmp_path, WANDB_SERVICE=os.environ["WANDB_SERVICE"])


def kill_and_resume(tracker, how, tmp_path, **variables):
    code = f"import sys; from {__name__} import die_at_step_14; die_at_step_14(*sys.argv[1:])"
    command = [sys.executable, "-c", code, type(tracker).__name__, tmp_path, how]
    environment = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run(command, env=environment, timeout=300).returncode == -signal.SIGKILL
    history = job(tracker.writer(), tmp_path / "job").history
    assert len(tracker.ids()) == 1 and tracker.status() == "FINISHED"
    assert history["loss"].steps.tolist() == [*range(1, 21)]
    for name in ("loss", "eval/loss"):
        assert dict(tracker.curve(name)) == points(history[name])
    assert float(tracker.config()["rate"]) == 0.5


def test_it_gets_earlier_curves_once_and_each_change_of_config(tracker, tmp_path):
    job(None, tmp_path / "job", steps=3, step_fn=probe.step)
    writer = tracker.writer()
    for steps, rate in [(5, 0.5), (6, 0.25), (7, 0.25), (8, 0.5)]:
        job(writer, tmp_path / "job", steps=steps, step_fn=probe.step, config={"rate": rate})
    assert tracker.curve("loss") == [(step, step) for step in range(1, 9)]
    if isinstance(tracker, Mlflow):
        rates = {"rate": "0.5", "rate from step 5": "0.25", "rate from step 7": "0.5"}
        assert tracker.config() == rates


def test_it_gets_each_members_settings_and_curves(tracker, tmp_path):
    def step(state, batch, member):
        return state + member["rate"], {"loss": state}

    given = {"state": 0.0, "step_fn": step, "members": jh.grid(rate=[0.5, 2.0])}
    hooks = [jh.SummarySaverHook(every_steps=1)]
    probe.train(steps=3, hooks=hooks, writers=[tracker.writer()], **given)
    assert tracker.curve("loss/member_1") == [(1, 0), (2, 2), (3, 4)]
    assert tracker.config().items() >= {"member_0": "rate=0.5", "member_1": "rate=2.0"}.items()


def test_a_note_of_format_1_says_which_points_are_lacking(tracker, tmp_path):
    job(tracker.writer(), tmp_path / "job", steps=5, step_fn=probe.step)
    (note,) = (tmp_path / "job/trackers").iterdir()
    job(None, tmp_path / "job", steps=9, step_fn=probe.step)
    shutil.copy(FIXTURES / "tracker-1.json", note)  # up to step 7
    job(tracker.writer(), tmp_path / "job", steps=10, step_fn=probe.step)
    assert [step for step, _ in tracker.curve("loss")] == [1, 2, 3, 4, 5, 8, 9, 10]


@pytest.mark.parametrize(
    ("act", "error", "status"),
    [
        (lambda ctx: 1 / 0, ZeroDivisionError, "FAILED"),
        (lambda ctx: signal.raise_signal(signal.SIGTERM), SystemExit, "KILLED"),
    ],
)
def test_a_job_that_fails_is_marked_so(tracker, act, error, status):
    hooks = [jh.SummarySaverHook(every_steps=1), jh.CallbackHook(act, every_steps=2)]
    with pytest.raises(error):
        probe.train(steps=9, hooks=hooks, writers=[tracker.writer()])
    assert tracker.status() == status and tracker.curve("loss") == [(1, 1), (2, 2)]


def test_a_job_that_a_spike_ends_is_marked_as_failed(tracker):
    def step(count, batch):
        return count + 1, {"loss": 1 + 99.0 * (count == 60)}

    hooks = [jh.SpikeHook(action="raise", time_limit=0)]
    with pytest.raises(jh.SpikeError):
        jh.train(step, 0, None, steps=70, hooks=hooks, writers=[tracker.writer()])
    assert tracker.status() == "FAILED"


def test_every_kind_of_summary_and_any_name_is_taken(tracker, caplog):
    def write(ctx):
        ctx.writer.scalars(1, {"top@5 (%)": 1, "../up": 2, "a" * 300: 3, "nan": np.nan})
        ctx.writer.histograms(1, {"spread": np.arange(9), "empty": np.zeros(0)})
        ctx.writer.images(1, {"../grey": np.ones((4, 4)), "colour": np.ones((4, 4, 3))})
        ctx.writer.text(1, {"note": "**hello**"})

    config = {"a(b)": {"long": "x" * 7000}, "none": None}
    hooks = [jh.CallbackHook(write, every_steps=1)]
    probe.train(steps=1, hooks=hooks, config=config, writers=[tracker.writer()])
    assert "Writer" not in caplog.text
    if isinstance(tracker, Wandb):
        names = {name.removesuffix("/_type") for row in tracker.rows() for name in row}
        assert {"top@5 (%)", "spread", "../grey", "colour", "note"} <= names
    else:
        assert tracker.curve("top_5 ___") == [(1, 1)] and tracker.curve("_/up") == [(1, 2)]
        files = {path.parts[-3:] for path in Path().rglob("1.*")}
        assert files == {
            ("_", "grey", "1.png"),
            ("images", "colour", "1.png"),
            ("text", "note", "1.md"),
        }


def test_long_names_stay_apart_in_mlflow_wherever_their_slashes_fall(tmp_path):
    values = {f"{'x' * length}/{end}": 1 for length in (217, 249) for end in "ab"}
    hooks = [jh.CallbackHook(lambda ctx: ctx.writer.scalars(1, values), every_steps=1)]
    writers = [(tracker := Mlflow(tmp_path)).writer()]
    probe.train(steps=1, hooks=hooks, config=values, writers=writers, default_hooks=False)
    assert len(tracker.config()) == len(tracker.runs()[0].data.metrics) == 4


def test_a_server_that_never_answers_holds_up_no_step(tmp_path, monkeypatch, caplog):
    """The job ends while the client's first request is still open, so no step waited for it."""
    monkeypatch.setattr(periodic, "WAIT_LIMIT_SECS", 2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        writer = jh.MlflowWriter(tracking_uri=f"http://127.0.0.1:{server.getsockname()[1]}")
        asked = []
        hook = jh.CallbackHook(
            lambda _: asked.append(server.accept()[0]), every_steps=99, first_step=1
        )
        assert job(writer, tmp_path / "job", hook).step == 20
        assert "has not taken all" in caplog.text and "failed" not in caplog.text
        asked[0].close()
    wait_until(lambda: "jaxhooks-tracker" not in [thread.name for thread in threading.enumerate()])

    monkeypatch.undo()
    history = job((tracker := Mlflow(tmp_path)).writer(), tmp_path / "job", steps=22).history
    assert dict(tracker.curve("loss")) == points(history["loss"])


def test_a_store_that_fails_for_a_while_loses_nothing(tmp_path, monkeypatch, caplog):
    from mlflow import MlflowClient

    log_batch, is_down = MlflowClient.log_batch, [True]

    def flaky(client, run_id, metrics=(), **options):
        if metrics and is_down:
            raise ConnectionError("refused")
        return log_batch(client, run_id, metrics, **options)

    def mend(ctx):
        wait_until(lambda: "MlflowWriter failed (ConnectionError: refused)" in caplog.text)
        is_down.clear()

    monkeypatch.setattr(MlflowClient, "log_batch", flaky)
    hooks = [jh.SummarySaverHook(every_steps=1), jh.CallbackHook(mend, every_steps=3)]
    probe.train(steps=5, hooks=hooks, writers=[(tracker := Mlflow(tmp_path)).writer()])
    assert tracker.curve("loss") == [(step, step) for step in range(1, 6)]


def test_a_backlog_of_points_costs_no_new_point_and_no_text(tmp_path, monkeypatch, caplog):
    from mlflow import MlflowClient

    log_batch, is_sending, may_send = MlflowClient.log_batch, threading.Event(), threading.Event()

    def slow(client, run_id, metrics=(), **options):
        if metrics:
            is_sending.set()
            may_send.wait(120)
        return log_batch(client, run_id, metrics, **options)

    def write(ctx):
        wait_until(is_sending.is_set)
        ctx.writer.scalars(ctx.step, {"new": 1})
        ctx.writer.text(ctx.step, {"note": "hello"})
        may_send.set()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MlflowClient, "log_batch", slow)
    monkeypatch.setattr("jaxhooks.summaries.tracker.MOST_WAITING", 50)
    probe.train(steps=1100, workdir="job", hooks=[jh.SummarySaverHook(every_steps=1)])
    hooks, tracker = [jh.CallbackHook(write, every_steps=1)], Mlflow(tmp_path)
    probe.train(steps=1101, workdir="job", hooks=hooks, writers=[tracker.writer()])
    assert tracker.curve("new") == [(1101, 1)] and len(tracker.curve("loss")) >= 1100
    assert [*tmp_path.rglob("1101.md")] and "MlflowWriter" not in caplog.text


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match=r"keywords of wandb.init.*'projcet'"):
        jh.WandbWriter(projcet="p")
    with pytest.raises(TypeError, match="Give config= to train"):
        jh.WandbWriter(config={})
    with pytest.raises(TypeError, match="experiment must be the name"):
        jh.MlflowWriter(experiment=None)
