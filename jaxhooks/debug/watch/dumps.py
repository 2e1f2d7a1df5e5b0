"""A folder of watched values: one zip file a step, with an index and a member a value."""

import contextlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from jaxhooks import checks
from jaxhooks.debug.watch.packing import Packed, Value, pack, unpack
from jaxhooks.trees import some_of
from jaxhooks.workdir import files
from jaxhooks.workdir.paths import resolve_path

_FORMAT = 1
_INDEX = "index.json"


def write_dump(folder: epath.Path, step: int, values: Mapping[str, Value]) -> None:
    """Writes the step's file whole or not at all."""
    content, index = io.BytesIO(), {}
    with zipfile.ZipFile(content, "w") as archive:
        # Members are numbered: a value's name never becomes a path, even if the file is unzipped.
        for number, (name, value) in enumerate(values.items()):
            dtype, shape, summary, data = pack(value)
            index[name] = {
                "member": str(number),
                "dtype": dtype,
                "shape": shape,
                "summary": summary,
            }
            archive.writestr(str(number), data)
        archive.writestr(_INDEX, json.dumps({"format": _FORMAT, "values": index}))
    files.write(folder / f"step-{step}.zip", content.getvalue())


def dumped_steps(folder: epath.Path) -> list[int]:
    found = (re.fullmatch(r"step-([1-9][0-9]*)\.zip", name) for name in files.sizes(folder))
    return sorted(int(match[1]) for match in found if match)


class DumpReader:
    """Reads what a `DumpHook` wrote to `folder`, also while the job runs."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = resolve_path(folder, "folder")
        if not files.exists(self._folder):
            raise FileNotFoundError(
                f"There is no folder {self._folder}. Name the DumpHook's folder, which is "
                "WORKDIR/dumps unless it was given another."
            )

    def steps(self, name: str | None = None) -> list[int]:
        """The steps that were dumped, or those that have a value called `name`."""
        steps = dumped_steps(self._folder)
        return [step for step in steps if name is None or name in self.names(step)]

    def names(self, step: int | None = None) -> list[str]:
        """The names that `step` has, or that any step has."""
        if step is None:
            return list(dict.fromkeys(name for step in self.steps() for name in self.names(step)))
        with self._open(step) as (_, index):
            return list(index)

    def read(self, name: str, step: int) -> Value:
        """A NumPy array, or a `NumericSummary` if that is what was dumped."""
        with self._open(step) as (archive, index):
            if entry := index.get(name):
                data = archive.read(entry["member"])
                return unpack(Packed(entry["dtype"], entry["shape"], entry["summary"], data))
        raise KeyError(f"Step {step} has no value called {name!r}. It has {some_of(index)}.")

    @contextlib.contextmanager
    def _open(self, step: int) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
        path = self._folder / f"step-{checks.whole_number('step', step)}.zip"
        if not files.exists(path):
            steps = self.steps()
            nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:2])
            raise KeyError(f"{self._folder} has no dump of step {step}. The nearest: {nearest}.")
        try:
            with path.open("rb") as file, zipfile.ZipFile(file) as archive:
                index = json.loads(archive.read(_INDEX))
                if index["format"] > _FORMAT:
                    raise RuntimeError(
                        f"{path} has format {index['format']}, but this jaxhooks reads up to "
                        f"format {_FORMAT}. Upgrade jaxhooks."
                    )
                yield archive, index["values"]
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged ({error}). Delete it to read the other steps."
            ) from error
