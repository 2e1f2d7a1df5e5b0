"""W&B's real client, online, against a stand-in for its service on loopback."""

import gzip
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import jaxhooks as jh
from tests import probe
from tests.summaries.readers import wait_until

pytestmark = pytest.mark.heavy

PROJECT = {"id": "1", "name": "p", "entity": {"id": "1", "name": "me"}}


class Service(ThreadingHTTPServer):
    """It keeps one run, and loses the rows past its `room`, as if they were still on their way."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.name, self.rows, self.room = folder, None, [], 99

    def stream(self, files):
        if history := files.get("wandb-history.jsonl"):
            self.rows[history["offset"] :] = history["content"]
            del self.rows[self.room :]
            (self.folder / f"saw {json.loads(history['content'][-1])['global_step']}").touch()
        return {}

    def query(self, text, variables):
        if "upsertBucket" in text:
            self.name = variables.get("name") or self.name
            return {"upsertBucket": {"bucket": self.run() | {"project": PROJECT}}}
        if "historyLineCount" in text:
            return {"model": PROJECT | {"bucket": self.name and self.run()}}
        if "viewer" in text:
            return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}}
        if "createRunFiles" in text:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"serverInfo": {"features": []}}

    def losses(self):
        return [json.loads(row)["loss"] for row in self.rows]

    def run(self):
        return {
            "id": "1",
            "name": self.name,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": "{}",
            "historyLineCount": len(self.rows),
            "historyTail": json.dumps(self.rows[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        if "file_stream" in self.path:
            answer = self.server.stream(request.get("files") or {})
        else:
            answer = {"data": self.server.query(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


def train(killed_at):
    def kill(ctx):
        wait_until(lambda: Path(f"saw {ctx.step}").exists() and jh.latest_checkpoint("job") == 12)
        os.kill(os.getpid(), signal.SIGKILL)

    hooks = [
        jh.SummarySaverHook(every_steps=1),
        jh.CheckpointSaverHook(every_steps=4),
        jh.CallbackHook(kill, every_steps=killed_at),
    ]
    settings = {"console": "off", "x_file_stream_transmit_interval": 0.2, "x_disable_stats": True}
    writers = [jh.WandbWriter("p", settings=settings)]
    probe.train(steps=20, workdir="job", hooks=hooks, writers=writers, default_hooks=False)


def test_it_sends_just_the_rows_that_the_service_lacks_after_a_kill_or_a_move(tmp_path):
    def start(killed_at):
        command = [sys.executable, "-c", f"from {__name__} import train; train({killed_at})"]
        return subprocess.run(command, env=environment, cwd=tmp_path, timeout=300).returncode

    with Service(tmp_path) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        environment = os.environ | {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": f"http://127.0.0.1:{service.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_SERVICE": "",
            "HOME": str(tmp_path),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        try:
            service.room = 8
            assert start(killed_at=14) == -signal.SIGKILL and len(service.rows) == 8
            service.room = 99
            assert start(killed_at=99) == 0 and service.losses() == [*range(1, 21)]
            service.name, service.rows = None, []  # as under another entity
            assert start(killed_at=99) == 0 and service.losses() == [*range(1, 21)]
        finally:
            service.shutdown()
