"""Turns pairs of small integers, which are fields of packed words, into 16-bit floats without the slow converter.

An f16 between 1024 and 2048 has a spacing of 1, so an integer that is put in its low bits is simply added to it:

    prmt     pair, first_word, second_word, selector     each field's byte, in its half
    lop3     biased = (pair & 0x000f000f) ^ 0x64006400    1024 + field, twice
    sub.f16x2  biased - 1032                              field - 8

A field that starts at bit 4 of its byte needs no shift: between 64 and 128, that bit has the weight 1.

Safe because each biased field, each subtrahend and each difference is an integer that the type holds exactly
(test_every_field_of_a_word_converts_exactly).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.ir import DType, Op, Value
from treadle.ir.types import bf16, f16, f32, i8, i32, u8, u32
from treadle.lower.bounded import split_constant
from treadle.lower.builder import ThreadBuilder, bit_pattern

_MANTISSA_BITS = {f16: 10, bf16: 7}
Instruction = Callable[..., Value]  # (text, result type, *operands)


class Field(NamedTuple):
    """`((word >> shift) & mask) ^ flip`, where the mask's low bits are set, and the flip is none or its highest."""

    word: Value
    shift: Value
    mask: int
    flip: int = 0


class SmallInteger(NamedTuple):
    """`field - zero + addend`."""

    field: Field
    addend: int = 0
    zero: Field | None = None

    @property
    def largest(self) -> int:
        """No number on the way is further from 0."""
        return max(self.field.mask, self.zero.mask if self.zero else 0) + abs(self.addend)


