"""Keeps compiled programs in a folder, for later processes.

KEY.program     a digest, and the pickled program
JOB.first       the key of the first program that a job compiled, which its next start loads early

JAX's own cache would not do as a default. It is a setting of the whole process, it keeps a torn
entry for good, only process 0 fills it, and it cannot load a program while that is being traced.

A torn or changed entry costs one compilation, and is replaced. A folder that cannot be written
costs one at each start, and the logger gives the cause at the level DEBUG. If one process lacks the
step's program, all compile it, and a job of several keeps no other programs. Nothing is kept under
XLA's `--xla_dump` flags. JAX's own cache is used with source lines in its key and with no least
compilation time, for these programs only.
"""

import contextlib
import hashlib
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

import jax
from etils import epath
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxhooks.background import WAIT_LIMIT_SECS, in_background
from jaxhooks.log import logger
from jaxhooks.programs.cache_keys import key_of_job
from jaxhooks.workdir import files
from jaxhooks.workdir.disks import DRAFT
from jaxhooks.workdir.paths import PathLike, resolve_path

CacheChoice = PathLike | Literal["auto", False]
CachePlace: TypeAlias = epath.Path | Literal["auto", False]

MOST_BYTES = 2 << 30
_PROGRAM, _FIRST = ".program", ".first"
_NAME = re.compile(r"[0-9a-f]{64}\.(program|first)")
_LEAST_BYTES = MOST_BYTES // 4096  # that a file counts as, so that their number is bounded too
_DIGEST_BYTES = 32


def resolve_cache(choice: CacheChoice) -> CachePlace:
    if choice is False or choice == "auto":
        return choice
    if not isinstance(choice, str | os.PathLike):
        raise TypeError(f"compile_cache must be 'auto', a folder or False, but is {choice!r}.")
    return resolve_path(choice, "compile_cache")


