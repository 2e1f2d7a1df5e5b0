"""Words the end of a search as an `Origin`."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxhooks.debug.nan.culprits import Clue
from jaxhooks.debug.nan.deferred import fused
from jaxhooks.debug.nan.elements import Kind, can_be_nan, element, fetch, non_finite_rows
from jaxhooks.debug.nan.origin import Origin
from jaxhooks.debug.nan.tape import Given, Operation, Tape, Value, makers
from jaxhooks.debug.summary import numeric_summary
from jaxhooks.jaxprs.primitives import ELEMENTWISE
from jaxhooks.jaxprs.sites import a_users_line

_NAMES = {Kind.NAN: "NaN", Kind.POS_INF: "inf", Kind.NEG_INF: "-inf"}


@dataclass(frozen=True)
class Blame:
    tape: Tape
    outputs: Sequence[Value]  # all of the step's
    step: int
    spoiled: str

    def argument(self, clue: Clue) -> Origin:
        """The step's argument that held `clue`."""
        assert isinstance(clue.value, Given)
        uses = [effect.operation for effect in clue.effects() if effect.operation.name]
        uses = [use for use in uses if use.site.is_users()] or uses  # not make_step's own
        return Origin(
            step=self.step,
            spoiled=self.spoiled,
            value=_NAMES[clue.kind],
            leaf=clue.value.name,
            rows=non_finite_rows(clue.value.array),
            notes=tuple(
                f"It is first used by {use.name}{_at(use)}.{_source(use)}" for use in uses[:1]
            ),
        )

    def use(self, clue: Clue) -> Origin | None:
        """The operation that let a mask, or another value that was meant to be there, do harm."""
        assert isinstance(clue.value, Given)
        effects = [effect for effect in clue.effects() if effect.operation.name]
        mixed = [effect for effect in effects if len(effect.operation.inputs) > 1]
        harmed = [e for e in effects if e.kind == Kind.NAN and clue.kind != Kind.NAN] or mixed
        if not harmed:
            return self.argument(clue) if clue.value.name else None
        source = f"in {clue.value.name}" if clue.value.name else "a constant"
        note = f"The {_NAMES[clue.kind]} among its inputs was {source}"
        if effects[0] is not harmed[0]:
            note += f", first used{_at(effects[0].operation)}"
        return self.operation(harmed[0], f"{note}.")

    def operation(self, clue: Clue, *notes: str) -> Origin:
        """The operation that made `clue`."""
        operation = clue.operation
        arrays = self.tape.read(operation.inputs)
        self.tape.drop_spare_values()
        summaries = [jax.tree.map(fetch, fused(numeric_summary)(array)) for array in arrays]
        if operation.per_shard:
            notes += ("Axis 0 of each input runs over the shards of a shard_map.",)
        phase = self._phase(operation)
        origin = Origin(
            step=self.step,
            spoiled=self.spoiled,
            value=_NAMES[clue.kind],
            operation=operation.name or operation.site.eqn.primitive.name,
            module=operation.site.module(),
            phase=phase,
            inputs=tuple(summaries),
            notes=(
                *_example(clue, arrays),
                *notes,
                *_remarks(clue, phase),
                *self._whereabouts(operation),
            ),
        )
        if not (frames := operation.site.frames()):
            return origin
        file, line = frames[0].file_name, frames[0].line_num
        return replace(origin, file=file, line=line, source=linecache.getline(file, line).strip())

    def _whereabouts(self, operation: Operation) -> list[str]:
        """The calls around the line that is shown, and the package that it has called."""
        site = operation.site
        callers = list(dict.fromkeys(map(_place, site.frames())))[1:4]
        if not site.users_frames():
            lines = a_users_line(other.site for other in self.tape.operations)
            return [
                *(f"Called from {at}" for at in callers),
                *(f"Your own code is at {_place(f)}" for f in lines),
            ]
        inner = [f"It lies in an installed package, at {_place(f)}" for f in site.called_package()]
        return [*inner, *(f"Called from {at}" for at in callers)]

    def _phase(self, operation: Operation) -> Literal["forward", "backward", "update"]:
        if operation.site.is_under("jvp"):
            return "backward" if self._serves_only_the_gradient(operation) else "forward"
        earlier = self.tape.operations[: operation.number]
        has_gradient = any(other.site.is_under("transpose") for other in reversed(earlier))
        return "update" if has_gradient else "forward"

    def _serves_only_the_gradient(self, operation: Operation) -> bool:
        # JAX computes part of a derivative, such as the 0.5 / sqrt(x) of sqrt, along with the
        # forward pass. To the user that is the backward pass.
        if operation.site.is_under("transpose"):
            return True
        reached, unused = {operation}, {operation}
        for later in self.tape.operations[operation.number + 1 :]:
            if used := reached.intersection(makers(later.inputs)):
                unused -= used
                if not later.site.is_under("transpose"):
                    reached.add(later)
                    unused |= {later} if later.name else set()
        return not unused and reached.isdisjoint(makers(self.outputs))


def _at(operation: Operation) -> str:
    frames = operation.site.frames()
    return f" at {_place(frames[0])}" if frames else ""


def _source(operation: Operation) -> str:
    """The text of its line, to follow a sentence."""
    texts = [
        linecache.getline(x.file_name, x.line_num).strip() for x in operation.site.frames()[:1]
    ]
    return "".join(f"\n    {text}" for text in texts if text)


def _place(frame: Any) -> str:
    return f"{frame.file_name}:{frame.line_num}"


def _example(clue: Clue, arrays: Sequence[Any]) -> list[str]:
    """The element's own sum, such as `log(-0.5) gave NaN`."""
    name, eqn = clue.operation.name, clue.operation.site.eqn
    if name == "gather":
        return ["An index out of bounds gives NaN in take and take_along_axis."]
    if name not in ELEMENTWISE or clue.operation.per_shard or not all(map(can_be_nan, arrays)):
        return []
    result: Any = eqn.outvars[0].aval
    place = np.unravel_index(clue.index, result.shape)
    indices = [np.ravel_multi_index(place, x.shape, "clip") if x.ndim else 0 for x in arrays]
    numbers = [f"{element(x, int(i)).item():.4g}" for x, i in zip(arrays, indices, strict=True)]
    numbers += [str(eqn.params[key]) for key in ("y", "new_dtype") if key in eqn.params]
    at = f" at [{', '.join(map(str, place))}]" if place else ""
    return [f"{name}({', '.join(numbers)}) gave {_NAMES[clue.kind]}{at}."]


def _remarks(clue: Clue, phase: str) -> list[str]:
    effects = [effect for effect in clue.effects() if effect.operation.name]
    turned = [e.operation for e in effects if e.kind == Kind.NAN and clue.kind != Kind.NAN]
    remarks = [f"It was turned into NaN by {later.name}{_at(later)}." for later in turned[:1]]
    if phase == "forward" and any(e.operation.site.is_under("transpose") for e in effects):
        remarks.append(
            "It did its harm through the gradient. A `where` that drops a value does not drop\n"
            "its derivative: make the operation's input safe with another `where`."
        )
    return remarks
