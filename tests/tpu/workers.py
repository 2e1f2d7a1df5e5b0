"""Workers that are local processes, and a launcher that runs against them on a made-up clock."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from click.testing import CliRunner
from jaxhooks_tpu.cli import main
from jaxhooks_tpu.shell import POLL_SECS, Shell

# Counts its starts, and waits: SIGTERM makes it save, and SIGUSR1 exit with the status in ~/status.
JOB = """
trap 'exec 2>/dev/null; echo saved; kill -9 $!; exit 143' TERM
trap 'exit "$(cat ~/status)"' USR1
sleep 600 &
echo start >> ~/starts
echo training
echo $PPID > ~/keeper
echo $$ > ~/pid.tmp && mv ~/pid.tmp ~/pid
wait
"""


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


class Host:
    def __init__(self, home):
        self.home = home
        self.code = home / ".jaxhooks" / "code"
        home.mkdir(parents=True)

    @property
    def starts(self):
        path = self.home / "starts"
        return len(path.read_text().split()) if path.exists() else 0

    def live_attempts(self):
        started = self.home.glob(".jaxhooks/jobs/*/*/started.json")
        return [path.parent for path in started if not list(path.parent.glob("ended.json*"))]

    def live_groups(self):
        return [
            json.loads((at / "started.json").read_text())["group"] for at in self.live_attempts()
        ]

    def ready(self):
        """The process id of JOB, once it can take signals."""
        pid = self.home / "pid"
        wait_for(lambda: pid.exists() and int(pid.read_text()) in self.live_groups(), "the job")
        return int(pid.read_text())

    def ended(self):
        wait_for(lambda: not self.live_groups(), "the job's end")

    def exit(self, status):
        (self.home / "status").write_text(str(status))
        os.kill(self.ready(), signal.SIGUSR1)
        self.ended()

    def signal(self, number):
        for group in self.live_groups():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def shut_down(self):
        """Signals as systemd does to every process that an ssh session has left behind."""
        self.ready()
        keeper = int((self.home / "keeper").read_text())
        for number in (signal.SIGHUP, signal.SIGTERM):
            os.kill(keeper, number), self.signal(number)

    def reboot(self):
        """Ends the job, and leaves no exit status."""
        self.ready()
        (attempt,) = self.live_attempts()
        self.signal(signal.SIGKILL)
        self.ended()
        with open(attempt / "keeper.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        (attempt / "ended.json").rename(attempt / "ended.json.lost")

    def set(self, trouble, on=True):
        (self.home / trouble).touch() if on else (self.home / trouble).unlink(missing_ok=True)

    def destroy(self):
        self.signal(signal.SIGKILL)
        self.ended()
        shutil.rmtree(self.home)


class Site:
    def __init__(self, root, monkeypatch):
        self.root, self.hosts = root, {}
        self.project = root / "project"
        self.project.mkdir()
        (self.project / "job.sh").write_text(JOB)
        (root / "bin").mkdir()
        shutil.copy(Path(__file__).with_name("ssh"), root / "bin")
        (root / "bin" / "python3").symlink_to(os.path.realpath(sys.executable))
        monkeypatch.setenv("PATH", f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CLOUDSDK_COMPUTE_ZONE", raising=False)
        monkeypatch.chdir(self.project)
        self.gcloud = None  # a function from gcloud's arguments to its output

    def add(self, name):
        self.hosts[name] = Host(self.root / "hosts" / name)
        return self.hosts[name]

    def remove(self, name):
        self.hosts.pop(name).destroy()

    def launch(self, line, *words, meanwhile=(), status=0):
        """Runs jaxhooks-tpu. Each time that it waits, the next of `meanwhile` happens."""
        shell = ScriptedShell(self.gcloud, meanwhile)
        result = CliRunner().invoke(
            main, [*line.split(), *words], obj=shell, catch_exceptions=False
        )
        print(result.output)  # pytest shows it on a failure
        assert result.exit_code == status
        assert not shell.meanwhile, "the launcher ended early"
        return result.output


class ScriptedShell(Shell):
    def __init__(self, gcloud, meanwhile):
        self.gcloud, self.meanwhile, self.clock = gcloud, list(meanwhile), 0

    def run(self, argv, **options):
        if argv[0] == "gcloud":
            return self.gcloud(argv)
        return super().run(argv, **options)

    def now(self):
        return self.clock

    def sleep(self, seconds):
        if seconds != POLL_SECS:
            return
        # A step that is a number stands for that many seconds in which nothing happens.
        step = self.meanwhile.pop(0) if self.meanwhile else 600
        if callable(step):
            step()
        self.clock += seconds if callable(step) else step
        assert self.clock < 100_000, "the launcher waits for ever"
