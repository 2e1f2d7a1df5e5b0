"""run, status, logs and stop, on plain hosts."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest

from .workers import wait_for

pytestmark = pytest.mark.slow

RUN = "run ssh:a,b --no-setup -- bash job.sh"
RUN_ON_A = "run ssh:a --no-setup"


def test_a_job_runs_detached_and_every_command_is_safe_to_repeat(site, a, b):
    assert "No job has been started." in site.launch("status ssh:a,b")
    assert "Started on 2 workers: bash job.sh" in site.launch(RUN)
    a.ready(), b.ready()
    assert "This job is running already." in site.launch(RUN)
    shown = site.launch("status ssh:a,b")
    assert "bash job.sh  (started 2" in shown
    assert "  a is running\n  b is running\nThe job is running." in shown

    for _ in range(2):
        assert "a, b: was stopped, and exited with status 143" in site.launch("stop ssh:a,b")
    assert "The job was stopped." in site.launch("status ssh:a,b", status=143)
    assert site.launch("logs ssh:a,b") == "[a] training\n[a] saved\n[b] training\n[b] saved\n"
    assert (a.starts, b.starts) == (1, 1)

    site.launch(RUN)
    a.exit(0), b.exit(0)
    assert "The job finished." in site.launch("status ssh:a,b")
    assert site.launch("logs ssh:a,b --worker b") == "[b] training\n"
    assert (a.starts, b.starts) == (2, 2)


def test_arguments_and_environment_arrive_unchanged(site, a):
    words = [
        "two  spaces",
        "it's",
        '"quoted"',
        "$HOME",
        "`id`",
        "a;b",
        "*",
        "",
        "\\n\n",
        "-é",
        "--",
    ]
    script = "import json, os, sys; print(json.dumps([os.environ['NOTE'], *sys.argv[1:]]))"
    note = "a=b '$(c)' \"d\""
    site.launch(RUN_ON_A, f"--env=NOTE={note}", "--", "python3", "-c", script, *words)
    a.ended()
    assert json.loads(site.launch("logs ssh:a").removeprefix("[a] ")) == [note, *words]


def test_each_host_is_told_its_place_in_the_cluster(site, a, b):
    script = "echo $JAX_PROCESS_ID of $JAX_NUM_PROCESSES at $JAX_COORDINATOR_ADDRESS"
    site.launch("run ssh:me@a,b --no-setup -- sh -c", script)
    a.ended(), b.ended()
    output = site.launch("logs ssh:me@a,b")
    assert output == "[me@a] 0 of 2 at 127.0.0.1:8476\n[b] 1 of 2 at 127.0.0.1:8476\n"


def test_a_running_job_is_not_replaced_by_another(site, a):
    site.launch(f"{RUN_ON_A} -- bash job.sh")
    output = site.launch(f"{RUN_ON_A} -- true", status=1)
    assert "`bash job.sh` is running on the workers. Run `jaxhooks-tpu stop ssh:a` first." in output
    (site.project / "new.py").touch()
    assert "with other code or settings" in site.launch(f"{RUN_ON_A} -- bash job.sh", status=1)
    assert not (a.code / "new.py").exists()


def test_a_connection_that_drops_after_the_start_does_not_start_the_job_twice(site, a):
    a.set("flaky")
    site.launch(f"{RUN_ON_A} -- sh -c", "echo start >> ~/starts")
    a.ended()
    assert a.starts == 1


def test_nothing_starts_unless_every_worker_is_reached(site, a, b):
    b.set("down")
    output = site.launch(RUN, status=75)
    assert "Cannot reach b: ssh: connect to host b port 22: Connection timed out" in output
    assert "Nothing was started." in output
    assert not a.code.exists()


def test_a_start_that_was_cut_short_is_completed(site, a, b):
    site.launch(RUN)
    a.ready(), site.remove("b")
    b = site.add("b")
    assert "b has no record of the job" in site.launch("status ssh:a,b", status=75)
    assert "Started on 1 worker" in site.launch(RUN)
    b.exit(1)
    assert (a.starts, b.starts) == (1, 1)
    assert "still running on some workers" in site.launch(RUN, status=1)


def test_the_other_workers_are_served_when_one_cannot_be_reached(site, a, b):
    site.launch(RUN)
    a.ready(), b.set("down")
    assert "a is running\n  b cannot be reached: ssh:" in site.launch("status ssh:a,b", status=75)
    assert "[a] training\nError: Cannot reach b" in site.launch("logs ssh:a,b", status=75)
    assert "The job may still be running there." in site.launch("stop ssh:a,b", status=75)
    assert not a.live_groups() and b.live_groups()


def test_a_failed_set_up_on_one_worker_shows_its_output_and_starts_nothing(site, a, b):
    (site.root / "mine.sh").write_text('[ "${HOME##*/}" = a ] || { echo "no $WHAT"; exit 3; }')
    output = site.launch("run ssh:a,b --env WHAT=disk --setup ../mine.sh -- bash job.sh", status=1)
    assert "b: the set-up script exited with status 3:\nno disk" in output
    assert not a.live_groups()


def test_the_job_sees_what_the_set_up_exports_unless_there_is_no_set_up(site, a):
    (site.root / "mine.sh").write_text("echo 'export FROM=set-up' > ~/.jaxhooks/env.sh")
    for option, expected in [("--setup ../mine.sh", "[a] set-up\n"), ("--no-setup", "[a] \n")]:
        site.launch(f"run ssh:a {option} -- sh -c", 'echo "$FROM"')
        a.ended()
        assert site.launch("logs ssh:a") == expected


def test_a_set_up_may_leave_a_server_running(site, a):
    os.mkfifo(a.home / "server")
    (site.root / "mine.sh").write_text("cat ~/server &")
    try:
        assert "Started on 1 worker" in site.launch("run ssh:a --setup ../mine.sh -- true")
    finally:
        (a.home / "server").write_text("")


def test_new_code_replaces_the_old_and_what_jobs_wrote_stays(site, a):
    (site.project / "old").mkdir()
    (site.project / "old" / "model.py").touch()
    (site.project / "go now").write_text("#!/bin/sh\nmkdir -p runs && echo 1 >> runs/kept")
    (site.project / "go now").chmod(0o755)
    site.launch(f"{RUN_ON_A} --", "./go now")
    a.ended()
    shutil.rmtree(site.project / "old")
    (site.project / "old").write_text("now a file")
    site.launch(f"{RUN_ON_A} --", "./go now")
    a.ended()
    assert (a.code / "old").read_text() == "now a file"
    assert (a.code / "runs" / "kept").read_text() == "1\n1\n"
    assert a.code.parent.stat().st_mode & 0o077 == 0  # the environment can hold secrets


def test_following_prints_each_line_once_and_exits_as_the_job_did(site, a, b):
    steps = [lambda: b.exit(3), lambda: a.exit(134)]
    output = site.launch("run ssh:a,b -f --no-setup -- bash job.sh", meanwhile=steps, status=3)
    assert output.count("[a] training\n") == output.count("[b] training\n") == 1
    assert output.endswith("The job failed: b exited with status 3.\n")


def test_ctrl_c_leaves_the_job_running(site, a):
    def ctrl_c():
        raise KeyboardInterrupt

    output = site.launch(f"{RUN_ON_A} -f -- bash job.sh", meanwhile=[ctrl_c], status=130)
    assert "The job goes on until `jaxhooks-tpu stop ssh:a`." in output
    assert a.live_groups()


def test_a_command_that_does_not_exist_fails_with_the_reason_in_its_log(site, a):
    site.launch(f"{RUN_ON_A} -- pyhton")
    a.ended()
    assert "pyhton: not found" in site.launch("logs ssh:a --follow", status=127)


def test_long_logs_progress_bars_and_stray_bytes(site, a):
    script = r"printf '%01500d\n' $(seq 1000); printf '10%%\r100%%\n\377\nno end of line'"
    site.launch(f"{RUN_ON_A} -- bash -c", script)
    a.ended()
    lines = [line.removeprefix("[a] ") for line in site.launch("logs ssh:a").splitlines()]
    assert list(map(int, lines[:-3])) == list(range(1, 1001))
    assert lines[-3:] == ["100%", "\ufffd", "no end of line"]
    assert site.launch("logs ssh:a --tail 3") == "[a] 100%\n[a] \ufffd\n[a] no end of line\n"
    assert "There is no worker 'z'. They are: a." in site.launch("logs ssh:a --worker z", status=1)


def test_stop_waits_for_a_save_behind_a_wrapper_script(site, a):
    inner = "trap 'sleep 0.3; echo saved; exit' TERM; touch ~/up; while :; do sleep 1; done"
    site.launch(f"{RUN_ON_A} -- bash -c", 'bash -c "$0" 2>/dev/null; true', inner)
    wait_for((a.home / "up").exists)
    site.launch("stop ssh:a")
    assert site.launch("logs ssh:a") == "[a] saved\n"


def test_stop_kills_a_job_that_ignores_sigterm(site, a):
    site.launch(f"{RUN_ON_A} -- bash -c", "trap '' TERM; touch ~/up; sleep 600")
    wait_for((a.home / "up").exists)
    assert "exited with status 137 (SIGKILL)" in site.launch("stop ssh:a --grace 0")


def test_what_a_job_leaves_behind_is_ended_with_it(site, a):
    os.mkfifo(a.home / "device")
    site.launch(f"{RUN_ON_A} -- bash -c", "exec 9> ~/device; sleep 600 &")
    with open(a.home / "device") as device:
        assert device.read() == ""  # returns once nobody holds it


def test_a_shutdown_that_signals_every_process_lets_the_job_save(site, a):
    site.launch(f"{RUN_ON_A} -- bash job.sh")
    a.shut_down(), a.ended()
    assert site.launch("logs ssh:a") == "[a] training\n[a] saved\n"
    assert "interrupted: a exited with status 143" in site.launch("status ssh:a", status=75)


def test_a_worker_without_python_is_named(site, a):
    (site.root / "bin" / "python3").unlink()
    (site.root / "bin" / "python3").write_text("#!/bin/sh\necho 'not found' >&2; exit 127")
    (site.root / "bin" / "python3").chmod(0o755)
    assert "a: it needs python3 on its PATH" in site.launch("status ssh:a", status=1)


def test_a_format_1_record_is_read_and_a_newer_one_refused(site, a):
    jobs = a.home / ".jaxhooks" / "jobs" / socket.gethostname()
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tpu_jobs_format_1", jobs)
    assert "python train.py" in site.launch("status ssh:a", status=3)
    assert site.launch("logs ssh:a") == "[a] step 1\n"
    (record,) = jobs.glob("*/started.json")
    record.write_text('{"format": 2}')
    assert "in format 2, and this jaxhooks-tpu reads up to" in site.launch("stop ssh:a", status=1)


def test_a_record_that_an_editor_saved_is_read_and_one_past_a_limit_is_refused(site, a):
    jobs = a.home / ".jaxhooks" / "jobs" / socket.gethostname()
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "tpu_jobs_format_1", jobs)
    (record,) = jobs.glob("*/started.json")
    for file in (record, jobs / "latest"):
        file.write_text(file.read_text() + "\r\n", "utf-8-sig")
    assert "python train.py" in site.launch("status ssh:a", status=3)
    record.write_text("[" * 200_000)
    assert "is damaged (it is nested too deeply)" in site.launch("status ssh:a", status=1)
    os.truncate(record, 2**32)
    assert "and the limit is 256 MiB" in site.launch("status ssh:a", status=1)


def test_hosts_of_several_slices_know_theirs_and_may_have_variables_of_their_own(site, a, b):
    show = "echo $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES ${MEGASCALE_COORDINATOR_ADDRESS##*:} $X"
    site.launch("run ssh:a/b --no-setup --env X=all --env-for b X=$own -- bash -c", show)
    a.ended(), b.ended()
    assert site.launch("logs ssh:a/b") == "[a] 0/2 8080 all\n[b] 1/2 8080 $own\n"
    refusal = site.launch("run ssh:a/b --no-setup --env-for c X=1 -- true", status=1)
    assert "--env-for names 'c', but the workers are: a, b." in refusal


def test_all_workers_get_sigterm_before_any_is_waited_for(site, a, b, monkeypatch):
    for module in ("shell", "jobs"):
        monkeypatch.setattr(f"jaxhooks_tpu.{module}.AT_ONCE", 1)
    save = "touch ~/told; until [ -e ~/../a/told -a -e ~/../b/told ]; do sleep 0.05; done; exit 143"
    job = f"trap '{save}' TERM; touch ~/up; sleep 600 & wait"
    site.launch("run ssh:a,b --no-setup -- bash -c", job)
    wait_for((a.home / "up").exists), wait_for((b.home / "up").exists)
    assert "a, b: was stopped, and exited with status 143" in site.launch("stop ssh:a,b --grace 60")
