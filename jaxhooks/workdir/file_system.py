"""What jaxhooks needs of a place to store files."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, Protocol

from etils import epath

Version = str | bytes


class FileSystem(Protocol):
    """One kind of storage. Callers ask what it can do, never which kind it is."""

    can_append: bool
    can_rename_folders: bool
    reads_are_cheap: bool
    poll_secs: float  # the least time between two looks for news
    write_secs: float  # the least time between two writes of one file

    def can_lock(self, folder: epath.Path) -> bool:
        """Whether `flock` there keeps out other machines too."""
        return False

    def exists(self, path: epath.Path) -> bool:
        """Whether `path` is there. Unlike `Path.exists`, it raises when it cannot tell."""

    def subfolders(self, folder: epath.Path) -> list[str]:
        """The names of the folders in `folder`; none if it is missing."""

    def file_names(self, folder: epath.Path) -> list[str]:
        """The names of the files in `folder`, sorted; none if it is missing."""

    def broken_links(self, folder: epath.Path) -> dict[str, str]:
        """The target of each link in `folder` that leads nowhere, by the link's name."""
        return {}

    def size(self, path: epath.Path) -> int:
        """The number of bytes in a file."""

    def sizes(self, folder: epath.Path) -> dict[str, int]:
        """The size of each file below `folder`, by its path from there; none if it is missing."""

    def open(self, path: epath.Path) -> BinaryIO:
        """The file as it is now, even if it is replaced while it is read."""

    def open_each(self, paths: Sequence[epath.Path]) -> Iterator[BinaryIO]:
        """Yields what `open` gives for each path in turn. It may fetch some ahead."""
        return map(self.open, paths)

    def read(self, path: epath.Path) -> bytes:
        with self.open(path) as file:
            return file.read()

    def write(self, path: epath.Path, content: bytes) -> None:
        """Writes `path` whole or not at all."""

    def first_bytes(self, path: epath.Path, count: int) -> bytes:
        """The first `count` bytes of a file, or all of a shorter one."""
        with self.open(path) as file:
            return file.read(count)

    def put(self, target: epath.Path, draft: epath.Path) -> None:
        """Makes the local file `draft` appear as `target`, whole or not at all. It may be moved."""
        self.move_file(draft, target)

    def read_version(self, path: epath.Path) -> tuple[bytes, Version]:
        """A small file, and what `write_over` needs to replace just this one."""

    def write_over(self, path: epath.Path, content: bytes, version: Version | None) -> None:
        """Raises, and writes nothing, unless `path` has that version, or with None is missing."""

    def rewrite(self, path: epath.Path, content: bytes, brief: bytes) -> None:
        """Replaces a file. On a full disk it writes `brief` into the old file's block."""
        self.write(path, content)

    def remove_drafts(self, folder: epath.Path, pattern: str) -> None:
        """Deletes what kills left of writes to the files that match the glob `pattern`."""
        return

    def is_full(self, folder: epath.Path) -> bool:
        return False

    def move_file(self, source: epath.Path, target: epath.Path) -> None:
        """Moves a file over `target`. If interrupted, it can be done again."""

    def move_folder(self, source: epath.Path, target: epath.Path) -> None:
        """Moves a folder: at one stroke if `can_rename_folders`, and otherwise file by file."""

    def remove(self, path: epath.Path) -> None:
        """Deletes a file, or a folder with all in it, if it is there."""

    def sync(self, path: epath.Path, *, with_contents: bool = False) -> None:
        """Makes a file, or a folder's list of names, outlast a power cut."""
