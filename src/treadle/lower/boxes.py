"""Works out, in the kernel, where a tile's box starts and whether it is exact for this program and trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import Op, Value
from treadle.ir.layouts import log2
from treadle.ir.records import Condition, Formula
from treadle.ir.types import i1, i32, i64
from treadle.lower.builder import ThreadBuilder
from treadle.lower.context import Lowering


class PlacedBox(NamedTuple):
    is_inside: Value  # whether the tile is clear of edges
    is_exact: Value
    corner: list[Value]


def place_box(lowering: Lowering, op: Op) -> PlacedBox:
    """An op without a box is never inside, and never exact."""
    builder, box = lowering.builder, op.attrs.get("box")
    if box is None:
        return PlacedBox(builder.const(0, i1), builder.const(0, i1), [])
    formulas = _Formulas(builder, [lowering.scalars[value] for value in op.operands[len(op.operands) - box.inputs :]])
    is_exact = is_inside = builder.true
    for condition in box.conditions:
        holds = formulas.holds(condition)
        is_exact = builder.emit("and", is_exact, holds)
        if condition.at_edge:
            is_inside = builder.emit("and", is_inside, holds)
    corner = [formulas.added_to(formulas.zero, formula) for formula in box.coordinates]
    for value in (corner[0], *corner[len(box.axes) :]):
        is_aligned = builder.apply("eq", builder.apply("and", value, box.granule - 1), 0)
        is_exact = builder.emit("and", is_exact, is_aligned)
    if len(corner) > len(box.axes):
        corner[-1] = builder.apply("shr", corner[-1], log2(box.granule))
    return PlacedBox(is_inside, is_exact, [builder.cast(value, i32) for value in corner])


class _Formulas:
    """Evaluates in 64 bits."""

    def __init__(self, builder: ThreadBuilder, inputs: Sequence[Value]) -> None:
        self.builder, self.zero, one = builder, builder.const(0, i64), builder.const(1, i64)
        self.inputs = [
            builder.emit("select", value, one, self.zero) if value.dtype is i1 else builder.cast(value, i64)
            for value in inputs
        ]

    def added_to(self, total: Value, formula: Formula) -> Value:
        """The inputs that are defined earliest are combined first, so that their part can leave a loop."""
        builder = self.builder
        for coefficient, positions in sorted(formula, key=lambda term: term[1][-1:]):
            product = builder.const(coefficient, i64)
            for position in positions:
                product = builder.emit("mul", product, self.inputs[position])
            total = builder.emit("add", total, product)
        return total

    def holds(self, condition: Condition) -> Value:
        builder, total = self.builder, self.zero
        for slope in condition.slopes:
            total = builder.emit("add", total, builder.emit("min", self.added_to(self.zero, slope), self.zero))
        return builder.emit("ge", self.added_to(total, condition.least), self.zero)
