"""A builder of thread IR that knows the bounds of its integers. The rules that fold by them ask it."""

from __future__ import annotations

from treadle.analysis.integers import bounds
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.ir import Block, Value
from treadle.ir.folding import FoldingBuilder


def split_constant(value: Value) -> tuple[Value, int]:
    """`value` as something plus a number."""
    op = value.op
    if op is not None and op.opcode == "add" and value.dtype.is_integer and op.operands[1].constant is not None:
        return op.operands[0], op.operands[1].constant
    return value, 0


class BoundedBuilder(FoldingBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        # A pointer may be misaligned if the kernel only looks at it.
        self.known = KnownBounds({value: bounds.multiple_of(value.dtype, 1) for value in block.args})

    def bits(self, value: Value) -> int:
        """Those that may be set."""
        return self.known[value].bits

    def assume_bits(self, value: Value, mask: int) -> Value:
        return self.known.assume(value, bounds.bounded(value.dtype, *value.dtype.limits, mask))

    def assume_range(self, value: Value, low: int, high: int) -> Value:
        return self.known.assume(value, bounds.bounded(value.dtype, low, high))

    def is_nonnegative(self, value: Value) -> bool:
        return self.known[value].low >= 0

    def loop_index(self, index: Value, lower: Value, upper: Value, step: Value) -> Value:
        """`index`, known to lie within what its loop's bounds allow.

        Safe because that is said of a copy, which only loops of the same limits share. `index` itself may be any older
        value. And a copy that is made for an iteration which the loop does not have reaches nothing that has an effect.
        """
        low, high, _ = bounds.loop_index(index.dtype, *(self.known[value] for value in (lower, upper, step)))
        known = self.known[index]
        if low < 0 or known.high < low or high < known.low or (low <= known.low and known.high <= high):
            return index
        return self.assume_range(self.emit("copy", index, limits=(low, high)), low, high)

    def has_no_carry(self, base: Value, addend: int) -> bool:
        return addend > 0 and not addend & self.bits(base)

    def never_wraps(self, base: Value, addend: int) -> bool:
        (low, high, _), (least, most) = self.known[base], base.dtype.limits
        return (least <= low + addend and high + addend <= most) or self.has_no_carry(base, addend)
