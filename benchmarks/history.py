"""`history` on a log of a million lines, beside parsing each line with `json`."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxhooks as jh
from benchmarks.timing import Spread, interleave, ratio

LINES, ROUNDS = 1_000_000, 3


def write_log(path):
    path.parent.mkdir(parents=True)
    with path.open("w") as file:
        for step, row in enumerate(np.random.default_rng(0).random((LINES, 3)).tolist(), 1):
            metrics = dict(zip(("loss", "accuracy", "grad_norm"), row, strict=True))
            print(
                json.dumps({"format": 1, "step": step, "time": 0.0, "metrics": metrics}), file=file
            )


def seconds(work):
    start = time.perf_counter()
    assert work() == LINES
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as workdir:
        write_log(log := Path(workdir, "logs/train/metrics.jsonl"))
        contenders = {
            "history": lambda: seconds(lambda: len(jh.history(workdir)["loss"])),
            "json": lambda: seconds(lambda: sum(1 for _ in map(json.loads, log.open()))),
        }
        times = interleave(contenders, ROUNDS)
    print(f"{Spread.of(times['history'])} s, {ratio(times['history'], times['json'])} of json's")


if __name__ == "__main__":
    main()
