"""The range and the known bits of an integer, with one transfer function for each opcode.

If `pid` lies in 0..99, then `pid * 64` lies in 0..6336 and has none of its low six bits set:

    Bounds(low=0, high=6336, bits=0b1111111000000)

If `pid` can be any i32, the product may wrap. Its range is then that of the type, but those six bits stay clear.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from treadle.ir import DType, Op
from treadle.ir.folding import truncated_quotient
from treadle.ir.types import i1

MAX_DIVISOR = 1 << 30  # stands for the divisor of zero
MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


class Bounds(NamedTuple):
    """What holds of every element of a value. A pointer counts as an unsigned number of bytes."""

    low: int
    high: int
    bits: int  # those that may be set

    @property
    def divisor(self) -> int:
        """The greatest power of two that is known to divide it."""
        return lowest_bit(self.bits)

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None


def lowest_bit(number: int) -> int:
    return min(number & -number, MAX_DIVISOR) if number else MAX_DIVISOR


@lru_cache(1 << 14)
def bounded(dtype: DType, low: int, high: int, bits: int = -1) -> Bounds:
    """The bounds of a result whose exact value lies in `low..high`, after it has wrapped to fit `dtype`."""
    least, most = dtype.limits
    if low < least or high > most:
        wraps_as_one = high - low < most - least and dtype.wrap(low) <= dtype.wrap(high)
        low, high = (dtype.wrap(low), dtype.wrap(high)) if wraps_as_one else (least, most)
    # The range and the bits each say something of the other.
    bits &= (1 << dtype.bits) - 1
    if low == high:
        bits &= low
    elif low >= 0:
        bits &= (1 << high.bit_length()) - 1
    if bits <= most:
        low, high = max(low, 0), min(high, bits)
    if step := bits & -bits:
        low, high = low + -low % step, high - high % step
    return Bounds(min(low, high), high, bits)  # only code that never runs has an empty range


def exactly(dtype: DType, number: int) -> Bounds:
    return bounded(dtype, number, number)


@cache
def multiple_of(dtype: DType, divisor: int) -> Bounds:
    return bounded(dtype, *dtype.limits, -divisor)


def anything(dtype: DType) -> Bounds:
    """A pointer is aligned to its elements, or else no access through it works."""
    return multiple_of(dtype, dtype.pointee.bytes if dtype.pointee else 1)


def union(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(min(a.low, b.low), max(a.high, b.high), a.bits | b.bits)


def intersection(dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, max(a.low, b.low), min(a.high, b.high), a.bits & b.bits)


def widened(dtype: DType, old: Bounds, new: Bounds) -> Bounds:
    """The union, in which an end that moves goes all the way, so that a loop's analysis ends after a few rounds."""
    least, most = dtype.limits
    low, high, bits = union(old, new)
    if low < old.low:
        low = 0 if low >= 0 else least
    if high > old.high:
        high = most
    if bits != old.bits:
        bits = -lowest_bit(bits) if bits else 0
    return bounded(dtype, low, high, bits)


def loop_index(dtype: DType, start: Bounds, stop: Bounds, step: Bounds) -> Bounds:
    """Of the values that `range(start, stop, step)` takes."""
    low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
    high = start.high if step.high <= 0 else max(start.high, stop.high - 1)
    if step.low > 0:
        high = stop.high - 1
    return bounded(dtype, min(low, high), high, -min(start.divisor, step.divisor))


