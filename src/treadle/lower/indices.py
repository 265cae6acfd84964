"""Folds a thread's integer arithmetic by what is known of its bounds, and moves constants outward.

The address of a tile's third register, `p + 4 * i64(pid * 1024 + thread * 4 + 512)`, so becomes

    (p + 4 * i64(pid * 1024 + thread * 4)) + 2048

which is one base for all registers and an immediate offset. The 512 may leave the cast because the other terms have
that bit clear, so no carry can make the sum wrap. The same bounds decide masks that hold for all threads or for none.

Safe because each rule is an identity of wrapping arithmetic, or states the bounds that it needs
(test_folded_arithmetic_gives_the_same_numbers).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.analysis.integers import bounds
from treadle.analysis.integers.on_demand import KnownBounds
from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.folding import FoldingBuilder
from treadle.ir.types import i1, i32, i64
from treadle.lower.division import narrow_type, quotient

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEAR = 1 << 20  # further than any two elements of a tile of indices are apart, as a rule


def split_constant(value: Value) -> tuple[Value, int]:
    """`value` as something plus a number."""
    op = value.op
    if op is not None and op.opcode == "add" and value.dtype.is_integer and op.operands[1].constant is not None:
        return op.operands[0], op.operands[1].constant
    return value, 0


class IndexBuilder(FoldingBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        # A pointer may be misaligned if the kernel only looks at it.
        self.known = KnownBounds({value: bounds.multiple_of(value.dtype, 1) for value in block.args})
        self.regroups = False  # whether the loop that is being built has registers for more hoisted sums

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
            return _or_equal(self, *operands) or _or_equal(self, *operands[::-1])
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


def _has_no_carry(builder: IndexBuilder, base: Value, addend: int) -> bool:
    return addend > 0 and not addend & builder.bits(base)


def _cast(builder: IndexBuilder, value: Value, dtype: DType) -> Value | None:
    narrows, inner = dtype.bits <= value.dtype.bits, value.made_by("cast")
    if narrows and inner and inner.operands[0].dtype.is_integer:
        return builder.cast(inner.operands[0], dtype)
    base, addend = split_constant(value)
    if addend and dtype.bits >= 32 and (narrows or _never_wraps(builder, base, addend)):
        return builder.apply("add", builder.cast(base, dtype), addend)
    return None


def _never_wraps(builder: IndexBuilder, base: Value, addend: int) -> bool:
    (low, high, _), (least, most) = builder.known[base], base.dtype.limits
    return (least <= low + addend and high + addend <= most) or _has_no_carry(builder, base, addend)


def _compare(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    outcome = bounds.comparison(opcode, builder.known[left], builder.known[right]).constant
    if outcome is not None:
        return builder.const(outcome, i1)
    simplified = (rule(builder, opcode, left, right) for rule in (_of_booleans, _against_a_number, _in_32_bits))
    return next(filter(None, simplified), None)


def _of_booleans(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """`a > b` is `a and not b`, and `a >= b` is `a or not b`."""
    choices = [value.made_by("select") for value in ((left, right) if opcode in ("gt", "ge") else (right, left))]
    truths = [op.operands[0] for op in choices if op and [arm.constant for arm in op.operands[1:]] == [1, 0]]
    if len(truths) < 2:
        return None
    return builder.emit("and" if opcode in ("gt", "lt") else "or", truths[0], builder.apply("xor", truths[1], 1))


def _in_32_bits(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """Inductor holds indices of 32 bits against bounds of 64."""

    def was_narrow(value: Value) -> bool:
        if value.constant is not None:
            return bool(i32.wrap(value.constant) == value.constant)
        widening = value.made_by("cast")
        return widening is not None and widening.operands[0].dtype is i32

    if left.dtype is not i64 or not (was_narrow(left) and was_narrow(right)):
        return None
    return builder.emit(opcode, builder.cast(left, i32), builder.cast(right, i32))


def _against_a_number(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """`x + 8 < y + 1` is `y - x > 7` where nothing wraps. A tile's registers then share the difference."""
    (x, left_addend), (y, right_addend) = split_constant(left), split_constant(right)
    number = right_addend - left_addend
    if x.dtype.kind != "int" or not 0 < abs(number) < _NEAR or x.constant is not None:
        return None
    if not all(_never_wraps(builder, base, addend) for base, addend in ((x, left_addend), (y, right_addend))):
        return None
    if y.constant is not None:
        limit = _rounded(opcode, y.constant + number, builder.known[x].divisor)
        return builder.apply(opcode, x, limit) if x.dtype.wrap(limit) == limit else None
    if not _rounded(opcode, number, min(builder.known[x].divisor, builder.known[y].divisor)):
        return builder.emit(opcode, x, y)
    if number > 0:
        opcode, x, y, number = _MIRRORED[opcode], y, x, -number
    if x.dtype.bits == 32 and builder.is_nonnegative(x):  # then all negative `y` give the same outcome
        y = builder.apply("max", y, -1) if builder.known[y].low < -1 else y
    room = _difference(builder, y, x)
    return None if room is None else builder.apply(_MIRRORED[opcode], room, -number)


