"""`jaxhooks compare`: jobs side by side, from their workdirs alone."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from jaxhooks.cli.terminal import ending_in_words, strict_json
from jaxhooks.escaping import presentable, printable, some_of, table

if TYPE_CHECKING:  # it is imported late, so that --help does not wait for NumPy
    from jaxhooks.reader import WorkdirReader

_MOST_LETTERS = 40  # of a setting in the table
_JOBS_AT_ONCE = 16

T = TypeVar("T")


class _Row(NamedTuple):
    """A job, or one member of it."""

    workdir: str
    member: int | None


@click.command("compare")
@click.argument("workdirs", nargs=-1, required=True)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    help="A curve to compare. It may be repeated.  [default: eval/loss, or else loss]",
)
@click.option(
    "--best",
    type=click.Choice(["min", "max"]),
    multiple=True,
    help="Which is better: once, or for each --metric.  [default: the jobs' own, or by the name]",
)
@click.option("--plot", metavar="FILE", help="Also draw the curves, as a .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    workdirs: tuple[str, ...],
    metrics: tuple[str, ...],
    best: tuple[str, ...],
    plot: str | None,
    as_json: bool,
) -> None:
    """Show jobs' settings and scores side by side.

    For each of WORKDIRS, the settings that differ, and the last and best values. The best job comes
    first, and those that have failed come last. A population has a row for each member. It changes
    nothing, so it is safe beside running trainers.
    """
    try:
        readers = _readers(workdirs)
        histories = _histories(readers)
        metrics = _chosen(metrics, histories)
        report = _report(readers, histories, _goals(metrics, best, readers))
        if plot:
            _draw(histories, metrics, plot)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None
    click.echo(strict_json(report) if as_json else "\n".join(_describe(report)))


def _readers(workdirs: tuple[str, ...]) -> dict[str, WorkdirReader]:
    """A reader for each of the workdirs in which a job has run."""
    from jaxhooks.reader import WorkdirReader

    def read(workdir: str) -> WorkdirReader | None:
        try:
            reader = WorkdirReader(workdir)
            _ = reader.history, reader.start
        except (FileNotFoundError, NotADirectoryError):
            if len(workdirs) == 1 or not os.path.exists(workdir):
                raise
            return None
        return reader

    readers = {}
    names = dict.fromkeys(workdirs)
    for workdir, reader in zip(names, _at_once(read, names), strict=True):
        if reader is None:
            click.echo(printable(f"Leaving out {workdir}, where no job has run."), err=True)
        else:
            readers[workdir] = reader
    if not readers:
        raise FileNotFoundError("No job has run in any of these. Give workdirs, such as runs/*.")
    return readers


def _at_once(read: Callable[[str], T], workdirs: Collection[str]) -> list[T]:
    """What `read` gives for each. Threads overlap the waits for a bucket, but slow down a disk."""
    from concurrent.futures import ThreadPoolExecutor

    if not any("://" in workdir for workdir in workdirs):
        return list(map(read, workdirs))
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        return list(pool.map(read, workdirs))


def _histories(readers: dict[str, WorkdirReader]) -> dict[_Row, Any]:
    histories: dict[_Row, Any] = {}
    for workdir, reader in readers.items():
        whole = reader.history
        members = {_Row(workdir, i): whole.member(i) for i in range(len(whole.members))}
        histories |= members or {_Row(workdir, None): whole}
    return histories


def _chosen(metrics: tuple[str, ...], histories: dict[_Row, Any]) -> tuple[str, ...]:
    known = dict.fromkeys(name for history in histories.values() for name in history)
    metrics = (*dict.fromkeys(metrics),) or ("eval/loss" if "eval/loss" in known else "loss",)
    for metric in metrics:
        if metric not in known:
            raise ValueError(
                f"No job has a curve {metric!r}. They have: {some_of(known, 30)}. "
                "Name one of those with --metric."
            )
    return metrics


def _goals(
    metrics: tuple[str, ...], best: tuple[str, ...], readers: dict[str, WorkdirReader]
) -> list[Any]:
    from jaxhooks.goal import Directions, Goal

    if len(best) == 1:
        best *= len(metrics)
    if len(best) == len(metrics):
        return list(map(Goal, metrics, best))
    if best:
        raise ValueError(
            f"--best is given {len(best)} times, for {len(metrics)} metrics. Give it once, or once "
            "for each --metric."
        )
    recorded = _at_once(lambda workdir: Directions.of(readers[workdir].record), readers)
    goals = []
    for metric in metrics:
        own = {each.own(metric) for each in recorded} - {None}
        if len(own) > 1:
            raise ValueError(f"The jobs differ in whether more {metric} is better. Give --best.")
        goals.append(Directions().goal(metric, *own, option="--best "))
    return goals


def _report(
    readers: dict[str, WorkdirReader], histories: dict[_Row, Any], goals: list[Any]
) -> dict[str, Any]:
    from jaxhooks.config import are_same, flattened

    configs = {row: flattened(history.config) for row, history in histories.items()}
    first = next(iter(configs.values()))
    settings = [
        name
        for name in dict.fromkeys(name for config in configs.values() for name in config)
        if not all(
            name in c and name in first and are_same(c[name], first[name]) for c in configs.values()
        )
    ]
    jobs = [
        {
            "workdir": row.workdir,
            **_ending(row, histories[row], readers[row.workdir].start, goals[0].metric),
            "settings": {name: config[name] for name in settings if name in config},
            "metrics": {goal.metric: _scores(histories[row], goal) for goal in goals},
        }
        for row, config in configs.items()
    ]

    def rank(job: dict[str, Any]) -> tuple[bool, bool, float]:
        best = (job["metrics"][goals[0].metric] or {}).get("best")
        has_failed = job.get("failed_at") is not None
        return has_failed, best is None, 0 if best is None else goals[0].cost(best)

    best = {goal.metric: goal.best for goal in goals}
    return {"settings": settings, "best": best, "jobs": sorted(jobs, key=rank)}


def _ending(row: _Row, history: Any, start: Any, metric: str) -> dict[str, Any]:
    """A member's number and ending. A lone job has only `failed_at`, and only if it failed."""
    from jaxhooks.errors import FAILURES
    from jaxhooks.reader import ending_of

    ending = {} if row.member is None else {"member": row.member, **ending_of(history)}
    if ending.get("failed_at") is not None:
        return ending
    if start and start.reason in FAILURES and ending.get("stopped_at") is None:
        return ending | {"failed_at": start.last_step}
    if "nan/skips" in history:  # then a step that is not finite has done no harm
        return ending
    for name in (metric, "loss"):  # which no guard may have watched
        if name in history and not math.isfinite(history[name].values[-1]):
            return ending | {"failed_at": int(history[name].steps[-1])}
    return ending


