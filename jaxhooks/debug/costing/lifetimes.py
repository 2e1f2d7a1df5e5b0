"""Finds the buffers that are alive at a program's peak.

The compiler gives each buffer a place and each operation a turn. A buffer lives from the turn that
defines it to the last that reads it, and through the whole of a loop that is given it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxhooks.debug.costing.hlo import CONTAINERS, Hlo, Instruction

# The ids of the buffers that a result may lie in, by the path to each array within its tuples.
_Held = dict[tuple[int, ...], frozenset[int]]


class Buffer(NamedTuple):
    """`place` is the same for those that take turns in the same bytes, as a loop's carry does."""

    size: int
    place: tuple[int, int]
    instruction: Instruction
    shape: Any
    path: tuple[int, ...]  # to it, within the tuple that the operation gives


def buffers_at_peak(hlo: Hlo, assignment: Any) -> list[list[Buffer]]:
    """For each place that is taken then, all that lie in it, less arguments and constants."""
    defined = {each.id: each.defined_at for each in assignment.buffers}
    buffers: dict[int, Buffer] = {}
    results = set()
    for number, allocation in enumerate(assignment.allocations):
        is_given = allocation.is_parameter or allocation.is_constant
        if is_given or allocation.is_thread_local or allocation.memory_space:
            continue
        for each in allocation.assigned:
            at = defined[each.buffer_id]
            instruction = hlo.by_id[at.instruction_id]
            shape = instruction.shape
            for index in at.shape_index:
                shape = shape.parts[index]
            place, path = (number, each.offset), tuple(at.shape_index)
            buffers[each.buffer_id] = Buffer(each.size, place, instruction, shape, path)
            results.add((at.instruction_id, path, each.buffer_id))
    lives = _Walk(hlo, results).lives
    peak = _peak(buffers, lives)
    # A loop's body may be yet to write into a place that is taken already.
    until: dict[tuple[int, int], int] = {}
    for number, (first, last) in lives.items():
        if first <= peak <= last:
            until[buffers[number].place] = max(last, until.get(buffers[number].place, 0))
    sharing: dict[tuple[int, int], list[Buffer]] = {place: [] for place in until}
    for number, (first, last) in lives.items():
        buffer = buffers[number]
        if last >= peak and (first <= peak or first < until.get(buffer.place, 0)):
            sharing[buffer.place].append(buffer)
    return list(sharing.values())


def _peak(buffers: dict[int, Buffer], lives: dict[int, tuple[int, int]]) -> int:
    """The turn at which most bytes are taken."""
    edges = [(first, 1, number) for number, (first, _) in lives.items()]
    edges += [(last + 1, -1, number) for number, (_, last) in lives.items()]
    sharing: Counter[Any] = Counter()
    taken = most = peak = 0
    for turn, change, number in sorted(edges):
        size, place = buffers[number][:2]
        sharing[place, size] += change
        if sharing[place, size] == (change > 0):  # the first has come, or the last has gone
            taken += change * size
        if taken > most:
            most, peak = taken, turn
    return peak


class _Walk:
    """Goes through the operations in their order, and into each loop, branch and call once.

    Attributes:
        lives: each buffer's first and last turn.
    """

    def __init__(self, hlo: Hlo, results: set[tuple[int, tuple[int, ...], int]]) -> None:
        self.lives: dict[int, tuple[int, int]] = {}
        self._hlo = hlo
        self._turn = 0
        self._orders = {each.id: each.order.instruction_ids for each in hlo.module.schedule.entries}
        self._own: dict[int, _Held] = {}
        for instruction, path, buffer in results:
            self._own.setdefault(instruction, {})[path] = frozenset([buffer])
        if hlo.module.entry_id not in self._orders:
            raise ValueError("this backend does not show the order of its operations")
        self._use(self._computation(hlo.module.entry_id, []))

    def _computation(self, number: int, arguments: Sequence[_Held]) -> _Held:
        held: dict[int, _Held] = {}
        for instruction in map(self._hlo.by_id.__getitem__, self._orders.get(number, ())):
            self._turn += 1
            operands = [held[each] for each in instruction.operand_ids]
            own = self._own.get(instruction.id, {})
            if instruction.opcode == "parameter":
                given = arguments[instruction.parameter_number] if arguments else {}
                held[instruction.id] = _merged([given, own])
            else:
                held[instruction.id] = _merged([self._passed_on(instruction, operands), own])
            self._use(own)
        return held.get(self._hlo.computations[number].root_id, {})

    def _passed_on(self, instruction: Instruction, operands: list[_Held]) -> _Held:
        """The buffers of others that the result lies in."""
        opcode = instruction.opcode
        if opcode == "tuple":
            parts = enumerate(operands)
            return {(i, *path): ids for i, part in parts for path, ids in part.items()}
        if opcode == "get-tuple-element":
            wanted = (instruction.tuple_index,)
            return {path[1:]: ids for path, ids in operands[0].items() if path[:1] == wanted}
        result: _Held = {}
        if opcode in CONTAINERS:
            result = _merged(list(self._bodies(instruction, operands)))
        elif opcode in ("bitcast", "opt-barrier", "add-dependency"):
            result = operands[0]
        elif opcode.endswith("-start"):  # it reads its operands until it is done
            result = {(-1,): frozenset().union(*(ids for x in operands for ids in x.values()))}
        elif opcode.endswith("-done") and not self._own.get(instruction.id):
            result = {(): frozenset().union(*(v for k, v in operands[0].items() if k != (-1,)))}
        if opcode not in ("call", "conditional"):
            self._use(_merged([result, *operands]))
        return result

    def _bodies(self, instruction: Instruction, operands: list[_Held]) -> Iterator[_Held]:
        if instruction.opcode == "while":
            body, condition = instruction.called_ids
            self._use(self._own.get(instruction.id, {}))
            self._computation(condition, operands)
            yield from (operands[0], self._computation(body, operands))
        elif instruction.opcode == "conditional":
            for branch, operand in zip(instruction.called_ids, operands[1:], strict=True):
                yield self._computation(branch, [operand])
        else:
            yield self._computation(instruction.called_ids[0], operands)

    def _use(self, held: _Held) -> None:
        for ids in held.values():
            for buffer in ids:
                first, _ = self.lives.get(buffer, (self._turn, None))
                self.lives[buffer] = first, self._turn


def _merged(parts: Sequence[_Held]) -> _Held:
    whole: _Held = {}
    for part in parts:
        for path, ids in part.items():
            whole[path] = whole[path] | ids if path in whole else ids
    return whole
