"""The members of a population: their configs, which still train, and their curves' names."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from jaxhooks import checks, exact_json
from jaxhooks.config import are_same
from jaxhooks.escaping import some_lines

Setting = bool | int | float | str  # a string is a label, which no program gets
MemberConfig = Mapping[str, Setting]

MOST_MEMBERS = 65_536
MEDIAN = "median"  # in the place of a member's number, in a curve's name
# Curves whose value is the step at which a member ended. NaN marks where a copy revived it.
END_CURVES = ("failed_at", "stopped_at")
COPIED_CURVE = "copied_from"
SET_CURVES = "set/"  # and then the name of what was set
# The last such part, as a metric's own name may have one too.
_CURVE = re.compile(rf"(.+)/member_(\d+|{MEDIAN})(/.+)?", re.DOTALL)


def grid(**settings: Iterable[Any]) -> list[dict[str, Any]]:
    """A config for each combination of the values, for `members`. The last keyword changes fastest.

    Examples:
        >>> members = jh.grid(start=[1.0, 2.0], rate=[0.5, 0.25])
        >>> members[:2]
        [{'start': 1.0, 'rate': 0.5}, {'start': 1.0, 'rate': 0.25}]
        >>> def step(x, batch, member):
        ...     return member["rate"] * x, {"loss": x}
        >>> jh.train(step, lambda start: start, None, steps=2, members=members).state.tolist()
        [0.25, 0.0625, 0.5, 0.125]
    """
    if not settings:
        raise ValueError("grid needs a setting to vary, as in jh.grid(seed=range(8)).")
    columns = []
    for name, values in settings.items():
        if not isinstance(values, Iterable) or isinstance(values, str) or _is_scalar(values):
            raise TypeError(
                f"grid's {name} must be a list of values, but is {values!r:.80}. "
                "For a single value, put it in a list."
            )
        columns.append([_setting(f"grid's {name}", x) for x in _limited(f"grid's {name}", values)])
        if not columns[-1]:
            raise ValueError(f"grid's {name} is empty, so there would be no members. Give a value.")
    rows = _limited("The grid", itertools.product(*columns))
    return [dict(zip(settings, row, strict=True)) for row in rows]


def checked_members(members: object) -> tuple[MemberConfig, ...] | None:
    """`train`'s argument, with plain numbers and strings."""
    if members is None:
        return None
    if not isinstance(members, Iterable) or isinstance(members, Mapping | str):
        raise TypeError(
            f"members must be a list of dicts of numbers, but is {members!r:.80}. "
            "Make one with jh.grid(seed=range(8), rate=[1e-3, 1e-2])."
        )
    given = _limited("members", members)
    if not given:
        raise ValueError("members is empty. Give at least one config, or leave it out.")
    configs = []
    for index, config in enumerate(given):
        name = f"members[{index}]"
        if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
            raise TypeError(
                f"{name} must be a dict from names to numbers, such as {{'rate': 0.1}}, "
                f"but is {config!r:.80}."
            )
        if config.keys() != given[0].keys():
            raise ValueError(
                f"{name} has the keys {sorted(config)}, but members[0] has {sorted(given[0])}. "
                "All members share one program, so give each the same keys."
            )
        plain = {key: _setting(f"{name}[{key!r}]", config[key]) for key in given[0]}
        for key, value in plain.items():
            if isinstance(value, str) != isinstance(given[0][key], str):
                raise TypeError(
                    f"{name}[{key!r}] is {value!r:.80}, and members[0][{key!r}] is "
                    f"{given[0][key]!r:.80}. Make it a number in all members, or a label in all."
                )
        if "seed" in plain:
            checks.whole_number(f"{name}['seed']", plain["seed"], minimum=0)
        configs.append(MappingProxyType(plain))
    return tuple(configs)


def _limited(name: str, values: Iterable[Any]) -> list[Any]:
    listed = [*itertools.islice(values, MOST_MEMBERS + 1)]
    if len(listed) > MOST_MEMBERS:
        raise ValueError(
            f"{name} gives more than {MOST_MEMBERS:,} members, which is the limit. "
            "Split them among several jobs."
        )
    return listed


