"""What `lint` adds to a first start, and how long all checks take. Each start is a new process.

The default checks run while the compiler does, so a start shows less than their own time.
"""

import statistics
import tempfile
import time
from typing import Any

import jaxhooks as jh
from benchmarks.kills import WORK
from benchmarks.timing import alone, interleave, ratio
from benchmarks.workloads import WORKLOADS

JOBS = {"tiny": WORKLOADS["tiny"], "12 layers": WORK, "1,000 leaves": WORKLOADS["leaves"]}
ROUNDS = 7


def first_start(name: str, lint: Any, cache: Any = False) -> float:
    work, done = JOBS[name], []
    job = work.step, work.state, work.epochs()
    watch = jh.CallbackHook(lambda ctx: done.append(time.perf_counter()), every_steps=1)
    train = jh.train  # imports are not timed
    with tempfile.TemporaryDirectory() as workdir:
        began = time.perf_counter()
        train(*job, steps=1, workdir=workdir, hooks=[watch], lint=lint, compile_cache=cache)
    return done[0] - began


def all_checks(name: str) -> float:
    work = JOBS[name]
    job, lint = (work.step, work.state, work.epochs()), jh.debug.lint
    began = time.perf_counter()
    findings = lint(*job)
    assert not findings and not findings.passed_over, findings
    return time.perf_counter() - began


def report(name: str, cache: Any) -> None:
    ways = {
        lint: lambda lint=lint: alone(first_start, name, lint, cache) for lint in (False, "auto")
    }
    times = interleave(ways, ROUNDS)
    how = "from the cache" if cache else "compiled"
    base = statistics.median(times[False])
    print(
        f"{name}, {how}: {base:.2f} s with lint=False, times {ratio(times['auto'], times[False])}"
    )


if __name__ == "__main__":
    for job_name in JOBS:
        report(job_name, False)
        with tempfile.TemporaryDirectory() as folder:
            report(job_name, folder)
        print(f"{job_name}, jh.debug.lint: {alone(all_checks, job_name):.1f} s")
