"""JSON documents that carry the number of their format."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from etils import epath

from jaxhooks.workdir import files

T = TypeVar("T")


class DamagedDocument(Exception):
    """It is not JSON, or lacks what its format has. Each reader decides what that means."""


@dataclass(frozen=True)
class Format:
    """The newest version of one kind of document, and the error that refuses a newer one."""

    version: int
    refusal: type[Exception] = RuntimeError

    def encode(self, fields: Mapping[str, Any], **options: Any) -> bytes:
        return json.dumps({"format": self.version, **fields}, **options).encode()

    def decode(self, content: bytes, name: object, build: Callable[[dict[str, Any]], T]) -> T:
        """What `build` makes of the fields beside "format". Errors call the document `name`."""
        try:
            fields = json.loads(content)
            version = fields.pop("format")
            if version < 1:
                raise ValueError(f"there is no format {version}")
            if version <= self.version:
                return build(fields)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise DamagedDocument(str(error)) from error
        raise self.refusal(
            f"{name} has format {version}, but this jaxhooks reads up to format {self.version}. "
            "Upgrade jaxhooks."
        )

    def read_if_intact(self, path: epath.Path, build: Callable[[dict[str, Any]], T]) -> T | None:
        """For records that a job can do without. A newer format is still refused."""
        with suppress(FileNotFoundError, DamagedDocument):
            return self.decode(files.read(path), path, build)
        return None
