"""Text for a terminal: lists, tables, and names with their control characters spelled out.

A name must not be able to drive a terminal or forge a line.
"""

from collections.abc import Container, Iterable, Sequence

from jaxhooks.redaction import redacted_text


def printable(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def printable_lines(text: str) -> str:
    """As `printable`, for a text whose newlines and tabs are its own."""
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return "\n".join(lines)


def presentable(message: str) -> str:
    """A message of one line or several, without its secrets and control characters."""
    return printable_lines(redacted_text(message))


def some_of(names: Iterable[str | int], most: int = 12) -> str:
    """A list of names that is short enough for a message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more or "none"


def some_lines(lines: Sequence[str], most: int = 10) -> str:
    """An indented list that is short enough for a message."""
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in [*lines[:most], *more])


def table(rows: Iterable[Iterable[str]], right: Container[int] = (), indent: str = "") -> list[str]:
    """The lines of a table, with its cells made printable. The columns in `right` align right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append((indent + "  ".join(padded)).rstrip())
    return lines


def bytes_in_words(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    unit, name = next((u for u in ((30, "GiB"), (20, "MiB")) if count >= 1 << u[0]), (10, "KiB"))
    return f"{count / (1 << unit):.1f} {name}"
