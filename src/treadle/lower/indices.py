"""Folds a thread's integer arithmetic by what is known of its bounds, and moves constants outward.

The address of a tile's third register, `p + 4 * i64(pid * 1024 + thread * 4 + 512)`, so becomes

    (p + 4 * i64(pid * 1024 + thread * 4)) + 2048

which is one base for all registers and an immediate offset. The 512 may leave the cast because the other terms have
that bit clear, so no carry can make the sum wrap.

Safe because each rule is an identity of wrapping arithmetic, or states the bounds that it needs
(test_folded_arithmetic_gives_the_same_numbers).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.types import i1
from treadle.lower.bounded import BoundedBuilder, split_constant
from treadle.lower.comparisons import compare, equality, or_equal
from treadle.lower.division import divide


class IndexBuilder(BoundedBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.regroups = False  # whether the loop that is being built has registers for more hoisted sums

    def split_invariant(self, value: Value) -> tuple[Value | None, Value | None]:
        """`value` as what changes from trip to trip, plus what the loop that is being built can hoist."""
        if not self.regroups:
            return value, None
        if self.is_hoisted(value):
            return None, value
        op = value.made_by("add")
        return (op.operands[0], op.operands[1]) if op and self.is_hoisted(op.operands[1]) else (value, None)

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        folded, source = super().fold(opcode, operands, type, attrs), operands[0].dtype
        if folded is None and opcode == "or" and source is i1:
            return or_equal(self, *operands) or or_equal(self, *operands[::-1])
        if folded is not None or not source.is_integer or source.bits < 32:
            return folded
        if opcode == "cast":
            if not type.dtype.is_integer:
                return None
            return _cast(self, operands[0], type.dtype) or _cast_by_parts(self, operands[0], type.dtype)
        if opcode in _RULES:
            return _RULES[opcode](self, opcode, *operands)
        number = operands[-1].constant
        if opcode in _RULES_WITH_A_NUMBER and number is not None:
            folded = _RULES_WITH_A_NUMBER[opcode](self, operands[0], number)
        return folded or (_multiply_by_parts(self, *operands) if opcode == "mul" else None)


def _cast(builder: IndexBuilder, value: Value, dtype: DType) -> Value | None:
    narrows, inner = dtype.bits <= value.dtype.bits, value.made_by("cast")
    if narrows and inner and inner.operands[0].dtype.is_integer:
        return builder.cast(inner.operands[0], dtype)
    base, addend = split_constant(value)
    if addend and dtype.bits >= 32 and (narrows or builder.never_wraps(base, addend)):
        return builder.apply("add", builder.cast(base, dtype), addend)
    return None


def _add_or_subtract(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    (left_base, left_addend), (right_base, right_addend) = split_constant(left), split_constant(right)
    if right.constant is not None:  # an addition: the subtraction of a number has become one
        return builder.apply("add", left_base, left_addend + right.constant) if left_addend else None
    if not left_addend and not right_addend:
        return _add_by_parts(builder, left, right) if opcode == "add" else None
    addend = left_addend + right_addend if opcode == "add" else left_addend - right_addend
    return builder.apply("add", builder.emit(opcode, left_base, right_base), addend)


def _add_by_parts(builder: IndexBuilder, left: Value, right: Value) -> Value | None:
    """Wide terms that no trip changes are summed first, so that the loop adds them as one."""
    if left.dtype.bits < 64:
        return None
    changing, fixed = ([*filter(None, pair)] for pair in zip(*map(builder.split_invariant, (left, right)), strict=True))
    if not changing or not fixed or [*changing, *fixed] == [left, right]:
        return None
    return builder.emit("add", *(builder.emit("add", *terms) if terms[1:] else terms[0] for terms in (changing, fixed)))


def _multiply_by_parts(builder: IndexBuilder, left: Value, right: Value) -> Value | None:
    value, factor = (right, left) if builder.is_hoisted(left) else (left, right)
    if value.dtype.bits < 64 or not builder.is_hoisted(factor):
        return None
    changing, fixed = builder.split_invariant(value)
    if changing is None or fixed is None:
        return None
    return builder.emit("add", builder.emit("mul", changing, factor), builder.emit("mul", fixed, factor))


def _cast_by_parts(builder: IndexBuilder, value: Value, dtype: DType) -> Value | None:
    changing, fixed = builder.split_invariant(value)
    if dtype.bits < 64 or changing is None or fixed is None or fixed.constant is not None:
        return None
    first, second, (least, most) = builder.known[changing], builder.known[fixed], value.dtype.limits
    if value.dtype.bits < 64 and not least <= first.low + second.low <= first.high + second.high <= most:
        return None
    return builder.emit("add", builder.cast(changing, dtype), builder.cast(fixed, dtype))


def _or(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    return None if builder.bits(left) & builder.bits(right) else builder.emit("add", left, right)


def _multiply(builder: IndexBuilder, value: Value, factor: int) -> Value | None:
    base, addend = split_constant(value)
    if addend:
        return builder.apply("add", builder.apply("mul", base, factor), addend * factor)
    if (inner := value.made_by("mul")) and inner.operands[1].constant is not None:
        return builder.apply("mul", inner.operands[0], inner.operands[1].constant * factor)
    return None


def _shift_left(builder: IndexBuilder, value: Value, amount: int) -> Value | None:
    return builder.apply("mul", value, 1 << amount) if 0 <= amount < value.dtype.bits else None


def _shift_right(builder: IndexBuilder, value: Value, amount: int) -> Value | None:
    if not 0 <= amount < value.dtype.bits:
        return None
    if not builder.bits(value) >> amount:
        return builder.const(0, value.dtype)
    base, addend = split_constant(value)
    if builder.has_no_carry(base, addend):
        return builder.apply("add", builder.apply("shr", base, amount), addend >> amount)
    return None


def _mask(builder: IndexBuilder, value: Value, mask: int) -> Value | None:
    possible, (base, addend) = builder.bits(value), split_constant(value)
    if not possible & mask:
        return builder.const(0, value.dtype)
    if not possible & ~mask:
        return value
    lies_above_the_mask = addend and mask > 0 and addend % (1 << mask.bit_length()) == 0
    if lies_above_the_mask or builder.has_no_carry(base, addend):
        return builder.apply("add", builder.apply("and", base, mask), addend & mask)
    return None


_RULES: dict[str, Callable[..., Value | None]] = {
    "lt": compare, "le": compare, "gt": compare, "ge": compare, "eq": equality, "ne": equality,
    "add": _add_or_subtract, "sub": _add_or_subtract, "or": _or, "xor": _or, "div": divide, "rem": divide,
}  # fmt: skip
_RULES_WITH_A_NUMBER: dict[str, Callable[[IndexBuilder, Value, int], Value | None]] = {
    "mul": _multiply, "shl": _shift_left, "shr": _shift_right, "and": _mask,
}  # fmt: skip
