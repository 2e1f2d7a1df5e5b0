"""NNX's filters, such as `nnx.Not(nnx.LoRAParam)`, as a way to say what is frozen."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxhooks.patterns import Patterns
from jaxhooks.ties import variables_in
from jaxhooks.trees import PyTree, slash_name

Filter = type | Callable[[tuple[Any, ...], Any], bool]
Frozen = Patterns | Filter | Iterable[str | Filter]


def patterns_and_filters(frozen: Frozen) -> tuple[Any, list[Any]]:
    """A string is always a pattern, though NNX would take it for a tag."""
    if _is_filter(frozen):
        return (), [frozen]
    if not isinstance(frozen, list | tuple):
        return frozen, []
    return [each for each in frozen if not _is_filter(each)], list(filter(_is_filter, frozen))


def names_matching(nnx_filter: Any, params: PyTree) -> set[str]:
    """The leaves of the variables that the filter takes."""
    if not (variables := variables_in(params)):
        raise ValueError(
            f"frozen={nnx_filter!r} is an NNX filter, but the parameters hold no NNX variable. "
            "Give a regular expression, or a function from a leaf's name to a bool."
        )
    takes = sys.modules["flax.nnx"].filterlib.to_predicate(nnx_filter)
    return {
        slash_name(path + inner)
        for path, variable in variables.items()
        if takes(tuple(map(_part, path)), variable)
        for inner, _ in jax.tree.leaves_with_path(variable)
    }


def _is_filter(choice: Any) -> bool:
    """A function of a name takes one argument, and a filter a path and a variable."""
    if isinstance(choice, type) or not callable(choice):
        return isinstance(choice, type)
    try:
        inspect.signature(choice).bind("name")
    except ValueError:  # a built-in
        return False
    except TypeError:
        return True
    return False


def _part(key: Any) -> Any:
    return next(getattr(key, field) for field in ("name", "idx", "key") if hasattr(key, field))
