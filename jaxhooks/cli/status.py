"""`jaxhooks status`: how a job is doing, from its workdir alone."""

import contextlib
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from jaxhooks.cli.members import fate_in_words, fate_of
from jaxhooks.cli.terminal import strict_json
from jaxhooks.escaping import columns, presentable, printable
from jaxhooks.redaction import redacted

_REASONS = {
    "steps": "it reached its last step",
    "data": "its data ran out",
    "nan": "a metric was not finite",
    "spike": "a metric spiked",
    "error": "it raised an error",
    "SIGTERM": "it was sent SIGTERM",
    "SIGUSR1": "Slurm warned of its time limit",
    "SIGINT": "it was interrupted (SIGINT)",
}
_MOST_METRICS = 4  # in the table of members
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
    import jax

    jax.config.update("jax_platforms", "cpu")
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
    from jaxhooks.checkpointing.reading import examine
    from jaxhooks.members import MEDIAN, split_curve_name
    from jaxhooks.summaries.json_lines import last_metrics, log_names
    from jaxhooks.workdir import files
    from jaxhooks.workdir.claims import trainer_is_live
    from jaxhooks.workdir.goodput import read_goodput
    from jaxhooks.workdir.holds import read_hold
    from jaxhooks.workdir.lock import last_start
    from jaxhooks.workdir.notice_file import read_notices
    from jaxhooks.workdir.paths import resolve_path

    workdir = resolve_path(path, "WORKDIR")
    if not files.exists(workdir):
        raise FileNotFoundError(f"{workdir} does not exist. Give the workdir of a job.")
    start = last_start(workdir)
    findings = examine(workdir, verify)
    good = [finding.step for finding in findings if finding.health in ("complete", "verified")]
    metrics = {name: last_metrics(workdir, name) for name in log_names(workdir)}
    running, goodput = trainer_is_live(workdir), read_goodput(workdir)
    if not (start or findings or running or any(metrics.values())):
        if files.is_full(workdir):
            raise OSError(f"No job is on record in {workdir}. {_FULL}")
        near = _workdir_near(workdir) if files.system_of(workdir).reads_are_cheap else None
        example = f", such as {near}" if near else ""
        raise FileNotFoundError(f"No job has run in {workdir}. Give the workdir of a job{example}.")
    hold = read_hold(workdir, start.started_at) if start and start.reason is None else None
    members = _members(workdir)
    return {
        "workdir": str(workdir),
        "running": running,
        "held": hold and asdict(hold),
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
        "notices": [asdict(notice) for notice in read_notices(workdir)],
        "goodput": goodput
        and {"fraction": goodput.fraction, "starts": goodput.starts, "seconds": goodput.seconds},
    }


def _members(workdir: Any) -> list[dict[str, Any]]:
    from jaxhooks.members import FATES
    from jaxhooks.summaries.reading import history
    from jaxhooks.workdir.identity import Identity

    if not ((identity := Identity.read(workdir)) and identity.members):
        return []
    whole, members = history(workdir), []
    for index, config in enumerate(whole.members):
        own = whole.member(index)
        last = {
            name: {"step": int(curve.steps[-1]), "value": float(curve.values[-1])}
            for name, curve in own.items()
            if name not in FATES
        }
        members.append({"member": index, "config": config, **fate_of(own), "metrics": last})
    return members


def _workdir_near(folder: Any) -> Any:
    """The workdir that holds `folder`, or else the first that it holds, if any."""
    from jaxhooks.workdir.lock import last_start

    for other in (folder.parent, *sorted(folder.iterdir())):
        with contextlib.suppress(OSError):  # a file, or another user's folder
            if last_start(other):
                return other
    return None


def _describe(report: dict[str, Any]) -> list[str]:
    job = _describe_job(report["running"], report["last_start"], report["held"])
    lines = [report["workdir"], *job, *([_FULL] if report["disk_is_full"] else [])]
    lines += ["", "Checkpoints" if report["checkpoints"] else "No checkpoints"]
    lines += _table(
        [
            row["folder"],
            _size(row["bytes"]),
            ": ".join(filter(None, (row["health"], row["detail"]))),
        ]
        for row in report["checkpoints"]
    )
    for log, points in report["metrics"].items():
        if report["goodput"]:  # which has a section of its own
            points = {name: at for name, at in points.items() if not name.startswith("goodput/")}
        lines += ["", f"Last metrics of {log}"]
        lines += _table(
            [name, f"{at['value']:.6g}", f"step {at['step']}"] for name, at in points.items()
        )
    lines += _describe_members(report["members"]) if "members" in report else []
    lines += _describe_goodput(**report["goodput"]) if report["goodput"] else []
    lines += _describe_notices(report["notices"]) if report["notices"] else []
    return lines


def _describe_notices(notices: list[dict[str, Any]]) -> list[str]:
    lines = ["", "Notices"]
    if len(notices) > _MOST_NOTICES:
        lines[-1] += f": the last {_MOST_NOTICES} of {len(notices)}. --json has them all."
    for notice in notices[-_MOST_NOTICES:]:
        repeats = f", {notice['count']} times, last" if notice["count"] > 1 else ""
        lines.append(f"  {notice['code']}{repeats} at {_time(notice['time'])}")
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
        rows.append([str(each["member"]), *settings, *values, fate_in_words(each)])
    failed, stopped = (
        sum(each[name] is not None for each in members) for name in ("failed_at", "stopped_at")
    )
    counts = f"{len(members) - failed - stopped} alive, {stopped} stopped, {failed} failed"
    return ["", f"Members: {counts}", *(f"  {line}" for line in columns(rows))]


def _describe_goodput(fraction: float, starts: int, seconds: dict[str, float]) -> list[str]:
    from jaxhooks.workdir.goodput import KINDS

    rows = ([kind, f"{seconds[kind]:,.1f} s", words] for kind, words in KINDS.items())
    return ["", f"Goodput: {fraction:.0%} over {starts} start{'s' * (starts != 1)}", *_table(rows)]


def _describe_job(
    running: bool | None, start: dict[str, Any] | None, hold: dict[str, Any] | None
) -> list[str]:
    if start is None or (running and start["reason"]):
        return ["Starting." if running else "No start is on record."]
    began = f"from step {start['first_step']} at {_time(start['started_at'])}"
    held = (
        [f"Held before step {hold['step']} by {hold['by']}, since {_time(hold['since'])}."]
        if hold
        else []
    )
    if running:
        return [*held, f"{'Started' if hold else 'Running,'} {began}."]
    if start["reason"] is None:
        unsure = "It is running or was killed: this storage cannot tell which."
        return [*held, f"Started {began}. {unsure}"]
    if start["stopped_at"] is None:
        return [f"Started {began}, and was killed: it recorded no stop."]
    why = _REASONS.get(start["reason"], f"a hook gave the reason {start['reason']!r}")
    stopped = f"Stopped at step {start['last_step']} at {_time(start['stopped_at'])}: {why}."
    return [stopped, *(f"  {line}" for line in start["detail"].splitlines())]


def _table(cells: Iterable[list[str]]) -> list[str]:
    rows = list(cells)
    names, values = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
    return [f"  {name:<{names}}  {value:>{values}}  {note}" for name, value, note in rows]


def _size(count: int) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(count, suffix="B")


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
