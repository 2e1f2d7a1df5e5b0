"""Opens the workdirs that a command is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, TypeVar

import click

from jaxhooks.escaping import printable

if TYPE_CHECKING:  # it is imported late, so that --help does not wait for NumPy
    from jaxhooks.reader import WorkdirReader

_JOBS_AT_ONCE = 16

T = TypeVar("T")


def readers_of(workdirs: tuple[str, ...]) -> dict[str, WorkdirReader]:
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
    for workdir, reader in zip(names, at_once(read, names), strict=True):
        if reader is None:
            click.echo(printable(f"Leaving out {workdir}, where no job has run."), err=True)
        else:
            readers[workdir] = reader
    if not readers:
        raise FileNotFoundError("No job has run in any of these. Give workdirs, such as runs/*.")
    return readers


def at_once(read: Callable[[str], T], workdirs: Collection[str]) -> list[T]:
    """What `read` gives for each. Threads overlap the waits for a bucket, but slow down a disk."""
    from concurrent.futures import ThreadPoolExecutor

    if not any("://" in workdir for workdir in workdirs):
        return list(map(read, workdirs))
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        return list(pool.map(read, workdirs))
