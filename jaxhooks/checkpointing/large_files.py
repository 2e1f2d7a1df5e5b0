"""Reads and uploads files that may be too large for memory, on a disk or in a bucket."""

import os

from etils import epath

from jaxhooks.workdir import files
from jaxhooks.workdir.buckets import Bucket


def first_bytes(path: epath.Path, count: int) -> bytes:
    """The first `count` bytes of a file, or all of a shorter one."""
    system = files.system_of(path)
    if isinstance(system, Bucket):
        return bytes(system.client().cat_file(os.fspath(path), start=0, end=count))
    with system.open(path) as file:
        return file.read(count)


def put(draft: epath.Path, target: epath.Path) -> None:
    """Makes the local file `draft` appear as `target`, whole or not at all. It may be moved."""
    system = files.system_of(target)
    if isinstance(system, Bucket):
        system.client().put_file(os.fspath(draft), os.fspath(target))
    else:
        system.move_file(draft, target)
