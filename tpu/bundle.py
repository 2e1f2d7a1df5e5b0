"""One archive with all that a worker needs: the user's files, the command and the set-up.

Outside a git repository all but hidden files and virtual environments is sent. Links to folders
never are. Files that an earlier job wrote in the workers' folder stay.
"""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .credentials import holds_credentials, is_named_like_credentials
from .packages import archive, toolkit
from .redaction import redacted
from .shell import LaunchError

MAX_BYTES = 200_000_000
SETUP = Path(__file__).with_name("setup.sh")
# What jaxhooks keeps in a workdir. A rehearsal's must not land in that of the real job.
_WORKDIR_PARTS = ("checkpoints", "logs", "last_start.json", "trainer.lock")


@dataclasses.dataclass(frozen=True)
class Bundle:
    data: bytes
    command: list[str]  # to show: without its secrets
    file_count: int
    singled_out: tuple[str, ...] = ()  # the workers that have variables of their own
    withheld: tuple[str, ...] = ()  # the files that are left out because they hold credentials

    @property
    def digest(self) -> str:
        """The same for the same files, command, environment and set-up."""
        return hashlib.sha256(self.data).hexdigest()[:16]

    def __str__(self) -> str:
        files = "1 file" if self.file_count == 1 else f"{self.file_count} files"
        return f"{files} ({len(self.data) / 1e6:.1f} MB)"


def pack(
    folder: Path,
    command: Sequence[str],
    env: Mapping[str, str],
    setup: Path | None,
    env_for: Mapping[str, Mapping[str, str]] | None = None,
) -> Bundle:
    try:
        names = sorted(name for name in _listing(folder) if _is_source(folder, name))
        values = [value for each in (env, *(env_for or {}).values()) for value in each.values()]
        withheld = _withheld(folder, names, [*command, *values])
        names = [name for name in names if name not in withheld]
        _check_files(folder, names)
        # A requirement can install a script, and any other set-up can do anything.
        path_is_known = setup == SETUP and "PATH" not in env and "requirements.txt" not in names
        _check_command(folder, names, command, path_is_known)
        files = {f"code/{name}": (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise LaunchError(f"Cannot send {error.filename}: {error.strerror}.") from None
    job = {"command": list(command), "env": dict(env), "files": list(files)}
    job |= {"env_for": dict(env_for)} if env_for else {}
    shown = redacted(list(command))
    job |= {"shown_command": shown} if shown != job["command"] else {}
    kit = {"job.json": json.dumps(job, sort_keys=True).encode()}
    if setup:
        kit.update(toolkit(), **{"setup.sh": setup.read_bytes()})
    data = archive(
        {**{f"kit/{name}": content for name, content in kit.items()}, **files},
        executable={f"code/{name}" for name in names if (folder / name).stat().st_mode & 0o100},
    )
    return Bundle(data, shown, len(names), tuple(env_for or ()), tuple(withheld))


def _withheld(folder: Path, names: list[str], words: list[str]) -> list[str]:
    """The files with credentials that git does not track, and that none of `words` names."""
    paths = {part for word in words for part in (word, *re.split(r"""[\s=;'"]""", word))}
    named = {os.path.normpath(path).rpartition(".jaxhooks/code/")[2] for path in paths}
    return [
        name
        for name in names
        if name not in named and holds_credentials(folder, name) and not _is_tracked(folder / name)
    ]


def _is_tracked(file: Path) -> bool:
    return file.name in _git_listing(file.parent, "--cached")


def _listing(folder: Path, *, ask_git: bool = True) -> Iterator[str]:
    """In a git repository, what git does not ignore. Elsewhere, all but hidden things and venvs."""
    # git lists nothing in a folder that an enclosing repository ignores.
    names = _git_listing(folder, "--cached", "--others", "--exclude-standard") if ask_git else None
    names = names or {path.name for path in folder.iterdir() if not _is_hidden(path)}
    for name in names:
        path = folder / name
        if not path.is_dir():
            yield name
        elif not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            inside = _listing(path, ask_git=(path / ".git").exists())  # as in a submodule
            yield from (f"{name}/{inner}" for inner in inside)


def _is_hidden(path: Path) -> bool:
    """Not so a file such as .env, which is withheld later: then the user is told."""
    if path.is_file() and is_named_like_credentials(path.name):
        return False
    return bool(re.match(r"\.|__pycache__$", path.name))


def _git_listing(folder: Path, *kinds: str) -> set[str]:
    git = ["git", "ls-files", "-z", *kinds]
    try:
        listed = subprocess.run(git, cwd=folder, capture_output=True).stdout
    except FileNotFoundError:
        return set()
    return {name.rstrip("/") for name in os.fsdecode(listed).split("\0") if name}


def _is_source(folder: Path, name: str) -> bool:
    parts = name.split("/")
    return (folder / name).is_file() and not any(
        part in _WORKDIR_PARTS and folder.joinpath(*parts[:depth], "last_start.json").exists()
        for depth, part in enumerate(parts)
    )


def _check_files(folder: Path, names: list[str]) -> None:
    sizes = {name: (folder / name).stat().st_size for name in names}
    if sum(sizes.values()) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        raise LaunchError(
            f"{folder} holds {sum(sizes.values()) / 1e6:,.0f} MB to send, over the limit of "
            f"{MAX_BYTES / 1e6:.0f} MB. The largest files are {', '.join(largest)}. List data in "
            ".gitignore and read it from a bucket, or name a smaller folder with --code."
        )
    for name in names:
        if re.search("[\ud800-\udfff]", name):
            raise LaunchError(f"Cannot send {name!a}: its name is not UTF-8. Rename it.")


def _check_command(
    folder: Path, names: list[str], command: Sequence[str], path_is_known: bool
) -> None:
    """Refuses what cannot start, which is worth knowing before a wait of hours for machines."""
    program = command[0]
    word, space, _ = program.partition(" ")
    runnable = re.fullmatch(r"python[\d.]*", word) or word in names or shutil.which(word)
    if space and "/" not in word and runnable and os.path.normpath(program) not in names:
        raise LaunchError(
            f"No program is called {program!r}. Write the command without quotes, or give it to "
            "bash -c."
        )
    if path_is_known and program.endswith(".py") and "/" not in program and program in names:
        raise LaunchError(
            f"The command starts with {program}, which is not on the workers' PATH. "
            f"Write TARGET -- python {program}."
        )
    script = command[1] if len(command) > 1 and program.startswith("python") else ""
    if re.fullmatch(r"[^/-].*\.py", script) and os.path.normpath(script) not in names:
        raise LaunchError(
            f"{script} is not among the files to send from {folder}. Check the name and "
            ".gitignore, or name its folder with --code."
        )