def _is_scalar(value: object) -> bool:
    return getattr(value, "shape", None) == ()


def plain_setting(value: Any) -> Setting | None:
    """As one of Python's own types. None if it is neither a real number nor a string."""
    dtype = getattr(value, "dtype", None)
    if _is_scalar(value) and isinstance(dtype, np.dtype):
        value = value.item() if np.can_cast(dtype, np.float64, "same_kind") else value
    if isinstance(value, str):
        return str.__str__(value)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    return None


def _setting(name: str, value: Any) -> Setting:
    setting = plain_setting(value)
    if setting is None:
        raise TypeError(
            f"{name} is {value!r:.80}, which is not a number. All members share one program, so "
            "they can differ only in numbers, and in strings that label them. Number the choices "
            "and pick with jax.lax.switch, or train a population for each."
        )
    return setting


@dataclass(frozen=True)
class Change:
    """One entry of a member's lineage.

    Attributes:
        step: the last one before the change.
        member: the one that was changed.
        source: the member whose state and settings it took, or None if only values were set.
        config: its settings from then on.
        leaves: the numbers that were set in its state, by the names of their leaves.
    """

    step: int
    member: int
    source: int | None
    config: MemberConfig
    leaves: Mapping[str, Setting] = field(default_factory=dict)


@dataclass(frozen=True)
class Population:
    """A job's members at one time. They are known by their places in `members`.

    Attributes:
        configs: each member's settings at this time.
        failed_at: by member, the first step at which it raised, or was found not to be finite.
        stopped_at: by member, the step after which a hook stopped it.
        lineages: by member, the changes that have led to its state and settings, if any have.
        given: the settings in `members`, before any change.
    """

    configs: Sequence[MemberConfig]
    failed_at: Mapping[int, int] = field(default_factory=dict)
    stopped_at: Mapping[int, int] = field(default_factory=dict)
    lineages: Mapping[int, tuple[Change, ...]] = field(default_factory=dict)
    given: Sequence[MemberConfig] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "given", self.given or self.configs)

    def __len__(self) -> int:
        return len(self.configs)

    @functools.cached_property
    def alive(self) -> np.ndarray:
        """For each member, whether it has neither failed nor stopped."""
        alive = np.asarray(self._last_steps == math.inf)
        alive.flags.writeable = False
        return alive

    def took(self, step: Any) -> np.ndarray:
        """For each member, whether it has taken that step, or is still to."""
        return np.asarray(step <= self._last_steps)

    @functools.cached_property
    def _last_steps(self) -> np.ndarray:
        steps, ended = np.full(len(self), math.inf), {**self.stopped_at, **self.failed_at}
        steps[[*ended]] = [*ended.values()]
        return steps


def population_in(record: Mapping[str, Any]) -> Population | None:
    """That of the job that saved a checkpoint's record, if it is one."""
    if not (saved := record.get("members")):
        return None
    return population_of(exact_json.decode(saved["configs"]), saved)


def population_of(given: Sequence[MemberConfig], saved: exact_json.Json) -> Population:
    """The members with the `given` settings, after all that a record's `members` tells of."""
    lineages = decoded_lineages(saved.get("lineages"))
    configs = [lineages[m][-1].config if m in lineages else given[m] for m in range(len(given))]
    ended = dict(saved["failed_at"]), dict(saved["stopped_at"])
    return Population(tuple(configs), *ended, lineages, given)


def encoded_lineages(lineages: Mapping[int, tuple[Change, ...]]) -> exact_json.Json:
    """Part of the checkpoint format. A change that several members descend from stands once."""
    changes = {id(change): change for lineage in lineages.values() for change in lineage}
    places = {identity: place for place, identity in enumerate(changes)}
    return {
        "changes": [
            [
                each.step,
                each.member,
                each.source,
                *map(exact_json.encode, (each.config, each.leaves)),
            ]
            for each in changes.values()
        ],
        "members": [[m, [places[id(change)] for change in lineages[m]]] for m in sorted(lineages)],
    }


