"""A checkpoint's manifest: what it holds, and how to tell that all of it is still there."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from etils import epath

from jaxhooks import exact_json
from jaxhooks.checkpointing.outline import Outline
from jaxhooks.errors import CheckpointError, DamagedCheckpointError
from jaxhooks.workdir import files

FORMAT = 1
MANIFEST = "manifest.json"
RECORD = "record.json"
STATE = "state"

_SMALL_FILE_BYTES = 2**20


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
        small = size <= _SMALL_FILE_BYTES and not files.is_remote(folder)
        wanted = small or "/" not in name
        return cls(size, _digest(files.read(folder / name)) if wanted else None)


@dataclass(frozen=True)
class Manifest:
    step: int
    metrics: dict[str, float]
    outline: Outline
    leaves: list[SavedLeaf]
    files: dict[str, SavedFile]

    def write(self, folder: epath.Path) -> None:
        content = exact_json.encode(asdict(self))
        whole = {"format": FORMAT, "sha256": _digest_json(content), **content}
        files.write(folder / MANIFEST, json.dumps(whole).encode())

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        try:
            content = json.loads(files.read(folder / MANIFEST))
            version, digest = content.pop("format"), content.pop("sha256", None)
            newer = version > FORMAT
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedCheckpointError(f"{MANIFEST} cannot be parsed") from None
        unchanged = digest == _digest_json(content)
        # One flipped bit makes a 1 into these. So a later format's digest must cover its number.
        if newer and not (unchanged and version in (3, 5, 9)):
            raise CheckpointError(
                f"The checkpoint {folder} has format {version}, but this jaxhooks reads up to "
                f"format {FORMAT}. Upgrade jaxhooks."
            )
        if version != FORMAT or not unchanged:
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
        sizes = files.sizes(folder)
        for name, saved in manifest.files.items():
            if name not in sizes:
                raise DamagedCheckpointError(f"{name} is missing")
            if sizes[name] != saved.size:
                raise DamagedCheckpointError(f"{name} has {sizes[name]} of {saved.size} bytes")
            if saved.sha256 and saved.sha256 != _digest(read_part(folder, name)):
                raise DamagedCheckpointError(f"{name} has changed")
        return manifest


def read_part(folder: epath.Path, name: str) -> bytes:
    try:
        return files.read(folder / name)
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{name} is missing") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_json(content: Any) -> str:
    return _digest(json.dumps(content, sort_keys=True).encode())
