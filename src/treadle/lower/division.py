"""Makes integer division cheap: no chip has an instruction for it, and ptxas divides in full even by a constant.

| Of | Takes |
|-|-|
| `x // 7` | The high half of a product, and a shift |
| `x // y` in 64 bits, where both are known to fit in 32 | A division of 32 bits, which is a third as long |
| `(8 * i + 5) // 200` | Nothing more than `8 * i // 200`, which a vector's elements share |
| `x // y` and `x % y` | One division, and `x - quotient * y` |
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.analysis.integers.bounds import Bounds, lowest_bit
from treadle.ir import Block, Builder, DType, Function, Op, Value
from treadle.ir.folding import FoldingBuilder
from treadle.ir.types import i32, i64, integer, u32
from treadle.lower.bounded import BoundedBuilder, split_constant


def divide(builder: BoundedBuilder, opcode: str, value: Value, divisor: Value) -> Value | None:
    """A quotient or a remainder."""
    known, number = builder.known[value], divisor.constant or 0
    is_shift = number > 1 and number.bit_count() == 1
    if opcode == "rem" and is_shift and known.low >= 0:
        return builder.apply("and", value, number - 1)
    if value.dtype.bits == 64 and not is_shift and (narrow := _narrow_type(known, builder.known[divisor])):
        operands = builder.cast(value, narrow), builder.cast(divisor, narrow)
        return builder.cast(builder.emit(opcode, *operands), value.dtype)
    if abs(number) <= 1:
        return None
    base, addend = split_constant(value)
    if number > 1 and addend % number == 0 and builder.has_no_carry(base, addend):  # so the sign is that of `base`
        of_base = builder.emit(opcode, base, divisor)
        return builder.apply("add", of_base, addend // number) if opcode == "div" else of_base
    if number > 1 and (within := _within_a_run(builder, base, addend, number)):
        of_start = builder.emit(opcode, builder.apply("add", base, addend - within), divisor)
        return of_start if opcode == "div" else builder.apply("add", of_start, within)
    whole = quotient(builder, value, number, known)
    return whole if opcode == "div" else builder.emit("sub", value, builder.emit("mul", whole, divisor))


def _within_a_run(builder: BoundedBuilder, base: Value, addend: int, divisor: int) -> int:
    """How far `base + addend` lies into an aligned run of numbers that all have one quotient."""
    if not builder.is_nonnegative(base) or not builder.has_no_carry(base, addend):
        return 0
    return addend % min(builder.known[base].divisor, lowest_bit(divisor))


def quotient(builder: FoldingBuilder, value: Value, divisor: int, known: Bounds) -> Value:
    """`value`, which lies in `known`, over a `divisor` other than -1, 0 and 1, toward zero.

    Safe because each factor's error, worked out below, is too small to change a quotient.
    """
    apply, bits, shift = builder.apply, value.dtype.bits, (divisor - 1).bit_length()
    if divisor < 0:
        return builder.emit("sub", builder.const(0, value.dtype), quotient(builder, value, -divisor, known))
    if divisor == 1 << shift:
        if known.low < 0:
            value = builder.emit("add", value, apply("and", apply("shr", value, bits - 1), divisor - 1))
        return apply("shr", value, shift)
    if known.high >= 1 << (bits - 1):
        return _quotient_of_all_bits(builder, value, divisor, shift)
    # Rounded up, this fits in an unsigned word, and errs by less than 1 / divisor for magnitudes to 2**(bits - 1).
    factor = _divided_up(1 << (bits - 1 + shift), divisor)
    if known.low >= 0:
        return builder.cast(apply("shr", _unsigned_high_half(builder, value, factor), shift - 1), value.dtype)
    # Shifting rounds down, and the sign mends that.
    rounded_down = apply("shr", _signed_high_half(builder, value, factor), shift - 1)
    return builder.emit("sub", rounded_down, apply("shr", value, bits - 1))


def _divided_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _quotient_of_all_bits(builder: FoldingBuilder, value: Value, divisor: int, shift: int) -> Value:
    bits = value.dtype.bits
    scale = 1 << (bits - 1 + shift)
    factor = _divided_up(scale, divisor)
    if (factor * divisor - scale) << bits <= scale:  # as for 3, 5 and 10, its error is small enough for all values
        return builder.apply("shr", builder.apply("mulhi", value, factor), shift - 1)
    # The factor needs a bit more than a word has. That bit adds `value` itself, in halves so as not to overflow.
    high = builder.apply("mulhi", value, _divided_up(1 << (bits + shift), divisor) - (1 << bits))
    half_the_sum = builder.emit("add", high, builder.apply("shr", builder.emit("sub", value, high), 1))
    return builder.apply("shr", half_the_sum, shift - 1)


def _unsigned_high_half(builder: FoldingBuilder, value: Value, factor: int) -> Value:
    return builder.apply("mulhi", builder.cast(value, integer(value.dtype.bits, False)), factor)


def _signed_high_half(builder: FoldingBuilder, value: Value, factor: int) -> Value:
    """Of the product of a signed `value` and an unsigned `factor`, whose top bit is set."""
    apply = builder.apply
    if value.dtype is i32:  # the factor less 2**32 is an i32, so the product is one instruction
        high = apply("shr", apply("mul", builder.cast(value, i64), factor - 2**32), 32)
        return builder.emit("add", builder.cast(high, i32), value)
    # Read as unsigned, a negative value is 2**64 too large, which adds the factor to the high half.
    excess = apply("and", apply("shr", value, 63), factor)
    return builder.emit("sub", builder.cast(_unsigned_high_half(builder, value, factor), value.dtype), excess)


def _narrow_type(dividend: Bounds, divisor: Bounds) -> DType | None:
    """A type of 32 bits that holds both operands and their quotient, if there is one."""
    low, high = min(dividend.low, divisor.low), max(dividend.high, divisor.high)
    may_overflow = dividend.low == -(2**31) and divisor.low <= -1 <= divisor.high
    if low >= -(2**31) and high < 2**31 and not may_overflow:
        return i32
    return u32 if low >= 0 and high < 2**32 else None


def share_divisions(function: Function) -> None:
    """Work out a remainder from the quotient of the same operands, where that is needed anyway.

    Safe because `x % y` is `x - x // y * y` in wrapping arithmetic, and undefined if `y` is zero.
    """
    _share_in(function.body, {})


def _divides(op: Op, opcode: str) -> bool:
    return op.opcode == opcode and op.result.dtype.is_integer


def _share_in(block: Block, outer: Mapping[tuple[Value, ...], Op]) -> None:
    made = dict(outer)
    to_come = {tuple(op.operands): op for op in block.ops if _divides(op, "div")}
    builder, moved = Builder(Block()), set()
    for op in block.ops:
        operands = tuple(op.operands)
        if _divides(op, "rem") and operands not in made and operands in to_come:
            made[operands] = to_come[operands]
            moved.add(to_come[operands])
            builder.block.ops.append(to_come[operands])
        if _divides(op, "rem") and operands in made:
            builder.span = op.span
            multiple = builder.emit("mul", made[operands].result, operands[1])
            op.opcode, op.operands = "sub", [operands[0], multiple]
        if _divides(op, "div"):
            made[operands] = op
        for inner in op.blocks:
            _share_in(inner, made)
        if op not in moved:
            builder.block.ops.append(op)
    block.ops = builder.block.ops
