"""Builds thread IR with PTX instructions in it."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.queries import behind
from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.types import bf16, f16, f32, i32, i64, u16, u32
from treadle.lower.builder import ThreadBuilder
from treadle.targets.nvidia.packing import Packer


def _is_computed_half(value: Value) -> bool:
    """Whether it has 16 bits that come from integer arithmetic, all of which is done at other widths."""
    resized = behind(value, "bitcast").made_by("cast")
    integers = resized is not None and resized.result.dtype.is_integer and resized.operands[0].dtype.is_integer
    return value.dtype.bits == 16 and integers


class PtxBuilder(ThreadBuilder):
    """In an instruction's text, $0, $1, ... are its results and then its operands."""

    def __init__(self, block: Block, capability: int) -> None:
        super().__init__(block)
        self.capability = capability
        self.packer = Packer(self, self.pure, list(filter(self.has_arithmetic, (f16, bf16))))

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
            widened = self.bitcast(in_high_half, f32)
            self.packer.widened[widened] = operands[0]
            return widened
        if opcode == "cast" and not attrs and (narrowed := self.packer.narrowed_alone(operands[0], type.dtype)):
            return narrowed
        if opcode == "shr" and operands[1].constant == 32 and (high := self._high_product(operands[0])):
            return high
        if folded is None and opcode == "pack" and _is_computed_half(operands[0]):
            # Joined by `mov`, a low half that masks the result of a float's conversion loses its mask in ptxas 13.0.
            words = [self.cast(self.bitcast(half, u16), u32) for half in operands]
            return self.pure("prmt.b32 $0, $1, $2, 0x5410;", u32, *words)
        return self.packer.packed(operands) if folded is None and opcode == "pack" else folded

    def _high_product(self, product: Value) -> Value | None:
        """The upper half of an i32 times a number. ptxas would multiply all 64 bits."""
        op = product.made_by("mul")
        if op is None or product.dtype is not i64:
            return None
        widened, factor = op.operands[0].made_by("cast"), op.operands[1].constant
        if not widened or widened.operands[0].dtype is not i32 or not factor or abs(factor) >= 2**31:
            return None
        return self.cast(self.pure(f"mul.hi.s32 $0, $1, {factor};", i32, widened.operands[0]), i64)
