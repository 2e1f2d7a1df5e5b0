"""Catches what a step's host callbacks raise, such as that of `eqx.error_if`, before XLA does.

XLA would keep only the error's text. It would also give up the program on that one device, and
leave the others waiting in their next collective.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxhooks.errors import summary_of
from jaxhooks.jaxprs.primitives import CALLBACKS
from jaxhooks.jaxprs.rewriting import rewritten

_MOST_SKIPPED = 200_000  # a loop may be waiting for a result other than zero


class CallbackError(jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """A callback's error is of its own class, and also of the one that JAX would have raised."""

    _original: Exception

    @staticmethod
    def of(error: Exception) -> Any:
        try:
            both = _also_of_its_class(error)
        except Exception:  # some classes cannot be derived from, or made again
            both = CallbackError(*error.args)
            both.__cause__ = error
        vars(both).update(vars(error), _original=error)
        return both.with_traceback(error.__traceback__)

    @property
    def headline(self) -> str:
        """Its class and the first line of its message, for a sentence that goes on."""
        return summary_of(self).partition("\n")[0].rstrip(".")

    def __str__(self) -> str:
        return str(self._original)

    def __reduce__(self) -> Any:
        return self._original.__reduce__()


def _also_of_its_class(error: Exception) -> Any:
    own = type(error)
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    kind: Any = type(own.__name__, (CallbackError, own), names)
    both = own.__new__(kind, *error.args)
    both.args, both.__cause__ = error.args, error.__cause__
    for name, field in inspect.getmembers(own, inspect.ismemberdescriptor):  # such as errno
        with contextlib.suppress(AttributeError):
            field.__set__(both, getattr(error, name))
    return both


class CallbackTrap:
    """From the first error until `reset`, the step's callbacks do not run, and give zeros.

    Attributes:
        can_give_zeros: whether any callback has results. If so, nothing that the step computes may
            be shown until the step has finished without an error.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.can_give_zeros = False
        self._skipped = 0

    def reset(self) -> None:
        self.error, self._skipped = None, 0

    def set_in(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        """The same computation, with every callback in it guarded."""
        return rewritten(jaxpr, self._guarded)  # type: ignore[no-any-return]

    def _guarded(self, equation: JaxprEqn) -> Any:
        if equation.primitive.name not in CALLBACKS:
            return equation
        results = [var.aval for var in equation.outvars]
        self.can_give_zeros |= bool(results)
        guarded = functools.partial(self._call, equation.params["callback"], results)
        return equation.replace(params=equation.params | {"callback": guarded})

    def _call(self, callback: Callable[..., Any], results: list[Any], *arguments: Any) -> Any:
        if self.error is None:
            try:
                return callback(*arguments)
            except Exception as error:
                self.error = self.error or error
        self._skipped += 1
        if self._skipped > _MOST_SKIPPED:
            raise self.error
        return [np.zeros(result.shape, result.dtype) for result in results]
