"""Takes the loads of a loop out of its branches, so that they can start before their trip does.

    for i in range(n):                 for i in range(n):
        if i < used:            ->         x = load(p + i, mask=i < used)
            total += load(p + i)           if i < used: total += x

Safe because a load passes only arithmetic and other plain loads, and its mask takes the condition.
"""

from __future__ import annotations

from treadle.analysis.queries import holds_dot, is_arithmetic, is_innermost_loop
from treadle.ir import Block, Builder, Effect, Function, Op, effect_of


def speculate_loads(function: Function) -> None:
    """Not where the condition is loaded in the same trip: such a branch mostly skips much, and is known late."""
    for loop in [op for op in function.walk() if op.opcode == "for" and is_innermost_loop(op) and not holds_dot(op)]:
        (body,) = loop.blocks
        for branch in [op for op in body.ops if op.opcode == "if"]:
            if all(map(is_arithmetic, needed_by(branch, body.ops))):
                for arm in branch.blocks:
                    _free_first_loads(arm, branch, body)


def _free_first_loads(arm: Block, branch: Op, body: Block) -> None:
    for op in list(arm.ops):
        if op.opcode == "load" and effect_of(op) is Effect.READ:
            if all(map(is_arithmetic, needed_by(op, arm.ops))):
                leave_branch(op, arm, branch, body)
        elif effect_of(op) is not Effect.NONE:
            return


def needed_by(user: Op, ops: list[Op]) -> list[Op]:
    """Those of `ops` that it takes values from, directly or through arithmetic."""
    values, needed = set(user.operands), []
    for op in reversed(ops):
        if not values.isdisjoint(op.results):
            needed.append(op)
            values.update(op.operands if is_arithmetic(op) else ())
    return needed[::-1]


def leave_branch(load: Op, arm: Block, branch: Op, outer: Block) -> None:
    """Moves it, with the arithmetic that it needs, from an arm to just before the branch."""
    builder, needed, taken = Builder(Block(), load.span), needed_by(load, arm.ops), branch.operands[0]
    if arm is branch.blocks[1]:
        taken = builder.emit("xor", taken, builder.const(1, taken.dtype))
    load.operands[1] = builder.emit("and", load.operands[1], builder.broadcast(taken, load.result.shape))
    moved, position = [*needed, *builder.block.ops, load], outer.ops.index(branch)
    arm.ops = [op for op in arm.ops if op not in moved]
    outer.ops[position:position] = moved