class Fields:
    def __init__(self, builder: ThreadBuilder, instruction: Instruction) -> None:
        self.builder, self.instruction = builder, instruction

    def small_integer(self, value: Value) -> SmallInteger | None:
        """What a 32-bit integer is made of, or an f32 that is computed from such exactly."""
        number = self._read(value, value.op) if value.op and value.dtype in (i32, u32, f32) else None
        may_wrap = (
            number is not None and value.dtype is u32 and number.addend < (number.zero.mask if number.zero else 0)
        )
        return None if may_wrap else number

    def _read(self, value: Value, op: Op) -> SmallInteger | None:
        if value.dtype is not f32 and (field := self._field(value)):
            return SmallInteger(field, -field.flip)
        left = self.small_integer(op.operands[0]) if op.opcode in ("add", "sub", "cast") else None
        if left is None or op.opcode == "cast":
            return left
        number, sign = op.operands[1].constant, -1 if op.opcode == "sub" else 1
        if number is not None:
            is_whole = abs(number) < 1 << 10 and number == int(number)
            return left._replace(addend=left.addend + sign * int(number)) if is_whole else None
        right = self.small_integer(op.operands[1]) if op.opcode == "sub" and left.zero is None else None
        return SmallInteger(left.field, left.addend - right.addend, right.field) if right and not right.zero else None

    def _field(self, value: Value) -> Field | None:
        builder, widened = self.builder, value.made_by("cast")
        if widened and (narrow := widened.operands[0]).dtype in (i8, u8):
            flip = 0x80 if narrow.dtype is i8 else 0  # which makes a signed byte unsigned, and 128 too large
            return self._in_own_word(narrow, builder.index(0), 0xFF, flip)
        masked = value.made_by("and")
        source, mask = (masked.operands[0], masked.operands[1].constant) if masked else (value, builder.bits(value))
        if mask is None or not 0 < mask <= 0xFF or mask & (mask + 1) or (not masked and split_constant(value)[1]):
            return None
        moved = source.made_by("shr")
        if moved is None or builder.bits(moved.operands[1]) + mask.bit_length() > 32:
            return self._in_own_word(source, builder.index(0), mask) if masked else None
        return self._in_own_word(moved.operands[0], builder.cast(moved.operands[1], i32), mask)

    def _in_own_word(self, source: Value, shift: Value, mask: int, flip: int = 0) -> Field:
        """A field of a byte that was loaded with others is read from their word."""
        builder, byte = self.builder, source
        while (resized := byte.made_by("cast", "bitcast")) and resized.operands[0].dtype.is_integer:
            if resized.result.dtype.bits < 8:
                break
            byte = resized.operands[0]
        part = byte.made_by("unpack")
        is_inside = builder.bits(shift) + mask.bit_length() <= 8
        if part and is_inside and part.operands[0].dtype.bits <= 32:
            start = byte.dtype.bits * part.attrs["index"]
            return Field(builder.cast(part.operands[0], u32), builder.apply("add", shift, start), mask, flip)
        return Field(builder.cast(source, u32), shift, mask, flip)

    def converted(self, low: SmallInteger, high: SmallInteger, dtype: DType) -> Value | None:
        """The two as floats, in one word."""
        if (low.zero is None) != (high.zero is None):
            return None
        if max(low.largest, high.largest) >= 1 << _MANTISSA_BITS[dtype]:
            return self._signed_bytes(low, high) if dtype is bf16 else None
        room = _MANTISSA_BITS[dtype] - max(low.largest, high.largest).bit_length()
        biased, biases = self._biased(low.field, high.field, dtype, room)
        if low.zero is None or high.zero is None:
            return self._difference(
                biased, self._constants(biases[0] - low.addend, biases[1] - high.addend, dtype), dtype
            )
        # The zero points serve many fields, so their part is worked out once.
        zeros, own = self._biased(low.zero, high.zero, dtype, room)
        surplus = self._constants(own[0] - biases[0] + low.addend, own[1] - biases[1] + high.addend, dtype)
        return self._difference(biased, self._difference(zeros, surplus, dtype) if surplus.constant else zeros, dtype)

    def _signed_bytes(self, low: SmallInteger, high: SmallInteger) -> Value | None:
        """bf16 has room for seven bits. 128 and those, less 128 or with the sign 256, is the signed byte."""
        if any((number.field.flip, number.addend, number.zero) != (0x80, -0x80, None) for number in (low, high)):
            return None
        pair, _ = self._gathered(low.field, high.field, room=0)
        magnitudes, signs = (self._masked(pair, mask, 0x43004300) for mask in (0x007F007F, 0x00800080))
        return self._difference(magnitudes, signs, bf16)

    def _difference(self, left: Value, right: Value, dtype: DType) -> Value:
        return self.instruction(f"sub.rn.{dtype}x2 $0, $1, $2;", u32, left, right)

    def _constants(self, low: int, high: int, dtype: DType) -> Value:
        return self.builder.const(bit_pattern(low, dtype) | bit_pattern(high, dtype) << 16, u32)

    def _masked(self, pair: Value, mask: int, flip: int) -> Value:
        return self.instruction(f"lop3.b32 $0, $1, {mask:#x}, {flip:#x}, 0x6a;", u32, pair)  # (pair & mask) ^ flip

    def _biased(self, low: Field, high: Field, dtype: DType, room: int) -> tuple[Value, list[int]]:
        """Each field plus a power of two, as floats; and those powers. A field may lie up to `room` bits high."""
        pair, places = self._gathered(low, high, room)
        biases = [1 << _MANTISSA_BITS[dtype] - place for place in places]
        mask = low.mask << places[0] | high.mask << 16 + places[1]
        flips = low.flip << places[0] | high.flip << 16 + places[1]
        return self._masked(pair, mask, self._constants(biases[0], biases[1], dtype).constant | flips), biases

    def _gathered(self, low: Field, high: Field, room: int) -> tuple[Value, list[int]]:
        """A word with each field in one half, among bits that mean nothing; and the bits at which they start there."""
        builder, start = self.builder, self._start_in_byte(low)
        if start is not None and start.constant is None and start is self._start_in_byte(high):
            return builder.emit("shr", self._bytes(low, high), builder.cast(start, u32)), [0, 0]  # one shift for both
        (first, first_place), (second, second_place) = self._within(low, room), self._within(high, room)
        if (first, second) != (low, high) and (spread := self._spread_byte(low, high)):
            return spread, [0, 0]
        return self._bytes(first, second), [first_place, second_place]

    def _start_in_byte(self, field: Field) -> Value | None:
        """None if the field may run on into the next byte."""
        start = self.builder.apply("and", field.shift, 7)
        return start if self.builder.bits(start) + field.mask.bit_length() <= 8 else None

    def _within(self, field: Field, room: int) -> tuple[Field, int]:
        """The field, shifted down unless it starts at most `room` bits into a byte; and the bit at which it starts."""
        builder, start = self.builder, self._start_in_byte(field)
        if start is None:
            amount, rest = field.shift, builder.index(0)
        elif start.constant is None or start.constant > room:
            amount, rest = start, builder.apply("and", field.shift, ~7)  # the word's other bytes share this shift
        else:
            return field, start.constant
        return field._replace(word=builder.emit("shr", field.word, builder.cast(amount, u32)), shift=rest), 0

    def _spread_byte(self, low: Field, high: Field) -> Value | None:
        """Two fields of a lone byte take one multiplication, which leaves the busier unit for logic alone."""
        is_lone = low.word is high.word and self.builder.bits(low.word) <= 0xFF
        if not is_lone or low.shift.constant != 0 or not 0 <= (high.shift.constant or -1) < 8:
            return None
        return self.builder.apply("mul", low.word, 1 + (1 << 16 - high.shift.constant))

    def _bytes(self, low: Field, high: Field) -> Value:
        """The byte that holds each field, at the start of its half."""
        builder = self.builder
        first, second = (builder.apply("shr", field.shift, 3) for field in (low, high))
        if low.word is high.word and (first.constant, second.constant) == (0, 2):
            return low.word
        selector = builder.emit("add", first, builder.apply("mul", builder.apply("add", second, 4), 0x100))
        return self.instruction("prmt.b32 $0, $1, $2, $3;", u32, low.word, high.word, selector)
