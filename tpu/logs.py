"""Prints the workers' logs, each line once, under its worker's name."""

import re
from collections.abc import Collection

from .workers import Report, Workers


class Logs:
    def __init__(
        self, workers: Workers, attempt: str, *, tail: int | None = None, only: Collection[str] = ()
    ) -> None:
        self._workers, self._attempt = workers, attempt
        first = {"tail": tail} if tail else {"offset": 0}
        self._next = {
            name: first if name in (only or workers.names) else {} for name in workers.names
        }

    def poll(self) -> list[Report]:
        """Prints what is new, and gives every worker's report."""
        reports: dict[str, Report] = {}
        unread = self._workers.names
        while unread:
            asked = {name: {"attempt": self._attempt, **self._next[name]} for name in unread}
            for report in self._workers.ask("report", asked):
                reports[report.worker] = report
                self._print(report)
            unread = [name for name in unread if reports[name].more]
        return list(reports.values())

    def _print(self, report: Report) -> None:
        if report.offset is None:
            return
        self._next[report.worker] = {"offset": report.offset}
        for line in re.findall(r"[^\n]*\n|[^\n]+", report.log):
            # A progress bar redraws itself after a carriage return: its last state will do.
            text = line.rstrip("\r\n").rpartition("\r")[2]
            self._workers.shell.show(f"[{report.worker}] {text}")
