"""How a job or a member has ended, or where it is, in words."""

import time
from typing import Any

_REASONS = {
    "steps": "it reached its last step",
    "data": "its data ran out",
    "nan": "a metric was not finite",
    "command": "`jaxhooks stop` asked it to",
    "spike": "a metric spiked",
    "early_stopping": "a metric had stopped improving",
    "error": "it raised an error",
    "SIGTERM": "it was sent SIGTERM",
    "SIGUSR1": "Slurm warned of its time limit",
    "SIGINT": "it was interrupted (SIGINT)",
}


def ending_in_words(ending: dict[str, Any]) -> str:
    """The cell that says when a job or a member has failed or stopped. It is empty if neither."""
    for how in ("failed", "stopped"):
        step = ending.get(f"{how}_at")
        if step is not None:
            return f"{how} at {step}"
    return ""


def reason_in_words(reason: str) -> str:
    return _REASONS.get(reason, f"a hook gave the reason {reason!r}")


def start_in_words(
    running: bool | None, start: dict[str, Any] | None, hold: dict[str, Any] | None
) -> list[str]:
    """Lines on the job's last start. They take the fields of a `Start` and of a `Hold`."""
    if start is None or (running and start["reason"]):
        return ["Starting." if running else "No start is on record."]
    began = f"from step {start['first_step']} at {time_in_words(start['started_at'])}"
    held = []
    if hold:
        since = time_in_words(hold["since"])
        held = [f"Held before step {hold['step']} by {hold['by']}, since {since}."]
    if running:
        return [*held, f"{'Started' if hold else 'Running,'} {began}."]
    if start["reason"] is None:
        unsure = "It is running or was killed: this storage cannot tell which."
        return [*held, f"Started {began}. {unsure}"]
    if start["stopped_at"] is None:
        return [f"Started {began}, and was killed: it recorded no stop."]
    when = f"at step {start['last_step']} at {time_in_words(start['stopped_at'])}"
    stopped = f"Stopped {when}: {reason_in_words(start['reason'])}."
    return [stopped, *(f"  {line}" for line in start["detail"].splitlines())]


def time_in_words(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
