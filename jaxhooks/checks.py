"""Checks of the arguments that users give, with errors that name the value and the fix."""

import inspect
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `minimum`."""
    wanted = f"{name} must be a whole number of at least {minimum}, but is {value!r}."
    if isinstance(value, float):
        fix = f" Write {int(value)}." if value.is_integer() and value >= minimum else ""
        raise ValueError(wanted + fix)
    is_array = getattr(value, "shape", ()) != ()
    if isinstance(value, bool) or not hasattr(value, "__index__") or is_array:
        raise TypeError(wanted)
    if operator.index(value) < minimum:
        raise ValueError(wanted)
    return operator.index(value)


def seconds(name: str, value: Any) -> float:
    return positive_number(name, value, "a positive number of seconds")


def positive_number(name: str, value: Any, in_words: str, above: float = 0) -> float:
    """`value` as a float, if it is a finite number above `above`."""
    wanted = f"{name} must be {in_words}, but is {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(wanted)
    if not above < float(value) < math.inf:
        raise ValueError(wanted)
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}.")


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, but is {value!r}.")


def callable_with(name: str, value: Any, given: str, *arguments: Any) -> None:
    """Refuses a function that cannot take `arguments`, which `given` puts into words."""
    try:
        signature = inspect.signature(value)
        signature.bind(*arguments)
    except ValueError:
        return  # a built-in whose signature is not known
    except TypeError as error:
        raise TypeError(
            f"{name} is a function that takes {signature}, but it is called with {given}: {error}. "
            "Wrap it in a lambda, or call it and pass what it returns."
        ) from None


def takes(fn: Any, keyword: str) -> bool:
    parameters = inspect.signature(fn).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def taken_by(fn: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `fn(state, batch, ...)` names, or all if it takes any."""
    parameters = list(inspect.signature(fn).parameters.values())[2:] if keywords else []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return dict(keywords)
    return {p.name: keywords[p.name] for p in parameters if p.name in keywords}


def names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    listed = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) for item in listed):
        raise TypeError(f"{name} must be a name or a list of names, but is {value!r}.")
    return listed


def constants(value: object, function_name: str) -> None:
    if not (
        value is None or (isinstance(value, Mapping) and all(isinstance(k, str) for k in value))
    ):
        raise TypeError(
            f"constants must be a dict from {function_name}'s keywords to pytrees, such as "
            f"{{'base': params}}, but is of type {type(value).__name__}."
        )


def compiler_options(value: object) -> None:
    if value is not None and not (
        isinstance(value, Mapping)
        and all(isinstance(k, str) and isinstance(v, str | int | float) for k, v in value.items())
    ):
        raise TypeError(
            "compiler_options must be a dict from XLA's options to numbers, bools or text, such "
            f"as {{'xla_gpu_deterministic_ops': True}}, but is {value!r}."
        )


def known_metrics(asker: str, wanted: Iterable[str], known: Collection[str]) -> None:
    """Refuses a metric name that is not among `known`."""
    for name in wanted:
        if name not in known:
            listed = ", ".join(map(repr, sorted(known))) or "none"
            raise ValueError(
                f"{asker} asks for the metric {name!r}, but the metrics are: {listed}. "
                f"Name one of those, or return {name!r} from the step."
            )
