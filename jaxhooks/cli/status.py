"""`jaxhooks status`: how a job is doing, from its workdir alone."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from jaxhooks.cli.terminal import strict_json
from jaxhooks.escaping import presentable, printable, table
from jaxhooks.redaction import redacted
from jaxhooks.reports.endings import ending_in_words, start_in_words, time_in_words

if TYPE_CHECKING:  # it is imported late, so that --help does not wait for NumPy
    from jaxhooks.reader import WorkdirReader

_MOST_METRICS = 4  # in the table of members
_MOST_COMMANDS = 20
_MOST_NOTICES = 10
_MOST_LINES = 5  # of one notice
_FULL = "Its disk is full, so the job's latest records may be missing."


@click.command("status")
@click.argument("workdir")
@click.option(
    "--verify", is_flag=True, help="Read every array and check it. Exit with 1 if one is damaged."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(workdir: str, verify: bool, as_json: bool) -> None:
    """Show a job's checkpoints, last metrics, notices and state.

    Says whether the job in WORKDIR is running, or why it stopped. It changes nothing and uses no
    accelerator, so it is safe beside a running trainer.
    """
    try:
        report = _gather(workdir, verify)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise click.ClickException(presentable(str(error))) from None
    if as_json:
        click.echo(strict_json(report))
    else:
        click.echo("\n".join(map(printable, _describe(report))))
    if verify and any(row["health"] in ("damaged", "unreadable") for row in report["checkpoints"]):
        sys.exit(1)


def _gather(path: str, verify: bool) -> dict[str, Any]:
    from jaxhooks.population.members import MEDIAN, split_curve_name
    from jaxhooks.reader import WorkdirReader, no_job_error
    from jaxhooks.workdir import files
    from jaxhooks.workdir.paths import resolve_path

    workdir = resolve_path(path, "WORKDIR")
    if not files.exists(workdir):
        raise FileNotFoundError(f"{workdir} does not exist. Give the workdir of a job.")
    reader = WorkdirReader(workdir)
    start = reader.start
    findings = reader.examine(_verify_on_cpu if verify else None)
    whole = [finding for finding in findings if finding.members is None]
    good = [finding.step for finding in whole if finding.health in ("complete", "verified")]
    metrics = reader.last_metrics
    running = reader.is_running
    goodput = reader.goodput
    if not (start or findings or running or any(metrics.values())):
        if files.is_full(workdir):
            raise OSError(f"No job is on record in {workdir}. {_FULL}")
        raise no_job_error(workdir)
    members = _members(reader)
    return {
        "workdir": str(workdir),
        "running": running,
        "held": reader.hold and asdict(reader.hold),
        "disk_is_full": files.is_full(workdir),
        "last_start": start and redacted(asdict(start)),
        "latest_checkpoint": max(good, default=None),
        "checkpoints": [asdict(finding) for finding in findings],
        "metrics": {
            log: {
                name: {"step": at.step, "value": at.value}
                for name, at in points.items()
                if not members or split_curve_name(name)[1] in (None, MEDIAN)
            }
            for log, points in metrics.items()
            if points
        },
        **({"members": members} if members else {}),
        "commands": [asdict(each) | {"text": str(each)} for each in reader.commands],
        "notices": [asdict(notice) for notice in reader.notices],
        "goodput": goodput
        and {"fraction": goodput.fraction, "starts": goodput.starts, "seconds": goodput.seconds},
    }


def _verify_on_cpu(folder: Any, manifest: Any) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")  # a trainer may have the accelerator
    from jaxhooks.checkpointing.reading import verify_arrays

    verify_arrays(folder, manifest)


def _members(reader: WorkdirReader) -> list[dict[str, Any]]:
    from jaxhooks.summaries.series import ending_of, is_event

    if not (reader.identity and reader.identity.members):
        return []
    members = []
    for index, given in enumerate(reader.history.members):
        own = reader.history.member(index)
        last = {
            name: {"step": int(curve.steps[-1]), "value": float(curve.values[-1])}
            for name, curve in own.items()
            if not is_event(name)
        }
        config = {name: own.config[name] for name in given}
        members.append({"member": index, "config": config, **ending_of(own), "metrics": last})
    return members


def _describe(report: dict[str, Any]) -> list[str]:
    job = start_in_words(report["running"], report["last_start"], report["held"])
    lines = [report["workdir"], *job, *([_FULL] if report["disk_is_full"] else [])]
    lines += ["", "Checkpoints" if report["checkpoints"] else "No checkpoints"]
    rows = []
    for row in report["checkpoints"]:
        health = ": ".join(filter(None, (row["health"], row["detail"])))
        rows.append([row["folder"], _size(row["bytes"]), health])
    lines += table(rows, right=[1], indent="  ")
    for log, points in report["metrics"].items():
        if report["goodput"]:  # which has a section of its own
            points = {name: at for name, at in points.items() if not name.startswith("goodput/")}
        lines += ["", f"Last metrics of {log}"]
        rows = [[name, f"{at['value']:.6g}", f"step {at['step']}"] for name, at in points.items()]
        lines += table(rows, right=[1], indent="  ")
    lines += _describe_members(report["members"]) if "members" in report else []
    lines += _describe_goodput(**report["goodput"]) if report["goodput"] else []
    lines += _describe_commands(report["commands"]) if report["commands"] else []
    lines += _describe_notices(report["notices"]) if report["notices"] else []
    return lines


def _describe_commands(commands: list[dict[str, Any]]) -> list[str]:
    title = "Commands"
    if len(commands) > _MOST_COMMANDS:
        title += f": the last {_MOST_COMMANDS} of {len(commands)}. --json has them all."
    rows = [[f"after step {each['step']}", each["text"]] for each in commands[-_MOST_COMMANDS:]]
    return ["", title, *table(rows, indent="  ")]


def _describe_notices(notices: list[dict[str, Any]]) -> list[str]:
    lines = ["", "Notices"]
    if len(notices) > _MOST_NOTICES:
        lines[-1] += f": the last {_MOST_NOTICES} of {len(notices)}. --json has them all."
    for notice in notices[-_MOST_NOTICES:]:
        repeats = f", {notice['count']} times, last" if notice["count"] > 1 else ""
        lines.append(f"  {notice['code']}{repeats} at {time_in_words(notice['time'])}")
        text = [line for line in notice["text"].splitlines() if line]
        if len(text) > _MOST_LINES:
            text = [*text[:_MOST_LINES], "..."]
        lines += [f"    {line}" for line in text]
    return lines


def _describe_members(members: list[dict[str, Any]]) -> list[str]:
    metrics = [*dict.fromkeys(name for each in members for name in each["metrics"])][:_MOST_METRICS]
    rows = [["member", *members[0]["config"], *metrics, "ended"]]
    for each in members:
        last = (each["metrics"].get(name) for name in metrics)
        values = [f"{at['value']:.6g}" if at else "-" for at in last]
        settings = map(repr, each["config"].values())
        rows.append([str(each["member"]), *settings, *values, ending_in_words(each)])
    failed, stopped = (
        sum(each[name] is not None for each in members) for name in ("failed_at", "stopped_at")
    )
    counts = f"{len(members) - failed - stopped} alive, {stopped} stopped, {failed} failed"
    return ["", f"Members: {counts}", *table(rows, indent="  ")]


def _describe_goodput(fraction: float, starts: int, seconds: dict[str, float]) -> list[str]:
    from jaxhooks.workdir.goodput import KINDS

    rows = ([kind, f"{seconds[kind]:,.1f} s", words] for kind, words in KINDS.items())
    title = f"Goodput: {fraction:.0%} over {starts} start{'s' * (starts != 1)}"
    return ["", title, *table(rows, right=[1], indent="  ")]


def _size(count: int) -> str:
    """To three digits, as in "5.61kB"."""
    amount = float(count)
    units = ["B", "kB", "MB", "GB", "TB", "PB"]
    while amount >= 999.5 and len(units) > 1:
        amount /= 1000
        units.pop(0)
    return f"{amount:#.3g}".removesuffix(".") + units[0]
