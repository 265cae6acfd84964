"""Builds thread IR. It tracks which bits of each integer may be set, and moves constants outward.

Together these turn the addresses of a tile's registers into one base and immediate offsets, even through the
32-bit arithmetic that kernels write, and decide masks that hold for all threads or none.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from treadle.errors import CompilationError
from treadle.ir import Attributes, Block, DType, Type, Value
from treadle.ir.folding import FoldingBuilder
from treadle.ir.types import i1, i32, integer, u8, u32
from treadle.lower.division import quotient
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


def split_constant(value: Value) -> tuple[Value, int]:
    """`value` as something plus a number."""
    op = value.op
    if op is not None and op.opcode == "add" and value.dtype.is_integer and op.operands[1].constant is not None:
        return op.operands[0], op.operands[1].constant
    return value, 0


class ThreadBuilder(FoldingBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._bits: dict[Value, int] = {}
        self.alike: dict[Value, Uniform] = {}  # what several threads must hold alike, for the simulator to check
        self.ranges: dict[Value, tuple[int, int]] = {}  # of the parameters that the variant is specialised on

    def index(self, number: int) -> Value:
        return self.const(number, i32)

    @property
    def true(self) -> Value:
        return self.const(1, i1)

    def negation(self, condition: Value) -> Value:
        return self.apply("xor", condition, 1)

    def assume_bits(self, value: Value, mask: int) -> Value:
        self._bits[value] = self.bits(value) & mask
        return value

    def loop_index(self, index: Value, lower: Value, upper: Value, step: Value) -> Value:
        """`index`, known not to be negative if its loop counts up from a number that is not.

        Safe because that is said of a copy. `index` itself may be any older value, such as the step. And a copy
        that is made for an iteration which the loop does not have reaches nothing that has an effect.
        """
        if index.dtype.kind != "int" or not self.is_nonnegative(lower) or not self.is_nonnegative(step):
            return index
        if self.is_nonnegative(index) or index.constant is not None:
            return index
        return self.assume_bits(self.emit("copy", index), self.bits(index) & index.dtype.limits[1])

    def is_nonnegative(self, value: Value) -> bool:
        return self.bits(value) <= value.dtype.limits[1]

    def bits(self, value: Value) -> int:
        """The bits that may be set."""
        found = self._bits.get(value)
        if found is None:
            found = self._bits[value] = self._find_bits(value) & ((1 << value.dtype.bits) - 1)
        return found

    def _find_bits(self, value: Value) -> int:
        op = value.op
        if op is None or not value.dtype.is_integer:
            return -1
        if op.opcode == "const":
            return int(op.attrs["value"])
        known = [self._bits.get(v, -1) if v.constant is None else self.bits(v) for v in op.operands[:3]]
        if op.opcode == "cast" and op.operands[0].dtype.is_integer:
            source = op.operands[0].dtype
            mask = known[0] & ((1 << source.bits) - 1)
            return source.wrap(mask)
        if op.opcode == "select":
            return known[1] | known[2]
        if len(known) != 2 or op.opcode not in ("and", "or", "xor", "add", "mul", "shl", "shr"):
            return -1
        a, b = (mask & ((1 << value.dtype.bits) - 1) for mask in known)
        if op.opcode == "and":
            return a & b
        if op.opcode in ("or", "xor") or (op.opcode == "add" and not a & b):
            return a | b
        if op.opcode == "add":
            return ((1 << (a + b).bit_length()) - 1) & -((a | b) & -(a | b))
        if op.opcode == "mul":
            return a * b if not b & (b - 1) else ((1 << (a * b).bit_length()) - 1) & -((a & -a) * (b & -b))
        if op.operands[1].constant is None or b >= value.dtype.bits:
            return -1
        return a << b if op.opcode == "shl" else value.dtype.wrap(a) >> b

    def emit(self, opcode: str, *operands: Value, type: Type | None = None, **attrs: Unpack[Attributes]) -> Value:
        value = super().emit(opcode, *operands, type=type, **attrs)
        if len(self._level) > MAX_VALUES:
            advice = "use smaller tiles, more warps or less unrolling"
            raise CompilationError(
                f"by here, each thread would compute over {MAX_VALUES:,} values: {advice}", self.span
            )
        if value.type.dtype.is_integer and value not in self._bits:
            self.bits(value)  # now, while its operands' are known, so that finding them never recurses
        return value

    def _range(self, value: Value) -> tuple[int, int]:
        if value in self.ranges:
            return self.ranges[value]
        if value.constant is not None:
            return value.constant, value.constant
        base, number = split_constant(value)
        most, (low, high) = self.bits(base), value.dtype.limits
        return (number, number + most) if number + most <= high and most <= high else (low, high)

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        folded = super().fold(opcode, operands, type, attrs)
        if folded is not None:
            return folded
        first = operands[0]
        if opcode == "pack":
            return self._fold_pack(operands, type)
        if opcode == "unpack":
            whole = first.made_by("pack")
            if whole and whole.operands[0].dtype.bits == type.dtype.bits:
                return self.bitcast(whole.operands[attrs["index"]], type.dtype)
        elif opcode == "bitcast" and first.constant is not None and type.dtype.is_integer:
            return self.const(bit_pattern(first.constant, first.dtype), type.dtype)
        elif first.dtype.is_integer and first.dtype.bits >= 32 and opcode != "select":
            return self._fold_index(opcode, operands, type.dtype)
        return None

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

    def _fold_index(self, opcode: str, operands: Sequence[Value], dtype: DType) -> Value | None:
        left, right = operands[0], operands[-1]
        (x, c), number = split_constant(left), right.constant
        narrows = opcode == "cast" and dtype.is_integer and dtype.bits <= left.dtype.bits
        if narrows and (inner := left.made_by("cast")) and inner.operands[0].dtype.is_integer:
            return self.cast(inner.operands[0], dtype)
        if opcode == "cast" and c and dtype.is_integer and dtype.bits >= 32:
            no_carry = (c > 0 and not c & self.bits(x)) or self._range(left) != left.dtype.limits
            if dtype.bits <= left.dtype.bits or no_carry:
                return self.apply("add", self.cast(x, dtype), c)
        if opcode in ("lt", "le", "gt", "ge"):
            (low, high), (other_low, other_high) = map(self._range, operands[:: 1 if opcode[0] == "l" else -1])
            slack = opcode[1] == "e"
            if high < other_low + slack or low >= other_high + slack:
                return self.const(high < other_low + slack, i1)
        if opcode in ("add", "sub"):
            y, d = split_constant(right)
            if number is not None:
                return self.apply("add", x, c + number) if c else None
            if c or d:
                return self.apply("add", self.emit(opcode, x, y), c + d if opcode == "add" else c - d)
        if opcode in ("or", "xor") and not self.bits(left) & self.bits(right):
            return self.emit("add", left, right)
        if number is None or len(operands) != 2:
            return None
        if opcode == "shl" and 0 <= number < dtype.bits:
            return self.apply("mul", left, 1 << number)
        if opcode == "mul" and c:
            return self.apply("add", self.apply("mul", x, number), c * number)
        if opcode == "mul" and (inner := left.made_by("mul")) and inner.operands[1].constant is not None:
            return self.apply("mul", inner.operands[0], inner.operands[1].constant * number)
        possible = self.bits(left)
        if opcode in ("div", "rem") and number > 1:
            never_negative = self.is_nonnegative(left)
            if opcode == "rem" and never_negative and not number & (number - 1):
                return self.apply("and", left, number - 1)
            whole = quotient(self, left, number, never_negative)
            return (
                whole if whole is None or opcode == "div" else self.emit("sub", left, self.apply("mul", whole, number))
            )
        separate = c > 0 and not c & self.bits(x)
        if opcode == "and":
            if not possible & ~number or not possible & number:
                return left if possible & number else self.const(0, dtype)
            if separate or (c and number > 0 and not c & ((1 << number.bit_length()) - 1)):
                return self.apply("add", self.apply("and", x, number), c & number)
        if opcode == "shr" and 0 <= number < dtype.bits:
            if not possible >> number:
                return self.const(0, dtype)
            if separate:
                return self.apply("add", self.apply("shr", x, number), c >> number)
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
            total = self.emit(
                "xor", total, self.apply("shl" if shift > 0 else "shr", self.apply("and", selector, mask), abs(shift))
            )
        return total

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = list,
        rare: tuple[bool, bool] = (False, False),
    ) -> Sequence[Value]:
        """An `if`. Nothing is hoisted out of a `rare` arm, where it would take registers from the common path."""
        if condition.constant is not None:
            return (then if condition.constant else otherwise)() or []
        blocks = []
        for arm, seldom in zip((then, otherwise), rare, strict=True):
            with self.inside(Block(), hoist=self.hoisting and not seldom) as block:
                self.op("yield", arm() or [])
            blocks.append(block)
        return self.op("if", [condition], [value.type for value in blocks[0].yielded], blocks).results
