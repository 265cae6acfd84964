"""Finds values that can share a PTX register, so that loops and accumulators need no copies.

ptxas would remove most copies itself, but it may not copy an accumulator while a `wgmma` is writing it, and it
answers such a copy by serialising the instruction. In `for (acc) { next = wgmma acc; yield next }`, the live ranges of
`acc` and `next` do not meet, so both get one register.
"""

from __future__ import annotations

from treadle.analysis.queries import carried_values
from treadle.ir import OPCODES, Block, Op, Value
from treadle.ir.opcodes import CONTROL

Range = tuple[int, int]  # half open. Op number n reads its operands at 2n, and writes its results at 2n + 1.


class Coalescer:
    def __init__(self, body: Block) -> None:
        self._leader: dict[Value, Value] = {}
        self._ranges: dict[Value, list[Range]] = {}
        self._extent: dict[Op | Block, Range] = {}
        self._owner: dict[Block, tuple[Op, Block]] = {}
        self._clock = 0
        self._number(body)
        # Each carried value: its op, the values that stand for it, and those that flow into them.
        slots = [
            (op, *carried_values(op, index))
            for op in body.walk()
            if op.opcode in CONTROL
            for index in range(len(op.results))
        ]
        # The pairs that should share a register, the most important first.
        wishes = [
            pair for op in body.walk() for pair in zip(op.results, op.operands[: op.attrs.get("tied", 0)], strict=False)
        ]
        wishes += [(same[0], source) for _, same, sources in reversed(slots) for source in reversed(sources)]
        wishes = [(a, b) for a, b in wishes if b.constant is None and b not in body.args]
        self._ranges = {value: [] for pair in wishes for value in pair}
        self._ranges |= {value: [] for _, same, _ in slots for value in same}
        self._find_ranges(body, {})
        for op, same, _ in slots:
            for value in same[1:]:
                self._join(same[0], value)
            self._ranges[same[0]] += self._crossings(op)
        for pair in wishes:
            a, b = map(self.leader, pair)
            if a is not b and not self._live_together(a, b):
                self._join(a, b)

    def _live_together(self, a: Value, b: Value) -> bool:
        return any(start < stop and first < end for start, end in self._ranges[a] for first, stop in self._ranges[b])

    def leader(self, value: Value) -> Value:
        while value in self._leader:
            value = self._leader[value]
        return value

    def _join(self, a: Value, b: Value) -> None:
        self._leader[b] = a
        self._ranges[a] += self._ranges.pop(b)

    def _number(self, block: Block) -> None:
        first = self._clock
        self._clock += 2
        for op in block.ops:
            start = self._clock
            self._clock += 2
            for inner in op.blocks:
                self._owner[inner] = op, block
                self._number(inner)
            self._extent[op] = start, self._clock
        self._extent[block] = first, self._clock

    def _crossings(self, op: Op) -> list[Range]:
        """Where a carried value is on its way into or out of a block."""
        ends = [(self._extent[block][1] - 1, self._extent[block][1]) for block in op.blocks]
        start = self._extent[op][0]
        if op.opcode == "if":
            return ends
        return [*ends, (start + 1, start + 3), *(self._extent[test] for test in op.blocks[:-1])]

    def _find_ranges(self, block: Block, born: dict[Value, tuple[int, Block]]) -> None:
        ranges = self._ranges

        def define(values: list[Value], time: int) -> None:
            for value in values:
                if value in ranges:
                    born[value] = time, block
                    ranges[value].append((time, time + 1))

        define(block.args, self._extent[block][0])
        for op in block.ops:
            for index, value in enumerate(op.operands):
                if value in ranges:
                    self._use(value, self._last_read(op, index), block, *born[value])
            for inner in op.blocks:
                self._find_ranges(inner, born)
            define(op.results, self._extent[op][1] - 1)

    def _last_read(self, op: Op, index: int) -> int:
        """When `op` is done with an operand. All but single instructions may write a result before that."""
        start, end = self._extent[op]
        if op.opcode == "for":
            return end if index < 3 else start + 1
        is_single = OPCODES[op.opcode].elementwise or op.attrs.get("text", "").count(";") == 1
        reads_first = is_single or op.opcode in ("yield", "if", "while") or index < op.attrs.get("tied", 0)
        return start + 1 if reads_first else start + 2

    def _use(self, value: Value, time: int, block: Block, birth: int, home: Block) -> None:
        ranges = self._ranges[value]
        while block is not home:
            owner, outer = self._owner[block]
            start, end = self._extent[owner]
            ranges.append((self._extent[block][0], time) if owner.opcode == "if" else (start, end))
            time, block = start + 2, outer
        if ranges[-1][0] == birth:
            time = max(time, ranges.pop()[1])
        ranges.append((birth, time))
