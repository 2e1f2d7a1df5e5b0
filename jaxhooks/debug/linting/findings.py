"""What the checks find, and how that is told."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

_MOST_LISTED = 4
_ALLOW = re.compile(r"#\s*jaxhooks:\s*allow\s+([\w\s,-]+)")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A bug in a step that gives no error and no NaN. `str(finding)` is the report.

    Attributes:
        code: Its kind, such as `"reused-key"`.
        message: The fact, why it matters, and what to write.
        file: That of the innermost line of the user's code.
        line: That line's number.
        leaves: Those of the state or the batch that it is about, such as `state['w']`.

    Examples:
        >>> def step(w, batch):
        ...     return w, {"loss": jnp.mean((batch["x"] @ w - batch["y"]) ** 2)}
        >>> batch = {"x": np.ones((8, 3)), "y": np.ones(8)}
        >>> (finding,) = jh.debug.lint(step, np.ones((3, 1)), [batch])
        >>> finding.code, finding.line
        ('outer-broadcast', 2)
    """

    code: str
    message: str
    file: str | None = None
    line: int | None = None
    leaves: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.code}: {report_of(self)}"


def report_of(finding: Finding) -> str:
    """All but its code."""
    fact, _, advice = finding.message.partition("\n")
    parts = [fact]
    if finding.file and finding.line:
        source = linecache.getline(finding.file, finding.line).strip() or "(no source)"
        parts.append(f"  {finding.file}:{finding.line}\n    {source}")
    if finding.leaves:
        more = len(finding.leaves) - _MOST_LISTED
        listed = ", ".join(finding.leaves[:_MOST_LISTED])
        parts.append(f"  leaves  {listed} and {more} more" if more > 0 else f"  leaves  {listed}")
    return "\n\n".join([*parts, advice])


class Findings(list[Finding]):
    """A step's findings, with a sentence in `passed_over` for all that was not checked."""

    passed_over: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n\n\n".join(map(str, self)) or "No findings."


class Fault(NamedTuple):
    """A finding as a check gives it.

    Attributes:
        advice: why it matters, and what to write.
        frames: the stack of its line, innermost first.
        other_frames: those of other lines that take part, on which a comment may allow it too.
    """

    code: str
    fact: str
    advice: str
    frames: Sequence[Any]
    leaves: Sequence[str] = ()
    other_frames: Sequence[Any] = ()


def findings_of(faults: Iterable[Fault]) -> Findings:
    """One finding for each code on a line, unless a comment allows it."""
    merged: dict[tuple[str, str | None, int | None], Finding] = {}
    for fault in faults:
        if any(_allows(frame, fault.code) for frame in (*fault.frames, *fault.other_frames)):
            continue
        file = fault.frames[0].file_name if fault.frames else None
        line = fault.frames[0].line_num if fault.frames else None
        new = Finding(
            code=fault.code, message=f"{fault.fact}\n{fault.advice}", file=file, line=line
        )
        first = merged.get((fault.code, file, line), new)
        leaves = tuple(dict.fromkeys([*first.leaves, *fault.leaves]))
        merged[fault.code, file, line] = replace(first, leaves=leaves)
    return Findings(merged.values())


def _allows(frame: Any, code: str) -> bool:
    lines = linecache.getlines(frame.file_name)
    allowing = [
        number
        for number, text in enumerate(lines, 1)
        if (comment := _ALLOW.search(text)) and code in comment[1].replace(",", " ").split()
    ]
    if not allowing or frame.line_num in allowing:
        return bool(allowing)
    statements = [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.stmt) and not hasattr(node, "body")
    ]
    own = [statement for statement in statements if frame.line_num in statement]
    return any(number in statement for statement in own for number in allowing)


def line_of(frame: Any) -> tuple[str, int]:
    return frame.file_name, frame.line_num


def where(frames: Sequence[Any], *, seen_from: Sequence[Any] = ()) -> str:
    """Words for a line, such as "on line 12" in a finding about a line of the same file."""
    if not frames:
        return "elsewhere"
    file, line = frames[0].file_name, frames[0].line_num
    if not seen_from or seen_from[0].file_name != file:
        return f"at {file}:{line}"
    return "on this line" if seen_from[0].line_num == line else f"on line {line}"