class CompileCache:
    """A job's cache. Whatever is wrong with its folder or an entry costs only a compilation.

    Attributes:
        folder: None if programs are left to JAX's cache, or kept nowhere.
    """

    _open: ClassVar[list["CompileCache"]] = []
    _begun: ClassVar[set[str]] = set()  # the jobs whose programs this process still has

    def __init__(
        self, place: CachePlace, workdir: epath.Path | None, devices: Sequence[jax.Device]
    ) -> None:
        self._devices = devices
        self._uses_jax_cache = place == "auto" and _has_jax_cache()
        self.folder = place if isinstance(place, epath.Path) else None
        if place == "auto" and not self._uses_jax_cache:
            self.folder = _private_folder()
        self._first_name = None if workdir is None else key_of_job(workdir, devices) + _FIRST
        self._early: Future[tuple[str, jax.stages.Compiled | None]] | None = None
        self._tasks: list[Future[Any]] = []
        self._writing = threading.Lock()
        self._closed = threading.Event()

    @classmethod
    def current(cls) -> "CompileCache | None":
        """That of the newest job which is running, so that its hooks' programs are kept too."""
        return next(iter(cls._open[-1:]), None)

    def __enter__(self) -> "CompileCache":
        self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.remove(self)
        self._closed.set()
        futures.wait(self._tasks, WAIT_LIMIT_SECS)
        self._tasks = []
        self._early = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """If the user has set up JAX's cache, has that used to the full, or else passed by."""
        settings: dict[str, Any] = {}
        if self._uses_jax_cache:
            settings["jax_compilation_cache_include_metadata_in_key"] = True  # the source lines
            settings["jax_persistent_cache_min_compile_time_secs"] = 0
        elif _has_jax_cache():  # and a program that it has loaded cannot be stored again
            settings["jax_enable_compilation_cache"] = False
        before = {name: jax.config.values[name] for name in settings}
        _configure(settings)
        try:
            yield
        finally:
            _configure(before)

    # Reading

    def load_early(self) -> None:
        """Starts to load the program with which this job last began, in case it is needed again."""
        if self.folder is None or self._first_name is None or self._first_name in self._begun:
            return
        self._begun.add(self._first_name)
        note = self.folder / self._first_name

        def load() -> tuple[str, jax.stages.Compiled | None]:
            key = files.read(note).decode()
            _mark_as_used(note)
            return key, self._read(key, self._devices)

        self._early = in_background(load, "jaxhooks-compile-cache")
        self._tasks.append(self._early)

    def knows_first_program(self) -> bool:
        """Whether an earlier start of this job has left one, so that it need not be compiled."""
        with contextlib.suppress(Exception):
            name = self._first_name
            return bool(self.folder and name and files.exists(self.folder / name))
        return False

    def find(self, key: str, devices: Sequence[jax.Device]) -> jax.stages.Compiled | None:
        return self._loaded_early(key) or self._read(key, devices)

    def _loaded_early(self, key: str) -> jax.stages.Compiled | None:
        if self._early is None or self._early.exception():
            return None
        early_key, compiled = self._early.result()
        return compiled if early_key == key else None

    def _read(self, key: str, devices: Sequence[jax.Device]) -> jax.stages.Compiled | None:
        assert self.folder is not None
        path = self.folder / f"{key}{_PROGRAM}"
        try:
            stored = files.read(path)
            content = stored[_DIGEST_BYTES:]
            if stored[:_DIGEST_BYTES] != _digest(key, content):
                raise ValueError("it is damaged")
            program, in_tree, out_tree = pickle.loads(content)
            compiled: jax.stages.Compiled = serialize_executable.deserialize_and_load(
                program, in_tree, out_tree, devices[0].client, devices
            )
        except Exception as error:
            logger.debug("No program was loaded from %s: %s", path, error)
            return None
        _mark_as_used(path)
        return compiled

    # Writing

    def keep(self, key: str, compiled: jax.stages.Compiled, compile_secs: float) -> None:
        def serialised() -> bytes:
            # It holds the GIL for about a tenth as long as compiling took. Let a step start first.
            self._closed.wait(min(compile_secs / 10, 1))
            content = pickle.dumps(serialize_executable.serialize(compiled))
            return _digest(key, content) + content

        self._write(f"{key}{_PROGRAM}", serialised)

    def note_first(self, key: str) -> None:
        """Tells the job's next start what to load early. Only the first call counts."""
        if self._first_name and not self._loaded_early(key):
            self._write(self._first_name, key.encode)
        self._first_name = None
        self._early = None

    def _write(self, name: str, content: Callable[[], bytes]) -> None:
        folder = self.folder
        assert folder is not None

        def write() -> None:
            try:
                with self._writing:
                    is_on_disk = files.system_of(folder).can_rename_folders
                    if is_on_disk:
                        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
                    files.write(folder / name, content())
                    if is_on_disk and name.endswith(_PROGRAM):
                        _delete_oldest(Path(folder))
            except Exception as error:
                logger.debug("%s was not stored: %s", folder / name, error)

        self._tasks.append(in_background(write, "jaxhooks-compile-cache"))


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _has_jax_cache() -> bool:
    values = jax.config.values
    return bool(values["jax_compilation_cache_dir"] and values["jax_enable_compilation_cache"])


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if "jax_enable_compilation_cache" in settings:
        reset_cache()  # JAX reads that setting only once


def _private_folder() -> epath.Path | None:
    """Whoever can write to a cache can run code in the job, so nobody else may be able to."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = caches.absolute() / "jaxhooks" / "programs"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # there is no home, or it is read-only
        return None
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return epath.Path(folder) if is_private else None


def _mark_as_used(path: epath.Path) -> None:
    with contextlib.suppress(OSError):  # as in a bucket, where nothing is deleted
        os.utime(path)


def _delete_oldest(folder: Path) -> None:
    """Keeps the files that were used last, up to `MOST_BYTES`, and the newest whatever its size."""
    ours = [
        (entry.stat(), entry.path)
        for entry in os.scandir(folder)
        if _NAME.fullmatch(entry.name.removesuffix(DRAFT))
    ]
    ours.sort(key=lambda pair: pair[0].st_mtime_ns, reverse=True)
    taken = 0
    for status, path in ours:
        if taken and taken + status.st_size > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
        taken += max(status.st_size, _LEAST_BYTES)
