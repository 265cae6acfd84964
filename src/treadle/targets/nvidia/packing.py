"""Where narrow values are packed into a word, computes that word with instructions that work on all of them at once.

`pack(bf16(f32(x0) * s), bf16(f32(x1) * s))`, with `s` widened from bf16, is one `mul.bf16x2` of packed operands. Those
are packed in turn, and so on back to the words that were loaded.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.queries import behind
from treadle.ir import DType, Op, Value
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, u16, u32
from treadle.lower.builder import ThreadBuilder
from treadle.support.numerics import numpy_type
from treadle.targets.nvidia.fields import Fields, Instruction

_ROUNDED_ONCE = ("add", "sub", "mul")


class Packer:
    def __init__(self, builder: ThreadBuilder, instruction: Instruction, with_arithmetic: Sequence[DType]) -> None:
        self.builder, self.instruction, self.with_arithmetic = builder, instruction, with_arithmetic
        self.fields = Fields(builder, instruction)
        self.widened: dict[Value, Value] = {}  # the bf16 behind each f32 that was made by moving bits

    def packed(self, parts: Sequence[Value]) -> Value | None:
        """Safe because each packed instruction rounds its halves as the single one does."""
        if len(parts) == 4 and (word := self._permuted_bytes(parts)):
            return word
        ops = _alike(parts) if parts[0].dtype.is_float else []
        if not ops:
            return None
        dtype, pack = parts[0].dtype, self.builder.pack
        if len(ops) == 4:
            return pack([pack(parts[:2]), pack(parts[2:])]) if ops[0].opcode == "cast" else None
        if ops[0].opcode == "cast":
            return self._cast(ops[0].operands[0], ops[1].operands[0], dtype)
        if ops[0].opcode in (*_ROUNDED_ONCE, "fma") and dtype in self.with_arithmetic:
            pairs = [pack(pair) for pair in zip(ops[0].operands, ops[1].operands, strict=True)]
            return self._arithmetic(ops[0].opcode, pairs, dtype)
        return None

    def _permuted_bytes(self, parts: Sequence[Value]) -> Value | None:
        """Four bytes of two words take one instruction."""
        taken = [op for part in parts if (op := behind(part, "bitcast").made_by("unpack"))]
        words = list(dict.fromkeys(op.operands[0] for op in taken))
        if len(taken) < 4 or len(words) > 2 or any(word.dtype.bits != 32 for word in words):
            return None
        places = [4 * words.index(op.operands[0]) + op.attrs["index"] for op in taken]
        selector = sum(place << 4 * position for position, place in enumerate(places))
        return self.instruction(f"prmt.b32 $0, $1, $2, {selector:#x};", u32, words[0], words[-1])

    def _arithmetic(self, opcode: str, pairs: Sequence[Value], dtype: DType) -> Value:
        names = ", ".join(f"${index}" for index in range(len(pairs) + 1))
        return self.instruction(f"{opcode}.rn.{dtype}x2 {names};", u32, *pairs)

    def _cast(self, low: Value, high: Value, dtype: DType) -> Value | None:
        source = low.dtype
        if dtype in self.with_arithmetic and (
            pair := self._integers(low, high, dtype) or self._narrowed(low, high, dtype)
        ):
            return pair
        if source is f32 and dtype in (f16, bf16):
            return self.instruction(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", u32, low, high)
        if source is f32 and dtype in (e4m3, e5m2):
            return self.instruction(f"cvt.rn.satfinite.{dtype}x2.f32 $0, $2, $1;", u16, low, high)
        if source in (e4m3, e5m2) and dtype is f16:
            return self.instruction(f"cvt.rn.f16x2.{source}x2 $0, $1;", u32, self.builder.pack([low, high]))
        return None

    def _integers(self, low: Value, high: Value, dtype: DType) -> Value | None:
        first, second = map(self.fields.small_integer, (low, high))
        return self.fields.converted(first, second, dtype) if first and second else None

    def _narrowed(self, low: Value, high: Value, dtype: DType) -> Value | None:
        """One op in f32, on numbers that the narrow type holds, is done in that type.

        Safe because f32 has at least two bits more than twice theirs, and so rounding twice gives what rounding once
        does (test_an_op_in_f32_on_narrow_floats_rounds_as_the_narrow_op).
        """
        ops = _alike([low, high]) if low.dtype is f32 else []
        if not ops or ops[0].opcode not in _ROUNDED_ONCE:
            return None
        pairs = [self._exactly(*pair, dtype) for pair in zip(ops[0].operands, ops[1].operands, strict=True)]
        return self._arithmetic(ops[0].opcode, [*filter(None, pairs)], dtype) if all(pairs) else None

    def narrowed_alone(self, value: Value, dtype: DType) -> Value | None:
        """The same for one f32, which may never be packed."""
        op = value.made_by(*_ROUNDED_ONCE)
        if op is None or value.dtype is not f32 or dtype not in self.with_arithmetic:
            return None
        left, right = (self._before_widening(operand, dtype) for operand in op.operands)
        return self.builder.emit(op.opcode, left, right) if left and right else None

    def _exactly(self, low: Value, high: Value, dtype: DType) -> Value | None:
        """Two f32 in one word of the narrow type, if that loses nothing."""
        first, second = (self._before_widening(value, dtype) for value in (low, high))
        return self.builder.pack([first, second]) if first and second else self._integers(low, high, dtype)

    def _before_widening(self, value: Value, dtype: DType) -> Value | None:
        number, cast = value.constant, value.made_by("cast")
        if number is not None:
            is_held = abs(number) < 2**15 and float(numpy_type(dtype).type(number)) == number
            return self.builder.const(number, dtype) if is_held else None
        source = cast.operands[0] if cast else self.widened.get(value)
        return source if source is not None and source.dtype is dtype else None


def _alike(values: Sequence[Value]) -> list[Op]:
    """The ops that make them, if those are plain, and of one kind."""
    ops = [value.op for value in values if value.op and value.op.operands and not value.op.attrs]
    is_one_kind = len({(op.opcode, op.operands[0].type) for op in ops}) == 1
    return ops if len(ops) == len(values) and is_one_kind else []
