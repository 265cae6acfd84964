"""The passes that hold for every target and every launch. The interpreter runs what they leave."""

from __future__ import annotations

from treadle.analysis.queries import blocks_in, users_in
from treadle.ir import Block, Builder, Function
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.fusion import contract
from treadle.passes.induction import count_loops
from treadle.passes.simplify import simplify


def prepare(function: Function, fuse_multiplies: bool) -> None:
    simplify(function)
    count_loops(function)
    simplify(function)
    contract(function, fuse_multiplies)
    _weaken_unused_atomics(function)
    remove_dead_code(function.body)


def _weaken_unused_atomics(function: Function) -> None:
    """A program that looks at no atomic or volatile value learns nothing of others, so has nothing to acquire."""
    users = users_in(function.body)
    atomics = [op for op in function.walk() if op.opcode == "atomic"]
    polls = any(op.attrs.get("volatile") or op.opcode in ("while", "inline_asm") for op in function.walk())
    if not polls and not any(users[op.result] for op in atomics):
        for op in atomics:
            op.attrs["sem"] = "release" if op.attrs["sem"] == "acq_rel" else op.attrs["sem"]


def name_printing_programs(function: Function) -> None:
    """Put the program's position in front of each print's operands, before a schedule can change the grid."""
    for block in blocks_in(function.body):
        builder = Builder(Block())
        for op in block.ops:
            if op.opcode == "print":
                op.operands[:0] = [builder.emit("program_id", axis=axis) for axis in range(3)]
            builder.block.ops.append(op)
        block.ops = builder.block.ops
