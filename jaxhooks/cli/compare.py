"""`jaxhooks compare`: jobs side by side, from their workdirs alone."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from jaxhooks.cli.terminal import ending_in_words, strict_json
from jaxhooks.escaping import presentable, printable, some_of, table

if TYPE_CHECKING:  # it is imported late, so that --help does not wait for NumPy
    from jaxhooks.goal import Goal
    from jaxhooks.population.groups import Band, Curve
    from jaxhooks.reader import WorkdirReader

_MOST_LETTERS = 40  # of a setting in the table
_JOBS_AT_ONCE = 16

T = TypeVar("T")


class _Row(NamedTuple):
    """A job, or one member of it."""

    workdir: str
    member: int | None


class _Group(NamedTuple):
    """The rows that differ only in the settings of --over, and what tells them from the others."""

    rows: list[_Row]
    settings: dict[str, Any]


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
@click.option(
    "--over",
    multiple=True,
    metavar="SETTING",
    help="Show medians over this setting, such as seed. It may be repeated.",
)
@click.option("--plot", metavar="FILE", help="Also draw the curves, as a .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    workdirs: tuple[str, ...],
    metrics: tuple[str, ...],
    best: tuple[str, ...],
    over: tuple[str, ...],
    plot: str | None,
    as_json: bool,
) -> None:
    """Show jobs' settings and scores side by side.

    For each of WORKDIRS, the settings that differ, and the last and best values. The best job comes
    first, and those that have failed come last. A population has a row for each member. With
    --over, the jobs and members that differ only in that setting share a row. It changes nothing,
    so it is safe beside running trainers.
    """
    try:
        readers = _readers(workdirs)
        histories = _histories(readers)
        metrics = _chosen(metrics, histories)
        goals = _goals(metrics, best, readers)
        endings = {
            row: _ending(row, history, readers[row.workdir].start, metrics[0])
            for row, history in histories.items()
        }
        if over:
            groups = _groups(histories, readers, over)
            report = _report_of_groups(groups, histories, endings, goals, over)
            if plot:
                _draw({m: _bands(groups, histories, endings, m) for m in metrics}, plot, over)
        else:
            report = _report(histories, endings, goals)
            if plot:
                _draw({metric: _curves(histories, metric) for metric in metrics}, plot)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None
    describe = _describe_groups if over else _describe
    click.echo(strict_json(report) if as_json else "\n".join(describe(report)))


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
    histories: dict[_Row, Any], endings: dict[_Row, dict[str, Any]], goals: list[Goal]
) -> dict[str, Any]:
    from jaxhooks.config import flattened
    from jaxhooks.population.groups import differing

    configs = {row: flattened(history.config) for row, history in histories.items()}
    settings = differing([*configs.values()])
    jobs = [
        {
            "workdir": row.workdir,
            **endings[row],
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
    from jaxhooks.summaries.series import ending_of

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


def _curves(histories: dict[_Row, Any], metric: str) -> dict[str, Curve]:
    return {
        printable(workdir + ("" if member is None else f", member {member}")): each[metric]
        for (workdir, member), each in histories.items()
        if metric in each
    }


def _draw(panels: Mapping[str, Mapping[str, Curve]], path: str, over: tuple[str, ...] = ()) -> None:
    from jaxhooks.summaries import charts

    if not os.path.splitext(path)[1]:
        raise ValueError(f"--plot is {path!r}. End it in .png, .svg or .pdf, to say the format.")
    charts.figure(panels, over).savefig(path)


# With --over


def _groups(
    histories: dict[_Row, Any], readers: dict[str, WorkdirReader], over: tuple[str, ...]
) -> list[_Group]:
    """Workdirs that repeat a seed may differ in what no config says, so they are not pooled."""
    from jaxhooks.config import flattened
    from jaxhooks.population.groups import grouped, require_own_settings
    from jaxhooks.population.members import COPIED_CURVE

    rows = list(histories)
    configs = []
    for row in rows:  # a member counts with the settings that it was given
        job = readers[row.workdir].history
        configs.append(
            flattened({**job.config, **({} if row.member is None else job.members[row.member])})
        )
    by_settings = grouped(configs, over, "--over")
    copies = {
        place: flattened(history.config)
        for place, history in enumerate(histories.values())
        if COPIED_CURVE in history
    }
    require_own_settings(by_settings, copies, "--over")
    groups = []
    repeating: dict[str, None] = {}
    for group in by_settings:
        own = [rows[place] for place in group.places]
        seeds = [{name: configs[place].get(name) for name in over} for place in group.places]
        by_seed = [_workdirs(own[place] for place in each.places) for each in grouped(seeds, ())]
        repeats = [workdir for each in by_seed if len(each) > 1 for workdir in each]
        if not repeats:
            groups.append(_Group(own, group.settings))
            continue
        repeating |= dict.fromkeys(repeats)
        for workdir in _workdirs(own):
            groups.append(_Group([row for row in own if row.workdir == workdir], group.settings))
    if repeating:
        click.echo(
            f"{some_of(repeating)} repeat the same settings, with the same {some_of(over)}, so "
            "their groups have a row for each workdir. Leave out a copy, or give train a config= "
            "that tells the jobs apart.",
            err=True,
        )
    return groups


def _workdirs(rows: Iterable[_Row]) -> list[str]:
    return [*dict.fromkeys(row.workdir for row in rows)]


def _report_of_groups(
    groups: list[_Group],
    histories: dict[_Row, Any],
    endings: dict[_Row, dict[str, Any]],
    goals: list[Goal],
    over: tuple[str, ...],
) -> dict[str, Any]:
    from jaxhooks.population.groups import Scores

    ranked = []
    for group in groups:
        failed = {row for row in group.rows if endings[row].get("failed_at") is not None}
        metrics = {}
        ranks = []
        for goal in goals:
            each = [None if row in failed else _scores(histories[row], goal) for row in group.rows]
            last = Scores([scores and scores["last"] for scores in each], goal)
            best = Scores([scores and scores["best"] for scores in each], goal)
            steps = [scores["last_step"] for scores in each if scores]
            metrics[goal.metric] = {
                "scored": len(steps),
                "last": last.quantile(0.5),
                "last_quartiles": [last.quantile(0.25), last.quantile(0.75)],
                "last_steps": [min(steps), max(steps)] if steps else None,
                "best": best.quantile(0.5),
            }
            ranks.append(best.rank)
        entry = {
            "settings": group.settings,
            "jobs": [{"workdir": row.workdir, **endings[row]} for row in group.rows],
            "failed": len(failed),
            "metrics": metrics,
        }
        ranked.append(((ranks[0], bool(failed)), entry))
    return {
        "over": [*over],
        "settings": [*dict.fromkeys(name for group in groups for name in group.settings)],
        "best": {goal.metric: goal.best for goal in goals},
        "groups": [entry for _, entry in sorted(ranked, key=lambda each: each[0])],
    }


def _describe_groups(report: dict[str, Any]) -> list[str]:
    from jaxhooks.config import as_text
    from jaxhooks.population.groups import lacks_in_words

    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.6g}"

    head = ["workdir", *report["settings"], "count"]
    for metric, best in report["best"].items():
        head += [f"median last {metric}", "25%", "75%", "step", f"median best ({best})"]
    rows = [[*head, "ended"]]
    for group in report["groups"]:
        count = len(group["jobs"])
        settings = {name: as_text(value) for name, value in group["settings"].items()}
        row = [
            _in_short([*dict.fromkeys(job["workdir"] for job in group["jobs"])]),
            *(_shortened(settings.get(name, "-")) for name in report["settings"]),
            str(count),
        ]
        for scores in group["metrics"].values():
            steps = " to ".join(map(str, dict.fromkeys(scores["last_steps"] or "-")))
            row += map(number, [scores["last"], *scores["last_quartiles"]])
            row += [steps, number(scores["best"])]
        scored = next(iter(group["metrics"].values()))["scored"]
        rows.append(
            [*row, lacks_in_words(count, group["failed"], count - group["failed"] - scored)]
        )
    has_endings = any(row[-1] for row in rows[1:])
    return table(rows if has_endings else [row[:-1] for row in rows])


def _in_short(workdirs: list[str]) -> str:
    return workdirs[0] + (f" and {len(workdirs) - 1} more" if len(workdirs) > 1 else "")


def _bands(
    groups: list[_Group],
    histories: dict[_Row, Any],
    endings: dict[_Row, dict[str, Any]],
    metric: str,
) -> dict[str, Band]:
    from jaxhooks.population.groups import band_of
    from jaxhooks.population.members import settings_in_words

    names = [settings_in_words(group.settings) if group.settings else "" for group in groups]
    counts = Counter(names)
    bands = {}
    for name, group in zip(names, groups, strict=True):
        if not name or counts[name] > 1:
            name = ", ".join(filter(None, [_in_short(_workdirs(group.rows)), name]))
        bands[printable(name)] = band_of(
            [histories[row].get(metric) for row in group.rows],
            [endings[row].get("failed_at") for row in group.rows],
        )
    return bands
