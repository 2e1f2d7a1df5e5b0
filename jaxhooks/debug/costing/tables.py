"""The rows that `costs` returns, and how they print."""

import abc
import linecache
import os
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxhooks.debug.costing.sources import Source
from jaxhooks.escaping import bytes_in_words, table
from jaxhooks.workdir.traces import StoredTable

NO_LINE = "no line"
_MOST_ROWS = 12
_MOST_SOURCE = 70  # characters


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one line, or one thing that has no line, takes of a step's time or memory.

    Attributes:
        file: That of the user's innermost line. None for a leaf, the optimizer and idle time.
        line: That line's number.
        module: The path in the model. Where the line serves several modules, `*` stands for the
            parts that differ.
        value: Seconds a step, or bytes on a device at the peak.
        share: Its part of the whole. The shares of a table add up to 1.
        name: What it is, if it has no line, such as `"idle"` or `"state['w']"`.
        forward: The part of `value` that is the forward pass's.
        backward: The part that is the backward pass's.
        detail: Its costliest operation, or the shapes of its arrays and a leaf's sharding.
    """

    file: str | None = None
    line: int | None = None
    module: str | None = None
    value: float
    share: float = 0.0
    name: str | None = None
    forward: float = 0.0
    backward: float = 0.0
    detail: str = ""

    @property
    def place(self) -> str:
        """Its name, or its file and line."""
        if self.file is None:
            return self.name or ""
        is_here = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if is_here else self.file}:{self.line}"

    @property
    def source(self) -> str:
        """The text of its line."""
        return linecache.getline(self.file, self.line).strip() if self.file and self.line else ""


class CostTable(list[Cost], abc.ABC):
    """Costs, the largest first.

    Attributes:
        parts: the shares of the kinds of work or of arrays. They add up to 1 too.
        modules: the same costs by the innermost module, in a model that has modules.
        missing: what could not be read and why, or an empty string.
    """

    def __init__(
        self,
        rows: Iterable[Cost] = (),
        parts: Mapping[str, float] | None = None,
        modules: Iterable[Cost] = (),
        missing: str = "",
    ) -> None:
        super().__init__(_largest_first(rows))
        total = self.total or 1
        self.parts = {name: value / total for name, value in (parts or {}).items()}
        self.modules = _largest_first(modules)
        self.missing = missing.strip()

    @property
    def total(self) -> float:
        return sum(row.value for row in self)

    def __str__(self) -> str:
        return self.text(_MOST_ROWS)

    def text(self, most_rows: int) -> str:
        """The table, with the smaller rows as one."""
        if not self:
            return self.missing
        lines = [self._heading(), "", *self._lines(self, most_rows)]
        if any(row.module for row in self.modules):
            lines += ["", *self._lines(self.modules, most_rows // 2, by_module=True)]
        return "\n".join([*lines, "", self.missing] if self.missing else lines)

    def to_store(self) -> StoredTable:
        cells = self._cells(self, _MOST_ROWS) if self else []
        return StoredTable(self._heading() if self else "", cells, self.missing, str(self))

    def _heading(self) -> str:
        parts = ", ".join(f"{name} {share:.0%}" for name, share in self.parts.items())
        return f"{self._title()}: {parts}"

    def _lines(self, rows: Sequence[Cost], most: int, *, by_module: bool = False) -> list[str]:
        return table(self._cells(rows, most, by_module=by_module), right=range(4), indent="  ")

    def _cells(
        self, rows: Sequence[Cost], most: int, *, by_module: bool = False
    ) -> list[list[str]]:
        def amount(value: float) -> str:
            return self._amount(value) if value else ""

        def numbers(row: Cost) -> list[str]:
            return [f"{row.share:.1%}", *map(amount, (row.value, row.forward, row.backward))]

        def words(row: Cost) -> list[str]:
            if by_module:
                return [row.module or "(no module)"]
            source = (
                row.source if len(row.source) <= _MOST_SOURCE else f"{row.source[:_MOST_SOURCE]}..."
            )
            return [row.place, row.module or "", row.detail, source]

        head = ["share", "total", "forward", "backward"]
        head += ["module"] if by_module else ["where", "module", "what", "source"]
        cells = [head, *([*numbers(row), *words(row)] for row in rows[:most])]
        if rest := rows[most:]:
            value, share = sum(row.value for row in rest), sum(row.share for row in rest)
            last = [*numbers(Cost(value=value, share=share)), f"{len(rest)} more"]
            cells.append(last + [""] * (len(head) - len(last)))
        return cells

    @abc.abstractmethod
    def _title(self) -> str: ...

    @abc.abstractmethod
    def _amount(self, value: float) -> str: ...


class TimeTable(CostTable):
    def _title(self) -> str:
        return f"{self._amount(self.total)} a step"

    def _amount(self, value: float) -> str:
        unit, name = next((x for x in ((1, "s"), (1e-3, "ms")) if value >= x[0]), (1e-6, "us"))
        return f"{value / unit:.3g} {name}" if value / unit < 999 else f"{value / unit:.0f} {name}"


class MemoryTable(CostTable):
    def _title(self) -> str:
        return f"{self._amount(self.total)} a device at the peak"

    def _amount(self, value: float) -> str:
        return bytes_in_words(value)


@dataclass(frozen=True, repr=False)
class Costs:
    """Where a step's time and memory go. It prints as both tables.

    Attributes:
        time: A list of `Cost`s in seconds a step, the largest first. It prints as a table.
        memory: The same in bytes on a device, at the peak.
    """

    time: TimeTable
    memory: MemoryTable

    def __repr__(self) -> str:
        return f"{self.time}\n\n\n{self.memory}"


@dataclass
class Tally:
    """Adds up the costs of one row."""

    value: float = 0.0
    by_phase: dict[str, float] = field(default_factory=dict)
    by_detail: dict[str, float] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)

    def add(self, value: float, phase: str, module: str | None, detail: str) -> None:
        self.value += value
        self.by_phase[phase] = self.by_phase.get(phase, 0) + value
        self.by_detail[detail] = self.by_detail.get(detail, 0) + value
        self.modules |= {module} if module else set()

    def row(
        self, file: str | None = None, line: int | None = None, name: str | None = None
    ) -> Cost:
        return Cost(
            file=file,
            line=line,
            name=name,
            module=_pattern(self.modules),
            value=self.value,
            forward=self.by_phase.get("forward", 0.0),
            backward=self.by_phase.get("backward", 0.0),
            detail=max(self.by_detail, key=self.by_detail.__getitem__, default=""),
        )


class Tallies:
    """Adds up costs by line and by module."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str | None, int | None, str | None], Tally] = {}
        self._modules: dict[str | None, Tally] = {}

    def add(self, value: float, source: Source, detail: str, name: str = NO_LINE) -> None:
        """`name` is that of the row, if the source has no line."""
        if value <= 0:
            return
        key = source.file, source.line, None if source.file else name
        module = source.module if source.file else None
        for tally in (
            self._lines.setdefault(key, Tally()),
            self._modules.setdefault(module, Tally()),
        ):
            tally.add(value, source.phase, module, detail)

    def by_line(self) -> list[Cost]:
        return [tally.row(*key) for key, tally in self._lines.items()]

    def by_module(self) -> list[Cost]:
        return [tally.row() for tally in self._modules.values()]


def _pattern(modules: set[str]) -> str | None:
    levels = list(zip(*(module.split("/") for module in modules), strict=False))
    return "/".join(map(_shared_name, levels)) or None


def _shared_name(names: Sequence[str]) -> str:
    """`Block_*` for `Block_0` and `Block_1`."""
    stems = {name.rstrip(string.digits) for name in names}
    return names[0] if len(set(names)) == 1 else f"{stems.pop() if len(stems) == 1 else ''}*"


def _largest_first(rows: Iterable[Cost]) -> list[Cost]:
    ordered = sorted(rows, key=lambda row: -row.value)
    total = sum(row.value for row in ordered)
    return [replace(row, share=row.value / total) for row in ordered]
