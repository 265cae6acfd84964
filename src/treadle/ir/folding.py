"""A builder that folds, shares and hoists pure ops as they are made. Both levels of the IR are built with it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

from treadle.ir.attributes import Attributes
from treadle.ir.builder import Builder
from treadle.ir.core import Block, Op, Value
from treadle.ir.opcodes import OPCODES
from treadle.ir.types import DType, Shape, Type, tile


def truncated_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": truncated_quotient,
    "rem": lambda a, b: a - truncated_quotient(a, b) * b, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max, "lt": operator.lt, "le": operator.le,
    "gt": operator.gt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne,
}  # fmt: skip
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"))
_IDENTITY = {"add": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}


class FoldingBuilder(Builder):
    """`emit` is for pure ops only, and may return an older value; `op` always appends, where it is called.

    An op that opens blocks must be appended after they are filled, so that what rose out of them precedes it.
    """

    def __init__(self, block: Block | None = None) -> None:
        super().__init__(block)
        self._blocks = [self.block]
        self._floor = 0  # the outermost of `_blocks` that a new op may rise to
        self._level: dict[Value, int] = {}
        self._known: dict[object, Value] = {}
        self._keys: list[list[object]] = [[]]

    @contextmanager
    def inside(self, block: Block, hoist: bool = False) -> Iterator[Block]:
        """Build in `block`. With `hoist`, an op that uses none of its values is placed before it instead."""
        floor, level = self._floor, len(self._blocks)
        self._blocks.append(block)
        self._keys.append([])
        self._level.update(dict.fromkeys(block.args, level))
        self.block, self._floor = block, floor if hoist else level
        try:
            yield block
        finally:
            for key in self._keys.pop():
                del self._known[key]
            self._blocks.pop()
            self.block, self._floor = self._blocks[-1], floor

    def sees(self, value: Value) -> bool:
        """Whether `value` was made in a block that is still open."""
        level = self._level.get(value, 0)
        return level < len(self._blocks) and (
            not level or value in self._blocks[level].args or value.op in self._blocks[level].ops
        )

    @property
    def hoisting(self) -> bool:
        return self._floor < len(self._blocks) - 1

    def is_hoisted(self, value: Value) -> bool:
        """Whether it was made outside all the blocks that new ops may rise out of."""
        return self._level.get(value, 0) <= self._floor

    def op(
        self,
        opcode: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] | None = None,
        blocks: Sequence[Block] = (),
        **attrs: Unpack[Attributes],
    ) -> Op:
        op = super().op(opcode, operands, types, blocks, **attrs)
        self._level.update(dict.fromkeys(op.results, len(self._blocks) - 1))
        return op

    def const(self, value: float, dtype: DType, shape: Shape = ()) -> Value:
        number = float(value) if dtype.is_float else dtype.wrap(int(value))
        key = (repr(number) if dtype.is_float else number, dtype, shape)  # -0.0 is not 0.0, and a NaN is itself
        found = self._known.get(key)
        if found is None:
            op = Op("const", (), (tile(dtype, shape),), {"value": number}, (), self.span)
            self._blocks[0].ops.append(op)
            found = self._known[key] = op.results[0]
        return found

    def emit(self, opcode: str, *operands: Value, type: Type | None = None, **attrs: Unpack[Attributes]) -> Value:
        if type is None:
            rule = OPCODES[opcode].rule
            assert rule is not None, f"{opcode} needs its result type stated"
            type = rule([value.type for value in operands], attrs)[0]
        key = (opcode, type, operands, *attrs.items())
        found = self._known.get(key)
        if found is not None:
            return found
        if operands and (found := self.fold(opcode, operands, type, attrs)) is not None:
            return found
        level, levels = self._floor, self._level
        for value in operands:
            level = max(level, levels.get(value, 0))
        op = Op(opcode, operands, (type,), attrs, (), self.span)
        self._blocks[level].ops.append(op)
        self._keys[level].append(key)
        found = self._known[key] = op.results[0]
        levels[found] = level
        return found

    def apply(self, opcode: str, left: Value, right: Value | float) -> Value:
        """A binary op whose right operand may be a Python number."""
        return self.emit(opcode, left, right if isinstance(right, Value) else self.const(right, left.dtype, left.shape))

    def fold(self, opcode: str, operands: Sequence[Value], type: Type, attrs: Attributes) -> Value | None:
        """A simpler value that equals the op, bit for bit, if there is one."""
        first = operands[0]
        if opcode in _ON_INTEGERS:
            return self._fold_integers(opcode, first, operands[1], type) if first.dtype.is_integer else None
        if opcode in ("cast", "bitcast"):
            return self._fold_cast(opcode, first, type)
        if opcode == "permute" and (simpler := self._fold_permute(first, attrs["order"])):
            return simpler
        if opcode in ("broadcast", "reshape", "permute", "sample", "hint"):
            return self._fold_view(opcode, first, type)
        if opcode == "select" and (first.constant is not None or operands[1] is operands[2]):
            return operands[1 if first.constant else 2]
        if opcode in ("in_range", "copy") and first.constant is not None:
            return first
        return first if opcode == "addptr" and operands[1].constant == 0 else None

    def _fold_cast(self, opcode: str, source: Value, type: Type) -> Value | None:
        number = source.constant
        if source.type is type:
            return source
        if number is not None and source.dtype.is_integer and type.dtype.is_integer:
            return self.const(number, type.dtype, type.shape)
        # Every float of 16 bits or more holds the integers up to 256.
        is_small = number is not None and source.dtype.is_integer and abs(number) <= 256 and type.dtype.bits > 8
        if (number in (0, 1) or is_small) and opcode == "cast" and (type.dtype.is_float or type.dtype.is_integer):
            return self.const(number, type.dtype, type.shape)
        if opcode == "bitcast" and (inner := source.made_by("bitcast")):
            return self.emit(opcode, inner.operands[0], type=type)
        return None

    def _fold_permute(self, source: Value, order: Sequence[int]) -> Value | None:
        if list(order) == sorted(order):
            return source
        if inner := source.made_by("permute"):
            return self.emit("permute", *inner.operands, order=tuple(inner.attrs["order"][axis] for axis in order))
        return None

    def _fold_view(self, opcode: str, source: Value, type: Type) -> Value | None:
        if source.constant is not None:
            return self.const(source.constant, type.dtype, type.shape)
        if opcode != "hint" and (inner := source.made_by("broadcast")) and not inner.operands[0].shape:
            return self.broadcast(inner.operands[0], type.shape)
        if opcode not in ("broadcast", "reshape"):
            return None
        if inner := source.made_by(opcode):
            return self.emit(opcode, inner.operands[0], type=type)
        return source if source.type is type else None

    def _fold_unknown_right(self, opcode: str, left: Value, right: Value, type: Type) -> Value | None:
        if left.constant is not None and opcode in _COMMUTATIVE:
            return self.emit(opcode, right, left, type=type)
        if opcode == "sub" and (inner := left.made_by("add")) and inner.operands[0] is right:
            return inner.operands[1]
        if opcode == "sub" and left is right:
            return self.const(0, left.dtype, type.shape)
        return left if left is right and opcode in ("and", "or", "min", "max") else None

    def _fold_integers(self, opcode: str, left: Value, right: Value, type: Type) -> Value | None:
        a, b, dtype = left.constant, right.constant, left.dtype
        if b is None:
            return self._fold_unknown_right(opcode, left, right, type)
        undefined = (opcode in ("div", "rem") and b == 0) or (opcode in ("shl", "shr") and not 0 <= b < dtype.bits)
        if undefined:
            return None
        if a is not None:
            return self.const(_ON_INTEGERS[opcode](a, b), type.dtype, type.shape)
        ones = dtype.wrap(-1)
        if _IDENTITY.get(opcode) == b or (opcode == "and" and b == ones):
            return left
        if (opcode in ("mul", "and") and b == 0) or (opcode == "or" and b == ones):
            return right
        if opcode == "rem" and b == 1:
            return self.const(0, dtype, type.shape)
        return self.apply("add", left, -b) if opcode == "sub" else None
