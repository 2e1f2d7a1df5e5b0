"""A compiled step's operations, and the user's lines from which they come."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, Self

import jax

from jaxhooks.debug.costing import protos
from jaxhooks.debug.costing.sources import NO_SOURCE, PRIMITIVES, Source, StepSources
from jaxhooks.jaxprs.sites import CompiledSite, Line

Instruction = Any

CONTAINERS = ("while", "conditional", "call")
_COLLECTIVES = ("all-", "reduce-scatter", "collective-", "ragged-all-to-all", "send", "recv")
_CALLER = "_trace.<locals>.flat"  # what calls the user's step as it is traced
# What JAX adds to the names of scopes as it lowers.
_OF_LOWERING = re.compile(
    r"(jit|pjit)\([^()]*\)|\b(while|body|cond|body_pred|branch_\d+_fun|closed_call|shard_map"
    r"|custom_[a-z]+_call\w*|eval_jaxpr)\b"
)
# The work for an element of the result, as a multiple of an addition's.
_WORK = {
    **dict.fromkeys(("parameter", "constant", "bitcast", "reshape", "tuple"), 0.0),
    **dict.fromkeys(("get-tuple-element", "broadcast", "iota", "slice"), 0.01),
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "gather", "transpose", "copy"), 3.0),
    **dict.fromkeys(("exponential", "exponential-minus-one", "log", "log-plus-one"), 8.0),
    **dict.fromkeys(("tanh", "logistic", "erf", "power", "sine", "cosine", "atan2"), 8.0),
}
_WRITING = 3.0  # of an element of a fusion's result
_IN_PLACE = ("dynamic-update-slice", "scatter")
_DTYPES = {
    **dict(enumerate(("bool", "int8", "int16", "int32", "int64", "uint8", "uint16"), 1)),
    **dict(enumerate(("uint32", "uint64", "float16", "float32", "float64"), 8)),
    15: "complex64",
    16: "bfloat16",
    18: "complex128",
}


class Hlo:
    """The program as the compiler has left it, for one device."""

    def __init__(self, module: Any, jaxpr: Any) -> None:
        self.module = module
        self.computations = {each.id: each for each in self.module.computations}
        instructions = [x for each in self.module.computations for x in each.instructions]
        self.by_id = {each.id: each for each in instructions}
        self.by_name = {each.name: each for each in instructions}
        self._step = StepSources(jaxpr)
        self._sources: dict[int, Source] = {}  # by the operation's id
        self._by_metadata: dict[tuple[str, int], Source] = {}

    @property
    def missing(self) -> str:
        """A sentence and a space, if no operation has a line."""
        has_lines = bool(self.module.frames.frames)
        return "" if has_lines else "No lines: a program for several CPU processes has none. "

    @classmethod
    def of(cls, compiled: jax.stages.Compiled, jaxpr: Any) -> Self:
        """Raises `ValueError` if the backend does not show the program."""
        executable: Any = compiled.runtime_executable()
        try:
            serialized = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        except (AttributeError, IndexError, jax.errors.JaxRuntimeError) as error:
            raise ValueError(f"this backend does not show its programs ({error})") from None
        return cls(protos.Module.FromString(serialized), jaxpr)

    def inner(self, instruction: Instruction) -> Iterator[Instruction]:
        """The operations that a fusion holds, or that an asynchronous one starts."""
        if instruction.opcode in ("fusion", "async-start", "async-done"):
            for called in instruction.called_ids:
                for each in self.computations[called].instructions:
                    yield from self.inner(each)
        else:
            yield instruction

    @functools.cached_property
    def users(self) -> dict[int, list[Instruction]]:
        """By the id of each operation, those that read its result."""
        users: dict[int, list[Instruction]] = {}
        for instruction in self.by_id.values():
            for operand in instruction.operand_ids:
                users.setdefault(operand, []).append(instruction)
        return users

    def is_collective(self, instruction: Instruction) -> bool:
        return any(each.opcode.startswith(_COLLECTIVES) for each in self.inner(instruction))

    def shares_of_work(self, instruction: Instruction) -> dict[tuple[Source, str], float]:
        """For a fusion, each line's and operation's estimated share. They add up to 1."""
        work: dict[tuple[Source, str], float] = {}
        outer = self.source(instruction)
        working = [each for each in self.inner(instruction) if self._work(each)]
        for each in working:
            source = self._recorded(each)
            key = outer if source == NO_SOURCE else source, each.opcode
            is_written = each is working[-1] and each.opcode not in _IN_PLACE
            writing = _WRITING * elements(each.shape) * is_written
            work[key] = work.get(key, 0) + self._work(each) + writing
        total = sum(work.values())
        if not total:
            return {(outer, instruction.opcode): 1.0}
        return {key: amount / total for key, amount in work.items()}

    def _work(self, instruction: Instruction) -> float:
        operands = [elements(self.by_id[each].shape) for each in instruction.operand_ids]
        size = elements(instruction.shape)
        if instruction.opcode in ("dot", "convolution"):  # M K, K N and M N give M K N
            return math.sqrt(size * math.prod(operands[:2]))
        if instruction.opcode in ("reduce", "reduce-window"):
            return operands[0]
        if instruction.opcode in _IN_PLACE:
            return operands[1 if instruction.opcode == "dynamic-update-slice" else -1]
        return size * _WORK.get(instruction.opcode, 1.0)

    def source(self, instruction: Instruction) -> Source:
        if instruction.id not in self._sources:
            recorded = self._recorded(instruction)
            self._sources[instruction.id] = recorded
            if recorded == NO_SOURCE:
                self._sources[instruction.id] = self._guessed(instruction)
        return self._sources[instruction.id]

    def _recorded(self, instruction: Instruction) -> Source:
        key = op_name, frame_id = instruction.metadata.op_name, instruction.metadata.frame_id
        if key not in self._by_metadata:
            # Operations that were merged have all their names, of which the first has the stack.
            first = re.split("[:;]", op_name.replace("/(", "/"))[0]
            scopes = _OF_LOWERING.sub("", first.rpartition("/")[0])
            # The stack of a loop's body holds the outer frames again for each level around it.
            stack = dict.fromkeys(self._frames(frame_id))
            within = itertools.takewhile(lambda at: not at.function_name.endswith(_CALLER), stack)
            self._by_metadata[key] = self._step.of(CompiledSite(tuple(within), scopes))
        return self._by_metadata[key]

    def _guessed(self, instruction: Instruction) -> Source:
        readers = self.users.get(instruction.id, [])
        for core in self.inner(instruction):
            if core.opcode in PRIMITIVES:
                arrays = [core, *(self.by_id[each] for each in core.operand_ids)]
                sizes = [elements((x.shape.parts or [x.shape])[0]) for x in arrays]
                operands = [self.by_id[each] for each in instruction.operand_ids]
                known = {self._recorded(x) for each in readers + operands for x in self.inner(each)}
                if all(self._recorded(each).phase == "forward" for each in operands):
                    # It reads no gradient, so readers in the backward pass do not make it one.
                    known = {each for each in known if each.phase != "backward"}
                guess = self._step.guess(core.opcode, sizes, known - {NO_SOURCE})
                if guess != NO_SOURCE or not self.is_collective(core):
                    return guess
        if self.is_collective(instruction):  # the compiler has added it for what reads it
            return self._first_reader(instruction)
        # What only prepares the operand of such an operation is a part of it.
        if len(readers) == 1 and instruction.opcode not in ("parameter", "copy"):
            is_lost = self._recorded(readers[0]) == NO_SOURCE and readers[0].opcode != "tuple"
            return self.source(readers[0]) if is_lost else NO_SOURCE
        return NO_SOURCE

    def _first_reader(self, instruction: Instruction) -> Source:
        while readers := self.users.get(instruction.id):
            instruction = readers[0]
            if self._recorded(instruction) != NO_SOURCE or instruction.opcode in PRIMITIVES:
                return self.source(instruction)
        return NO_SOURCE

    def _frames(self, frame_id: int) -> Iterator[Line]:
        """From the innermost. All of XLA's ids here count from 1."""
        index = self.module.frames
        while frame_id:
            frame = index.frames[frame_id - 1]
            location = index.locations[frame.location_id - 1]
            function = index.functions[location.function_id - 1]
            yield Line(index.files[location.file_id - 1], location.line, function)
            frame_id = frame.parent_id if frame.parent_id < frame_id else 0


def elements(shape: Any) -> int:
    return sum(map(elements, shape.parts)) if shape.parts else math.prod(shape.dimensions)


def shape_in_words(shape: Any) -> str:
    if shape.parts:
        return "a tuple"
    dtype = _DTYPES.get(shape.element_type, "")
    return f"{dtype}[{','.join(map(str, shape.dimensions))}]"
