"""Decides which additions fuse with the product before them.

Fusing changes rounding, so it is settled once, before any schedule, and the interpreter runs the same choice.
"""

from __future__ import annotations

from treadle.analysis.queries import blocks_in, users_in
from treadle.ir import Block, Builder, Function, Op, Value


def contract(function: Function, fuse_multiplies: bool) -> None:
    users = users_in(function.body)
    for block in blocks_in(function.body):
        local = set(block.ops)  # a product from outside a loop is not worth redoing inside it
        builder = Builder(Block())
        for op in block.ops:
            builder.span = op.span
            if op.opcode in ("add", "sub"):
                for side, term in sorted(enumerate(op.operands), key=lambda pair: not pair[1].made_by("dot")):
                    if term.op in local and len(users[term]) == 1 and _fuse(builder, op, side, fuse_multiplies):
                        break
            builder.block.ops.append(op)
        block.ops = builder.block.ops


def _fuse(builder: Builder, op: Op, side: int, fuse_multiplies: bool) -> bool:
    product, addend = op.operands[side].op, op.operands[1 - side]
    assert product is not None

    def negated(value: Value) -> Value:
        return builder.emit("mul", value, builder.const(-1, value.dtype, value.shape))

    if product.opcode == "dot" and op.opcode == "add" and product.operands[2].constant == 0:
        source = product.operands[0].dtype
        if source.is_float and source.bits == 8:  # tensor cores add these coarsely: the author asked for a real sum
            return False
        op.opcode, op.operands, op.attrs, op.span = "dot", [*product.operands[:2], addend], product.attrs, product.span
        return True
    if product.opcode == "mul" and addend.dtype.is_float and fuse_multiplies:
        left, right = product.operands
        if op.opcode == "sub":
            right, addend = (negated(right), addend) if side else (right, negated(addend))
        op.opcode, op.operands = "fma", [left, right, addend]
        return True
    return False
