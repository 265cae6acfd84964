"""Carries facts about values forward through a function, until those of its loops hold on every trip."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from treadle.analysis.integers import bounds
from treadle.analysis.integers.bounds import Bounds
from treadle.analysis.queries import carried_values
from treadle.ir import Block, Op, Value
from treadle.ir.opcodes import LOOPS

Fact = TypeVar("Fact")


class ForwardAnalysis(ABC, Generic[Fact]):
    def __init__(self, body: Block, given: Mapping[Value, Fact]) -> None:
        """`given` has what is known of the parameters."""
        self._facts = dict(given)
        self._visit(body)

    def __getitem__(self, value: Value) -> Fact:
        fact = self._facts.get(value)
        return self.unknown(value) if fact is None else fact

    @abstractmethod
    def unknown(self, value: Value) -> Fact: ...

    @abstractmethod
    def transfer(self, op: Op, operands: Sequence[Fact]) -> Fact:
        """Of the one result of an op that has no blocks."""

    @abstractmethod
    def counter(self, index: Value, start: Fact, stop: Fact, step: Fact) -> Fact: ...

    @abstractmethod
    def union(self, a: Fact, b: Fact) -> Fact: ...

    @abstractmethod
    def widened(self, value: Value, old: Fact, new: Fact) -> Fact:
        """A union that can change only a few times."""

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode in LOOPS:
                self._visit_loop(op)
            elif op.opcode == "if":
                self._visit_branch(op)
            elif op.opcode == "roles":
                for role in op.blocks:
                    self._visit(role)
            elif len(op.results) == 1 and not op.blocks:
                self._facts[op.results[0]] = self.transfer(op, [self[value] for value in op.operands])

    def _visit_branch(self, op: Op) -> None:
        then, otherwise = op.blocks
        self._visit(then)
        self._visit(otherwise)
        for result, first, second in zip(op.results, then.yielded, otherwise.yielded, strict=True):
            self._facts[result] = self.union(self[first], self[second])

    def _visit_loop(self, loop: Op) -> None:
        """An inner loop goes on from the facts of its last visit, or nested loops would take exponential time."""
        if loop.opcode == "for":
            index = loop.blocks[0].args[0]
            self._facts[index] = self.counter(index, *(self[value] for value in loop.operands[:3]))
        slots = [carried_values(loop, position) for position in range(len(loop.results))]
        for carriers, (initial, _) in slots:
            self._carry(carriers, self[initial])
        changed = True
        while changed:
            for block in loop.blocks:
                self._visit(block)
            changes = [self._carry(carriers, self[following]) for carriers, (_, following) in slots]
            changed = any(changes)

    def _carry(self, carriers: Sequence[Value], fact: Fact) -> bool:
        """Let `fact` flow into the values that stand for one carried value. True if that changes them."""
        old = self._facts.get(carriers[0])
        new = fact if old is None else self.widened(carriers[0], old, fact)
        self._facts.update(dict.fromkeys(carriers, new))
        return new != old


class BoundsAnalysis(ForwardAnalysis[Bounds]):
    """The bounds of each value, in any launch or in those whose grid has these sizes."""

    def __init__(self, body: Block, given: Mapping[Value, Bounds], grid: Sequence[Bounds] = ()) -> None:
        self.grid = grid
        super().__init__(body, given)

    def unknown(self, value: Value) -> Bounds:
        return bounds.anything(value.dtype)

    def transfer(self, op: Op, operands: Sequence[Bounds]) -> Bounds:
        if not self.grid or op.opcode not in ("program_id", "num_programs"):
            return bounds.transfer(op, operands)
        size: Bounds = self.grid[op.attrs["axis"]]
        return size if op.opcode == "num_programs" else bounds.bounded(op.result.dtype, 0, max(size.high - 1, 0))

    def counter(self, index: Value, start: Bounds, stop: Bounds, step: Bounds) -> Bounds:
        return bounds.loop_index(index.dtype, start, stop, step)

    def union(self, a: Bounds, b: Bounds) -> Bounds:
        return bounds.union(a, b)

    def widened(self, value: Value, old: Bounds, new: Bounds) -> Bounds:
        return bounds.widened(value.dtype, old, new)