def decoded_lineages(saved: exact_json.Json) -> dict[int, tuple[Change, ...]]:
    """`saved` is None in an older record."""
    if saved is None:
        return {}
    changes = [Change(*fields) for fields in exact_json.decode(saved["changes"])]
    return {member: tuple(changes[i] for i in places) for member, places in saved["members"]}


def label(member: int, config: MemberConfig) -> str:
    return f"member {member} ({settings_in_words(config)})"


def settings_in_words(config: MemberConfig) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in config.items()) or "no settings"


def checked_member(member: object, count: int, holder: str) -> int:
    """One of the `count` members that `holder` has."""
    index = checks.whole_number("member", member, minimum=0)
    if not count:
        raise ValueError(f"member is {index}, but {holder} has no members. Leave member out.")
    if index >= count:
        raise ValueError(f"member is {index}, but {holder} has the members 0 to {count - 1}.")
    return index


def require_same(old: Sequence[MemberConfig], new: Sequence[MemberConfig], holder: str) -> None:
    """`old` are those of the checkpoints in `holder`. A job that is no population has none."""
    lines = []
    for member, (was, now) in enumerate(itertools.zip_longest(old, new)):
        if was is None or now is None:
            lines.append(f"{label(member, was or now or {})} is {'new' if was is None else 'gone'}")
        elif was.keys() != now.keys() or not all(are_same(was[key], now[key]) for key in was):
            lines.append(f"member {member} was ({settings_in_words(was)}) and is ")
            lines[-1] += f"({settings_in_words(now)})"
    if lines:
        had, has = (f"{len(each) or 'no'} member{'s' * (len(each) != 1)}" for each in (old, new))
        counts = "other members" if had == has else f"{had}, and this start has {has}"
        raise ValueError(
            f"The job in {holder} was saved with {counts}:\n{some_lines(lines)}\n"
            "To resume it, give the same members in the same order. For others, use a new workdir, "
            "with start_from=jh.Fork(old_workdir) if they are to go on from these."
        )


def is_per_member(value: Any, count: int) -> bool:
    """Whether a metric has a row for each member. One that a hook adds may be the whole job's."""
    if isinstance(value, list | tuple):
        numbers = (isinstance(each, int | float) or _is_scalar(each) for each in value)
        return 0 < count == len(value) and all(numbers)
    return bool(count) and getattr(value, "shape", ())[:1] == (count,)


def blanked(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """With NaN where a member is not `present`, or 0 in a dtype that has none."""
    result = np.array(values)
    result[~present] = 0 if result.dtype.kind in "biu" else np.nan
    return result


def by_member(
    metrics: Mapping[str, Any], present: np.ndarray, *, with_median: bool = True
) -> dict[str, Any]:
    """With each member's row of a metric under its own name, and their median under another."""
    members, named = np.flatnonzero(present), {}
    for name, value in metrics.items():
        if not is_per_member(value, len(present)):
            named[name] = value
        elif len(members):
            rows = np.asarray(value)[members]
            if with_median and rows.ndim == 1 and np.can_cast(rows.dtype, np.float64, "same_kind"):
                named[curve_name(name, MEDIAN)] = median(rows)
            pairs = zip(members.tolist(), rows.tolist() if rows.ndim == 1 else rows, strict=True)
            named |= {curve_name(name, member): row for member, row in pairs}
    return named


def median(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    values = values.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.median(known)) if len(known := values[values == values]) else math.nan


def curve_name(metric: str, member: int | str) -> str:
    return f"{metric}/member_{member}"


def split_curve_name(name: str) -> tuple[str, str | None]:
    """Its name in a job of its own, and the member's number or `MEDIAN`."""
    found = _CURVE.fullmatch(name)
    return (found[1] + (found[3] or ""), found[2]) if found else (name, None)
