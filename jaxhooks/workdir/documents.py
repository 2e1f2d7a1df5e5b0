"""JSON documents that carry the number of their format, and the limits on their size and depth.

A document that is too large is refused unread, and each check takes linear time. A checkpoint with
one past a limit counts as damaged, one that a job can do without is ignored with a notice, and for
any other an error names the limit. Nothing is written beyond the limits.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from etils import epath

from jaxhooks.notices import notice
from jaxhooks.workdir import files

MOST_BYTES = 256 << 20
MOST_DEPTH = 1000  # Python's usual limit on recursion. Where that is raised, `json` can crash.

T = TypeVar("T")

_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([\]}])', re.DOTALL)
_TOO_DEEP = f"it is nested too deeply: the limit is {MOST_DEPTH:,} levels"


class DamagedDocument(Exception):
    """A document is not JSON, is past a limit, or lacks what its format has.

    Each reader decides what to do about it.
    """


@dataclass(frozen=True)
class Format:
    """The newest version of one kind of document, and the error that refuses a newer one."""

    version: int
    refusal: type[Exception] = RuntimeError

    def encode(self, fields: Mapping[str, Any], **options: Any) -> bytes:
        """Raises ValueError in place of making a document that `read` would refuse."""
        return serialise({"format": self.version, **fields}, MOST_BYTES, **options)

    def decode(self, content: bytes, name: object, build: Callable[[dict[str, Any]], T]) -> T:
        """What `build` makes of the fields beside "format". Errors call the document `name`."""
        fields = parse(content)
        try:
            if not isinstance(fields, dict):
                raise TypeError("it is not a JSON object")
            version = fields.pop("format")
            if not version >= 1:
                raise ValueError(f"there is no format {version}")
            if version <= self.version:
                return build(fields)
        except KeyError as error:
            raise DamagedDocument(f"it lacks {error}") from error
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise DamagedDocument(str(error)) from error
        raise self.refusal(
            f"{name} has format {version}, but this jaxhooks reads up to format {self.version}. "
            "Upgrade jaxhooks."
        )

    def read(self, path: epath.Path, build: Callable[[dict[str, Any]], T], name: str = "") -> T:
        """Reads a file, and decodes it."""
        return self.decode(read_content(path), name or path, build)

    def read_if_intact(self, path: epath.Path, build: Callable[[dict[str, Any]], T]) -> T | None:
        """Reads a record that a job can do without, or returns None. A newer format is refused."""
        try:
            return self.read(path, build)
        except FileNotFoundError:
            return None
        except DamagedDocument as error:
            notice(
                "record-damaged",
                f"{path} is damaged ({error}), so it is ignored.",
                once=True,
                on_every_process=True,
            )
            return None


def read_content(path: epath.Path) -> bytes:
    """A document's bytes. One that is too large is refused unread."""
    check_size(files.size(path))
    return files.read(path)


def check_size(size: int, limit: int = MOST_BYTES) -> None:
    if size > limit:
        raise DamagedDocument(f"it has {size:,} bytes, and the limit is {limit >> 20} MiB")


def parse(content: bytes) -> Any:
    try:
        text = content.decode(json.detect_encoding(content))
        _check_depth(text)
        return json.loads(text)
    except ValueError as error:
        raise DamagedDocument(f"it is not JSON: {error}") from error
    except RecursionError:
        raise DamagedDocument(_TOO_DEEP) from None


def serialise(value: Any, most_bytes: int | None = None, **options: Any) -> bytes:
    """What `parse` takes back. The options are those of `json.dumps`."""
    try:
        text = json.dumps(value, **options)
        _check_depth(text)
        if most_bytes is not None:
            check_size(len(text), most_bytes)
    except (DamagedDocument, RecursionError) as error:
        why = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise ValueError(f"This JSON could not be read back, since {why}. Store less.") from None
    return text.encode()


def _check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= MOST_DEPTH:
        return
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth > MOST_DEPTH:
                raise DamagedDocument(_TOO_DEEP)
            if depth <= 0:  # the parser stops here too
                return
