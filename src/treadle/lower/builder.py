"""Builds thread IR: the folding of `indices.py`, and the packing of narrow values into words."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from treadle.errors import CompilationError
from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.types import i1, i32, integer, u8, u32
from treadle.lower.indices import IndexBuilder
from treadle.lower.uniformity import Uniform
from treadle.support.numerics import numpy_type

MAX_VALUES = 100_000  # real kernels have a tenth of it, and assemblers take many minutes beyond it


def bit_pattern(number: float, dtype: DType) -> int:
    if not dtype.is_float:
        return int(number) & ((1 << dtype.bits) - 1)
    if dtype.bits == 8:
        return int(np.array(number, numpy_type(dtype)).view(np.uint8))
    code = {"f16": "<e", "f64": "<d"}.get(dtype.name, "<f")
    return int.from_bytes(struct.pack(code, number), "little") >> (16 if dtype.name == "bf16" else 0)


class ThreadBuilder(IndexBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.alike: dict[Value, Uniform] = {}  # what several threads must hold alike, for the simulator to check

    def index(self, number: int) -> Value:
        return self.const(number, i32)

    @property
    def true(self) -> Value:
        return self.const(1, i1)

    def negation(self, condition: Value) -> Value:
        return self.apply("xor", condition, 1)

    def emit(self, opcode: str, *operands: Value, type: Type | None = None, **attrs: Unpack[Attributes]) -> Value:
        if len(self._level) > MAX_VALUES:
            advice = "use smaller tiles, more warps or less unrolling"
            message = f"by here, each thread would compute over {MAX_VALUES:,} values: {advice}"
            raise CompilationError(message, self.span)
        return super().emit(opcode, *operands, type=type, **attrs)

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        first = operands[0]
        if opcode == "pack":
            return self._fold_pack(operands, type)
        if opcode == "unpack":
            whole = first.made_by("pack")
            is_a_part = whole is not None and whole.operands[0].dtype.bits == type.dtype.bits
            return self.bitcast(whole.operands[attrs["index"]], type.dtype) if whole and is_a_part else None
        if opcode == "bitcast" and first.constant is not None and type.dtype.is_integer:
            return self.const(bit_pattern(first.constant, first.dtype), type.dtype)
        return super().fold(opcode, operands, type, attrs)

    def _fold_pack(self, parts: Sequence[Value], type: Type) -> Value | None:
        if all(part.constant is not None for part in parts):
            shifted = (bit_pattern(p.constant, p.dtype) << index * p.dtype.bits for index, p in enumerate(parts))
            return self.const(sum(shifted), type.dtype)
        sources = [(op.operands[0], op.attrs["index"]) for part in parts if (op := part.made_by("unpack"))]
        if len(sources) == len(parts):
            whole, start = sources[0]
            if sources == [(whole, start + index) for index in range(len(parts))] and start % len(parts) == 0:
                return self.unpack(whole, type.dtype)[int(start) // len(parts)]
        return None

    def pack(self, parts: Sequence[Value]) -> Value:
        whole = integer(sum(part.dtype.bits for part in parts))
        return self.bitcast(parts[0], whole) if len(parts) == 1 else self.emit("pack", *parts, type=whole.scalar)

    def unpack(self, whole: Value, dtype: DType) -> list[Value]:
        count = whole.dtype.bits // dtype.bits
        if count == 1:
            return [self.bitcast(whole, dtype)]
        return [self.emit("unpack", whole, type=dtype.scalar, index=index) for index in range(count)]

    def to_words(self, values: Sequence[Value]) -> list[Value]:
        """The bytes of `values`, as memory holds them: u32 words, or one narrower integer."""
        if values[0].dtype is i1:
            values = [self.emit("select", value, self.const(1, u8), self.const(0, u8)) for value in values]
        if values[0].dtype.bits == 64:
            return [word for value in values for word in self.unpack(value, u32)]
        count = 32 // values[0].dtype.bits
        return [self.pack(values[start : start + count]) for start in range(0, len(values), count)]

    def from_words(self, words: Sequence[Value], dtype: DType) -> list[Value]:
        if dtype is i1:
            return [self.apply("ne", self.cast(byte, u32), 0) for byte in self.from_words(words, u8)]
        if dtype.bits == 64:
            return [self.bitcast(self.pack(words[start : start + 2]), dtype) for start in range(0, len(words), 2)]
        return [value for word in words for value in self.unpack(word, dtype)]

    def linear(self, selector: Value, columns: Sequence[int]) -> Value:
        """The XOR of the columns that the bits of `selector` pick. Bits that move equally far move together."""
        moves: dict[int, int] = {}
        for position, column in enumerate(columns):
            for bit in range(column.bit_length()):
                if column >> bit & 1:
                    moves[bit - position] = moves.get(bit - position, 0) | 1 << position
        total = self.index(0)
        for shift, mask in moves.items():
            moved = self.apply("shl" if shift > 0 else "shr", self.apply("and", selector, mask), abs(shift))
            total = self.emit("xor", total, moved)
        return total

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = list,
        keeps: tuple[bool, bool] = (False, False),
    ) -> Sequence[Value]:
        """An `if`. Nothing is hoisted out of an arm that `keeps` its work: the other path would pay for it."""
        if condition.constant is not None:
            return (then if condition.constant else otherwise)() or []
        blocks = []
        for arm, is_kept in zip((then, otherwise), keeps, strict=True):
            with self.inside(Block(), hoist=self.hoisting and not is_kept) as block:
                self.op("yield", arm() or [])
            blocks.append(block)
        return self.op("if", [condition], [value.type for value in blocks[0].yielded], blocks).results
