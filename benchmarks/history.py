"""Reading workdirs with short and long logs: python -m benchmarks.history"""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, quiet

ROUNDS = 3
METRICS = ("loss", "accuracy", "grad_norm")


def write_job(workdir, lines):
    """A finished job, whose log has that many lines."""
    jh.train(lambda x, batch: (x, {"loss": x}), 1.0, None, steps=1, workdir=workdir)
    log = workdir / "logs/train/metrics.jsonl"
    with log.open("w") as file:
        for step, row in enumerate(np.random.default_rng(0).random((lines, 3)).tolist(), 1):
            metrics = dict(zip(METRICS, row, strict=True))
            fields = {"format": 1, "step": step, "time": round(time.time(), 3), "metrics": metrics}
            fields["ranges"] = {"loss": [row[0] / 2, row[0] * 2]}
            print(json.dumps(fields), file=file)
    return log


def write_population(workdir):
    """1,000 members, each with 1,000 points."""

    def step(x, batch, member):
        return x * (1 - member["rate"]), {"loss": x}

    members = jh.grid(seed=range(1, 9), rate=np.geomspace(1e-4, 1e-2, 125))
    hooks = [jh.SummarySaverHook(every_steps=2)]
    job = {"members": members, "hooks": hooks, "workdir": workdir}
    jh.train(step, lambda seed: 1.0 * seed, None, steps=2000, **job)


def parse_each_line(log):
    with log.open() as file:
        for line in file:
            json.loads(line)


def python(*words):
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main():
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        short = Path(folder, "short")
        long = Path(folder, "long")
        write_job(short, 1000)
        log = write_job(long, 1_000_000)
        copies = [shutil.copytree(short, Path(folder, str(number))) for number in range(100)]
        write_population(Path(folder, "population"))
        command = python, "-m", "jaxhooks"

        def report(name):
            return *command, "report", Path(folder, name), "--output", Path(folder, f"{name}.html")

        works = {
            "history, a million lines": (jh.history, long),
            "json.loads of each of those": (parse_each_line, log),
            "a process that imports NumPy": (python, "-c", "import numpy"),
            "jaxhooks --help": (*command, "--help"),
            "jaxhooks status, 1,000 lines": (*command, "status", short),
            "jaxhooks status, a million lines": (*command, "status", long),
            "jaxhooks compare, two of 1,000 lines": (*command, "compare", *copies[:2]),
            "jaxhooks compare, 100 of those": (*command, "compare", *copies),
            "jaxhooks compare, a million lines": (*command, "compare", long),
            "jaxhooks report, 1,000 lines": report("short"),
            "jaxhooks report, a million lines": report("long"),
            "jaxhooks report, 1,000 members": report("population"),
        }
        contenders = {name: functools.partial(seconds, *work) for name, work in works.items()}
        for name, times in interleave(contenders, ROUNDS).items():
            print(f"{name}: {Spread.of(times)} s")
        for page in sorted(Path(folder).glob("*.html")):
            print(f"{page.name}: {page.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
