"""Where a NaN or an infinity came from, and how that is told."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp

from jaxhooks.debug.dataset_rows import dataset_sentence, rows_in_words
from jaxhooks.debug.summary import NumericSummary

_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "after the gradient was taken",
}
_MOST_LISTED = 8


class NoOrigin(Exception):
    """The origin cannot be found. The message completes "because ..."."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The operation that made a NaN or an infinity, or the argument that already held it.

    `str(origin)` is the report.

    Attributes:
        step: The first step that went bad.
        spoiled: What it spoiled first, such as `the metric 'loss'` or `state['w']`.
        value: `"NaN"`, `"inf"` or `"-inf"`, as it began.
        operation: JAX's name for it, such as `log`. None if an argument is to blame.
        file: That of the innermost line of the user's code.
        line: That line's number.
        source: Its text.
        module: The path in the model, such as `Net/Block_1/Dense_0`, if there is one.
        phase: `"forward"`, `"backward"`, or `"update"` for what comes after the gradient.
        inputs: A summary of each input of the operation.
        leaf: The argument to blame, such as `batch['image']`. None if an operation is.
        rows: The leaf's indices on axis 0 that are not finite, counted over all processes.
        dataset_rows: Where those are in the arrays of `jh.epochs`, if the job reads those.
        notes: Further sentences of the report.

    Examples:
        >>> def step(x, batch):
        ...     return x - 1, {"loss": jnp.sqrt(x)}
        >>> try:
        ...     jh.train(step, 2.0, None, steps=10)
        ... except jh.NanLossDuringTrainingError as error:
        ...     print(error.origin.step, error.origin.operation)
        4 sqrt
    """

    step: int
    spoiled: str
    value: str
    operation: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    module: str | None = None
    phase: Literal["forward", "backward", "update"] | None = None
    inputs: tuple[NumericSummary, ...] = ()
    leaf: str | None = None
    rows: tuple[int, ...] = ()
    dataset_rows: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        began = f"The {self.value} that spoiled {self.spoiled}"
        if self.phase is None:
            lines = [f"{began} was already in {self.leaf} at step {self.step}{self._in_rows()}."]
            lines += [dataset_sentence(self.dataset_rows)] if self.dataset_rows else []
        else:
            lines = [f"{began} began at step {self.step}, {_PHASES[self.phase]}:", ""]
            if self.file:
                lines += [f"  {self.file}:{self.line}", f"    {self.source or '(no source)'}", ""]
            lines += [f"  operation  {self.operation}"]
            lines += [f"  module     {self.module}"] if self.module else []
            lines += [f"  input {i:<4} {x}" for i, x in enumerate(self.inputs[:_MOST_LISTED])]
            lines += [""] if self.notes else []
        return "\n".join([*lines, *self.notes])

    def _in_rows(self) -> str:
        return f", in {rows_in_words(self.rows)}" if self.rows else ""


def as_plain(origin: Origin) -> dict[str, Any]:
    """For a hook's state, so its keys are a stored format."""
    inputs = [vars(each) | {"dtype": str(each.dtype)} for each in origin.inputs]
    return vars(origin) | {"inputs": inputs}


def from_plain(plain: dict[str, Any]) -> Origin:
    inputs = (
        NumericSummary(**each | {"dtype": jnp.dtype(each["dtype"])}) for each in plain["inputs"]
    )
    return replace(Origin(**plain), inputs=tuple(inputs))
