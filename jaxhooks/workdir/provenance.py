"""The files that say what each start of a job ran."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from jaxhooks.workdir import files

_FORMAT = 1


class StartRecord:
    """Writes `provenance/start-<number>.json`, numbered after those that are there."""

    def __init__(self, workdir: epath.Path, facts: Mapping[str, Any]) -> None:
        self._folder = workdir / "provenance"
        names = (re.fullmatch(r"start-(\d+)\.json", name) for name in files.sizes(self._folder))
        number = max((int(name[1]) for name in names if name), default=0) + 1
        self._path = self._folder / f"start-{number:04}.json"
        self._fields: dict[str, Any] = {"format": _FORMAT, **facts, "programs": []}
        self._write()

    def add_program(self, batch: str, stablehlo: str) -> None:
        """Named by its content, so that starts with the same program share one file."""
        content = stablehlo.encode()
        name = f"step-{hashlib.sha256(content).hexdigest()[:12]}.mlir"
        if not files.exists(self._folder / name):
            files.write(self._folder / name, content)
        self._fields["programs"].append({"batch": batch, "stablehlo": name})
        self._write()

    def _write(self) -> None:
        files.write(self._path, json.dumps(self._fields, indent=2, default=_plain).encode())


def _plain(value: Any) -> Any:
    return np.asarray(value).item() if hasattr(value, "dtype") else str(value)
