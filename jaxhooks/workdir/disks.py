"""A local disk, or a network file system that is mounted as one."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from etils import epath

from jaxhooks.workdir.file_system import FileSystem, Version
from jaxhooks.workdir.mounts import locks_bind_one_node

DRAFT = ".draft"  # ends the name of a file while it is written
_LEAST_FREE_BYTES = 1 << 16


class LocalDisk(FileSystem):
    can_append = True
    can_rename_folders = True
    reads_are_cheap = True
    poll_secs = 0.2
    write_secs = 1.0

    def can_lock(self, folder: epath.Path) -> bool:
        return not locks_bind_one_node(folder)

    def exists(self, path: epath.Path) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(os.stat(path))
        return False

    def subfolders(self, folder: epath.Path) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
        return []

    def file_names(self, folder: epath.Path) -> list[str]:
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if not entry.is_dir())
        return []

    def broken_links(self, folder: epath.Path) -> dict[str, str]:
        links = [path for path in Path(folder).glob("*") if path.is_symlink()]
        return {link.name: os.readlink(link) for link in links if not link.exists()}

    def size(self, path: epath.Path) -> int:
        return os.stat(path).st_size

    def sizes(self, folder: epath.Path) -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    below = self.sizes(folder / entry.name)
                    found.update({f"{entry.name}/{name}": size for name, size in below.items()})
                    continue
                # A link counts even if it leads nowhere. A file that has just gone hides no other.
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size
        return found

    def open(self, path: epath.Path) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: epath.Path, content: bytes) -> None:
        draft = path.with_name(path.name + DRAFT)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            self.sync(draft)
        except OSError:
            with suppress(OSError):
                draft.unlink()  # or it would keep a full disk full
            raise
        os.replace(draft, path)

    def read_version(self, path: epath.Path) -> tuple[bytes, Version]:
        content = self.read(path)
        return content, content

    def write_over(self, path: epath.Path, content: bytes, version: Version | None) -> None:
        if version is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as file:
                file.write(content)
        elif self.read(path) == version:  # a disk cannot do both at one stroke
            self.write(path, content)
        else:
            raise FileExistsError(f"{path} has changed")

    def rewrite(self, path: epath.Path, content: bytes, brief: bytes) -> None:
        try:
            self.write(path, content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.exists(path):
                raise
            with open(path, "r+b") as file:
                file.write(brief)
                file.truncate()

    def remove_drafts(self, folder: epath.Path, pattern: str) -> None:
        with suppress(OSError):  # they only take room
            for draft in Path(folder).glob(pattern + DRAFT):
                draft.unlink()

    def is_full(self, folder: epath.Path) -> bool:
        usage = shutil.disk_usage(folder)
        return usage.free < _LEAST_FREE_BYTES < usage.total  # some mounts report no size at all

    def move_file(self, source: epath.Path, target: epath.Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)

    def move_folder(self, source: epath.Path, target: epath.Path) -> None:
        os.rename(source, target)

    def remove(self, path: epath.Path) -> None:
        path.rmtree(missing_ok=True)

    def sync(self, path: epath.Path, *, with_contents: bool = False) -> None:
        for part in Path(path).rglob("*") if with_contents else ():
            self.sync(epath.Path(part))
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
                raise
        finally:
            os.close(descriptor)
