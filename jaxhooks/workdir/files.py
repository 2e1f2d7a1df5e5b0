"""File operations that mean the same on a local disk and on gs://."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from etils import epath

DRAFT = ".draft"  # ends the name of a file while it is written
_REQUESTS_AT_ONCE = 16


def is_remote(path: epath.Path) -> bool:
    return str(path).startswith("gs://")


def _bucket() -> Any:
    """A client that remembers no listing, since Orbax and other machines write too."""
    import fsspec

    # This one is `epath`'s. Orbax would go on seeing what we are about to move or delete.
    fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()
    return fsspec.filesystem("gcs", finalize_on_close=True, use_listings_cache=False)


def exists(path: epath.Path) -> bool:
    """Whether `path` is there. Unlike `Path.exists`, it raises when it cannot tell."""
    try:
        _bucket().info(os.fspath(path)) if is_remote(path) else os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def subfolders(folder: epath.Path) -> list[str]:
    """The names of the folders in `folder`; none if it is missing."""
    try:
        if is_remote(folder):
            listed = _bucket().ls(os.fspath(folder), detail=True)
            return [Path(item["name"]).name for item in listed if item["type"] == "directory"]
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except FileNotFoundError:
        return []


def sizes(folder: epath.Path) -> dict[str, int]:
    """The size of each file below `folder`, by its path from there; none if it is missing."""
    if is_remote(folder):
        prefix = os.fspath(folder).removeprefix("gs://") + "/"
        return {
            name.removeprefix(prefix): item["size"]
            for name, item in _bucket().find(os.fspath(folder), detail=True).items()
            if name.startswith(prefix) and not name.endswith("/")
        }
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                below = sizes(folder / entry.name)
                found.update({f"{entry.name}/{name}": size for name, size in below.items()})
            else:
                # A link counts even if it leads nowhere. A file that has just gone hides no other.
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size
    return found


def read(path: epath.Path) -> bytes:
    content: bytes = _bucket().cat_file(os.fspath(path)) if is_remote(path) else path.read_bytes()
    return content


def write(path: epath.Path, content: bytes) -> None:
    """Writes `path` whole or not at all."""
    if is_remote(path):
        _bucket().pipe_file(os.fspath(path), content)
        return
    draft = path.with_name(path.name + DRAFT)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(content)
    sync(draft)
    os.replace(draft, path)


def move_file(source: epath.Path, target: epath.Path) -> None:
    """Moves a file over `target`. If interrupted, it can be done again."""
    if is_remote(source):
        _bucket().cp_file(os.fspath(source), os.fspath(target))
        _bucket().rm_file(os.fspath(source))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """Renames a folder: at one stroke on a disk, and file by file on gs://."""
    if is_remote(source):
        for name in sizes(source):
            move_file(source / name, target / name)
        remove(source)
    else:
        os.rename(source, target)


def remove(path: epath.Path) -> None:
    """Deletes a file, or a folder with all in it, if it is there."""
    if is_remote(path):
        # Not `rm`, which takes brackets and stars in a name for a pattern.
        name = os.fspath(path).removeprefix("gs://")
        found = [item for item in _bucket().find(name) if f"{item}/".startswith(f"{name}/")]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(_bucket().rm_file, found))
    else:
        path.rmtree(missing_ok=True)


def sync(path: epath.Path) -> None:
    """Makes a file, or a folder's list of names, outlast a power cut."""
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: epath.Path) -> None:
    """Syncs `folder` and all below it."""
    if not is_remote(folder):
        for path in [*Path(folder).rglob("*"), folder]:
            sync(epath.Path(path))