def _rounded(opcode: str, limit: int, divisor: int) -> int:
    """A multiple of `divisor`, with which all others compare as with `limit`. A vector's elements then share a mask."""
    return limit + -limit % divisor if opcode in ("lt", "ge") else limit - limit % divisor


def _difference(builder: IndexBuilder, x: Value, y: Value) -> Value | None:
    """An i32 that is `x - y` where that is near zero, and otherwise at least as far as `_NEAR` on the same side."""
    (least, most), (x_low, x_high, _), (y_low, y_high, _) = x.dtype.limits, builder.known[x], builder.known[y]
    if x_low - y_high < least or x_high - y_low > most:
        return None
    difference = builder.emit("sub", x, y)
    if x.dtype.bits == 32:
        return difference
    return builder.cast(builder.apply("max", builder.apply("min", difference, _NEAR), -_NEAR), i32)


def _equality(builder: IndexBuilder, opcode: str, left: Value, right: Value) -> Value | None:
    """As a difference and a number, so that all of a tile's registers share the difference."""
    if not split_constant(left)[1] and not split_constant(right)[1]:
        return None
    difference, addend = split_constant(builder.emit("sub", left, right))
    return builder.apply(opcode, difference, -addend)


def _or_equal(builder: IndexBuilder, equality: Value, strict: Value) -> Value | None:
    """`a == b or a > b` is `a >= b`, and so is `a == b or a - b > 0` of the difference."""
    equal, ordering = equality.made_by("eq"), strict.made_by("lt", "gt")
    if equal is None or ordering is None:
        return None
    dtype = ordering.operands[0].dtype
    if not dtype.is_integer or dtype.bits < 32 or equal.operands[0].dtype is not dtype:
        return None
    if builder.emit("sub", *equal.operands) is not builder.emit("sub", *ordering.operands):
        return None
    return builder.emit({"lt": "le", "gt": "ge"}[ordering.opcode], *ordering.operands)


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
    if _has_no_carry(builder, base, addend):
        return builder.apply("add", builder.apply("shr", base, amount), addend >> amount)
    return None


def _mask(builder: IndexBuilder, value: Value, mask: int) -> Value | None:
    possible, (base, addend) = builder.bits(value), split_constant(value)
    if not possible & mask:
        return builder.const(0, value.dtype)
    if not possible & ~mask:
        return value
    lies_above_the_mask = addend and mask > 0 and addend % (1 << mask.bit_length()) == 0
    if lies_above_the_mask or _has_no_carry(builder, base, addend):
        return builder.apply("add", builder.apply("and", base, mask), addend & mask)
    return None


def _divide(builder: IndexBuilder, opcode: str, value: Value, divisor: Value) -> Value | None:
    """A quotient or a remainder."""
    known, number = builder.known[value], divisor.constant or 0
    is_shift = number > 1 and number.bit_count() == 1
    if opcode == "rem" and is_shift and known.low >= 0:
        return builder.apply("and", value, number - 1)
    if value.dtype.bits == 64 and not is_shift and (narrow := narrow_type(known, builder.known[divisor])):
        operands = builder.cast(value, narrow), builder.cast(divisor, narrow)
        return builder.cast(builder.emit(opcode, *operands), value.dtype)
    if abs(number) <= 1:
        return None
    base, addend = split_constant(value)
    if number > 1 and addend % number == 0 and _has_no_carry(builder, base, addend):  # so the sign is that of `base`
        of_base = builder.emit(opcode, base, divisor)
        return builder.apply("add", of_base, addend // number) if opcode == "div" else of_base
    whole = quotient(builder, value, number, known)
    return whole if opcode == "div" else builder.emit("sub", value, builder.emit("mul", whole, divisor))


_RULES: dict[str, Callable[..., Value | None]] = {
    "lt": _compare, "le": _compare, "gt": _compare, "ge": _compare, "eq": _equality, "ne": _equality,
    "add": _add_or_subtract, "sub": _add_or_subtract, "or": _or, "xor": _or, "div": _divide, "rem": _divide,
}  # fmt: skip
_RULES_WITH_A_NUMBER: dict[str, Callable[[IndexBuilder, Value, int], Value | None]] = {
    "mul": _multiply, "shl": _shift_left, "shr": _shift_right, "and": _mask,
}  # fmt: skip