def max_trips(start: Bounds, stop: Bounds, step: Bounds) -> int:
    """The greatest length of `range(start, stop, step)`."""
    upward = -(-(stop.high - start.low) // max(step.low, 1)) if step.high > 0 else 0
    downward = -(-(start.high - stop.low) // max(-step.high, 1)) if step.low < 0 else 0
    return max(upward, downward, 0)


def has_rule(op: Op) -> bool:
    """Whether anything follows from the bounds of its operands."""
    if op.opcode not in _RULES or op.results[0].dtype.is_float:
        return False
    return not op.operands or not op.operands[0].dtype.is_float


def transfer(op: Op, operands: Sequence[Bounds]) -> Bounds:
    """The bounds of an op's one result."""
    dtype = op.results[0].dtype
    return _RULES[op.opcode](op, dtype, *operands) if has_rule(op) else anything(dtype)


def comparison(opcode: str, a: Bounds, b: Bounds) -> Bounds:
    return _RULES[opcode](None, i1, a, b)


def _const(op: Op, dtype: DType) -> Bounds:
    return exactly(dtype, op.result.constant)


def _arange(op: Op, dtype: DType) -> Bounds:
    start = op.attrs["start"]
    return bounded(dtype, start, start + op.result.shape[0] - 1)


def _program_id(op: Op, dtype: DType) -> Bounds:
    return bounded(dtype, 0, MAX_GRID[op.attrs.get("axis", 0)] - 1)


def _num_programs(op: Op, dtype: DType) -> Bounds:
    return bounded(dtype, 1, MAX_GRID[op.attrs.get("axis", 0)])


def _unchanged(op: Op, dtype: DType, a: Bounds) -> Bounds:
    return a


def _in_range(op: Op, dtype: DType, index: Bounds, start: Bounds, stop: Bounds, step: Bounds) -> Bounds:
    return intersection(dtype, index, loop_index(dtype, start, stop, step))


def _bits_of_sum(a: int, b: int) -> int:
    """With no bit in common there is no carry. Else one may reach any bit from the lowest up."""
    if not a & b:
        return a | b
    return ((1 << (a + b).bit_length()) - 1) & -lowest_bit(a | b)


def _add(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, a.low + b.low, a.high + b.high, _bits_of_sum(a.bits, b.bits))


def _sub(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, a.low - b.high, a.high - b.low, -min(a.divisor, b.divisor))


def _addptr(op: Op, dtype: DType, pointer: Bounds, offset: Bounds) -> Bounds:
    assert dtype.pointee is not None
    return multiple_of(dtype, min(pointer.divisor, offset.divisor * dtype.pointee.bytes))


def _mul(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
    bits = -(a.divisor * b.divisor)
    if b.bits.bit_count() <= 1:  # a shift, if anything
        bits = a.bits * b.bits
    return bounded(dtype, min(corners), max(corners), bits)


def _div(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    """The language leaves division by zero undefined, so zero is left out of the divisor's range."""
    divisors = [end for end in (b.low, -1, 1, b.high) if end and b.low <= end <= b.high]
    corners = [truncated_quotient(end, divisor) for end in (a.low, a.high) for divisor in divisors]
    if not corners:
        return anything(dtype)
    exact = b.constant is not None and b.constant > 0 and a.divisor % b.constant == 0
    return bounded(dtype, min(corners), max(corners), -(a.divisor // b.low) if exact else -1)


def _rem(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    if a.low >= 0 and a.high < b.low:
        return a
    largest = max(-b.low, b.high, 1) - 1
    return bounded(dtype, max(min(a.low, 0), -largest), min(max(a.high, 0), largest), -min(a.divisor, b.divisor))


def _abs(op: Op, dtype: DType, a: Bounds) -> Bounds:
    return bounded(dtype, max(a.low, -a.high, 0), max(-a.low, a.high), -a.divisor)


def _min(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, min(a.low, b.low), min(a.high, b.high), a.bits | b.bits)


def _max(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, max(a.low, b.low), max(a.high, b.high), a.bits | b.bits)


def _and(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    if a.constant is not None and b.constant is not None:
        return exactly(dtype, a.low & b.low)
    return bounded(dtype, *dtype.limits, a.bits & b.bits)


def _or(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return bounded(dtype, *dtype.limits, a.bits | b.bits)


def _shl(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    if b.constant is None or not 0 <= b.low < dtype.bits:
        return multiple_of(dtype, a.divisor)  # a shift that is too wide gives zero, or counts only its low bits
    return bounded(dtype, a.low << b.low, a.high << b.low, a.bits << b.low)


def _shr(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    if b.low < 0 or b.high >= dtype.bits:
        return bounded(dtype, min(a.low, 0), max(a.high, 0))
    corners = [end >> amount for end in (a.low, a.high) for amount in (b.low, b.high)]
    bits = dtype.wrap(a.bits) >> b.low if b.low == b.high else -1
    return bounded(dtype, min(corners), max(corners), bits)


def _decided(always: bool, never: bool) -> Bounds:
    return bounded(i1, int(always), int(not never))


def _lt(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return _decided(always=a.high < b.low, never=a.low >= b.high)


def _le(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return _decided(always=a.high <= b.low, never=a.low > b.high)


def _gt(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return _lt(op, dtype, b, a)


def _ge(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return _le(op, dtype, b, a)


def _eq(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    return _decided(always=a.low == a.high == b.low == b.high, never=a.high < b.low or b.high < a.low)


def _ne(op: Op, dtype: DType, a: Bounds, b: Bounds) -> Bounds:
    equal = _eq(op, dtype, a, b)
    return _decided(always=not equal.high, never=bool(equal.low))


def _select(op: Op, dtype: DType, condition: Bounds, yes: Bounds, no: Bounds) -> Bounds:
    if condition.constant is None:
        return union(yes, no)
    return yes if condition.constant else no


def _cast(op: Op, dtype: DType, a: Bounds) -> Bounds:
    extended = op.operands[0].dtype.wrap(a.bits)  # a sign bit that may be set fills those above it
    return bounded(dtype, a.low, a.high, extended & anything(dtype).bits)


_RULES: dict[str, Callable[..., Bounds]] = {
    "const": _const, "arange": _arange, "program_id": _program_id, "num_programs": _num_programs,
    "block_id": _program_id, "num_blocks": _num_programs, "in_range": _in_range, "hint": _unchanged,
    "copy": _unchanged,
    "broadcast": _unchanged, "reshape": _unchanged, "permute": _unchanged, "sample": _unchanged, "convert": _unchanged,
    "add": _add, "sub": _sub, "addptr": _addptr, "mul": _mul, "div": _div, "rem": _rem, "abs": _abs, "min": _min,
    "max": _max, "and": _and, "or": _or, "xor": _or, "shl": _shl, "shr": _shr, "lt": _lt, "le": _le, "gt": _gt,
    "ge": _ge, "eq": _eq, "ne": _ne, "select": _select, "cast": _cast, "bitcast": _cast,
}  # fmt: skip