def _scores(history: Any, goal: Any) -> dict[str, Any] | None:
    import numpy as np

    if goal.metric not in history:
        return None
    steps, values = history[goal.metric].steps, history[goal.metric].values
    scores = {
        "last": values[-1].item(),
        "last_step": steps[-1].item(),
        "best": None,
        "best_step": None,
    }
    if not np.isnan(values).all():
        at = np.nanargmin(goal.cost(values))
        scores |= {"best": values[at].item(), "best_step": steps[at].item()}
    return scores


def _describe(report: dict[str, Any]) -> list[str]:
    from jaxhooks.config import as_text

    has_members = any("member" in job for job in report["jobs"])
    has_endings = any("failed_at" in job for job in report["jobs"])
    head = ["workdir", *["member"] * has_members, *report["settings"]]
    for metric, best in report["best"].items():
        head += [f"last {metric}", "step", f"best ({best})", "step"]
    rows = [head + ["ended"] * has_endings]
    for job in report["jobs"]:
        settings = {name: as_text(value) for name, value in job["settings"].items()}
        row = [
            job["workdir"],
            *[str(job.get("member", "-"))] * has_members,
            *(_shortened(settings.get(name, "-")) for name in report["settings"]),
        ]
        for scores in job["metrics"].values():
            for which in ("last", "best"):
                is_known = scores and scores[which] is not None
                row += [f"{scores[which]:.6g}", str(scores[f"{which}_step"])] if is_known else "--"
        rows.append(row + [ending_in_words(job)] * has_endings)
    return table(rows)


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else f"...{text[3 - _MOST_LETTERS :]}"


def _draw(histories: dict[_Row, Any], metrics: tuple[str, ...], path: str) -> None:
    from jaxhooks.summaries import charts

    if not os.path.splitext(path)[1]:
        raise ValueError(f"--plot is {path!r}. End it in .png, .svg or .pdf, to say the format.")
    panels = {
        metric: {
            printable(workdir + ("" if member is None else f", member {member}")): each[metric]
            for (workdir, member), each in histories.items()
            if metric in each
        }
        for metric in metrics
    }
    charts.figure(panels).savefig(path)
