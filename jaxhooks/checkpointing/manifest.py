"""A checkpoint's manifest: the state's outline, and how to tell that all of it is still there.

An outline is the structure as plain dicts, lists and tuples, under the user's names. An int in it
is the number of a traced leaf. Strings, bytes and bools stand for themselves, and None for any
other static leaf. No class of the user's is needed to read it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any, NamedTuple, Self, cast

from etils import epath

from jaxhooks import exact_json
from jaxhooks.checkpointing.foreign_marks import refuse_plain_orbax
from jaxhooks.errors import CheckpointError, DamagedCheckpointError
from jaxhooks.exact_json import Json
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.documents import DamagedDocument, Format

Outline = Any
Address = tuple[str, ...]
FORMAT = Format(1, CheckpointError)
MANIFEST = "manifest.json"
RECORD = "record.json"
STATE = "state"


class PartNames(NamedTuple):
    state: str = STATE
    record: str = RECORD


# A bucket cannot swap folders, so there a second save of a step lies beside the first.
FIRST_NAMES = PartNames()
SECOND_NAMES = PartNames("state.2", "record.2.json")

_SMALL_FILE_BYTES = 2**20


def outline_of(tree: Any) -> Outline:
    """The outline of `tree`, with its traced leaves numbered in the order of flattening."""
    # The reader of a workdir needs the rest of this module, and loads no JAX.
    from jax.tree_util import SequenceKey, keystr

    from jaxhooks.ties import untied
    from jaxhooks.trees import children, is_traced

    numbers = count()

    def outline(node: Any) -> Outline:
        parts = children(node)
        if parts is None:
            if is_traced(node):
                return next(numbers)
            return node if type(node) in (str, bytes, bool) else None
        if not parts:
            return type(node)() if type(node) in (dict, list, tuple) else None
        keys = [key for key, _ in parts]
        outlines = [outline(child) for _, child in parts]
        if all(isinstance(key, SequenceKey) for key in keys):
            return tuple(outlines) if isinstance(node, tuple) else outlines
        names: list[Any] = [keystr((key,), simple=True) for key in keys]
        if len(set(names)) < len(names):
            raise ValueError(
                f"A {type(node).__name__} in the state has two parts of one name: {names}."
            )
        if all(type(getattr(key, "key", None)) is int for key in keys):
            names = [key.key for key in keys]
        return dict(zip(names, outlines, strict=True))

    return outline(untied(tree))


def addresses(outline: Outline) -> dict[Address, int]:
    """The number of each traced leaf, by the names that lead to it."""
    if type(outline) is int:
        return {(): outline}
    return {
        (str(key), *rest): number
        for key, child in _items(outline)
        for rest, number in addresses(child).items()
    }


def fill(outline: Outline, leaves: Sequence[Any]) -> Any:
    """The outline with `leaves` in the places of their numbers."""
    return _rebuild(outline, lambda leaf: leaves[leaf] if type(leaf) is int else leaf, lambda k: k)


def for_orbax(outline: Outline, leaves: Sequence[Any]) -> Any:
    """Fills an outline in a form that Orbax takes: a container, without static leaves."""
    if type(outline) is int:
        outline = {"value": outline}
    # Orbax joins names with dots, and would store {"a.b": x, "a": {"b": y}} as one array.
    found = addresses(outline)
    clash = len({".".join(address) for address in found}) < len(found)

    def name(key: Any) -> str:
        return str(key).replace("%", "%25").replace(".", "%2E") if clash else str(key)

    return _rebuild(outline, lambda leaf: leaves[leaf] if type(leaf) is int else None, name)


def stored_names(outline: Outline) -> dict[int, str]:
    """The name under which Orbax stores each traced leaf, by its number."""
    numbers = range(len(addresses(outline)))
    places = addresses(for_orbax(outline, numbers))
    return {number: ".".join(address) for address, number in places.items()}


def _items(node: Outline) -> list[tuple[Any, Outline]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _rebuild(node: Outline, leaf: Callable[[Any], Any], key: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key(name): _rebuild(child, leaf, key) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_rebuild(child, leaf, key) for child in node)
    return leaf(node)


@dataclass(frozen=True)
class SavedLeaf:
    shape: tuple[int, ...]
    dtype: str
    weak_type: bool
    key_impl: str | None  # of a typed random key
    checksum: str


@dataclass(frozen=True)
class SavedFile:
    size: int
    sha256: str | None  # None for bulk data, which the leaves' checksums cover

    @classmethod
    def of(cls, folder: epath.Path, name: str, size: int) -> Self:
        """The entry for `folder / name`, with a digest where reading it back is cheap."""
        small = size <= _SMALL_FILE_BYTES and files.system_of(folder).reads_are_cheap
        wanted = small or "/" not in name
        return cls(size, digest_file(folder / name) if wanted else None)


@dataclass(frozen=True)
class Manifest:
    step: int
    metrics: dict[str, float]
    outline: Outline
    leaves: list[SavedLeaf]
    files: dict[str, SavedFile]
    is_recovery: bool = False  # stored only if it is so

    @property
    def names(self) -> PartNames:
        return SECOND_NAMES if SECOND_NAMES.record in self.files else FIRST_NAMES

    def write(self, folder: epath.Path) -> None:
        fields = asdict(self)
        if not self.is_recovery:
            del fields["is_recovery"]
        content = exact_json.encode(fields)
        files.write(folder / MANIFEST, FORMAT.encode({"sha256": _digest_json(content), **content}))

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        with _as_damage(MANIFEST):
            try:
                text = documents.read_content(folder / MANIFEST)
            except FileNotFoundError:
                refuse_plain_orbax(folder)
                raise
            try:
                return FORMAT.decode(text, f"The checkpoint {folder}", cls._from_fields)
            except CheckpointError:
                if _has_flipped_format(documents.parse(text)):
                    raise DamagedCheckpointError(f"{MANIFEST} has changed") from None
                raise

    @classmethod
    def _from_fields(cls, content: dict[str, Any]) -> Self:
        if content.pop("sha256", None) != _digest_json(content):
            raise DamagedCheckpointError(f"{MANIFEST} has changed")
        fields = exact_json.decode(content)
        fields["leaves"] = [SavedLeaf(**leaf) for leaf in fields["leaves"]]
        fields["files"] = {name: SavedFile(**file) for name, file in fields["files"].items()}
        return cls(**fields)

    @classmethod
    def read_complete(cls, folder: epath.Path) -> Self:
        """The manifest in `folder`, if every file is there at its size, and no digest differs."""
        manifest = cls.read(folder)
        if str(manifest.step) != folder.name:
            raise DamagedCheckpointError(f"it holds step {manifest.step}")
        manifest.check_sizes(files.sizes(folder))
        for name, saved in manifest.files.items():
            with _as_damage(name):
                if saved.sha256 and saved.sha256 != digest_file(folder / name):
                    raise DamagedCheckpointError(f"{name} has changed")
        return manifest

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Raises unless each of its files is among those, at its size."""
        for name, saved in self.files.items():
            if name not in sizes:
                raise DamagedCheckpointError(f"{name} is missing")
            if sizes[name] != saved.size:
                raise DamagedCheckpointError(f"{name} has {sizes[name]} of {saved.size} bytes")


def read_record(folder: epath.Path, name: str = RECORD) -> Json:
    """The record of a complete checkpoint. Its size has no limit but that in the manifest."""
    with _as_damage(name):
        return documents.parse(files.read(folder / name))


def record_in(folder: epath.Path, manifest: Manifest) -> dict[str, Any]:
    """The checkpoint's record, or an empty one if it is no dict."""
    record = read_record(folder, manifest.names.record)
    return record if isinstance(record, dict) else {}


def read_part(folder: epath.Path, name: str) -> bytes:
    with _as_damage(name):
        return files.read(folder / name)


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{name} is missing") from None
    except DamagedDocument as error:
        raise DamagedCheckpointError(f"{name} cannot be parsed ({error})") from None


def _has_flipped_format(content: dict[str, Any]) -> bool:
    """Whether the manifest is intact but for one flipped bit in its format's number, 1.

    A later format's digest must therefore cover its number.
    """
    version = content.pop("format")
    digest = content.pop("sha256", None)
    return version in (3, 5, 9) and digest == _digest_json(content)


def digest_file(path: epath.Path) -> str:
    with files.system_of(path).open(path) as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def _digest_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
