"""File operations that mean the same on a local disk and in a bucket."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from etils import epath

from jaxhooks.workdir.buckets import BUCKETS
from jaxhooks.workdir.disks import LocalDisk
from jaxhooks.workdir.file_system import FileSystem

P = ParamSpec("P")
T = TypeVar("T")


def system_of(path: epath.Path) -> FileSystem:
    return BUCKETS.get(str(path).partition("://")[0]) or LocalDisk()


def _routed(method: Callable[Concatenate[FileSystem, P], T]) -> Callable[P, T]:
    """Makes a function that calls `method` of the file system that its first argument is on."""

    def call(path: epath.Path, *arguments: Any, **keywords: Any) -> Any:
        return getattr(system_of(path), method.__name__)(path, *arguments, **keywords)

    return cast(Callable[P, T], call)


can_lock = _routed(FileSystem.can_lock)
exists = _routed(FileSystem.exists)
subfolders = _routed(FileSystem.subfolders)
file_names = _routed(FileSystem.file_names)
broken_links = _routed(FileSystem.broken_links)
size = _routed(FileSystem.size)
sizes = _routed(FileSystem.sizes)
read = _routed(FileSystem.read)
write = _routed(FileSystem.write)
first_bytes = _routed(FileSystem.first_bytes)
put = _routed(FileSystem.put)
read_version = _routed(FileSystem.read_version)
write_over = _routed(FileSystem.write_over)
rewrite = _routed(FileSystem.rewrite)
remove_drafts = _routed(FileSystem.remove_drafts)
is_full = _routed(FileSystem.is_full)
move_file = _routed(FileSystem.move_file)
move_folder = _routed(FileSystem.move_folder)
remove = _routed(FileSystem.remove)
sync = _routed(FileSystem.sync)
