"""Decides which additions fuse with the product before them: `a * b + c` is one `fma`, and `dot(a, b) + c` one dot.

Fusing changes rounding, so it is settled once, before any schedule. Safe because it only leaves out the rounding of the
product, which Triton's language allows unless `enable_fp_fusion` is off; and a dot's sum has no set order, nor any set
places at which it is rounded.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from treadle.analysis.queries import accumulated_position, blocks_in, sole_opcode, users_in
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.types import bf16, f16, f32, f64
from treadle.passes.dead_code import remove_dead_code


def fuse_products(function: Function, multiplies: bool) -> None:
    """Dots fuse unless they are of fp8. `multiplies` says whether those do."""
    users = users_in(function.body)
    for block in blocks_in(function.body):
        local = set(block.ops)  # a product from outside a loop is not worth redoing inside it
        builder = Builder(Block())
        for op in block.ops:
            builder.span = op.span
            sides = _sole_terms(op, local, users)
            if not any(_fuse_dot(op, side) for side in sides) and multiplies:
                _fuse_multiply(builder, op, sides)
            builder.block.ops.append(op)
        block.ops = builder.block.ops


def fuse_fp8_dots(function: Function, machine: Machine) -> None:
    """Where the matrix units add fp8 products coarsely, `acc += dot(a, b)` asks for a real sum, and stays."""
    if machine.adds_fp8_coarsely:
        return
    users = users_in(function.body)
    for block in blocks_in(function.body):
        local = set(block.ops)
        for op in block.ops:
            for side in _sole_terms(op, local, users):
                if _fuse_dot(op, side, of_fp8=True):
                    break
    remove_dead_code(function)


def fuse_sums_of_products(function: Function, multiplies: bool) -> None:
    """`sum(a * b)` takes both factors, so that a thread adds up its products by multiply-adds."""
    if not multiplies or not any(map(_is_wide_sum, function.walk())):
        return
    users = users_in(function.body)
    for block in blocks_in(function.body):
        local = set(block.ops)
        for op in filter(_is_wide_sum, block.ops):
            product = op.operands[0].made_by("mul")
            if product and not product.attrs and _is_sole_use(product.result, local, users):
                op.operands, op.attrs["products"] = list(product.operands), True
    remove_dead_code(function)


def _is_wide_sum(op: Op) -> bool:
    return op.opcode == "reduce" and sole_opcode(op.blocks[0]) == "add" and op.result.dtype in (f32, f64)


def _is_sole_use(term: Value, local: Container[Op | None], users: Mapping[Value, list[Op]]) -> bool:
    return term.op in local and len(users[term]) == 1


def _sole_terms(op: Op, local: Container[Op | None], users: Mapping[Value, list[Op]]) -> list[int]:
    """The sides of a sum or a difference that nothing else takes."""
    terms = op.operands if op.opcode in ("add", "sub") else ()
    return [side for side, term in enumerate(terms) if _is_sole_use(term, local, users)]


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


def _fuse_dot(op: Op, side: int, of_fp8: bool = False) -> bool:
    dot = op.operands[side].made_by("dot")
    if dot is None or op.opcode != "add" or dot.operands[2].constant != 0:
        return False
    source = dot.operands[0].dtype
    if (source.is_float and source.bits == 8) != of_fp8:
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
