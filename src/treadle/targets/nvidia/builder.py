"""Builds thread IR with PTX instructions in it, and joins pairs of narrow operations into packed ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.queries import behind
from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, i8, i32, i64, u8, u16, u32
from treadle.lower.builder import ThreadBuilder
from treadle.lower.indices import split_constant

# A float with this bit pattern and value has a spacing of 1, so an integer in its low bits is simply added to it.
_MAGIC = {f16: (0x6400, 1024), bf16: (0x4300, 128)}
_BOTH_HALVES = 0x10001


def _is_computed_half(value: Value) -> bool:
    """Whether it has 16 bits that come from integer arithmetic, all of which is done at other widths."""
    resized = behind(value, "bitcast").made_by("cast")
    integers = resized is not None and resized.result.dtype.is_integer and resized.operands[0].dtype.is_integer
    return value.dtype.bits == 16 and integers


class _Field(NamedTuple):
    """`((word >> shift) & mask ^ flip) + addend`, within a byte."""

    word: Value
    shift: int
    mask: int
    flip: int
    addend: int


class PtxBuilder(ThreadBuilder):
    """In an instruction's text, $0, $1, ... are its results and then its operands."""

    def __init__(self, block: Block, capability: int) -> None:
        super().__init__(block)
        self.capability = capability

    def pure(self, text: str, dtype: DType, *operands: Value) -> Value:
        return self.emit("native", *operands, type=dtype.scalar, text=text)

    def effect(self, text: str, *operands: Value, when: Value | None = None) -> None:
        if when is not None and when.constant != 1:
            text, operands = f"@${len(operands)} {text}", (*operands, when)
        self.op("native_effect", operands, [], text=text)

    def has_arithmetic(self, dtype: DType) -> bool:
        return dtype is f16 or (dtype is bf16 and self.capability >= 90)

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        folded = super().fold(opcode, operands, type, attrs)
        if opcode == "cast" and operands[0].dtype is bf16 and (half := operands[0].made_by("unpack")):
            word = half.operands[0]
            in_high_half = self.apply("and", word, 0xFFFF0000) if half.attrs["index"] else self.apply("shl", word, 16)
            return self.bitcast(in_high_half, f32)
        if opcode == "shr" and operands[1].constant == 32 and (high := self._high_product(operands[0])):
            return high
        if folded is None and opcode == "pack" and _is_computed_half(operands[0]):
            # Joined by `mov`, a low half that masks the result of a float's conversion loses its mask in ptxas 13.0.
            words = [self.cast(self.bitcast(half, u16), u32) for half in operands]
            return self.pure("prmt.b32 $0, $1, $2, 0x5410;", u32, *words)
        if folded is not None or opcode != "pack" or not operands[0].dtype.is_float:
            return folded
        return self._packed_op(operands)

    def _packed_op(self, operands: Sequence[Value]) -> Value | None:
        """One instruction for neighbouring floats that come from like ops.

        Safe because each packed instruction rounds its halves as the single one does.
        """
        ops = [value.op for value in operands if value.op and not value.op.attrs]
        if len(ops) < len(operands) or len({(op.opcode, op.operands[0].type if op.operands else 0) for op in ops}) > 1:
            return None
        dtype = operands[0].dtype
        if len(ops) == 4:
            return self.pack([self.pack(operands[:2]), self.pack(operands[2:])]) if ops[0].opcode == "cast" else None
        if ops[0].opcode == "cast":
            return self._packed_cast(ops[0].operands[0], ops[1].operands[0], dtype)
        if ops[0].opcode in ("add", "sub", "mul", "fma") and self.has_arithmetic(dtype):
            pairs = [self.pack(pair) for pair in zip(ops[0].operands, ops[1].operands, strict=True)]
            names = ", ".join(f"${index}" for index in range(len(pairs) + 1))
            return self.pure(f"{ops[0].opcode}.rn.{dtype}x2 {names};", u32, *pairs)
        return None

    def _high_product(self, product: Value) -> Value | None:
        """The upper half of an i32 times a number. ptxas would multiply all 64 bits."""
        op = product.made_by("mul")
        if op is None or product.dtype is not i64:
            return None
        widened, factor = op.operands[0].made_by("cast"), op.operands[1].constant
        if not widened or widened.operands[0].dtype is not i32 or not factor or abs(factor) >= 2**31:
            return None
        return self.cast(self.pure(f"mul.hi.s32 $0, $1, {factor};", i32, widened.operands[0]), i64)

    def _packed_cast(self, low: Value, high: Value, dtype: DType) -> Value | None:
        source = low.dtype
        if source is f32 and dtype in (f16, bf16):
            return self.pure(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", u32, low, high)
        if source is f32 and dtype in (e4m3, e5m2):
            return self.pure(f"cvt.rn.satfinite.{dtype}x2.f32 $0, $2, $1;", u16, low, high)
        if source in (e4m3, e5m2) and dtype is f16:
            return self.pure(f"cvt.rn.f16x2.{source}x2 $0, $1;", u32, self.pack([low, high]))
        return self._small_integers(low, high, dtype) if source in (i32, u32) and self.has_arithmetic(dtype) else None

    def _field(self, value: Value) -> _Field | None:
        value, addend = split_constant(value)
        word, shift, flip, mask = value, 0, 0, self.bits(value)
        narrow = op.operands[0] if (op := value.made_by("cast")) else None
        if narrow is not None and narrow.dtype in (i8, u8) and (byte := narrow.made_by("unpack")):
            word, shift, mask = byte.operands[0], 8 * byte.attrs["index"], 0xFF
            flip = 0x80 if narrow.dtype is i8 else 0  # which makes a signed byte unsigned, and 128 too large
        elif (masked := value.made_by("and")) and masked.operands[1].constant is not None:
            word, mask = masked.operands[0], masked.operands[1].constant
            moved = word.made_by("shr")
            if moved and 0 <= (moved.operands[1].constant or -1) <= 32 - mask.bit_length():
                word, shift = moved.operands[0], moved.operands[1].constant
        return _Field(word, shift, mask, flip, addend - flip) if 0 <= mask <= 0xFF and word.dtype.bits == 32 else None

    def _small_integers(self, low: Value, high: Value, dtype: DType) -> Value | None:
        """Convert two small integers with a byte permute, a logic op and a subtraction: the converter is slow.

        Safe because the magic number plus the field, the subtrahend and their difference are all exact in the type.
        """
        pattern, magic = _MAGIC[dtype]
        first, second = self._field(low), self._field(high)
        if (
            not first
            or not second
            or (first.mask, first.flip, first.addend) != (second.mask, second.flip, second.addend)
        ):
            return None
        if first.mask >= magic or abs(first.addend) >= magic // 2:
            return None
        words = [self.apply("shr", field.word, field.shift % 8) for field in (first, second)]
        selector = first.shift // 8 | (4 + second.shift // 8) << 8
        pair = self.pure(f"prmt.b32 $0, $1, $2, {selector:#x};", u32, *words)
        mask, bias = first.mask * _BOTH_HALVES, (pattern | first.flip) * _BOTH_HALVES
        biased = self.pure(f"lop3.b32 $0, $1, {mask:#x}, {bias:#x}, 0x6a;", u32, pair)  # (pair & mask) ^ bias
        subtrahend = self.pack([self.const(magic - first.addend, dtype)] * 2)
        return self.pure(f"sub.rn.{dtype}x2 $0, $1, $2;", u32, biased, subtrahend)
