"""Finds values that can share a PTX register, so that loops and accumulators need no copies.

ptxas would remove most copies itself, but it may not copy an accumulator while a `wgmma` is writing it, and it
answers such a copy by serialising the instruction.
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
        ties: list[tuple[Value, Value]] = []
        slots = []
        for op in body.walk():
            ties += zip(op.results, op.operands[: op.attrs.get("tied", 0)], strict=False)
            if op.opcode in CONTROL:
                slots += [(op, *carried_values(op, index)) for index in range(len(op.results))]
        wishes = ties + [(same[0], source) for _, same, sources in reversed(slots) for source in reversed(sources)]
        wishes = [(a, b) for a, b in wishes if b.constant is None and b not in body.args]
        self._ranges = {value: [] for pair in wishes for value in pair} | {v: [] for _, same, _ in slots for v in same}
        self._find_ranges(body, {})
        for op, same, _ in slots:
            for value in same[1:]:
                self._join(same[0], value)
            self._ranges[same[0]] += self._crossings(op)
        for a, b in wishes:
            a, b = self.leader(a), self.leader(b)
            if a is not b and not any(s < v and u < t for s, t in self._ranges[a] for u, v in self._ranges[b]):
                self._join(a, b)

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
        return (
            ends
            if op.opcode == "if"
            else [*ends, (start + 1, start + 3), *(map(self._extent.__getitem__, op.blocks[:-1]))]
        )

    def _find_ranges(self, block: Block, born: dict[Value, tuple[int, Block]]) -> None:
        ranges = self._ranges

        def define(values: list[Value], time: int) -> None:
            for value in values:
                if value in ranges:
                    born[value] = time, block
                    ranges[value].append((time, time + 1))

        define(block.args, self._extent[block][0])
        for op in block.ops:
            start, end = self._extent[op]
            # All but single instructions may write a result before they have read their operands.
            single = (
                OPCODES[op.opcode].elementwise or op.opcode == "yield" or op.attrs.get("text", "\n").count(";") == 1
            )
            early = len(op.operands) if single or op.opcode in ("if", "while") else op.attrs.get("tied", 0)
            for index, value in enumerate(op.operands):
                if value in ranges:
                    last = start + 1 if index < early else start + 2
                    if op.opcode == "for":
                        last = end if index < 3 else start + 1
                    self._use(value, last, block, *born[value])
            for inner in op.blocks:
                self._find_ranges(inner, born)
            define(op.results, end - 1)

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
