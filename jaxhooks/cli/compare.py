"""`jaxhooks compare`: jobs side by side, from their workdirs alone."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from jaxhooks.cli.terminal import strict_json
from jaxhooks.cli.workdirs import at_once, readers_of
from jaxhooks.escaping import presentable, some_of, table

if TYPE_CHECKING:  # they are imported late, so that --help does not wait for NumPy
    from jaxhooks.goal import Goal
    from jaxhooks.reader import WorkdirReader
    from jaxhooks.reports.comparison import Comparison
    from jaxhooks.summaries.outlines import RangedCurve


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
    from jaxhooks.reports.comparison import Comparison
    from jaxhooks.reports.rankings import cells_of_groups, cells_of_rows

    try:
        readers = readers_of(workdirs)
        comparison = Comparison(readers, metrics)
        comparison.require_metrics()
        goals = _goals(comparison.metrics, best, readers)
        if over:
            ranking = _rank_groups(comparison, goals, over, plot)
        else:
            ranking = _rank_rows(comparison, goals, plot)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None
    cells_of = cells_of_groups if over else cells_of_rows
    click.echo(strict_json(ranking) if as_json else "\n".join(table(cells_of(ranking))))


def _goals(
    metrics: Sequence[str], best: tuple[str, ...], readers: dict[str, WorkdirReader]
) -> list[Goal]:
    from jaxhooks.goal import Directions, Goal
    from jaxhooks.reports.comparison import common_goal

    if len(best) == 1:
        best *= len(metrics)
    if len(best) == len(metrics):
        return list(map(Goal, metrics, best))
    if best:
        raise ValueError(
            f"--best is given {len(best)} times, for {len(metrics)} metrics. Give it once, or once "
            "for each --metric."
        )
    recorded = at_once(lambda workdir: Directions.of(readers[workdir].record), readers)
    return [common_goal(metric, recorded) for metric in metrics]


def _rank_rows(comparison: Comparison, goals: list[Goal], plot: str | None) -> dict[str, Any]:
    if plot:
        histories = comparison.histories.items()
        panels = {
            metric: {str(row): each[metric] for row, each in histories if metric in each}
            for metric in comparison.metrics
        }
        _draw(panels, plot)
    return comparison.ranking(goals)


def _rank_groups(
    comparison: Comparison, goals: list[Goal], over: tuple[str, ...], plot: str | None
) -> dict[str, Any]:
    from jaxhooks.reports.comparison import labels_of

    groups, repeating = comparison.groups(over)
    if repeating:
        click.echo(
            f"{some_of(repeating)} repeat the same settings, with the same {some_of(over)}, so "
            "their groups have a row for each workdir. Leave out a copy, or give train a config= "
            "that tells the jobs apart.",
            err=True,
        )
    if plot:
        labelled = dict(zip(labels_of(groups), groups, strict=True))
        panels = {
            metric: {label: comparison.band(group, metric) for label, group in labelled.items()}
            for metric in comparison.metrics
        }
        _draw(panels, plot, over)
    return comparison.ranking_of_groups(groups, goals, over)


def _draw(
    panels: Mapping[str, Mapping[str, RangedCurve]], path: str, over: tuple[str, ...] = ()
) -> None:
    from jaxhooks.summaries import charts

    if not os.path.splitext(path)[1]:
        raise ValueError(f"--plot is {path!r}. End it in .png, .svg or .pdf, to say the format.")
    charts.figure(panels, over).savefig(path)
