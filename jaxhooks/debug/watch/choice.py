"""What can be watched, and how patterns and functions choose among it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxhooks import checks
from jaxhooks.escaping import some_of

Form = Literal["value", "summary"]
OPS = "ops"  # what the names of operations begin with, and any pattern that is to reach them


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True, kw_only=True)
class Watchable:
    """A tap, an operation, a leaf of the state or the batch that a step is given, or a metric.

    Attributes:
        kind: "tap", "operation", "state", "batch" or "metric".
        traceback: the calls in your code that led to a tap or an operation, the innermost last.
        operation: JAX's name for an operation, such as `dot_general`.
        phase: an operation's: "forward", "backward", or "update" for what follows the gradient.
    """

    name: str
    kind: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    traceback: tuple[Frame, ...] = field(default=(), repr=False)
    operation: str | None = None
    phase: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


WatchFn = Callable[[Watchable], Form | bool | None]


def check_pattern(name: str, pattern: Any) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"{name} must be a regular expression in a string, but is {pattern!r}.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{name} is {pattern!r}, which is no regular expression ({error}). "
            "For any text, write .*"
        ) from None


def reaches_operations(pattern: str) -> bool:
    return pattern.startswith(OPS)


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is the whole of `name`, or all of it before a `/` or a `#`."""
    parts = (name[: end.start()] for end in re.finditer(r"[/#]|\Z", name))
    return any(part == pattern or re.fullmatch(pattern, part) for part in parts)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that `pattern` matches. Refuses a pattern that matches none."""
    check_pattern("The pattern", pattern)
    names = list(names)
    if found := [name for name in names if matches(pattern, name)]:
        return found
    if reaches_operations(pattern):
        names = [name for name in names if name.startswith(OPS)] or names
    elif near := [name for name in names if re.search(pattern, name)]:
        raise ValueError(
            f"Nothing is called {pattern!r}. A pattern must match a whole name, or all of it "
            f"before a slash: write '.*{pattern}.*' for {some_of(near)}."
        )
    depth = 2 if reaches_operations(pattern) else 1
    roots = dict.fromkeys("/".join(name.partition("#")[0].split("/")[:depth]) for name in names)
    raise ValueError(f"Nothing is called {pattern!r}. The names start with {some_of(roots)}.")


@dataclass(frozen=True)
class Selection:
    """A hook's `watch`, `watch_fn`, `summary` and `operations` arguments."""

    watch: str | None
    watch_fn: WatchFn | None
    summary: bool
    operations: bool = False

    def __post_init__(self) -> None:
        if self.watch is not None and self.watch_fn is not None:
            raise ValueError(f"Both watch={self.watch!r} and watch_fn are given. Give one of them.")
        if self.watch is not None:
            check_pattern("watch", self.watch)
        if self.watch_fn is not None:
            checks.function("watch_fn", self.watch_fn)
        for name in ("summary", "operations"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, but is {value!r}.")
        if self.operations and self.watch_fn is None:
            raise ValueError(
                "operations=True shows them to a watch_fn, and there is none. Give one, or choose "
                "them with a pattern, such as watch='ops' for all."
            )

    @property
    def reaches_operations(self) -> bool:
        return self.operations or (self.watch is not None and reaches_operations(self.watch))

    def __bool__(self) -> bool:
        return self.watch is not None or self.watch_fn is not None

    def check(self, watchables: Sequence[Watchable]) -> None:
        """Refuses a selection of nothing, which is a slip."""
        names = [item.name for item in watchables]
        if self.watch is not None:
            matching(self.watch, names)
        elif not self.choose(watchables):
            raise ValueError(f"watch_fn chose none of {some_of(names)}. Return True for some.")

    def choose(self, watchables: Iterable[Watchable]) -> dict[str, Form]:
        return {item.name: form for item in watchables if (form := self._form(item))}

    def _form(self, watchable: Watchable) -> Form | None:
        if watchable.operation and not self.reaches_operations:
            return None
        answer: Any = self.watch is not None and matches(self.watch, watchable.name)
        if self.watch_fn is not None:
            answer = self.watch_fn(watchable)
        if answer is None or isinstance(answer, bool | np.bool_):
            return ("summary" if self.summary else "value") if answer else None
        checks.one_of(f"watch_fn's answer for {watchable.name!r}", answer, ("value", "summary"))
        return "summary" if answer == "summary" else "value"
