"""A job's values and operations as a tree, by the parts of their names. Modules are its folders."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from jaxhooks.debug.watch.choice import Watchable

_MOST_ENTRIES = 500


class Level(NamedTuple):
    """One folder's content, in the order of the program.

    Attributes:
        entries: each with its label: a value, or a folder's path and how many values it holds.
    """

    entries: list[tuple[str, Watchable | tuple[str, int]]]
    left_out: int


def level_of(watchables: Mapping[str, Watchable], folder: str) -> Level:
    prefix = f"{folder}/" if folder else ""
    entries: dict[str, Watchable | None] = {}
    counts: Counter[str] = Counter()
    for name, item in watchables.items():
        if name.startswith(prefix):
            label, slash, _ = name.removeprefix(prefix).partition("/")
            entries[label + slash] = None if slash else item
            counts[label + slash] += 1
    return _limited(
        [(x.rstrip("/"), item or (prefix + x[:-1], counts[x])) for x, item in entries.items()]
    )


def search(watchables: Mapping[str, Watchable], text: str) -> Level:
    """The values whose name, or whose file and line, has each word of the text."""
    words = text.lower().split()

    def fits(item: Watchable) -> bool:
        places = [f"{frame.file}:{frame.line}" for frame in item.traceback[-1:]]
        about = " ".join([item.name, item.phase or "", *places]).lower()
        return all(word in about for word in words)

    found = sorted(filter(fits, watchables.values()), key=lambda item: item.name != text)
    return _limited([(item.name, item) for item in found])


def _limited(entries: list[tuple[str, Watchable | tuple[str, int]]]) -> Level:
    return Level(entries[:_MOST_ENTRIES], max(0, len(entries) - _MOST_ENTRIES))
