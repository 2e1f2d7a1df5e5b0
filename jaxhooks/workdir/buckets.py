"""Cloud Storage and S3, through fsspec."""

import importlib.util
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

from etils import epath

from jaxhooks.workdir.aws_profile import lent_profile
from jaxhooks.workdir.file_system import FileSystem, Version

_REQUESTS_AT_ONCE = 16


class Bucket(FileSystem):
    """A folder is there while it holds an object. Some kinds of bucket also list empty ones."""

    can_append = False
    can_rename_folders = False
    reads_are_cheap = False
    poll_secs = 10.0
    write_secs = 5.0

    # As fsspec knows them.
    protocol: str
    options: dict[str, Any]
    version_field: str
    version_keyword: str
    # As users do.
    package: str
    extra: str

    def client(self) -> Any:
        """An fsspec client that remembers no listing, since Orbax and other machines write too."""
        import fsspec

        # This one is `epath`'s. Orbax would go on seeing what we are about to move or delete.
        fsspec.filesystem(self.protocol, **self.options).invalidate_cache()
        return fsspec.filesystem(self.protocol, **self.options, use_listings_cache=False)

    def exists(self, path: epath.Path) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.client().info(os.fspath(path))["type"] == "file" or self._holds_any(path)
        return False

    def subfolders(self, folder: epath.Path) -> list[str]:
        names = self._listed(folder, "directory")
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return [*compress(names, pool.map(lambda name: self._holds_any(folder / name), names))]

    def file_names(self, folder: epath.Path) -> list[str]:
        return self._listed(folder, "file")

    def size(self, path: epath.Path) -> int:
        return int(self.client().info(os.fspath(path))["size"])

    def sizes(self, folder: epath.Path) -> dict[str, int]:
        prefix = f"{_key(folder)}/"
        return {
            name.removeprefix(prefix): item["size"]
            for name, item in self.client().find(os.fspath(folder), detail=True).items()
            if name.startswith(prefix) and not name.endswith("/")
        }

    def open(self, path: epath.Path) -> BinaryIO:
        return io.BytesIO(self.client().cat_file(os.fspath(path)))

    def open_each(self, paths: Sequence[epath.Path]) -> Iterator[BinaryIO]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            for start in range(0, len(paths), _REQUESTS_AT_ONCE):
                yield from pool.map(self.open, paths[start : start + _REQUESTS_AT_ONCE])

    def write(self, path: epath.Path, content: bytes) -> None:
        self.client().pipe_file(os.fspath(path), content)

    def first_bytes(self, path: epath.Path, count: int) -> bytes:
        return bytes(self.client().cat_file(os.fspath(path), start=0, end=count))

    def put(self, target: epath.Path, draft: epath.Path) -> None:
        self.client().put_file(os.fspath(draft), os.fspath(target))

    def read_version(self, path: epath.Path) -> tuple[bytes, Version]:
        version = self.client().info(os.fspath(path))[self.version_field]
        return self.read(path), version  # if it has changed in between, `write_over` refuses

    def write_over(self, path: epath.Path, content: bytes, version: Version | None) -> None:
        condition = {"mode": "create"} if version is None else {self.version_keyword: version}
        self.client().pipe_file(os.fspath(path), content, **condition)

    def move_file(self, source: epath.Path, target: epath.Path) -> None:
        self.client().cp_file(os.fspath(source), os.fspath(target))
        self._delete(os.fspath(source))

    def move_folder(self, source: epath.Path, target: epath.Path) -> None:
        try:
            _at_once(lambda name: self.move_file(source / name, target / name), self.sizes(source))
        except NotImplementedError:  # a zonal bucket cannot copy, but renames a folder
            self.client().mv(os.fspath(source), os.fspath(target), recursive=True)
        self.remove(source)

    def remove(self, path: epath.Path) -> None:
        # Not `rm`, which takes brackets and stars in a name for a pattern.
        def found(**options: bool) -> list[str]:
            names = self.client().find(_key(path), **options)
            return [name for name in names if f"{name}/".startswith(f"{_key(path)}/")]

        objects = found()
        _at_once(self._delete, objects)
        if objects != [_key(path)]:
            for folder in sorted(found(withdirs=True), reverse=True):
                with suppress(Exception):  # an empty one does no harm
                    self.client().rmdir(folder)

    def sync(self, path: epath.Path, *, with_contents: bool = False) -> None:
        pass  # an object is durable once it is written

    def _listed(self, folder: epath.Path, kind: str) -> list[str]:
        with suppress(FileNotFoundError):
            listed = self.client().ls(os.fspath(folder), detail=True)
            names = {item["name"].rstrip("/") for item in listed if item["type"] == kind}
            return sorted(Path(name).name for name in names - {_key(folder)})
        return []

    def _holds_any(self, folder: epath.Path) -> bool:
        return bool(self._listed(folder, "file") or self.sizes(folder))  # the first is far shorter

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):  # the answer to a retry, if the first try went through
            self.client().rm_file(name)


class CloudStorage(Bucket):
    protocol = "gcs"
    package = "gcsfs"
    extra = "gcs"
    options = {"finalize_on_close": True}  # noqa: RUF012
    version_field = "generation"
    version_keyword = "if_generation_match"

    def created_at(self, path: epath.Path) -> float:
        """When the object's present generation was begun, in seconds since the epoch."""
        return float(self.client().created(os.fspath(path)).timestamp())


class S3(Bucket):
    protocol = "s3"
    package = "s3fs"
    extra = "s3"
    options = {}  # noqa: RUF012
    version_field = "ETag"
    version_keyword = "IfMatch"

    def tensorstore_options(self) -> dict[str, Any]:
        """The options that have TensorStore go where the AWS settings send fsspec."""
        # Its other way to make a condition loops for ever on servers that answer 412 for no object.
        options: dict[str, Any] = {"use_conditional_write": True}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # or it logs an error for each file that it lacks
            options["aws_credentials"] = {"type": "environment"}
        elif self._signs_in():
            options["aws_credentials"] = lent_profile()
        settings = self.client().connect().meta
        if not settings.endpoint_url.endswith(".amazonaws.com"):
            options |= {"endpoint": settings.endpoint_url, "aws_region": settings.region_name}
        return options

    def _signs_in(self) -> bool:
        """Whether the credentials come from a sign-in, or from a role that may rest on one."""
        import fsspec.asyn

        client = self.client()
        client.connect()
        credentials = fsspec.asyn.sync(client.loop, client.session.get_credentials)
        return credentials is not None and credentials.method in ("sso", "login", "assume-role")


BUCKETS: dict[str, Bucket] = {"gs": CloudStorage(), "s3": S3()}  # by the scheme of an address

# Where TensorFlow is installed, `epath` and so Orbax would reach buckets through that, with other
# credentials and no conditional writes. `epath` reads this once, at its first use.
if any(importlib.util.find_spec(bucket.package) for bucket in BUCKETS.values()):
    os.environ.setdefault("EPATH_USE_TF", "0")


def _key(path: epath.Path) -> str:
    return str(path).partition("://")[2]


def _at_once(action: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(action, names))
