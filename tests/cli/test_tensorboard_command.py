"""`jaxhooks tensorboard`, as a real server on loopback."""

import gzip
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs

from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from tests import probe
from tests.summaries.readers import wait_until


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_it_serves_a_resumed_job_quietly_and_with_the_loss_first(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for steps in (3, 5):  # with no checkpoint, the second start takes back the first
        hooks = [jh.SummarySaverHook(every_steps=1), jh.ProfilerHook(every_steps=2)]
        probe.train(steps=steps, workdir=tmp_path, hooks=hooks, default_hooks=False)
    host, shown = ("::1", "[::1]") if has_ipv6_loopback() else ("127.0.0.1", "127.0.0.1")

    def request(path):
        connection = http.client.HTTPConnection(host, port)
        connection.request("GET", path)
        return connection.getresponse()

    def get(path):
        response = request(f"/data/plugin/{path}")
        zipped = response.getheader("Content-Encoding") == "gzip"
        body = gzip.decompress(response.read()) if zipped else response.read()
        return json.loads(body) if response.status == 200 else []

    def curve():
        return [step for _, step, _ in get("scalars/scalars?run=train&tag=loss")]

    command = [sys.executable, "-m", "jaxhooks", "tensorboard", tmp_path, "--port", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--host", host], **output) as server:
        try:
            line = server.stdout.readline()
            port = int(re.match(rf"TensorBoard is at http://{re.escape(shown)}:(\d+)/", line)[1])
            wait_until(lambda: 5 in curve())
            assert curve() == [1, 2, 3, 4, 5]
            assert get("profile/runs") == ["train/step-00000002"]
            query = request("/").getheader("Location")
            assert json.loads(parse_qs(query[1:])["pinnedCards"][0])[0]["tag"] == "loss"
            assert request(f"/{query}").status == 200
        finally:
            server.terminate()
        (last_line,) = server.stdout.readlines()
    assert server.returncode == -signal.SIGTERM
    assert Path(last_line.removeprefix("Its log is ").strip()).read_text()


def error_of(*arguments):
    result = CliRunner().invoke(main, ["tensorboard", *map(str, arguments)])
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


def test_a_taken_port_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken. Give another --port" in error_of(tmp_path, "--port", port)


def test_an_empty_host_does_not_mean_every_address(tmp_path):
    assert "--host is empty" in error_of(tmp_path, "--host", "")


def test_a_missing_workdir_is_one_line(tmp_path):
    assert "typo does not exist" in error_of(tmp_path / "typo")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xprof", None)
    assert 'pip install ".[tensorboard]"' in error_of(tmp_path)
