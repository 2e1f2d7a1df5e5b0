"""Puts into words how two descriptions of a job differ, and which value wins."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxhooks.config import Config, are_same
from jaxhooks.exact_json import Json
from jaxhooks.hooks.changes.description import BatchForm, Digests, StateDigests, StepDigest
from jaxhooks.jaxprs.fingerprints import is_number
from jaxhooks.programs.hyperparameters import ChangedValue

_MOST_NAMED, _MOST_SETTINGS = 4, 50


class NoticeLine(NamedTuple):
    """One line of a notice.

    Attributes:
        outcome: which value wins, if training goes on.
        changes_training: the steps from here on are not those of the last start's program.
    """

    fact: str
    outcome: str
    changes_training: bool


def of_config(old: Config | None, new: Config | None) -> Iterator[NoticeLine]:
    if old is None or new is None:
        return
    parts = [f"{name} is gone" for name in old if name not in new]
    for name, value in new.items():
        if name not in old:
            parts.append(f"{name} is new")
        elif not are_same(old[name], value):
            parts.append(f"{name} was {old[name]!r:.80} and is {value!r:.80}")
    if parts:
        fact = f"The config differs: {_listed(parts, _MOST_SETTINGS)}."
        yield NoticeLine(fact, "The new config is recorded.", changes_training=False)


def of_step(old: StepDigest, new: StepDigest) -> Iterator[NoticeLine]:
    """Other metrics alone are nothing to act on."""
    if not old.is_comparable(new) or old.state == new.state:
        return
    numbers = ([], []) if old.numbers is None or new.numbers is None else (old.numbers, new.numbers)
    pairs = numbers, (old.operations, new.operations)
    gone = [part for before, now in pairs for part in before if part not in now]
    added = [part for before, now in pairs for part in now if part not in before]
    hints = [
        f"{word}: {_listed(parts)}" for word, parts in (("gone", gone), ("new", added)) if parts
    ]
    line = "The step's program differs"
    if hints:
        line += f" ({'; '.join(hints)})"
    if old.jax != new.jax:
        line += f", perhaps only because JAX was {old.jax} and is {new.jax}"
    yield NoticeLine(f"{line}.", "The new program is used.", old.trains_unlike(new))


def of_seed(old: int | None, new: int | None) -> Iterator[NoticeLine]:
    if old != new:
        fact = f"The seed was {old} and is {new}."
        yield NoticeLine(fact, "The new seed is used.", changes_training=True)


def of_state(
    old: StateDigests, new: StateDigests, names: Collection[str], in_use: Digests
) -> Iterator[NoticeLine]:
    """`names` are the parts that differ, and `in_use` the settings that training goes on with."""
    settings = [
        _became(name, old.settings[name], value) + f" (the checkpoint has {in_use[name]})"
        for name, value in new.settings.items()
        if name in names and in_use[name] != value
    ]
    if settings:
        yield NoticeLine(
            f"Initial settings in the state differ: {_listed(settings)}.",
            "The checkpoint's values win. To change one, call ctx.replace_state in a hook's begin.",
            changes_training=False,
        )
    if arrays := [name for name in new.arrays if name in names]:
        fact = f"The initial values in {_listed(arrays)} differ."
        yield NoticeLine(fact, "The checkpoint's values win.", changes_training=False)


def of_hyperparameters(changed: Collection[ChangedValue]) -> Iterator[NoticeLine]:
    parts = [
        f"{name} has changed" if new.size > 1 else _became(name, str(old), str(new))
        for name, old, new in changed
    ]
    if parts:
        fact = f"Hyperparameters differ: {_listed(parts)}."
        yield NoticeLine(fact, "The new values are used.", changes_training=True)


def of_constants(old: Digests, new: Digests) -> Iterator[NoticeLine]:
    parts = [f"{name} is gone" for name in old if name not in new]
    for name, value in new.items():
        if old.get(name) != value:
            parts.append(_became(name, old[name], value) if name in old else f"{name} is new")
    if parts:
        fact = f"The constants differ: {_listed(parts)}."
        yield NoticeLine(fact, "The new constants are used.", changes_training=True)


def of_data(old: Mapping[str, Json], new: Mapping[str, Json]) -> Iterator[NoticeLine]:
    parts, changed = [], []
    if "epochs" in old and "epochs" in new:
        before, now = old["epochs"], new["epochs"]
        changed = [name for name in now if before.get(name, now[name]) != now[name]]
        parts = [f"{name} was {before[name]} and is {now[name]}" for name in changed]
        names = sorted(old["arrays"] | new["arrays"])
        arrays = [name for name in names if old["arrays"].get(name) != new["arrays"].get(name)]
        if arrays and "rows" not in changed:
            parts.append(f"the contents of {_listed(arrays)} differ")
    # Another number of processes shares a list out differently.
    elif old.get("processes") == new.get("processes") and old.get("first") != new.get("first"):
        parts = ["the first of the batches is another"]
    if parts:
        # Other values alone may be drawn anew at each start, and would crowd out real changes.
        yield _other_data(", ".join(parts))._replace(changes_training=bool(changed))


def of_batches(old: BatchForm, new: BatchForm) -> Iterator[NoticeLine]:
    yield _other_data(f"a batch was ({old.text}) and is ({new.text})")


def _other_data(how: str) -> NoticeLine:
    outcome = "The new data are used, from the saved position."
    return NoticeLine(f"The data differ: {how}.", outcome, changes_training=True)


def _became(name: str, old: str, new: str) -> str:
    return f"{name} was {old} and is {new}" if is_number(old + new) else f"{name} has changed"


def _listed(parts: list[str], most: int = _MOST_NAMED) -> str:
    more = f" and {len(parts) - most} more" if len(parts) > most else ""
    return ", ".join(parts[:most]) + more
