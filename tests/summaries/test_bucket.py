"""Summaries and traces in a gs:// workdir, against an emulator."""

import json
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from etils import epath

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.summaries import buffers
from jaxhooks.summaries.fan_out import Summaries
from jaxhooks.summaries.json_lines import last_metrics
from jaxhooks.workdir import buckets, files, traces
from tests import probe
from tests.storage.servers import run_with_bucket
from tests.summaries import readers
from tests.summaries.asker import Asker
from tests.summaries.test_sending import Listed, started

pytestmark = pytest.mark.slow

BUCKET = epath.Path("gs://bucket")


def write_through_a_refusal_and_a_resume():
    def log(first, last):
        summaries = Summaries(BUCKET / "curves", ())
        summaries.rewind(first - 1)
        for step in range(first, last + 1):
            summaries.writer("train").scalars(step, {"loss": step})
            if step % 10 == 0:
                with mock.patch.object(files, "write", refuse if step == 20 else upload):
                    summaries.flush()
        summaries.close()

    def refuse(path, content):
        raise PermissionError("403")

    def upload(path, content, write=files.write):
        sizes.append(len(content))
        write(path, content)

    sizes = []
    with (
        mock.patch.object(buffers, "PART_BYTES", 1000),
        warnings.catch_warnings(record=True) as said,
    ):
        log(1, 100)
        log(51, 60)
    with mock.patch.object(buckets, "_REQUESTS_AT_ONCE", 3):
        history = jh.history(BUCKET / "curves")
    return {
        "history": history["loss"].steps.tolist(),
        "largest upload": max(sizes),
        "warnings": [str(w.message) for w in said if w.category is UserWarning],
        "last": last_metrics(BUCKET / "curves"),
    }


def train_until_traced():
    def note_caller(bucket, client=buckets.Bucket.client):
        if threading.current_thread() is threading.main_thread() and asker.in_loop:
            waits.append(1)
        return client(bucket)

    asker, waits = Asker(), []
    hooks = [asker, jh.ProfilerHook.on_request(), jh.SummarySaverHook(every_steps=1000)]
    with (
        mock.patch.object(traces, "EVERY_SECS", 0.1),
        mock.patch.object(buckets.Bucket, "poll_secs", 0.1),
        mock.patch.object(buckets.Bucket, "client", note_caller),
    ):
        probe.train(workdir=BUCKET / "traced", hooks=hooks, default_hooks=False)
    return {"waits in the loop": len(waits), "answer": asker.result.stdout}


def send_through_an_outage():
    tracker = Listed()
    with mock.patch.object(buffers, "PART_BYTES", 500):
        for first, room in [(0, 0), (20, 99), (40, 99)]:
            tracker.room = room
            with started(BUCKET / "sent", tracker, first) as summaries:
                for step in range(first + 1, first + 21):
                    summaries.writer("train").scalars(step, {"loss": step})
                    if step % 5 == 0:
                        summaries.flush()
    return {"sent": [step for _, step, _ in tracker.points()]}


def compare_two_jobs():
    workdirs = [str(BUCKET / name) for name in ("curves", "sent")]
    output = CliRunner().invoke(main, ["compare", *workdirs, "--json"]).stdout
    return {"compared": [job["workdir"] for job in json.loads(output)["jobs"]]}


def use_the_bucket():
    notes = write_through_a_refusal_and_a_resume() | train_until_traced()
    notes |= send_through_an_outage() | compare_two_jobs()
    for job in ("curves", "traced"):
        for name in files.sizes(BUCKET / job):
            files.write(epath.Path(Path.home()) / job / name, files.read(BUCKET / job / name))
    return notes


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """Where the bucket's files are copied to."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def notes(copy):
    return run_with_bucket(use_the_bucket, copy)


def test_uploads_stay_small_and_show_each_step_once(notes, copy):
    logs = copy / "curves/logs/train"
    assert notes["largest upload"] < 3000 < sum(p.stat().st_size for p in logs.glob("events.*"))
    assert readers.steps(logs) == list(range(1, 61))
    assert notes["last"] == {"loss": [60, 60]}


def test_history_and_compare_read_the_parts_and_the_jobs_in_their_order(notes):
    assert notes["history"] == [*range(1, 61)]
    assert notes["compared"] == ["gs://bucket/curves", "gs://bucket/sent"]


def test_a_tracker_gets_each_point_once_from_the_parts_of_a_log(notes):
    assert notes["sent"] == [*range(1, 61)]


def test_a_refused_upload_is_reported_once(notes):
    (warning,) = notes["warnings"]
    assert "Could not write summaries to gs://bucket/curves/logs (PermissionError: 403)" in warning


def test_a_request_is_served_with_no_wait_for_the_bucket_in_the_loop(notes, copy):
    ((first, steps),) = readers.traced_steps(copy / "traced").items()
    assert steps == [first, first + 1, first + 2]
    assert notes["answer"] == f"gs://bucket/traced/logs/train/timeline-{first}.json\n"
    assert notes["waits in the loop"] == 0
