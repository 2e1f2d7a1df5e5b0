"""The patterns with which `frozen`, `keep_float32`, `ignore` and `reset` choose leaves by name."""

import re
from collections.abc import Callable, Collection, Iterable

from jaxhooks import checks

Patterns = str | Iterable[str] | Callable[[str], bool]
Leaf = tuple[str, str]  # what holds it, such as "params" or "batch", and its name in there


class LeafChoice:
    """The leaves that the argument `option` names."""

    def __init__(self, option: str, patterns: Patterns) -> None:
        self._option = option
        self._test = patterns if callable(patterns) else None
        listed = () if callable(patterns) else checks.names(option, patterns)
        self._regexes = list(map(self._compiled, listed))

    def among(self, leaves: Collection[Leaf], what: str) -> set[Leaf]:
        """Refuses a pattern that matches none of `leaves`, each of which is a `what`."""
        if self._test:
            return {leaf for leaf in leaves if self._test(leaf[1])}
        chosen: set[Leaf] = set()
        for regex in self._regexes:
            matches = _matches(regex, leaves)
            if not matches:
                names = [name or root for root, name in sorted(leaves)]
                listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
                raise ValueError(
                    f"{self._option}={regex.pattern!r} matches no {what}. "
                    f"Their names are: {listed}."
                )
            chosen |= matches
        return chosen

    def _compiled(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"{self._option}={pattern!r} is not a regular expression: {error}."
            ) from None


def _matches(regex: re.Pattern[str], leaves: Collection[Leaf]) -> set[Leaf]:
    # Only a pattern that spells out a root is tried on it, or "b" would match all of the batch.
    return {(root, name) for root, name in leaves if regex.search(name or root)} or {
        (root, name)
        for root, name in leaves
        if f"{root}/" in regex.pattern and regex.search(f"{root}/{name}")
    }
