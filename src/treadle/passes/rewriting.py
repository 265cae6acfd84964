"""Changes ops in place, so that their results stay the values that their users and the analyses know."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir import Block, Builder, Op, Value


def rewrite_in_order(block: Block, rewrite: Callable[[Builder, Op], None]) -> None:
    """Call `rewrite` for each op, nested ones too. What it builds goes before that op."""
    builder = Builder(Block())
    for op in block.ops:
        for inner in op.blocks:
            rewrite_in_order(inner, rewrite)
        builder.span = op.span
        rewrite(builder, op)
        builder.block.ops.append(op)
    block.ops = builder.block.ops


def stand_for(op: Op, value: Value) -> None:
    """Make `op` only pass on `value`. `simplify` then removes it."""
    op.opcode, op.operands, op.attrs = "reshape", [value], {}
