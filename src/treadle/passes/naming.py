"""Gives ops what must outlast their copying: an id that a plan can name, and where their pointers lead."""

from __future__ import annotations

from treadle.analysis.flow import Flow
from treadle.analysis.queries import ACCESSES, blocks_in
from treadle.ir import Block, Builder, Function


def number_ops(function: Function) -> None:
    flow = Flow(function.body)
    for number, op in enumerate(op for op in function.walk() if op.opcode in (*ACCESSES, "dot", "for")):
        op.attrs["id"] = number
        if op.opcode in ACCESSES and (roots := flow.roots(op.operands[0])) is not None:
            op.attrs["roots"] = tuple(sorted(roots))


def name_printing_programs(function: Function) -> None:
    """Put the program's position in front of each print's operands, before a schedule can change the grid."""
    for block in blocks_in(function.body):
        builder = Builder(Block())
        for op in block.ops:
            if op.opcode == "print":
                op.operands[:0] = [builder.emit("program_id", axis=axis) for axis in range(3)]
            builder.block.ops.append(op)
        block.ops = builder.block.ops
