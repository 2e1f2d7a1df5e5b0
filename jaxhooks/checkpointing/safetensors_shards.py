"""Which safetensors files make a model, as their names and their index tell."""

import os
import re
from collections import defaultdict
from collections.abc import Collection

from etils import epath

from jaxhooks.errors import CheckpointError
from jaxhooks.escaping import some_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.paths import PathLike, resolve_file

SUFFIX = ".safetensors"
INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"(?P<model>.+?)(\.safetensors)?-[0-9]+-of-(?P<count>[0-9]+)\.safetensors")


def weights_at(path: PathLike) -> epath.Path | None:
    """The safetensors file or index that `path` is or holds. None for any other source."""
    place = resolve_file(path, "workdir")
    if place.name.endswith((SUFFIX, INDEX)) and not os.path.isdir(place):
        return place
    if os.path.isfile(place) or files.exists(place / "checkpoints"):
        return None
    # macOS leaves a hidden "._" file beside each file on a foreign disk or in an archive.
    names = [name for name in files.file_names(place) if not name.startswith("._")]
    found = [n for n in names if n.endswith(INDEX)] or [n for n in names if n.endswith(SUFFIX)]
    if not found:
        return None
    if len(found) > 1:
        raise ValueError(
            f"{place} holds {some_of(found)}, and no one index says which make a model. Name the "
            f"file that you mean, or put the shards' model{INDEX} beside them."
        )
    weights = place / found[0]
    own = {weights.name, *(shard.name for shard in files_of(weights))}
    others = [name for name in files_of_model(weights.name, names) if name not in own]
    if others:
        raise CheckpointError(
            f"{place} holds {weights.name!r} with its shards, and also {some_of(others, 4)}. One "
            "of the two is left over from another save. Delete that, or name the file or the index "
            "that you mean."
        )
    return weights


def files_of(weights: epath.Path) -> dict[epath.Path, list[str]]:
    """The files that `weights` stands for, each with the tensors that an index puts there."""
    if not weights.name.endswith(INDEX):
        return {weights: []}
    shards = defaultdict(list)
    try:
        for name, file in documents.parse(documents.read_content(weights))["weight_map"].items():
            if not file or os.path.basename(file) != file:
                raise ValueError(f"it puts {name!r} in {file!r}, which is no file beside it")
            shards[weights.parent / file].append(name)
        if not shards:
            raise ValueError("it names no tensor")
    except (documents.DamagedDocument, KeyError, TypeError, ValueError, AttributeError) as error:
        why = "it has no weight_map" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The index {weights} is damaged: {why}. Get a new copy.") from None
    return shards


def require_all_shards(weights: epath.Path) -> None:
    """Raises if the names of the files say that the model has more of them."""
    names = [file.name for file in files_of(weights)]
    shard = next(filter(None, map(_SHARD.fullmatch, names)), None)
    if shard is None or len(names) >= int(shard["count"]):
        return
    count = int(shard["count"])
    if weights.name.endswith(INDEX):
        found = f"{weights} names {len(names)} of a model's {count} shards. Get a new copy"
    else:
        found = (
            f"{weights} is one shard of {count}, so it holds only part of a model. Give the folder "
            f"with all the shards and their {shard['model']}{INDEX}"
        )
    raise CheckpointError(f"{found}. To read only some tensors, give a `like` with just those.")


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def files_of_model(name: str, names: Collection[str]) -> list[str]:
    """The lone file, the shards and the index, among `names`, of the model that `name` is of."""
    return [other for other in names if _model_of(other) == _model_of(name)]


def _model_of(name: str) -> str | None:
    shard = _SHARD.fullmatch(name)
    if shard:
        return shard["model"]
    for suffix in (SUFFIX, INDEX):
        if name.endswith(suffix):
            return name.removesuffix(suffix)
    return None
