"""Times contenders side by side, so that a busy machine slows all of them alike."""

import logging
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spread:
    """A median with its quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def seconds_a_call(call: Callable[[], Any], at_least: float = 0.05) -> float:
    """The mean time of as many calls as take `at_least` seconds."""
    start = time.perf_counter()
    calls = 0
    while time.perf_counter() - start < at_least:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's result in each round, in shuffled order, after a round to warm up."""
    order = random.Random(0)
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def ratio(times: Sequence[float], baseline: Sequence[float]) -> Spread:
    """`times` over `baseline`, round by round."""
    return Spread.of([each / base for each, base in zip(times, baseline, strict=True)])


def quiet() -> None:
    logging.getLogger("jaxhooks").setLevel(logging.ERROR)
    sys.stderr = tempfile.TemporaryFile("w")  # noqa: SIM115  # progress lines


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of `function` in a new process, which compiles for itself."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, context, _begin_alone, (cache,)) as process,
    ):
        return process.submit(function, *arguments).result()


def _begin_alone(cache: str) -> None:
    os.environ["XDG_CACHE_HOME"] = cache
    quiet()
