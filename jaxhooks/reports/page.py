"""The report: one page for a job, a population or several jobs, which needs nothing but itself."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxhooks.config import as_text, flattened
from jaxhooks.goal import Goal
from jaxhooks.notices import CODES
from jaxhooks.population.groups import differing
from jaxhooks.population.members import Change, population_in, settings_in_words, split_curve_name
from jaxhooks.reports import panels
from jaxhooks.reports.comparison import Comparison, Row, RowGroup, common_goal, scores_of
from jaxhooks.reports.endings import time_in_words
from jaxhooks.reports.events import KINDS, Event, events_of, gravest
from jaxhooks.reports.facts import Facts
from jaxhooks.reports.panels import Panel
from jaxhooks.reports.rankings import cells_of_groups, cells_of_rows
from jaxhooks.reports.templating import environment
from jaxhooks.workdir import goodput

GENERATOR = '<meta name="generator" content="jaxhooks report">'
_SEED = "seed"
_MOST_SCORES = 8
_MOST_CELLS = 16_000  # of a table
_MOST_LINEAGES = 10
_MOST_JOBS_IN_DETAIL = 20


class Tile(NamedTuple):
    name: str
    value: str
    note: str = ""


class Table(NamedTuple):
    """`cells` has the names of the columns first. `left_out` counts the rows that it lacks."""

    title: str
    cells: list[list[str]]
    left_out: int


@dataclass
class Overview:
    """The part of the page that depends on whether it shows one model or many."""

    tiles: list[Tile] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    panels_left_out: int = 0
    tables: list[Table] = field(default_factory=list)
    lineage_panels: list[Panel] = field(default_factory=list)
    lineages: dict[str, Sequence[Change]] = field(default_factory=dict)


def page_of(jobs: Sequence[Facts], *, is_whole: bool = True) -> str:
    """An HTML document, or unless `is_whole`, an element for a notebook."""
    is_lone = len(jobs) == 1 and not jobs[0].history.members
    overview = _of_one(jobs[0]) if is_lone else _of_many(jobs)
    templates = environment("jaxhooks.reports")
    return templates.get_template("document.html" if is_whole else "report.html").render(
        jobs=jobs,
        detailed=jobs[:_MOST_JOBS_IN_DETAIL],
        overview=overview,
        made_at=time_in_words(time.time()),
        kinds=KINDS,
        goodput_kinds=goodput.KINDS,
        events_of=events_of,
        gravest=gravest,
        findings=[code for code, meaning in CODES.items() if meaning.is_finding],
        settings_of=lambda config: [(x, as_text(value)) for x, value in flattened(config).items()],
        settings_in_words=settings_in_words,
    )


def _of_one(facts: Facts) -> Overview:
    history = facts.history
    events = events_of(facts)
    tiles = [Tile("steps", f"{_last_step(facts):,}")]
    shown = dict.fromkeys(filter(None, [facts.main_curve, *filter(facts.is_score, history)]))
    for name in [*shown][:_MOST_SCORES]:
        note = f"at step {history[name].steps[-1]:,}"
        goal = _goal(name, [facts]) if facts.is_score(name) else None
        found = goal and scores_of(history, goal)
        if found and found["best"] is not None:
            note = f"best {found['best']:.5g} at step {found['best_step']:,}"
            is_first = not any(event.kind == "best" for event in events)
            if name in facts.directions.kept or (is_first and not facts.directions.kept):
                title = f"The best {name}: {found['best']:.6g}."
                events.append(Event(found["best_step"], "best", title))
        tiles.append(Tile(name, f"{history[name].values[-1]:.5g}", note))
    events.sort(key=lambda event: event.step)
    drawn, left_out = panels.of_job(facts, _reach(facts, events))
    return Overview(tiles + _goodput_tiles(facts), events, drawn, left_out)


def _of_many(jobs: Sequence[Facts]) -> Overview:
    by_name = {job.name: job for job in jobs}
    metric = _deciding_metric(jobs)
    comparison = Comparison(by_name, [metric] if metric else [])
    goal = _goal(metric, jobs) if metric else None
    goals = [goal] if goal else []
    ranking = comparison.ranking(goals)
    rows = [Row(each["workdir"], each.get("member")) for each in ranking["jobs"]]
    is_one_job = len(jobs) == 1
    events = events_of(jobs[0]) if is_one_job else []
    reach = _reach(jobs[0], events) if is_one_job else []

    overview = Overview(events=events)
    over, groups = _groups_of_seeds(comparison)
    if groups:
        of_groups = comparison.ranking_of_groups(groups, goals, over)
        by_first_row = {group.rows[0]: group for group in groups}
        firsts = [each["jobs"][0] for each in of_groups["groups"]]
        ranked = [by_first_row[Row(first["workdir"], first.get("member"))] for first in firsts]
        drawn = panels.of_groups(comparison, ranked, over, reach)
        overview.tables.append(_table(f"Over {', '.join(over)}", cells_of_groups(of_groups), jobs))
    else:
        drawn = panels.of_rows(comparison, rows, by_name, reach)
    overview.panels, overview.panels_left_out = drawn
    title = "Members" if is_one_job else "Jobs"
    overview.tables.append(_table(title, cells_of_rows(ranking), jobs))

    failed = sum(map(comparison.has_failed, rows))
    overview.tiles = [Tile(title.lower(), f"{len(rows if is_one_job else jobs):,}")]
    if failed:
        overview.tiles[0] = overview.tiles[0]._replace(note=f"{failed:,} of {len(rows):,} failed")
    found = goal and not comparison.has_failed(rows[0]) and ranking["jobs"][0]["metrics"][metric]
    if found and found["best"] is not None:
        who = f"member {rows[0].member}" if is_one_job else str(rows[0])
        note = f"{who}, at step {found['best_step']:,}"
        overview.tiles.append(Tile(f"best {metric}", f"{found['best']:.5g}", note))
        if is_one_job:
            title = f"The best {metric}: {found['best']:.6g}, in {who}."
            events.append(Event(found["best_step"], "best", title))
            events.sort(key=lambda event: event.step)
    if is_one_job:
        steps = Tile("steps", f"{_last_step(jobs[0]):,}")
        overview.tiles = [steps, *overview.tiles, *_goodput_tiles(jobs[0])]
        _add_lineages(overview, jobs[0], [row.member or 0 for row in rows], reach)
    return overview


def _add_lineages(overview: Overview, facts: Facts, ranked: list[int], reach: list[int]) -> None:
    population = population_in(facts.record)
    if population and population.lineages:
        overview.lineage_panels = panels.of_lineages(population, ranked, [0, *reach])
        for member in [each for each in ranked if each in population.lineages][:_MOST_LINEAGES]:
            settings = settings_in_words(population.configs[member])
            overview.lineages[f"member {member} ({settings})"] = population.lineages[member]


def _groups_of_seeds(comparison: Comparison) -> tuple[list[str], list[RowGroup]]:
    """The settings that they are over, and the groups. There are none if no row has a fellow."""
    settings = differing(comparison.given_configs())
    over = [name for name in settings if name.replace("/", ".").split(".")[-1] == _SEED]
    try:
        groups, _ = comparison.groups(over) if over else ([], [])
    except ValueError:  # members have taken over each other's settings, so all are one group
        members = [row for row in comparison.histories if row.member is not None]
        if len(members) < len(comparison.histories) or len({x.workdir for x in members}) > 1:
            return [], []
        return settings, [RowGroup(members, {})]
    return over, groups if any(len(group.rows) > 1 for group in groups) else []


def _deciding_metric(jobs: Sequence[Facts]) -> str | None:
    """The score that the jobs keep their best checkpoints by, or else the likeliest."""
    names: dict[str, bool] = {}
    for job in jobs:
        curves: Iterable[str] = job.history
        if job.history.members:
            curves = {x: None for x, member in map(split_curve_name, job.history) if member}
        names |= {name: job.is_score(name) for name in curves}
    kept = [name for job in jobs for name in job.directions.kept]
    scores = [name for name, is_score in names.items() if is_score]
    candidates = [x for x in (*kept, "eval/loss", *scores, "loss", *names) if x in names]
    return next((name for name in candidates if _goal(name, jobs)), None)


def _goal(metric: str, jobs: Sequence[Facts]) -> Goal | None:
    with contextlib.suppress(ValueError):
        return common_goal(metric, [job.directions for job in jobs])
    return None


def _table(title: str, cells: list[list[str]], jobs: Sequence[Facts]) -> Table:
    most = 1 + _MOST_CELLS // len(cells[0])
    first_column = 1 if len(jobs) == 1 else 0  # which has the workdir
    return Table(title, [row[first_column:] for row in cells[:most]], max(0, len(cells) - most))


def _last_step(facts: Facts) -> int:
    stopped_at = facts.start.last_step if facts.start else None
    logged = max((int(curve.steps[-1]) for curve in facts.history.values()), default=0)
    return logged if stopped_at is None else stopped_at


def _reach(facts: Facts, events: Sequence[Event]) -> list[int]:
    """The steps that each of a job's charts must cover, so that all have the same axis."""
    firsts = (int(curve.steps[0]) for curve in facts.history.values())
    return [min(firsts, default=0), _last_step(facts), *(event.step for event in events)]


def _goodput_tiles(facts: Facts) -> list[Tile]:
    if facts.goodput is None:
        return []
    note = f"of {sum(facts.goodput.seconds.values()):,.1f} s"
    return [Tile("goodput", f"{facts.goodput.fraction:.0%}", note)]
