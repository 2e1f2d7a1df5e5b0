"""Puts the drafts of a safetensors model in the place of an earlier save, with no mix of both."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from etils import epath

from jaxhooks.checkpointing.safetensors_drafts import Drafts, is_ours
from jaxhooks.checkpointing.safetensors_shards import INDEX, SUFFIX, files_of_model, is_shard
from jaxhooks.escaping import some_of
from jaxhooks.workdir import files


def earlier_files(target: epath.Path, *, may_replace_target: bool) -> list[str]:
    """The names of the files that a save as `target` supersedes. Raises if one is another's.

    With `may_replace_target`, `target` itself is left out, whoever has written it.
    """
    if is_shard(target.name):
        return []  # the caller is making the shards
    names = files_of_model(target.name, files.file_names(target.parent))
    names = [name for name in names if not (may_replace_target and name == target.name)]
    others = [name for name in names if not is_ours(target.parent / name)]
    if others:
        raise FileExistsError(
            f"{target.parent} holds {some_of(others, 4)} of an earlier save, which a reader could "
            "take in the place of this one. save_safetensors removes only files that it has "
            "marked as its own. Delete that save, or write to another folder."
        )
    return names


def commit(drafts: Drafts, target: epath.Path, *, is_named: bool) -> None:
    """Makes the drafts the file `target`, or if there are several, its shards and their index.

    A reader starts from the lone file or the index. So the old one goes first and the new one comes
    last, and in between the folder does not load. `is_named` tells that the user has named the
    file, and not only its folder.
    """
    folder = target.parent
    count = len(drafts.names)
    if count == 1:
        places = dict.fromkeys(drafts.names, target.name)
    else:
        model = target.name.removesuffix(SUFFIX)
        places = {
            draft: f"{model}-{number:05d}-of-{count:05d}{SUFFIX}"
            for number, draft in enumerate(drafts.names, 1)
        }
        index = next(iter(places)).with_name("index")
        index.write_bytes(drafts.index(places.values()))
        places[index] = model + INDEX
    for draft in places:
        if "://" not in str(folder):
            os.chmod(draft, os.stat(folder).st_mode & 0o664)
            files.sync(draft)
    with _alone_in(folder):
        earlier = earlier_files(target, may_replace_target=is_named and count == 1)
        for name in sorted(earlier, key=is_shard):
            if count > 1 or name != target.name:  # a lone file is replaced at one stroke
                _remove(folder / name)
        for draft, name in places.items():
            files.sync(folder)  # a power cut must not change the order
            files.put(folder / name, draft)
        files.sync(folder)


def _remove(path: epath.Path) -> None:
    if "://" in str(path):
        files.remove(path)
    else:
        os.unlink(path)


@contextlib.contextmanager
def _alone_in(folder: epath.Path) -> Iterator[None]:
    """Keeps two saves from mixing their shards, where the folder can be locked."""
    with contextlib.ExitStack() as stack:
        if "://" not in str(folder):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
