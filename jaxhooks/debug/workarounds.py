"""A patch of JAX and a look at Flax's stack, for reports that cannot be had otherwise."""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import source_info_util

from jaxhooks.jaxprs.interpreting import trace_variant

_patching = threading.Lock()


@contextlib.contextmanager
def own_lines_for_custom_vjps() -> Iterator[None]:
    """While tracing, gives the operations of a `custom_vjp`'s backward function their own lines.

    JAX gives them all the line of the forward call, and has no setting for that. So `custom_vjp` is
    patched, for this thread alone, and no trace from before is reused.
    """
    thread = threading.get_ident()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(function, *args, **kwargs)

        @functools.wraps(function.bwd)
        def backward(*residuals_and_cotangents: Any) -> Any:
            # None would keep the forward call's traceback. With False, JAX takes a new one.
            with source_info_util.user_context(False):
                return function.bwd(*residuals_and_cotangents)

        twin = object.__new__(type(function))
        vars(twin).update(vars(function), bwd=backward)
        return original(twin, *args, **kwargs)

    with _patching, trace_variant()("own lines"):
        original: Any = jax.custom_vjp.__call__
        jax.custom_vjp.__call__ = call  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            jax.custom_vjp.__call__ = original  # type: ignore[method-assign]


def is_in_flax_trial_scan() -> bool:
    """Whether the caller is a pruning rule that `linen.scan` applies to a trial trace of its body.

    Newer versions refuse that trace if an effect keeps an input alive, so taps must go from it.
    Everywhere else they must stay, and a rule is told nothing of who prunes.
    """
    return any(
        frame.f_code.co_name == "dce_jaxpr"
        and frame.f_back
        and frame.f_back.f_globals.get("__name__") == "flax.core.axes_scan"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
