"""Runs a function of `scripts/` in several real processes, connected over loopback."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    stderr: str
    notes: dict  # what the process passed to `note`


def note(**values):
    """In a script: tells the test something, in a way that survives being killed."""
    print("note:" + json.dumps(values), flush=True)


def run_cluster(function, folder, *, processes=2, devices=1):
    """Calls `function(folder)` in each process, and returns their outcomes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(processes),
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
    }
    code = (
        f"import sys, pathlib; from {function.__module__} import {function.__name__} as main; "
        "main(pathlib.Path(sys.argv[1]))"
    )
    logs = [(folder / f"{index}.out", folder / f"{index}.err") for index in range(processes)]
    children = []
    try:
        for index, (out, err) in enumerate(logs):
            with out.open("w") as stdout, err.open("w") as stderr:
                children.append(
                    subprocess.Popen(
                        [sys.executable, "-c", code, folder],
                        cwd=ROOT,
                        env=env | {"JAX_PROCESS_ID": str(index)},
                        stdout=stdout,
                        stderr=stderr,
                    )
                )
        statuses = [child.wait(timeout=500) for child in children]
    finally:
        for child in children:
            child.kill()
        for index, (_, err) in enumerate(logs):
            print(f"--- process {index}\n{err.read_text()}")
    return [
        Outcome(status, err.read_text(), _notes(out))
        for status, (out, err) in zip(statuses, logs, strict=True)
    ]


def _notes(path):
    notes = {}
    for line in path.read_text().splitlines():
        if line.startswith("note:"):
            notes |= json.loads(line.removeprefix("note:"))
    return notes
