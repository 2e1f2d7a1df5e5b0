"""Records what each start of a job ran, and on what."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import platform
import re
import socket
from collections import Counter, deque
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxhooks.background import BackgroundWriter
from jaxhooks.protocol.hook import Context, Hook
from jaxhooks.protocol.views import Program
from jaxhooks.workdir import files
from jaxhooks.workdir.documents import Format

_EVERY_SECS = 1.0
_LARGEST_CONSTANT = 64  # elements; in full, 16 MB of them are 33 MB of text
_LONGEST_TEXT = 2000
_KEPT_REPEATS = 10  # of the starts from one step, beside the first
_PACKAGES = [
    "jaxhooks",
    "jax",
    "jaxlib",
    "libtpu",
    "numpy",
    "orbax-checkpoint",
    "flax",
    "optax",
    "equinox",
    "grain",
]
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
_FORMAT = Format(1)


class ProvenanceHook(Hook):
    """Keeps each start's versions, devices, settings and StableHLO in `<workdir>/provenance`.

    It records no environment variable and no command line, and a failure is only logged.

    A start's file has `started_at`, `first_step`, `versions`, `devices`, `settings`, `jax_options`,
    and in `programs` the StableHLO's file for each shape of batch. That is named by its hash, omits
    constants of over 64 elements, and is kept even if the compiler rejects it. Of many starts from
    one step, the first and the latest ten stay. A start that takes no step leaves no record.
    """

    needs_workdir = True

    def __init__(self) -> None:
        self._recorder: _Recorder | None = None

    def begin(self, ctx: Context) -> None:
        self._recorder = _Recorder(ctx) if ctx.is_chief else None

    def on_compile(self, ctx: Context, program: Program) -> None:
        if self._recorder:
            self._recorder.programs.append(program)

    def close(self) -> None:
        recorder = self._recorder
        self._recorder = None
        if recorder:
            recorder.close()


class _Recorder:
    """Records one start. A thread does all that can be slow or fail, and gives up at an error."""

    def __init__(self, ctx: Context) -> None:
        self.programs: deque[Program] = deque()
        self._ctx = ctx
        self._start = {
            "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "first_step": ctx.step,
            # Here, since a `with` block sets an option for its own thread only.
            "jax_options": {name: getattr(jax.config, name, None) for name in _JAX_OPTIONS},
        }
        self._record: StartRecord | None = None
        self._is_closed = False
        self._has_failed = False
        self._writer = BackgroundWriter(
            self._store,
            name="jaxhooks-provenance",
            every_secs=_EVERY_SECS,
            is_needed=self._has_news,
            may_write=lambda: ctx.owns_workdir,
            failure=f"Could not record this start in {ctx.workdir}",
        )

    def close(self) -> None:
        self._is_closed = True
        self._writer.close()

    def _has_news(self) -> bool:
        if self._has_failed:
            return False
        # A resumed job that has no step left to take traces no program, and is not recorded.
        return bool(self.programs) or (self._record is None and self._start["first_step"] == 0)

    def _store(self) -> None:
        ctx = self._ctx
        assert ctx.workdir is not None
        try:
            if self._record is None:
                facts = {
                    "versions": _versions(),
                    "devices": _devices(ctx),
                    "settings": _settings(ctx),
                }
                self._record = StartRecord(ctx.workdir, self._start | facts)
            # A program that failed to compile is kept too, when the compiler has let go of it.
            while self.programs and (self._is_closed or self.programs[0].compiled):
                program = self.programs.popleft()
                if program.lowered:
                    self._record.add_program(program.batch_types, _stablehlo(program.lowered))
        except Exception:
            self._has_failed = True
            raise


def _stablehlo(lowered: jax.stages.Lowered) -> str:
    module: Any = lowered.compiler_ir("stablehlo")
    return str(module.operation.get_asm(large_elements_limit=_LARGEST_CONSTANT))


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        if found:
            versions[name] = found.version
    return versions


def _devices(ctx: Context) -> dict[str, Any]:
    devices = list(ctx.mesh.devices.flat)
    return {
        "host": socket.gethostname(),
        "processes": jax.process_count(),
        "platform": devices[0].platform,
        "runtime": devices[0].client.platform_version,
        "kinds": Counter(device.device_kind for device in devices),
        "mesh": dict(ctx.mesh.shape),
    }


def _settings(ctx: Context) -> dict[str, Any]:
    """Names, not values, wherever a value could be large or hold a secret."""
    settings = ctx.settings
    return {
        "step_fn": _name(settings.step_fn),
        "steps": settings.steps,
        "steps_per_run": settings.steps_per_run,
        "fuse": settings.fuse,
        "compiler_options": dict(settings.compiler_options or {}),
        "seed": settings.seed,
        "config": settings.config,
        "members": len(settings.members or ()),
        "sharding": None if settings.sharding is None else str(settings.sharding)[:_LONGEST_TEXT],
        "constants": list(settings.constants or ()),
        "hooks": [
            {"class": _name(hook), "schedule": hook.schedule and dataclasses.asdict(hook.schedule)}
            for hook in settings.hooks
        ],
        "writers": [_name(writer) for writer in settings.writers],
    }


def _name(thing: Any) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


class StartRecord:
    """Writes `provenance/start-<number>.json`, numbered after those that are there."""

    def __init__(self, workdir: epath.Path, facts: Mapping[str, Any]) -> None:
        self._folder = workdir / "provenance"
        files.remove_drafts(self._folder, "st*-*")
        names = (re.fullmatch(r"start-(\d+)\.json", name) for name in files.sizes(self._folder))
        earlier = {int(name[1]): self._folder / name[0] for name in names if name}
        self._path = self._folder / f"start-{max(earlier, default=0) + 1:04}.json"
        self._fields: dict[str, Any] = {**facts, "programs": []}
        self._write()
        _prune([earlier[number] for number in sorted(earlier)], facts["first_step"])

    def add_program(self, batch: str, stablehlo: str) -> None:
        """Stores a program under its digest, so that starts with the same one share a file."""
        content = stablehlo.encode()
        name = f"step-{hashlib.sha256(content).hexdigest()[:12]}.mlir"
        if not files.exists(self._folder / name):
            files.write(self._folder / name, content)
        self._fields["programs"].append({"batch": batch, "stablehlo": name})
        self._write()

    def _write(self) -> None:
        files.write(self._path, _FORMAT.encode(self._fields, indent=2, default=_plain))


def _prune(earlier: list[epath.Path], first_step: int) -> None:
    """Deletes the oldest repeat of a crash loop, and the programs that only it has named."""

    def read(path: epath.Path) -> tuple[int | None, set[str]]:
        found = _FORMAT.read_if_intact(
            path, lambda f: (f["first_step"], {program["stablehlo"] for program in f["programs"]})
        )
        return found or (None, set())

    loop = earlier[-_KEPT_REPEATS - 1 :]
    if len(loop) <= _KEPT_REPEATS or any(read(path)[0] != first_step for path in loop):
        return
    oldest = loop[1]
    unused = {name for name in read(oldest)[1] if re.fullmatch(r"step-\w+\.mlir", name)}
    for path in reversed(earlier):
        if unused and path != oldest:
            unused -= read(path)[1]
    for name in (*unused, oldest.name):
        files.remove(oldest.parent / name)


def _plain(value: Any) -> Any:
    return np.asarray(value).item() if hasattr(value, "dtype") else str(value)
