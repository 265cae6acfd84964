"""Appends ops to a block, with their result types taken from the opcode table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

from treadle.ir.attributes import Attributes
from treadle.ir.core import Block, Op, Value
from treadle.ir.opcodes import OPCODES
from treadle.ir.source import Span
from treadle.ir.types import DType, Shape, Type, tile


class Builder:
    def __init__(self, block: Block | None = None, span: Span | None = None) -> None:
        self.block = Block() if block is None else block
        self.span = span

    def op(
        self,
        opcode: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] | None = None,
        blocks: Sequence[Block] = (),
        **attrs: Unpack[Attributes],
    ) -> Op:
        if types is None:
            rule = OPCODES[opcode].rule
            assert rule is not None, f"{opcode} needs its result types stated"
            types = rule([value.type for value in operands], attrs)
        op = Op(opcode, operands, types, attrs, blocks, self.span)
        self.block.ops.append(op)
        return op

    def emit(self, opcode: str, *operands: Value, type: Type | None = None, **attrs: Unpack[Attributes]) -> Value:
        """Append an op that has one result, and return that."""
        return self.op(opcode, operands, None if type is None else [type], **attrs).results[0]

    def const(self, value: float, dtype: DType, shape: Shape = ()) -> Value:
        """`value` must be exact in a float type; an integer wraps."""
        number = float(value) if dtype.is_float else dtype.wrap(int(value))
        return self.emit("const", type=tile(dtype, shape), value=number)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.emit("cast", value, type=tile(dtype, value.shape))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.emit("bitcast", value, type=tile(dtype, value.shape))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit("broadcast", value, type=tile(value.dtype, shape))

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit("reshape", value, type=tile(value.dtype, shape))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer
