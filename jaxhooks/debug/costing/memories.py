"""What a step's program holds on a device at its peak."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxhooks.debug.costing import protos
from jaxhooks.debug.costing.hlo import Hlo, shape_in_words
from jaxhooks.debug.costing.lifetimes import Buffer, buffers_at_peak
from jaxhooks.debug.costing.sources import NO_SOURCE, Source
from jaxhooks.debug.costing.tables import NO_LINE, MemoryTable, Tallies
from jaxhooks.devices.transfers import is_offloaded
from jaxhooks.jaxprs.cost import working_bytes
from jaxhooks.programs.program import StepProgram
from jaxhooks.trees import bytes_a_device, describe

_MOST_STEPS_BACK = 8  # from a buffer with no line, to the operand that has one


def memory_table(
    program: StepProgram, compiled: jax.stages.Compiled | None, dump: bytes | None = None
) -> MemoryTable:
    """Without a compiled program, it has only the arguments.

    A program for a GPU that is not there shows its buffers only in XLA's `dump` of it.
    """
    tallies = Tallies()
    parts = dict.fromkeys(("state", "constants", "batch", "activations", "other"), 0.0)
    for kind, name, spec in _arguments(program):
        size = 0 if is_offloaded(spec) else bytes_a_device([spec])
        tallies.add(size, NO_SOURCE, f"{describe(spec)}, {_sharding(spec)}", name)
        parts[kind] += size
    missing = "No activations: the step has not compiled."
    if compiled is not None:
        memory: Any = compiled.memory_analysis()
        # The compiler knows how arrays are padded, but leaves out those that the step does not use.
        whole = max(sum(parts.values()), memory.argument_size_in_bytes) + working_bytes(compiled)
        try:
            hlo, assignment = _buffers_of(program, compiled, dump)
            parts["activations"] = _add_activations(tallies, hlo, assignment)
            missing = hlo.missing
        except ValueError as error:
            missing = f"No activations by line: {error}."
        parts["other"] = max(0, whole - sum(parts.values()))
        tallies.add(parts["other"], NO_SOURCE, "gaps between buffers, and padding")
    present = {kind: size for kind, size in parts.items() if size}
    return MemoryTable(tallies.by_line(), present, tallies.by_module(), missing)


def _arguments(program: StepProgram) -> Iterator[tuple[str, str, jax.ShapeDtypeStruct]]:
    signature = program.traced.signature
    kinds = {
        "state": (signature.leaf_names, signature.specs),
        "constants": (signature.constant_skeleton.names("constants"), signature.constant_specs),
        "batch": (program.layout.leaf_names, program.batch_specs),
    }
    for kind, (names, specs) in kinds.items():
        yield from ((kind, name, spec) for name, spec in zip(names, specs, strict=True))


def _sharding(spec: jax.ShapeDtypeStruct) -> str:
    if spec.sharding.shard_shape(spec.shape) == spec.shape:
        return "whole"
    return f"P{tuple(spec.sharding.spec)}"


def _buffers_of(program: StepProgram, compiled: Any, dump: bytes | None) -> tuple[Hlo, Any]:
    """The program, and where the compiler has put its buffers."""
    assignment = getattr(compiled.memory_analysis(), "serialized_buffer_assignment_proto", b"")
    if assignment:
        return Hlo.of(compiled, program.traced.jaxpr), protos.BufferAssignment.FromString(
            assignment
        )
    dumped = protos.Dump.FromString(dump or b"")
    if not dumped.assignment.allocations:
        raise ValueError("this backend does not show its buffers")
    return Hlo(dumped.module, program.traced.jaxpr), dumped.assignment


def _add_activations(tallies: Tallies, hlo: Hlo, assignment: Any) -> int:
    """Returns their bytes."""
    total = 0
    for sharing in buffers_at_peak(hlo, assignment):
        source, buffer = _owner(hlo, sharing)
        size = max(each.size for each in sharing)
        name = "optimizer" if source.phase == "optimizer" else NO_LINE
        tallies.add(size, source, shape_in_words(buffer.shape), name)
        total += size
    return total


def _owner(hlo: Hlo, sharing: list[Buffer]) -> tuple[Source, Buffer]:
    """Of buffers in one place the last to be computed, such as what a loop's body stacks."""
    computed = [x for x in sharing if x.instruction.opcode not in ("parameter", "while")]
    for buffer in reversed(computed):
        instruction = buffer.instruction
        if instruction.opcode.startswith("all-reduce") and buffer.path:  # several, merged into one
            instruction = hlo.by_id[instruction.operand_ids[buffer.path[-1]]]
        source = _source_of_values(hlo, instruction)
        if source.file or source.phase == "optimizer":
            return _source_of_primal(hlo, instruction, source), buffer
    return hlo.source(sharing[-1].instruction), sharing[-1]


def _source_of_primal(hlo: Hlo, instruction: Any, own: Source) -> Source:
    """A gradient is as large as the value whose gradient it is. That value's line reads it next."""
    if own.phase != "backward" or "rematted_computation" in instruction.metadata.op_name:
        return own
    for _ in range(_MOST_STEPS_BACK):
        reader, *_ = hlo.users.get(instruction.id) or [instruction]
        if hlo.is_collective(reader):
            break
        if reader.opcode == "fusion":
            number = list(reader.operand_ids).index(instruction.id)
            inner = (each for each in hlo.inner(reader) if each.opcode == "parameter")
            reader = next(each for each in inner if each.parameter_number == number)
        source = hlo.source(reader)
        if source.file and reader.opcode not in ("bitcast", "parameter"):
            return source if source.phase == "backward" else own
        instruction = reader
    return own


def _source_of_values(hlo: Hlo, instruction: Any) -> Source:
    """A copy has no line, and a loop's stacking has the loop's. Both hold another line's values."""
    for _ in range(_MOST_STEPS_BACK):
        inner = list(hlo.inner(instruction))
        stacking = [each for each in inner if each.opcode == "dynamic-update-slice"]
        if stacking:
            instruction = _stacked_by(hlo, instruction, stacking[-1])
        source = hlo.source(instruction)
        if source != NO_SOURCE or not instruction.operand_ids:
            return source
        instruction = hlo.by_id[instruction.operand_ids[0]]
    return NO_SOURCE


def _stacked_by(hlo: Hlo, outer: Any, stacking: Any) -> Any:
    """The operation that has made the slice, or `outer` if that is not known."""
    own, instruction = hlo.source(stacking), hlo.by_id[stacking.operand_ids[1]]
    for _ in range(_MOST_STEPS_BACK):
        source = hlo.source(instruction)
        if source.file and source[:2] != own[:2]:
            return instruction
        if instruction.opcode == "parameter" and outer is not stacking:
            instruction = hlo.by_id[outer.operand_ids[instruction.parameter_number]]
            stacking = outer  # so that the loop's own parameter ends the search
        elif instruction.operand_ids:
            instruction = hlo.by_id[instruction.operand_ids[0]]
    return outer
