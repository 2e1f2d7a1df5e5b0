"""Finds out, by compiling, what would make a step fit its devices."""

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxhooks.data.layouts import Layout
from jaxhooks.debug.costing.memories import memory_table
from jaxhooks.devices.memory import NO_LIMIT, is_out_of_memory
from jaxhooks.devices.sharding import state_shardings
from jaxhooks.engine.blueprint import Blueprint, with_choice
from jaxhooks.engine.hook_set import guards_of
from jaxhooks.engine.timeline import bytes_of_copies
from jaxhooks.escaping import bytes_in_words
from jaxhooks.jaxprs.cost import working_bytes
from jaxhooks.programs.chosen_parts import Choice, follows_a_choice
from jaxhooks.programs.program import ProgramCache, StepProgram
from jaxhooks.programs.tracing import StepSignature
from jaxhooks.trees import bytes_a_device

_USABLE = 0.9  # of a device's memory, since it fragments, and the next batches are on their way
_LARGEST_NAMED = 6
_REFUSALS = ValueError, TypeError, jax.errors.JaxRuntimeError  # as of a loss that cannot be cut

Compiler = Callable[[StepProgram], jax.stages.Compiled]


def compile_here(program: StepProgram) -> jax.stages.Compiled:
    """A job that then asks for the same program finds it."""
    programs = ProgramCache()
    programs.compile(program)
    return programs.compiled[program.layout]


@dataclass(frozen=True)
class Fitting:
    """Tries forms of a job's step on devices with `limit` bytes each."""

    blueprint: Blueprint
    layout: Layout
    limit: int
    compiler: Compiler = compile_here

    def fewest_micro_batches(self, *, overrides: bool = False) -> tuple[int, float] | None:
        """The number, and the bytes that it needs. None if none fits, or the step takes none."""

        @functools.cache
        def needed(count: int) -> float:
            program = self.program(with_choice(self.blueprint.signature, Choice(count, overrides)))
            return self._needed(program) if follows_a_choice(program.traced) else float("inf")

        def fits(count: int) -> bool:
            return needed(count) <= _USABLE * self.limit

        counts = self.counts()
        # One needs no sum of the gradients. From two on, more always take less.
        if overrides or not fits(1):
            if len(counts) == 1 or not fits(counts[-1]):
                return None
            counts = counts[bisect.bisect_left(counts, True, 1, key=fits) :]
        return counts[0], needed(counts[0])

    def explanation(self, program: StepProgram, compiled: jax.stages.Compiled | None) -> str:
        """What takes the memory, and what would fit."""
        table = memory_table(program, compiled).text(_LARGEST_NAMED)
        if self.limit == NO_LIMIT:
            return f"The step needs {table}"
        parts = [f"Each device has {bytes_in_words(self.limit)}. The step needs {table}"]
        if compiled is not None and self._bytes(program, compiled) <= _USABLE * self.limit:
            parts.append(
                "That would fit, so other arrays take the rest: a state that your program still "
                "holds, an evaluation's, or another process's."
            )
            return "\n\n".join(parts)
        cures = self.cures() or [
            "No setting was found with which it would fit. Take a smaller batch or more devices, "
            "or put jax.checkpoint around the lines above. Micro-batches can be tried only in a "
            "step from jh.make_step."
        ]
        return "\n\n".join([*parts, "\n".join(cures)])

    def cures(self) -> list[str]:
        """A sentence for each setting with which the step has been seen to fit."""
        cures = []
        with contextlib.suppress(*_REFUSALS):
            if found := self.fewest_micro_batches(overrides=True):
                cures.append(_cure(f"make_step(..., micro_batches={found[0]})", found[1]))
        with contextlib.suppress(*_REFUSALS):
            if sharded := self._sharded():
                needed = sharded._needed(sharded.program(sharded.blueprint.signature))
                if needed <= _USABLE * self.limit:
                    cures.append(_cure("sharding='fsdp'", needed))
                elif not cures and (found := sharded.fewest_micro_batches(overrides=True)):
                    cures.append(_cure(f"sharding='fsdp' and micro_batches={found[0]}", found[1]))
        return cures

    def _sharded(self) -> "Fitting | None":
        """The same with `sharding="fsdp"`, if that would split anything further."""
        signature = self.blueprint.signature
        if self.blueprint.member_layout:
            return None
        state = signature.skeleton.fill(signature.specs)
        shardings = state_shardings(state, "fsdp", signature.mesh, notify=False)
        specs = [x.update(sharding=new) for x, new in zip(signature.specs, shardings, strict=True)]
        if bytes_a_device(specs) >= bytes_a_device(signature.specs):
            return None
        return replace(
            self, blueprint=replace(self.blueprint, signature=replace(signature, specs=specs))
        )

    def program(self, signature: StepSignature) -> StepProgram:
        blueprint = replace(self.blueprint, signature=signature)
        traced, strategy = blueprint.trace(self.layout, step=1)
        guards = guards_of(blueprint.settings.hooks, traced.metrics, ())
        return blueprint.program(traced, strategy, guards)

    def counts(self) -> list[int]:
        """Those that leave each device the same whole rows in each part."""
        layout = self.layout
        pairs = zip(layout.specs, layout.row_dims, strict=True)
        own = [x.sharding.shard_shape(x.shape)[dim] for x, dim in pairs if dim is not None]
        rows = own[0] if own and not self.blueprint.member_layout else layout.rows
        return [count for count in range(1, rows + 1) if rows % count == 0] or [1]

    def _needed(self, program: StepProgram) -> float:
        try:
            return self._bytes(program, self.compiler(program))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return float("inf")

    def _bytes(self, program: StepProgram, compiled: jax.stages.Compiled) -> int:
        """With what the job keeps beside the step."""
        signature, gatherer = program.traced.signature, self.blueprint.gatherer
        memory: Any = compiled.memory_analysis()
        looks_back = any(hook.looks_back for hook in self.blueprint.settings.hooks)
        beside = bytes_of_copies(signature, looks_back=looks_back)
        beside += gatherer.device_bytes if gatherer else 0
        return int(memory.argument_size_in_bytes + working_bytes(compiled) + beside)


def _cure(setting: str, needed: float) -> str:
    return f"With {setting} it would fit: compiled so, the job needs {bytes_in_words(needed)}."


def settled(fitting: Fitting) -> StepProgram:
    """The step's program, with the number that `micro_batches="auto"` would choose, if any fits."""
    signature = fitting.blueprint.signature
    program = fitting.program(signature)
    found = None
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the caller meets it, and explains it
        found = fitting.fewest_micro_batches() if follows_a_choice(program.traced) else None
    return fitting.program(with_choice(signature, Choice(found[0]))) if found else program


def choose_micro_batches(fitting: Fitting) -> int:
    """For `micro_batches="auto"`. Raises if no number fits."""
    try:
        found = fitting.fewest_micro_batches()
    except ValueError as error:
        error.add_note(
            "micro_batches='auto' was trying that number, as the batch does not fit whole."
        )
        raise
    if found is None:
        most = fitting.counts()[-1]
        program = fitting.program(with_choice(fitting.blueprint.signature, Choice(most)))
        compiled = None
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            compiled = fitting.compiler(program)
        raise ValueError(
            f"micro_batches='auto' has found no number that fits. It has tried up to {most}, "
            f"which leaves each device one row.\n\n{fitting.explanation(program, compiled)}"
        )
    return found[0]
