"""The scalars of a function, as the atoms of polynomials."""

from __future__ import annotations

from treadle.analysis.polynomial import Atom, Polynomial
from treadle.analysis.trips import max_trips
from treadle.ir import Block, Op, Value
from treadle.ir.types import i64


class Scalars:
    def __init__(self, body: Block) -> None:
        self.params = body.args
        self.loops: dict[Value, Op] = {}  # by their counters
        self._order = {value: index for index, value in enumerate(body.args)}
        for op in body.walk():
            for value in (*(arg for block in op.blocks for arg in block.args), *op.results):
                self._order[value] = len(self._order)
            if op.opcode == "for":
                self.loops[op.blocks[0].args[0]] = op

    def atom(self, value: Value) -> Atom:
        """A parameter's order is its position."""
        return Atom(self._order[value], value)

    def bounds(self, atom: Atom) -> tuple[int, int]:
        value = atom.value
        assert value is not None
        if op := value.made_by("program_id", "num_programs"):
            return 0, 2**31 - 1 if op.attrs["axis"] == 0 else 2**16 - 1
        if value in self.loops and (trips := max_trips(self.loops[value])):
            return 0, trips - 1
        return (i64 if value.dtype.bits == 64 else value.dtype).limits  # as the kernel's test reads it

    def fixed(self, polynomial: Polynomial) -> Polynomial:
        """The terms that are the same for a whole launch."""
        return polynomial.where(lambda atom: 0 <= atom.order < len(self.params))
