"""W&B offline and MLflow with a local store, through their real clients."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

import jaxhooks as jh
from jaxhooks import background
from tests import probe
from tests.summaries import clients
from tests.summaries.clients import Mlflow, MlflowFiles, Wandb
from tests.summaries.readers import wait_until
from tests.summaries.test_history import FIXTURES, evaluation, points, spoiled_at_7

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow keeps artifacts there
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(params=[Wandb, Mlflow])
def tracker(request, tmp_path):
    return request.param(tmp_path)


with_files = pytest.mark.parametrize("tracker", [Wandb, MlflowFiles], indirect=True)


def writing(writer, values, **settings):
    """A job that writes `values` at each step, and nothing else."""
    hooks = [
        jh.CallbackHook(lambda ctx: ctx.writer.scalars(ctx.step, values), every_steps=1),
        *([jh.CheckpointSaverHook(every_steps=99)] if "workdir" in settings else []),
    ]
    settings = {"steps": 1, "default_hooks": False} | settings
    return probe.train(hooks=hooks, writers=[writer], **settings)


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


def die(kind, folder, when):
    """Trains until a kill, at step 14 or as soon as the rollback from step 7 to 4 is saved."""
    tracker = getattr(clients, kind)(Path(folder))

    class Killer(jh.Hook):
        schedule = jh.Schedule(every_steps=14)
        has_rolled_back = False

        def at_pause(self, ctx):
            wait_until(lambda: jh.latest_checkpoint(ctx.workdir) == 12)
            if when == "caught up":
                wait_until(lambda: has_point(14))
            os.kill(os.getpid(), signal.SIGKILL)

        def after_rewind(self, ctx):
            self.has_rolled_back = True

        def after_save(self, ctx):
            if when == "after the rollback" and self.has_rolled_back:
                os.kill(os.getpid(), signal.SIGKILL)
            elif when == "after the rollback" and ctx.step == 4:
                wait_until(lambda: has_point(4))  # so that the step is sent but for this point

    def has_point(step):
        with contextlib.suppress(Exception):  # there is no run yet
            return step in dict(tracker.curve("loss"))

    options = {"settings": {"console": "off", "x_transaction_log_flush_interval": 0.2}}
    writer = tracker.writer(**options if kind == "Wandb" else {})
    job(writer, Path(folder, "job"), Killer())


@pytest.mark.parametrize(
    ("tracker", "when"),
    [
        (Wandb, "at once"),
        (Wandb, "caught up"),
        (Mlflow, "after the rollback"),
        (MlflowFiles, "caught up"),
    ],
    indirect=["tracker"],
)
def test_a_job_that_rolls_back_and_is_killed_stays_one_run_with_every_point_once(
    tracker, when, tmp_path
):
    kill_and_resume(tracker, when, tmp_path, WANDB_SERVICE="")


@pytest.mark.parametrize("tracker", [Wandb], indirect=True)
def test_it_stays_one_run_under_a_launcher_whose_service_outlives_the_kill(tracker, tmp_path):
    import wandb

    wandb.setup()
    kill_and_resume(tracker, "caught up", tmp_path, WANDB_SERVICE=os.environ["WANDB_SERVICE"])


@pytest.mark.parametrize("tracker", [Mlflow, MlflowFiles], indirect=True)
def test_mlflow_gets_no_point_again_that_a_kill_has_kept_out_of_the_note(tracker, tmp_path):
    workdir = tmp_path / "job"
    job(tracker.writer(), workdir, steps=4, step_fn=probe.step)
    notes = {path: path.read_bytes() for path in (workdir / "trackers").iterdir()}
    job(tracker.writer(), workdir, steps=10, step_fn=probe.step)
    for path, note in notes.items():
        path.write_bytes(note)
    history = job(tracker.writer(), workdir, steps=12, step_fn=probe.step).history
    for name in ("loss", "eval/loss"):
        assert sorted(tracker.curve(name)) == sorted(points(history[name]).items())


def kill_and_resume(tracker, when, tmp_path, **variables):
    code = f"import sys; from {__name__} import die; die(*sys.argv[1:])"
    command = [sys.executable, "-c", code, type(tracker).__name__, tmp_path, when]
    environment = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run(command, env=environment, timeout=300).returncode == -signal.SIGKILL
    history = job(tracker.writer(), tmp_path / "job").history
    assert len(tracker.ids()) == 1 and tracker.status() == "FINISHED"
    assert history["loss"].steps.tolist() == [*range(1, 21)]
    for name in ("loss", "eval/loss", "nan/rollbacks"):
        curve = tracker.curve(name)
        assert dict(curve) == points(history[name]) and len(set(curve)) == len(curve)
    assert float(tracker.config()["rate"]) == 0.5


@with_files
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


@with_files
def test_a_note_of_format_1_says_which_points_are_lacking(tracker, tmp_path):
    job(tracker.writer(), tmp_path / "job", steps=5, step_fn=probe.step)
    (note,) = (tmp_path / "job/trackers").iterdir()
    job(None, tmp_path / "job", steps=9, step_fn=probe.step)
    shutil.copy(FIXTURES / "tracker-1.json", note)  # up to step 7
    job(tracker.writer(), tmp_path / "job", steps=10, step_fn=probe.step)
    job(tracker.writer(), tmp_path / "job", steps=11, step_fn=probe.step)
    assert [step for step, _ in tracker.curve("loss")] == [1, 2, 3, 4, 5, 8, 9, 10, 11]


@with_files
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


@with_files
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
    monkeypatch.setattr(background, "WAIT_LIMIT_SECS", 2)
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

    monkeypatch.setattr(background, "WAIT_LIMIT_SECS", 20)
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


@pytest.mark.parametrize("workdir", ["job", None])
def test_a_slow_tracker_gets_all_of_a_population_once(workdir, tmp_path, monkeypatch, caplog):
    """Each request is quick, but all of them take longer than the job waits without progress."""
    from mlflow import MlflowClient

    def slow(client, run_id, metrics=(), params=(), **options):
        time.sleep(len(metrics) / 4000)
        taken.extend((m.key, m.step) for m in metrics if m.key.startswith("loss/"))
        sizes.append(len(metrics) + len(params))

    def step(state, batch, member):
        return state + member["rate"], {"loss": state}

    taken, sizes = [], []
    tracker = MlflowFiles(tmp_path)
    tracker.client.search_experiments()  # MLflow imports its store now, and not while it is timed
    monkeypatch.setattr(MlflowClient, "log_batch", slow)
    monkeypatch.setattr(background, "WAIT_LIMIT_SECS", 2)
    given = {"state": 0.0, "step_fn": step, "members": jh.grid(rate=range(1100)), "steps": 12}
    for _ in range(2 if workdir else 1):
        hooks = [jh.SummarySaverHook(every_steps=1)]
        probe.train(workdir=workdir, hooks=hooks, writers=[tracker.writer()], **given)
        assert len(taken) == len(set(taken)) == 1101 * 12
    assert max(sizes) == 1000 and "MlflowWriter" not in caplog.text


def test_the_config_of_a_resumed_population_takes_linear_work(tmp_path):
    def calls_for(members):
        info = jh.JobInfo(id=str(members), workdir=None, config={}, step=0, members=[{}] * members)
        counter = itertools.count()
        for profile in (None, lambda *_: next(counter)):
            writer = tracker.writer()
            threading.setprofile(profile)
            try:
                writer.begin(info)
                writer.close()
            finally:
                threading.setprofile(None)
        assert len(tracker.config()) == members
        return next(counter)

    tracker = MlflowFiles(tmp_path)
    few = calls_for(50)
    assert calls_for(500) < 15 * few


def last_values(tracker):
    return tracker.runs()[0].data.metrics


def test_names_that_mlflow_would_make_one_keep_their_own_curves_through_starts(tmp_path):
    tracker = MlflowFiles(tmp_path)
    writing(tracker.writer(), {"len<8": 1, "a_b": 2}, workdir="job", config={"x<": 1, "x>": 2})
    later = {"len>8": 3, "len_8": 4, "a@b": 5, "len<8": 1, "a_b": 2}
    writing(tracker.writer(), later, workdir="job", steps=2)
    writing(tracker.writer(), dict(reversed(later.items())), workdir="job", steps=3)
    curves = {key: tracker.curve(key) for key in last_values(tracker)}
    assert curves.pop("len_8") == [(1, 1), (2, 1), (3, 1)]
    assert curves.pop("a_b") == [(1, 2), (2, 2), (3, 2)]
    assert sorted(curves.values()) == [[(2, value), (3, value)] for value in (3, 4, 5)]
    assert sorted(tracker.config().values()) == ["1", "2"]


@pytest.mark.parametrize("tracker", [Mlflow, MlflowFiles], indirect=True)
def test_a_name_can_be_beside_one_that_is_below_it(tracker, caplog):
    values = {"loss": 1, "loss/aux": 2, "top/1": 3, "top": 4, "é" * 200: 5}
    for steps, config in [(1, {"decay": None}), (2, {"decay": {"rate": 1}})]:
        writing(tracker.writer(), values, workdir="job", steps=steps, config=config)
    curves = sorted(tracker.curve(key) for key in last_values(tracker))
    assert curves == [[(1, value), (2, value)] for value in range(1, 6)]
    assert sorted(tracker.config().values()) == ["1", "None"] and "Writer" not in caplog.text
    unchanged = {"loss", "top/1"} if isinstance(tracker, MlflowFiles) else values.keys()
    assert last_values(tracker).keys() >= unchanged


def test_a_metric_may_have_a_name_that_wandb_uses(tmp_path):
    writing((tracker := Wandb(tmp_path)).writer(), {"global_step": 7, "_step": 8})
    assert tracker.curve("global_step (metric)") + tracker.curve("_step (metric)") == [
        (1, 7),
        (1, 8),
    ]


def test_a_value_that_is_refused_holds_up_no_other(tmp_path, monkeypatch, caplog):
    from mlflow.utils import validation

    tracker = MlflowFiles(tmp_path)
    monkeypatch.setattr(validation, "MAX_ENTITY_KEY_LENGTH", 30)  # a stricter server
    values = {"a": 1, "long" * 9: 2, "b": 3}
    writing(tracker.writer(), values, steps=2, config=values)
    assert tracker.curve("a") + tracker.curve("b") == [(1, 1), (2, 1), (1, 3), (2, 3)]
    assert tracker.config() == {"a": "1", "b": "3"} and tracker.status() == "FINISHED"
    assert caplog.text.count("MlflowWriter") == caplog.text.count("refuses, such as 'longlong") == 1


def test_a_run_that_refuses_everything_for_a_while_loses_nothing(tmp_path, caplog):
    def delete_and_restore(ctx):
        wait_until(lambda: [*tmp_path.glob("job/trackers/*.json")])
        run = tracker.runs()[0].info.run_id
        tracker.client.delete_run(run)
        ctx.writer.scalars(1, {"a": 1})
        ctx.writer.text(1, {"note": "hello"})
        wait_until(lambda: "MlflowWriter failed" in caplog.text)
        tracker.client.restore_run(run)

    tracker = MlflowFiles(tmp_path)
    hooks = [jh.CallbackHook(delete_and_restore, every_steps=1)]
    probe.train(
        steps=1, workdir="job", hooks=hooks, writers=[tracker.writer()], default_hooks=False
    )
    assert tracker.curve("a") == [(1, 1)] and [*tmp_path.rglob("1.md")]


def test_a_database_has_each_point_once_though_the_note_is_lost(tmp_path):
    tracker = Mlflow(tmp_path)
    writing(tracker.writer(), {"a": 1}, workdir="job", steps=2)
    shutil.rmtree("job/trackers")
    writing(tracker.writer(), {"a": 1}, workdir="job", steps=3)
    assert tracker.curve("a") == [(1, 1), (2, 1), (3, 1)]


def test_mlflows_own_defaults_hold(tmp_path, monkeypatch):
    import mlflow

    def experiment_of(value, **options):
        writing(jh.MlflowWriter(**options), {"a": value})
        everywhere = [each.experiment_id for each in client.search_experiments()]
        (run,) = client.search_runs(everywhere, f"metrics.a = {value}")
        return client.get_experiment(run.info.experiment_id).name

    client = MlflowFiles(tmp_path).client
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    assert experiment_of(1) == "Default"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    assert experiment_of(2) == "team"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # so that the test undoes `set_experiment`
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    chosen = mlflow.set_experiment("chosen").experiment_id
    assert (experiment_of(3), experiment_of(4, experiment="mine")) == ("chosen", "mine")

    offered = client.create_run(chosen, run_name="offered").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", offered)
    assert experiment_of(5) == experiment_of(6) == "chosen"
    run = client.get_run(offered)
    assert (run.data.metrics, run.info.run_name) == ({"a": 5}, "offered")


def test_wandbs_own_defaults_hold(tmp_path, monkeypatch):
    tracker = Wandb(tmp_path)
    writing(tracker.writer(), {"a": 1}, workdir="old")
    (old,) = tracker.ids()
    monkeypatch.setenv("WANDB_NAME", "chosen")
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    for workdir in ("old", "new"):
        writing(tracker.writer(), {"a": 1}, workdir=workdir, steps=2)
    names = {(run.run_id, run.display_name) for run in tracker.records("run")}
    assert names == {(old, "old"), (old, "chosen"), ("mine", "chosen")}


def test_a_start_with_wandb_disabled_leaves_its_points_to_the_next(tmp_path):
    tracker = Wandb(tmp_path)
    writing(tracker.writer(mode="disabled"), {"a": 1}, workdir="job")
    writing(tracker.writer(), {"a": 1}, workdir="job", steps=2)
    assert tracker.curve("a") == [(1, 1), (2, 1)]


def test_a_released_job_keeps_its_mlflow_run_and_its_keys(tmp_path, monkeypatch):
    client = MlflowFiles(tmp_path).client
    run = client.create_run("0", tags={"jaxhooks.id": "0" * 32}).info.run_id
    client.log_metric(run, "top_5", 1, step=7)
    writing(jh.Writer(), {"top@5": 1}, workdir="job", steps=7)
    shutil.copy(FIXTURES / "job-1.json", "job/job.json")
    Path("job/trackers").mkdir()
    note = f"job/trackers/MlflowWriter-{zlib.crc32(run.encode()):08x}.json"
    shutil.copy(FIXTURES / "tracker-1.json", note)  # up to step 7
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    writing(jh.MlflowWriter(tracking_uri=client.tracking_uri), {"top@5": 1}, workdir="job", steps=9)
    assert [point.step for point in client.get_metric_history(run, "top_5")] == [7, 8, 9]


@with_files
def test_a_copy_gets_a_run_of_its_own_and_a_moved_workdir_keeps_its_run(tracker):
    writing(tracker.writer(), {"a": 1}, workdir="job")
    shutil.move("job", "moved")
    writing(tracker.writer(), {"a": 1}, workdir="moved", steps=2)
    assert len(tracker.ids()) == 1 and tracker.curve("a") == [(1, 1), (2, 1)]
    shutil.copytree("moved", "copy")
    writing(tracker.writer(), {"a": 2}, workdir="copy", steps=3)
    assert len(tracker.ids()) == 2 and tracker.curve("a")[-3:] == [(1, 1), (2, 1), (3, 2)]


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match=r"keywords of wandb.init.*'projcet'"):
        jh.WandbWriter(projcet="p")
    with pytest.raises(TypeError, match="Give config= to train"):
        jh.WandbWriter(config={})
    with pytest.raises(TypeError, match="experiment must be the name"):
        jh.MlflowWriter(experiment="")
