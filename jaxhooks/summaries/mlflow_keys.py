"""Gives each name of a job a key of its own in an MLflow run, the same at every start.

MLflow takes few characters in a key, and only one that is a plain relative path. A file store makes
a file of each key, so there `loss` cannot be beside `loss/aux`. Where two names want one key, the
first keeps it, and the other gets a checksum after the part that clashes.
"""

import functools
import re
import zlib
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

MOST_LETTERS = 250
_MOST_FILE_NAME_BYTES = 255
# The tag of a run in which every part that stands for another has a tag that says for which.
NAMES_TAG = "jaxhooks.names"


class MlflowKeys:
    """The keys of one run. `run` is as it was when this start opened it."""

    def __init__(self, client: Any, run: Any, check_run: Callable[[], None]) -> None:
        self._client = client
        self._run_id = run.info.run_id
        self._check_run = check_run
        self._tags: dict[str, str] = dict(run.data.tags)
        self._metrics = _KeyTree(run.data.metrics)
        self._params = _KeyTree(run.data.params)
        self._metric_keys: dict[str, str] = {}
        # In a run without the tag, nothing tells which name a key was made from.
        known = [*run.data.metrics, *run.data.params] if NAMES_TAG in self._tags else []
        self._used_parts = {part for key in known for part in key.split("/")}

    def of_metric(self, name: str) -> str:
        if name not in self._metric_keys:
            self._metric_keys[name] = self._place(name, self._metrics, MOST_LETTERS)
        return self._metric_keys[name]

    def of_param(self, name: str) -> str:
        """A parameter's key, with room left to append the step from which a value holds."""
        return self._place(name, self._params, MOST_LETTERS - 32)

    def of_artifact(self, name: str) -> str:
        return _shortened("/".join(map(self._own_part, name.split("/"))), MOST_LETTERS)

    def _place(self, name: str, tree: "_KeyTree", most: int) -> str:
        key = _shortened("/".join(map(self._own_part, name.split("/"))), most)
        fitted = tree.fitted(key)
        if fitted != key and self._store_makes_files:
            key = _shortened(fitted, most)
        tree.add(key)
        return key

    def _own_part(self, part: str) -> str:
        """What stands in a key for `part`, which is the text between two slashes of a name."""
        plain = re.sub(r"^\.\.|^\.?$", "_", re.sub(r"[^\w.\- :]", "_", part))
        tag = f"{NAMES_TAG}.{_checksum(plain)}"
        claim = _shortened(part, MOST_LETTERS)
        if tag not in self._tags and plain != part and plain not in self._used_parts:
            self._client.set_tag(self._run_id, tag, claim, synchronous=True)
            self._tags[tag] = claim
        owner = self._tags.get(tag, _shortened(plain, MOST_LETTERS))
        own = plain if owner == claim else f"{plain}-{_checksum(part)}"
        self._used_parts.add(own)
        return own

    @functools.cached_property
    def _store_makes_files(self) -> bool:
        """A server does not say what its store is. A file store makes files of tags too."""
        tag = "jaxhooks.probe"
        self._client.set_tag(self._run_id, tag, "", synchronous=True)
        try:
            self._client.set_tag(self._run_id, f"{tag}/below", "", synchronous=True)
        except Exception:
            self._check_run()
            makes_files = True
        else:
            self._client.delete_tag(self._run_id, f"{tag}/below")
            makes_files = False
        self._client.delete_tag(self._run_id, tag)
        return makes_files


class _KeyTree:
    """Keys, seen as the files and folders that a file store makes of them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        self._files.add(key)
        self._folders.update(accumulate(key.split("/")[:-1], "{}/{}".format))

    def fitted(self, key: str) -> str:
        """A key like this one that can be a file beside the others."""
        parts = key.split("/")
        for index, part in enumerate(parts):
            in_the_way = self._folders if index == len(parts) - 1 else self._files
            is_too_long = len(part.encode()) > _MOST_FILE_NAME_BYTES
            if is_too_long or "/".join(parts[: index + 1]) in in_the_way:
                parts[index] = f"{part[:50]}-{_checksum(part)}"
        return "/".join(parts)


def _shortened(text: str, most: int) -> str:
    """A bare cut could end in a slash, or make two names one."""
    return text if len(text) <= most else text[: most - 8] + _checksum(text)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
