"""Splits each dot that the matrix unit runs in the background into its start and its wait."""

from __future__ import annotations

from itertools import count

from treadle.analysis.queries import users_in
from treadle.ir import Block, Builder, Op, Value


def split_dots(body: Block) -> None:
    users, tags = users_in(body), count()

    def wait(builder: Builder, values: list[Value], tag: int) -> dict[Value, Value]:
        op = builder.op("dot_wait", values, tag=tag, pending=0)
        op.results = [value.like(op) for value in values]
        return dict(zip(values, op.results, strict=True))

    def accumulates(dot: Op, loop: Op | None) -> int | None:
        """The position of the carried value that only `dot` uses and gives. It needs no wait until after the loop."""
        if loop is None or loop.opcode != "for" or users[dot.operands[2]] != [dot]:
            return None
        (block,) = loop.blocks
        if users[dot.result] != block.ops[-1:] or dot.operands[2] in dot.operands[:2]:
            return None
        index = block.yielded.index(dot.result)
        return index if block.args[1 + index] is dot.operands[2] else None

    def split(block: Block, owner: Op | None) -> dict[int, int]:
        """Returns the tags of the dots that are left running, by the position of their carried values."""
        builder, running = Builder(Block()), {}
        ready: dict[Value, Value] = {}
        for op in block.ops:
            builder.span = op.span
            Block(ops=[op]).substitute(ready)
            builder.block.ops.append(op)
            for inner in op.blocks:
                for index, tag in split(inner, op).items():
                    ready.update(wait(builder, [op.results[index]], tag))
            if op.opcode == "dot" and op.attrs["plan"].instruction.asynchronous:
                op.opcode, op.attrs["tag"] = "dot_start", next(tags)
                position = accumulates(op, owner)
                if position is not None:
                    running[position] = op.attrs["tag"]
                ready.update(wait(builder, [] if position is not None else [op.result], op.attrs["tag"]))
        block.ops = builder.block.ops
        return running

    split(body, None)
