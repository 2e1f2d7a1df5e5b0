"""jaxhooks beside the limit, a hand-written loop and Keras: a table, JSON and a chart."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

import jaxhooks as jh
from benchmarks import chart
from benchmarks.contenders import Advance, Contender, Dispatch, HandLoop, Scan, Train
from benchmarks.timing import Spread, interleave, ratio
from benchmarks.workloads import WORKLOADS, Workload

KERAS_FUSED = (16, 128)
COLUMNS = ("hand loop", "Keras", "Keras, fused", "jh.epochs", "iterator", "1 a run", "Loop")
ROUND_SECS = 0.5
LONG_ROUND_SECS = 1.5  # 30 blocks or more of the MLPs' batches, against a head start of three


def measure(work: Workload, devices: int, rounds: int, with_keras: bool) -> dict[str, Any]:
    mesh = jh.make_mesh(devices=jax.devices()[:devices])
    contenders: dict[str, Contender] = {
        "scan": Scan(work, mesh),
        "dispatch": Dispatch(work, mesh),
        "hand loop": HandLoop(work, mesh),
        "iterator": Train(work, mesh),
        "1 a run": Train(work, mesh, steps_per_run=1),
        "Loop": Advance(work, mesh),
    }
    for contender in contenders.values():
        contender.train(1)
    difference = _weights_difference([each.state[0] for each in contenders.values()], work)
    contenders["jh.epochs"] = Train(work, mesh, work.epochs())
    if with_keras:
        from benchmarks.keras_peer import Fit

        contenders["Keras"] = Fit(work, mesh, 1)
        for length in sorted({min(length, work.count) for length in KERAS_FUSED}):
            contenders[f"Keras, {length}"] = Fit(work, mesh, length)

    def timed(names: Any, secs: float, rounds: int) -> dict[str, list[float]]:
        return interleave({name: contenders[name].timer(work, secs) for name in names}, rounds)

    def fastest(names: Any) -> str:
        return min(names, key=lambda name: statistics.median(times[name]))

    close = ("jh.epochs", "iterator")  # closer to the limit than a few short rounds can tell
    times = timed([name for name in contenders if name not in close], ROUND_SECS, rounds)
    limit = fastest(("scan", "dispatch"))
    ratios = {name: ratio(times[name], times[limit]) for name in times}
    if with_keras:
        ratios["Keras, fused"] = ratios[fastest(n for n in times if n.startswith("Keras, "))]
    times = timed([limit, *close], LONG_ROUND_SECS, 3 * rounds)
    ratios |= {name: ratio(times[name], times[limit]) for name in times}
    for contender in contenders.values():
        contender.finish()
    return {
        "work": work.name,
        "devices": devices,
        "limit": limit,
        "limit_us": statistics.median(times[limit]) * 1e6,
        "weights_difference": difference,
        "ratios": {name: dataclasses.asdict(spread) for name, spread in ratios.items()},
    }


def _weights_difference(weights: list[Any], work: Workload) -> float:
    """The most that any contender's weights differ after one pass, over how far they moved."""
    start, first, *others = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (work.state[0], *weights)
    )
    difference = max(np.linalg.norm(other - first) for other in others)
    share = float(difference / np.linalg.norm(first - start))
    if not share < 0.05:
        raise click.ClickException(f"The contenders' weights differ by {share:.1%} on {work.name}.")
    return share


def table(results: list[dict[str, Any]]) -> str:
    rows = [["Work", "Devices", "Bare JAX, µs", *COLUMNS], ["---"] * (3 + len(COLUMNS))]
    for result in results:
        ratios = result["ratios"]
        cells = [str(Spread(**ratios[name])) if name in ratios else "" for name in COLUMNS]
        limit = f"{result['limit_us']:,.0f} ({result['limit']})"
        rows.append([result["work"], str(result["devices"]), limit, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command(help=__doc__)
@click.option(
    "--work", "works", type=click.Choice(WORKLOADS), multiple=True, default=list(WORKLOADS)
)
@click.option("--devices", "counts", type=int, multiple=True, default=(1, 4))
@click.option("--rounds", type=click.IntRange(min=2), default=5)
@click.option("--keras/--no-keras", "with_keras", default=True)
@click.option("--out", type=click.Path(path_type=Path), default="build/bench")
@click.option("--child", is_flag=True, hidden=True)
def main(
    works: tuple[str, ...],
    counts: tuple[int, ...],
    rounds: int,
    with_keras: bool,
    out: Path,
    child: bool,
) -> None:
    if child:
        jax.config.update("jax_num_cpu_devices", counts[0])
        logging.getLogger("jaxhooks").setLevel(logging.ERROR)
        if jax.device_count() >= counts[0]:
            with contextlib.redirect_stderr(io.StringIO()):  # progress lines
                result = measure(WORKLOADS[works[0]], counts[0], rounds, with_keras)
            print(json.dumps(result | {"device": jax.devices()[0].device_kind}))
        return

    results = []
    for devices in counts:
        for work in works:
            # A process each, since the number of CPU devices is fixed when JAX starts.
            options = [f"--work={work}", f"--devices={devices}", f"--rounds={rounds}"]
            options.append("--keras" if with_keras else "--no-keras")
            command = [sys.executable, "-m", "benchmarks.peers", "--child", *options]
            lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results += map(json.loads, lines.splitlines()[-1:])
            click.echo(table(results).splitlines()[-1] if lines else "Too few devices.", err=True)

    machine = {"cores": os.cpu_count(), "platform": platform.machine(), "jax": jax.__version__}
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(machine | {"results": results}, indent=1))
    chart.draw(results, out / "chart.png")
    click.echo(
        f"Step time, relative to the limit: medians of {rounds} rounds or more, with quartiles.\n"
    )
    click.echo(f"{table(results)}\n\nWrote {out / 'results.json'} and {out / 'chart.png'}.")


if __name__ == "__main__":
    main()
