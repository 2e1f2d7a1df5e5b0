"""Histograms and norms of the gradients."""

import warnings
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxhooks.debug.watch.instrument import Instrument
from jaxhooks.hooks.spread import Spread, spread_of, write_spreads
from jaxhooks.programs.program import Program
from jaxhooks.programs.signature import StepCall
from jaxhooks.protocol.context import Context
from jaxhooks.protocol.hook import Hook
from jaxhooks.protocol.schedule import Schedule, ScheduleKeywords


class GradientHook(Hook):
    """Writes `histogram/grads/<name>` and `norm/grads/<name>` for each parameter's gradient.

    It warns, once for each, of parameters whose gradient is all zeros. A step that is due is
    computed twice, and the others cost nothing. `make_step` marks its gradients; in a step of your
    own, call `jh.debug.tap("grads", grads)`.
    """

    needs_workdir = True

    def __init__(self, **schedule: Unpack[ScheduleKeywords]) -> None:
        self.schedule = Schedule(**schedule)
        if self.schedule.at_end:
            raise ValueError(
                "GradientHook cannot take at_end=True: at a stop there is no step left to look "
                "into. Give every_steps or every_secs."
            )

    def begin(self, ctx: Context) -> None:
        self._instrument = Instrument()
        self._noted: set[str] = set()

    def on_compile(self, ctx: Context, program: Program) -> None:
        if not self._gradients(program.call):
            raise ValueError(
                "GradientHook finds no gradients in the step. Build it with make_step, or call "
                "jh.debug.tap('grads', grads) in it."
            )

    def before_step(self, ctx: Context, call: StepCall) -> None:
        spreads = self._instrument.read(call, dict.fromkeys(self._gradients(call), _spread))
        write_spreads(ctx.writer, call.step, spreads)
        zero = {name for name, s in spreads.items() if s.low == s.high == s.norm == 0} - self._noted
        self._noted |= zero
        if zero and ctx.is_chief:
            warnings.warn(
                f"These gradients are all zeros at step {call.step}: {', '.join(sorted(zero))}. "
                "If the loss does not depend on those parameters, freeze or remove them.",
                stacklevel=1,
            )

    def _gradients(self, call: StepCall) -> list[str]:
        return [
            tap.name
            for tap in self._instrument.watchables(call)
            if tap.name.partition("/")[0].partition("#")[0] == "grads"
            and jnp.issubdtype(tap.dtype, jnp.inexact)
        ]


def _spread(gradient: jax.Array) -> Spread:
    spread: Spread = spread_of(jnp.abs(gradient) if jnp.iscomplexobj(gradient) else gradient)
    return spread
