"""The paths that Orbax is given, so that it works in any folder and any bucket."""

import glob
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from etils import epath

from jaxhooks.workdir import files
from jaxhooks.workdir.buckets import S3


def orbax_path(folder: epath.Path) -> epath.Path:
    kind = _LiteralPath if files.system_of(folder).can_rename_folders else _BucketPath
    return kind(folder)


def on_s3(spec: Any) -> Any:
    """TensorStore's `spec` for the local folder /BUCKET/KEY, turned into that of s3://BUCKET/KEY."""
    if isinstance(spec, list):
        return list(map(on_s3, spec))
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") != "file":
        return {name: on_s3(part) for name, part in spec.items()}
    _, bucket, key = spec["path"].split("/", 2)
    return {"driver": "s3", "bucket": bucket, "path": key, **S3().tensorstore_options()}


class _LiteralPath(type(epath.Path("/"))):  # type: ignore[misc]
    """A path whose own brackets and stars are no pattern.

    Orbax finds each process's files with `glob`. Below a folder such as `run[1]` it would find
    none, and commit a checkpoint without an index.
    """

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        yield from epath.Path(glob.escape(str(self))).glob(pattern)


class _BucketPath(type(epath.Path("/"))):  # type: ignore[misc]
    """A path that remembers no listing, and to which an empty folder does not exist.

    Orbax refuses to save where a folder is, and a hierarchical bucket may keep a torn save's.
    """

    def exists(self) -> bool:
        return files.exists(self)

    def is_dir(self) -> bool:
        return bool(files.sizes(self))

    def mkdir(self, *arguments: Any, **options: Any) -> None:
        pass  # an object makes its folders

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        below = [PurePosixPath(name).parts for name in files.sizes(self)]
        found = {PurePosixPath(*parts[: pattern.count("/") + 1]) for parts in below}
        return (self / name for name in sorted(found) if name.match(pattern))

    def iterdir(self) -> Iterator[epath.Path]:
        return self.glob("*")
