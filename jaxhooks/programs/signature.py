"""One call of the step function, for hooks that look inside a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh


@dataclass(frozen=True)
class StepCall:
    """The step that is about to run: `fn(state, batch, **keywords)`, traced under `mesh`.

    The arrays are on the devices, and valid until training goes on.
    """

    step: int
    fn: Callable[..., Any]
    state: Any
    batch: Any
    keywords: dict[str, Any]  # the key, the constants and what hooks feed
    mesh: Mesh
