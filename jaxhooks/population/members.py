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

MemberConfig = Mapping[str, bool | int | float]

MOST_MEMBERS = 65_536
MEDIAN = "median"  # in the place of a member's number, in a curve's name
END_CURVES = ("failed_at", "stopped_at")  # curves of one point, at the step where a member ended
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
                f"grid's {name} must be a list of numbers, but is {values!r:.80}. "
                "For a single value, put it in a list."
            )
        columns.append([_number(f"grid's {name}", x) for x in _limited(f"grid's {name}", values)])
        if not columns[-1]:
            raise ValueError(f"grid's {name} is empty, so there would be no members. Give a value.")
    rows = _limited("The grid", itertools.product(*columns))
    return [dict(zip(settings, row, strict=True)) for row in rows]


def checked_members(members: object) -> tuple[MemberConfig, ...] | None:
    """`train`'s argument, with plain numbers."""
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
        plain = {key: _number(f"{name}[{key!r}]", config[key]) for key in given[0]}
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


def _number(name: str, value: Any) -> bool | int | float:
    dtype = getattr(value, "dtype", None)
    if _is_scalar(value) and isinstance(dtype, np.dtype):
        value = value.item() if np.can_cast(dtype, np.float64, "same_kind") else value
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(
        f"{name} is {value!r:.80}, which is not a number. All members share one program, so they "
        "can differ only in numbers. Number the choices and pick with jax.lax.switch, or train "
        "a population for each."
    )


@dataclass(frozen=True)
class Population:
    """A job's members at one time. They are known by their places in `members`.

    Attributes:
        failed_at: by member, the first step at which it was found not to be finite.
        stopped_at: by member, the step after which a hook stopped it.
    """

    configs: Sequence[MemberConfig]
    failed_at: Mapping[int, int] = field(default_factory=dict)
    stopped_at: Mapping[int, int] = field(default_factory=dict)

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
    configs = exact_json.decode(saved["configs"])
    return Population(configs, dict(saved["failed_at"]), dict(saved["stopped_at"]))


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
