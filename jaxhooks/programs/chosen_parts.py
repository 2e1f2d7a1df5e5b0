"""How a job tells a step from `make_step` the number of micro-batches that it has chosen."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxhooks.jaxprs.interpreting import trace_variant
from jaxhooks.jaxprs.structure import equations_in
from jaxhooks.programs.tracing import TracedStep

# A name in the program survives the caches of a `jax.jit` around the step. It compiles to nothing.
_MARK = "jaxhooks: takes a number of micro-batches"


@dataclass(frozen=True)
class Choice:
    """With `overrides`, it also stands for a number that the user has given."""

    count: int
    overrides: bool = False


_choice: ContextVar[Choice | None] = ContextVar("jaxhooks.micro_batches", default=None)


def chosen_count(*, is_auto: bool) -> int | None:
    """For a step that is being traced: the job's choice, if it is to follow one."""
    choice = _choice.get()
    return choice.count if choice and (is_auto or choice.overrides) else None


def marked(loss: jax.Array) -> jax.Array:
    """Shows in the program that the step follows a choice."""
    return checkpoint_name(loss, _MARK)  # type: ignore[no-any-return]


def follows_a_choice(traced: TracedStep) -> bool:
    named = equations_in(traced.jaxpr) if "name" in traced.primitives else ()
    return any(eqn.params.get("name") == _MARK for eqn in named)


def choosing(choice: Choice, step_fn: Callable[..., Any]) -> Callable[..., Any]:
    """The step, traced with that choice. An outer one goes before an inner one."""
    variant = trace_variant()

    @functools.wraps(step_fn, updated=())
    def with_choice(*arguments: Any, **keywords: Any) -> Any:
        own = _choice.get() or choice
        token = _choice.set(own)
        try:
            with variant((variant.value, own)):
                return step_fn(*arguments, **keywords)
        finally:
            _choice.reset(token)

    return with_choice
