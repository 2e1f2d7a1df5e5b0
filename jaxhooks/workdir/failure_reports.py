"""The reports of a NaN and of the last few spikes, which lie beside their kept steps."""

import contextlib

from etils import epath

from jaxhooks.workdir import files

NAN = "nan"
SPIKES = "spikes"
_FILE = "report.txt"
_MOST_BYTES = 1 << 20


def write_report(workdir: epath.Path, folder: str, report: str) -> None:
    files.write(workdir / folder / _FILE, f"{report}\n".encode())


def read_reports(workdir: epath.Path, folder: str) -> list[str]:
    """Those in `folder` and below it."""
    reports = []
    for name, size in files.sizes(workdir / folder).items():
        if name.rpartition("/")[2] == _FILE and size <= _MOST_BYTES:
            with contextlib.suppress(FileNotFoundError):  # a trainer may have deleted it since
                text = files.read(workdir / folder / name).decode(errors="replace")
                reports.append("\n".join(text.splitlines()))
    return reports
