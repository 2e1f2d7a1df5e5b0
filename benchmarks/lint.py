"""What `lint` adds to a first start, and how long all checks take. Each start is a new process.

The default checks are timed within the start, since two starts differ by more than they take.
"""

import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import jaxhooks as jh
from benchmarks.kills import WORK
from benchmarks.timing import alone
from benchmarks.workloads import WORKLOADS
from jaxhooks.devices.isolation import without_garbage_collection
from jaxhooks.hooks.lint import LintHook

JOBS = {"tiny": WORKLOADS["tiny"], "12 layers": WORK, "1,000 leaves": WORKLOADS["leaves"]}
ROUNDS = 3


def first_start(name: str, cache: str) -> tuple[float, float]:
    """The seconds to the end of step 1, and those of the checks with their imports."""
    work, times, check = JOBS[name], {}, LintHook.while_compiling

    def timed(*arguments: Any) -> None:
        # A full collection falls due after the trace, with or without the checks.
        with without_garbage_collection():
            start = time.perf_counter()
            check(*arguments)
            times["checks"] = time.perf_counter() - start

    job = work.step, work.state, work.epochs()
    watch = jh.CallbackHook(lambda ctx: times.update(done=time.perf_counter()), every_steps=1)
    train = jh.train  # its imports are not timed
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(LintHook, check.__name__, timed),
    ):
        began = time.perf_counter()
        train(*job, steps=1, workdir=workdir, hooks=[watch], compile_cache=cache)
    return times["done"] - began, times["checks"]


def all_checks(name: str) -> float:
    work = JOBS[name]
    job, lint = (work.step, work.state, work.epochs()), jh.debug.lint
    began = time.perf_counter()
    findings = lint(*job)
    assert not findings and not findings.passed_over, findings
    return time.perf_counter() - began


def report(name: str) -> None:
    starts: dict[str, list[tuple[float, float]]] = {"compiled": [], "from the cache": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for found in starts.values():
                found.append(alone(first_start, name, cache))
    for how, found in starts.items():
        start, checks = map(statistics.median, zip(*found, strict=True))
        print(f"{name}, {how}: {checks * 1000:.0f} ms of {start:.2f} s, {checks / start:.1%}")
    print(f"{name}, jh.debug.lint: {alone(all_checks, name):.1f} s", flush=True)


if __name__ == "__main__":
    for job_name in JOBS:
        report(job_name)
