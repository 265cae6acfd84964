"""Decides which additions fuse with the product before them: `a * b + c` is one `fma`, and `dot(a, b) + c` one dot.

Fusing changes rounding, so it is settled once, before any schedule. Safe because it only leaves out the rounding of the
product, which Triton's language allows unless `enable_fp_fusion` is off; and a dot's sum has no set order, nor any set
places at which it is rounded.
"""

from __future__ import annotations

from treadle.analysis.queries import accumulated_position, blocks_in, users_in
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.types import bf16, f16, f32


def fuse_products(function: Function, multiplies: bool) -> None:
    """Dots always fuse. `multiplies` says whether those do."""
    users = users_in(function.body)
    for block in blocks_in(function.body):
        local = set(block.ops)  # a product from outside a loop is not worth redoing inside it
        builder = Builder(Block())
        for op in block.ops:
            builder.span = op.span
            if op.opcode in ("add", "sub"):
                sides = [side for side, term in enumerate(op.operands) if term.op in local and len(users[term]) == 1]
                if not any(_fuse_dot(op, side) for side in sides) and multiplies:
                    _fuse_multiply(builder, op, sides)
            builder.block.ops.append(op)
        block.ops = builder.block.ops


def keep_sums_wide(function: Function) -> None:
    """A total of 16 bits to which a loop only adds dots is carried in f32, as the tensor cores give it."""
    users = users_in(function.body)
    for block in blocks_in(function.body):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            dots = [op for op in loop.blocks[0].ops if op.opcode == "dot" and op.result.dtype in (f16, bf16)]
            for dot in dots:
                if (position := accumulated_position(dot, loop, users)) is not None:
                    _carry_in_f32(block, loop, dot, position)


def _carry_in_f32(block: Block, loop: Op, dot: Op, position: int) -> None:
    before, after, total = Builder(Block(), loop.span), Builder(Block(), loop.span), loop.results[position]
    loop.operands[3 + position] = before.cast(loop.operands[3 + position], f32)
    narrow = total.dtype
    total.type = dot.result.type = dot.operands[2].type = tile(f32, total.shape)
    block.substitute({total: after.cast(total, narrow)})
    at = block.ops.index(loop)
    block.ops[at : at + 1] = [*before.block.ops, loop, *after.block.ops]


def _fuse_dot(op: Op, side: int) -> bool:
    dot = op.operands[side].made_by("dot")
    if dot is None or op.opcode != "add" or dot.operands[2].constant != 0:
        return False
    source = dot.operands[0].dtype
    if source.is_float and source.bits == 8:  # tensor cores add these coarsely: the author asked for a real sum
        return False
    a, b, _, *scales = dot.operands
    op.opcode, op.operands, op.attrs, op.span = "dot", [a, b, op.operands[1 - side], *scales], dot.attrs, dot.span
    return True


def _fuse_multiply(builder: Builder, op: Op, sides: list[int]) -> None:
    def negated(value: Value) -> Value:
        return builder.emit("mul", value, builder.const(-1, value.dtype, value.shape))

    for side in sides:
        product, addend = op.operands[side].made_by("mul"), op.operands[1 - side]
        if product is None or not addend.dtype.is_float:
            continue
        left, right = product.operands
        if op.opcode == "sub" and side == 1:
            right = negated(right)
        elif op.opcode == "sub":
            addend = negated(addend)
        op.opcode, op.operands = "fma", [left, right, addend]
        return
