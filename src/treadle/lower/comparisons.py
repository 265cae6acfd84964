"""Folds a thread's comparisons of integers. Bounds decide the masks that hold for all threads or for none, and the
others are rewritten so that a tile's registers share most of the work.

Safe because each rule states the bounds that it needs (test_folded_arithmetic_gives_the_same_numbers).
"""

from __future__ import annotations

from treadle.analysis.integers import bounds
from treadle.ir import Value
from treadle.ir.opcodes import MIRRORED
from treadle.ir.types import i1, i32, i64
from treadle.lower.bounded import BoundedBuilder, split_constant

_NEAR = 1 << 20  # further than any two elements of a tile of indices are apart, as a rule


def compare(builder: BoundedBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    outcome = bounds.comparison(opcode, builder.known[left], builder.known[right]).constant
    if outcome is not None:
        return builder.const(outcome, i1)
    simplified = (rule(builder, opcode, left, right) for rule in (_of_booleans, _against_a_number, _in_32_bits))
    return next(filter(None, simplified), None)


def _of_booleans(builder: BoundedBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """`a > b` is `a and not b`, and `a >= b` is `a or not b`."""
    choices = [value.made_by("select") for value in ((left, right) if opcode in ("gt", "ge") else (right, left))]
    truths = [op.operands[0] for op in choices if op and [arm.constant for arm in op.operands[1:]] == [1, 0]]
    if len(truths) < 2:
        return None
    return builder.emit("and" if opcode in ("gt", "lt") else "or", truths[0], builder.apply("xor", truths[1], 1))


def _in_32_bits(builder: BoundedBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """Inductor holds indices of 32 bits against bounds of 64."""

    def was_narrow(value: Value) -> bool:
        if value.constant is not None:
            return bool(i32.wrap(value.constant) == value.constant)
        widening = value.made_by("cast")
        return widening is not None and widening.operands[0].dtype is i32

    if left.dtype is not i64 or not (was_narrow(left) and was_narrow(right)):
        return None
    return builder.emit(opcode, builder.cast(left, i32), builder.cast(right, i32))


def _against_a_number(builder: BoundedBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """`x + 8 < y + 1` is `y - x > 7` where nothing wraps. A tile's registers then share the difference."""
    (x, left_addend), (y, right_addend) = split_constant(left), split_constant(right)
    number = right_addend - left_addend
    if x.dtype.kind != "int" or not 0 < abs(number) < _NEAR or x.constant is not None:
        return None
    if not all(builder.never_wraps(base, addend) for base, addend in ((x, left_addend), (y, right_addend))):
        return None
    if y.constant is not None:
        limit = _rounded(opcode, y.constant + number, builder.known[x].divisor)
        return builder.apply(opcode, x, limit) if x.dtype.wrap(limit) == limit else None
    if not _rounded(opcode, number, min(builder.known[x].divisor, builder.known[y].divisor)):
        return builder.emit(opcode, x, y)
    if number > 0:
        opcode, x, y, number = MIRRORED[opcode], y, x, -number
    if x.dtype.bits == 32 and builder.is_nonnegative(x):  # then all negative `y` give the same outcome
        y = builder.apply("max", y, -1) if builder.known[y].low < -1 else y
    room = _difference(builder, y, x)
    return None if room is None else builder.apply(MIRRORED[opcode], room, -number)


def _rounded(opcode: str, limit: int, divisor: int) -> int:
    """A multiple of `divisor`, with which all others compare as with `limit`. A vector's elements then share a mask."""
    return limit + -limit % divisor if opcode in ("lt", "ge") else limit - limit % divisor


def _difference(builder: BoundedBuilder, x: Value, y: Value) -> Value | None:
    """An i32 that is `x - y` where that is near zero, and otherwise at least as far as `_NEAR` on the same side."""
    (least, most), (x_low, x_high, _), (y_low, y_high, _) = x.dtype.limits, builder.known[x], builder.known[y]
    if x_low - y_high < least or x_high - y_low > most:
        return None
    difference = builder.emit("sub", x, y)
    if x.dtype.bits == 32:
        return difference
    return builder.cast(builder.apply("max", builder.apply("min", difference, _NEAR), -_NEAR), i32)


def equality(builder: BoundedBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """As a difference and a number, so that all of a tile's registers share the difference."""
    if not split_constant(left)[1] and not split_constant(right)[1]:
        return None
    difference, addend = split_constant(builder.emit("sub", left, right))
    return builder.apply(opcode, difference, -addend)


def or_equal(builder: BoundedBuilder, same: Value, strict: Value) -> Value | None:
    """`a == b or a > b` is `a >= b`, and so is `a == b or a - b > 0` of the difference."""
    equal, ordering = same.made_by("eq"), strict.made_by("lt", "gt")
    if equal is None or ordering is None:
        return None
    dtype = ordering.operands[0].dtype
    if not dtype.is_integer or dtype.bits < 32 or equal.operands[0].dtype is not dtype:
        return None
    if builder.emit("sub", *equal.operands) is not builder.emit("sub", *ordering.operands):
        return None
    return builder.emit({"lt": "le", "gt": "ge"}[ordering.opcode], *ordering.operands)
