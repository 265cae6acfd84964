"""Makes comparisons of integers cheaper.

One that has the same outcome in every launch becomes that outcome, and lowering then drops the masks and selects:

    for start in range(0, 4096, 512):
        mask = start + arange(0, 512) < 4096        ->        mask = True

A tile is not widened only to be compared with a few wide numbers. Those are narrowed instead:

    columns.to(int64) == label        ->        columns == label.to(int32)  and  label fits in an int32
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.integers.bounds import Bounds, anything, has_rule
from treadle.analysis.integers.dataflow import BoundsAnalysis
from treadle.analysis.queries import behind, blocks_in
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import i1

_JOINED_BY = {"eq": "and", "ne": "or"}


class _ProvedBounds(BoundsAnalysis):
    """A pointer is known to be aligned only where it is used, and a kernel may well test that first."""

    def transfer(self, op: Op, operands: Sequence[Bounds]) -> Bounds:
        if any(value.dtype.pointee for value in op.operands):
            return anything(op.result.dtype)
        return super().transfer(op, operands)


def decide_comparisons(function: Function) -> None:
    """Safe because bounds hold as integers wrap (test_integer_facts.py), and take nothing from hints."""
    known = _ProvedBounds(function.body, {})
    for op in function.walk():
        if has_rule(op) and op.result.dtype is i1 and (outcome := known[op.result].constant) is not None:
            op.opcode, op.operands, op.attrs = "const", [], {"value": outcome}


def narrow_equalities(function: Function) -> None:
    """Safe because widening loses nothing: a wide number equals a widened one only if it survives the round trip."""
    for block in blocks_in(function.body):
        builder = Builder(Block())
        for op in block.ops:
            builder.span = op.span
            if op.opcode in _JOINED_BY and (pair := _narrow_and_wide(op)):
                _compare_narrowly(builder, op, *pair)
            builder.block.ops.append(op)
        block.ops = builder.block.ops


def _narrow_and_wide(comparison: Op) -> tuple[Value, Value] | None:
    """The tile of integers that was widened for it, and the smaller operand, each before it was broadcast."""
    sources = (behind(value, "broadcast") for value in comparison.operands)
    few, many = sorted(sources, key=lambda value: value.type.size)
    widening = many.made_by("cast")
    if widening is None or few.type.size == many.type.size or few.constant is not None:
        return None
    (narrow,) = widening.operands
    is_widened = narrow.dtype.is_integer and narrow.dtype.bits == 32 and few.dtype.is_integer and few.dtype.bits == 64
    return (narrow, few) if is_widened else None


def _compare_narrowly(builder: Builder, op: Op, narrow: Value, wide: Value) -> None:
    shape, narrowed = op.result.shape, builder.cast(wide, narrow.dtype)
    low_halves = builder.emit(op.opcode, builder.broadcast(narrow, shape), builder.broadcast(narrowed, shape))
    round_trip = builder.emit(op.opcode, builder.cast(narrowed, wide.dtype), wide)
    op.opcode, op.operands = _JOINED_BY[op.opcode], [low_halves, builder.broadcast(round_trip, shape)]
