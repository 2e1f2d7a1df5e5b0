"""`jaxhooks debug serve` on a terminal, against a job in another process."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from jaxhooks.cli import main
from jaxhooks.debug.remote.console import Console
from tests.debug.model import LONG

ROOT = Path(__file__).parents[3]
# Makes the terminal the controlling one, so that Ctrl-C sends a signal, even if pytest ignores it.
ON_TERMINAL = """
import os, signal
os.login_tty(0)
signal.signal(signal.SIGINT, signal.default_int_handler)
from jaxhooks.cli import main
main()
"""


class Output:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, ""

    def expect(self, pattern, when_idle=lambda: None):
        deadline = time.monotonic() + LONG
        while not (match := re.search(pattern, self.unread)):
            ready, _, _ = select.select([self.descriptor], [], [], 1)
            chunk = os.read(self.descriptor, 4096) if ready else None
            if not ready:
                when_idle()
            assert chunk != b"" and time.monotonic() < deadline, (pattern, self.unread)
            self.unread += (chunk or b"").decode(errors="replace").replace("\r", "")
        self.unread = self.unread[match.end() :]
        return match


class Terminal(Output):
    def press(self, keys, answer):
        os.write(self.descriptor, keys.encode())
        return self.expect(answer)

    def interrupt(self, process, answer):
        os.write(self.descriptor, b"\x03")
        # Python's readline overlooks a signal that comes just before it waits, until the next one.
        self.expect(answer, lambda: process.send_signal(signal.SIGWINCH))

    def enter(self, line, answer):
        return self.press(line + "\n", answer + r"[\s\S]*?\(debug\) ")


@contextlib.contextmanager
def running(*arguments, **settings):
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def console(*options):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    try:
        with running("-c", ON_TERMINAL, "debug", "serve", *options, **streams) as process:
            os.close(theirs)
            yield process, Terminal(ours)
    finally:
        os.close(ours)


@pytest.mark.slow
def test_a_session_at_the_terminal():
    with contextlib.ExitStack() as stack:
        server, terminal = stack.enter_context(console("--port", "0", "--hold"))
        port = terminal.expect(r"Listening on 127\.0\.0\.1:(\d+)[\s\S]*\(debug\) ")[1]
        terminal.enter("list", "No job has connected")
        script = "-m", "tests.debug.model", f"127.0.0.1:{port}"
        job = stack.enter_context(running(*script, stderr=subprocess.PIPE))
        terminal.expect(r"Job 1 connected after step 0: probe[\s\S]*held before step 1\.")

        terminal.enter("list", r"state/w +state +float32\[4\][\s\S]*hidden +tap +float32\[3\]")
        terminal.enter("source hidden", r'model\.py:\d+ in step[\s\S]*-> +\d+ +hidden = .*"hidden"')
        terminal.enter("watch hiden", "Nothing is called 'hiden'")
        terminal.enter("frobnicate", "There is no command 'frobnicate'")
        terminal.enter("watch hid\t", "Watching 'hidden'")
        terminal.enter("step", r"held before step 2\.\nstep 2  hidden  float32\[3\]: min 2, max 6")
        terminal.enter("p other", r"mean -4.*\n\[-2 -4 -6\]")
        terminal.enter("unwatch", "Not watching anything")
        terminal.enter("break 500", "Will hold before step 500")
        terminal.press("continue\n", r"held before step 500\.[\s\S]*\(debug\) ")
        terminal.enter("print metrics/loss", r"float32\[\]: 500")
        terminal.enter("jobs", r"\* 1  probe  held before step 500")

        # A server that is killed at a breakpoint releases the job, which then finds the next one.
        server.kill()
        Output(job.stderr.fileno()).expect("UserWarning: Lost the debugger")
        server, terminal = stack.enter_context(console("--port", port))
        terminal.expect("Job 1 connected")
        terminal.enter("break", r"held before step \d+")
        terminal.interrupt(server, r"Quit\? Jobs will train on\. \[y/N\] ")
        terminal.enter("n", "")
        job.kill()
        terminal.expect("Job 1 left")
        terminal.enter("step", "The job 'probe' has left")
        terminal.interrupt(server, r"Quit\? .* ")
        os.write(terminal.descriptor, b"y\n")
        assert server.wait(LONG) == 0


def test_a_refused_setting_is_one_line():
    result = CliRunner().invoke(main, ["debug", "serve", "--max-bytes", "0"])
    assert result.exit_code == 1
    assert result.output == "Error: max_bytes must be a whole number of at least 1, but is 0.\n"


def test_text_from_a_job_cannot_command_the_terminal(capsys):
    Console().say("a\x1b[2Jb\x9b\r")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\x9b\\r\n"
