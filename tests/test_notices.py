"""Every warning has a code, which users can filter on and the workdir records."""

import ast
import json
import logging
import re
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from etils import epath

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.notices import CODES, for_this_job, notice, of_job
from jaxhooks.workdir.notice_file import read_notices, recording_notices

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "jaxhooks"
FIXTURE = ROOT / "tests/fixtures/notices-1/notices.json"


def calls():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                yield path.relative_to(SOURCE).as_posix(), name, node


def test_only_notice_warns_and_each_call_has_a_code_of_the_table():
    for path, name, node in calls():
        if name in ("warn", "warning", "warn_explicit"):
            assert path == "notices.py", (path, node.lineno)
        if name == "notice" and path != "hooks/lint.py":  # which gives a finding's code
            assert ast.literal_eval(node.args[0]) in CODES, (path, node.lineno)


def test_each_finding_that_a_start_can_give_has_a_code_of_the_table():
    from jaxhooks.debug.linting import checking

    assert checking._OF_PROGRAM.keys() <= CODES.keys()


def test_the_manual_lists_the_codes_as_the_table_does():
    rows = re.findall(r"^\| `.*", (ROOT / "docs/notices.md").read_text(), re.MULTILINE)
    assert rows == [
        f"| `{name}`{' (W)' * code.is_python_warning} | {code.meaning} |"
        for name, code in CODES.items()
    ]


def test_one_filter_on_the_logger_silences_either_kind(caplog, monkeypatch):
    def give_both():
        notice("rollback", "Went back 5%.")
        notice("no-loss", "No loss.")

    with pytest.warns(UserWarning, match=r"^No loss\. \[no-loss\]$"):
        give_both()
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("jaxhooks", "WARNING")
    assert (record.notice, record.message) == ("rollback", "Went back 5%.")

    logger = logging.getLogger("jaxhooks")
    unwanted = [*logger.filters, lambda record: record.notice not in ("rollback", "no-loss")]
    monkeypatch.setattr(logger, "filters", unwanted)
    give_both()  # a Python warning would be an error here
    assert len(caplog.records) == 1


def test_the_console_shows_the_code(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        notice("rollback", "Went back.")
    assert capsys.readouterr().err == "Went back. [rollback]\n"


def test_other_processes_give_only_what_is_their_own(caplog, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    notice("rollback", "The job's.")
    notice("slow-data", "This process's.", on_every_process=True)
    assert caplog.messages == ["This process's."]


def test_once_is_once_a_job_for_a_text_or_what_it_is_about(caplog):
    for _ in range(2):
        with of_job():
            for text in "aab":
                notice("spike", text, once=True)
            for text in "cd":
                notice("tracker-failed", text, once=True, about="MlflowWriter")
    assert caplog.messages == list("abcabc")


def texts(job):
    return [each.text for each in job.given]


def test_nested_jobs_and_their_threads_keep_their_notices_apart():
    with of_job() as outer:
        thread = threading.Thread(target=for_this_job(notice), args=("spike", "outer's thread"))
        stranger = threading.Thread(target=notice, args=("spike", "nobody's"))
        with of_job() as inner:
            notice("spike", "inner")
            for each in (thread, stranger):
                each.start()
                each.join()
        notice("spike", "outer")
    assert (texts(outer), texts(inner)) == (["outer's thread", "outer"], ["inner"])


def test_jobs_may_take_turns_and_end_in_any_order():
    blocks = [of_job(), of_job()]
    first, second = (block.__enter__() for block in blocks)
    first.make_current()
    notice("spike", "first")
    second.make_current()
    blocks[0].__exit__(None, None, None)
    notice("spike", "second")
    blocks[1].__exit__(None, None, None)
    notice("spike", "neither")
    assert (texts(first), texts(second)) == (["first"], ["second"])


def record(workdir, *notices, may_write=lambda: True):
    with of_job() as job, recording_notices(job, epath.Path(workdir), may_write):
        for code, text in notices:
            notice(code, text)


def recorded(workdir):
    return [(each.code, each.text, each.count) for each in read_notices(epath.Path(workdir))]


def test_the_record_spans_starts_and_is_bounded_and_redacted(tmp_path):
    record(tmp_path, ("rollback", "Again."), ("save-failed", "password=hunter2hunter2"))
    flood = [("spike", f"{step}" + "." * 9999) for step in range(20)]
    record(tmp_path, ("rollback", "Again."), *flood, ("rollback", "Again."))
    assert "hunter2" not in (tmp_path / "notices.json").read_text()
    assert recorded(tmp_path) == [
        ("save-failed", "password=<redacted>", 1),
        *(("spike", f"{step}" + "." * 1998, 1) for step in (17, 18, 19)),
        ("rollback", "Again.", 3),
    ]


def test_nothing_is_written_without_a_notice_or_the_right_to_write(tmp_path):
    record(tmp_path)
    record(tmp_path, ("spike", "A spike."), may_write=lambda: False)
    assert list(tmp_path.iterdir()) == []


def test_a_record_that_cannot_be_written_or_is_newer_stays_and_fails_no_job(tmp_path):
    (tmp_path / "notices.json").write_text('{"format": 2}')
    record(tmp_path, ("spike", "A spike."))
    assert (tmp_path / "notices.json").read_text() == '{"format": 2}'
    record(tmp_path / "notices.json", ("spike", "A spike."))


@pytest.mark.parametrize("fault", [{"time": 1e300}, {"text": None}, {"count": "many"}])
def test_a_damaged_record_is_replaced(fault, tmp_path):
    entry = {"code": "spike", "text": "Old.", "time": 0, "count": 1} | fault
    (tmp_path / "notices.json").write_text(json.dumps({"format": 1, "notices": [entry]}))
    record(tmp_path, ("spike", "New."))
    assert [code for code, _, _ in recorded(tmp_path)] == ["spike", "record-damaged"]


def status(workdir, *options):
    result = CliRunner().invoke(main, ["status", str(workdir), *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_status_shows_the_notices_of_format_1(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/workdir-1/last_start.json", tmp_path)
    shutil.copy(FIXTURE, tmp_path)
    shown = status(tmp_path)
    assert re.search(r"Notices\n  changed-job at 2027-.*\n    This job resumes from step 4", shown)
    assert "\n  zero-weight, 3 times, last at 2027-" in shown
    stored = json.loads(FIXTURE.read_text())["notices"]
    assert json.loads(status(tmp_path, "--json"))["notices"] == stored


def test_each_job_gives_its_own_notices_and_a_start_that_trains_records_them(tmp_path, caplog):
    def train(workdir):
        def step(total, batch):
            return total + batch.sum(), {"loss": total, "wide": np.ones(99)}

        hooks = [jh.SummarySaverHook(every_steps=1)]
        jh.train(step, np.float32(0), [np.ones(8)] * 3, steps=3, workdir=workdir, hooks=hooks)

    for name in "aab":  # the second start takes no step
        train(tmp_path / name)
        ((code, text, count),) = recorded(tmp_path / name)
        assert (code, count) == ("metric-left-out", 1) and "'wide'" in text
    assert caplog.text.count("The metric 'wide'") == 2
