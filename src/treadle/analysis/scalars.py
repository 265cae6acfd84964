"""The scalars of a function, as the atoms of polynomials."""

from __future__ import annotations

from treadle.analysis.integers.bounds import bounded
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.analysis.polynomial import Atom, Polynomial
from treadle.analysis.trips import max_trips
from treadle.ir import Block, Op, Value
from treadle.ir.types import i64


class Scalars:
    def __init__(self, body: Block) -> None:
        self.params = body.args
        self.loops: dict[Value, Op] = {}  # by their counters
        self._known = KnownBounds()
        self._order = {value: index for index, value in enumerate(body.args)}
        for op in body.walk():
            for value in (*(arg for block in op.blocks for arg in block.args), *op.results):
                self._order[value] = len(self._order)
            if op.opcode == "for":
                counter = op.blocks[0].args[0]
                self.loops[counter] = op
                self._known.assume(counter, bounded(counter.dtype, 0, max(max_trips(op) - 1, 0)))

    def atom(self, value: Value) -> Atom:
        """A parameter's order is its position."""
        return Atom(self._order[value], value)

    def bounds(self, atom: Atom) -> tuple[int, int]:
        """As the kernel's test reads it, which is as an i64."""
        assert atom.value is not None
        low, high, _ = self._known[atom.value]
        return (low, high) if high <= i64.limits[1] else i64.limits

    def fixed(self, polynomial: Polynomial) -> Polynomial:
        """The terms that are the same for a whole launch."""
        return polynomial.where(lambda atom: 0 <= atom.order < len(self.params))
