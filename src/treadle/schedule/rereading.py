"""Keeps a dot's operand that no trip changes in shared memory, where it would hold registers all through the loop.

q = convert loaded                  view = to_shared loaded
for ...:                     ->     for ...:
    dot q, k                            dot (from_shared view), k
"""

from __future__ import annotations

from collections.abc import Iterator

from treadle.analysis.queries import blocks_in, is_innermost_loop
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.layouts import swizzled
from treadle.schedule.scheduling import Scheduling


def invariant_operands(function: Function) -> Iterator[tuple[Op, int]]:
    """Each dot of an innermost loop, with the index of an operand that was converted for it before the loop."""
    for loop in function.walk():
        if loop.opcode != "for" or not is_innermost_loop(loop):
            continue
        inside = dict.fromkeys(loop.walk())
        for dot in (op for op in inside if op.opcode == "dot" and not op.attrs["dot"].scalar):
            for index, operand in enumerate(dot.operands[:2]):
                convert = operand.made_by("convert")
                if convert and convert not in inside and convert.operands[0].layout is not None:
                    yield dot, index


def reread_operands(function: Function, scheduling: Scheduling) -> None:
    if not scheduling.plan.rereads_operands:
        return
    homes = {op: block for block in blocks_in(function.body) for op in block.ops}
    views: dict[Value, Value] = {}
    for dot, index in list(invariant_operands(function)):
        held = dot.operands[index]
        assert held.op is not None
        if held not in views:
            views[held] = _written(held.op, k_axis=len(held.shape) - 1 - index, block=homes[held.op])
        builder = Builder(Block(), dot.span)
        read = dot.operands[index] = builder.emit("from_shared", views[held])
        read.layout, read.name = held.layout, held.name
        _insert_before(dot, builder, homes[dot])


def _written(convert: Op, k_axis: int, block: Block) -> Value:
    builder, (source,) = Builder(Block(), convert.span), convert.operands
    view = builder.emit("to_shared", source, layout=source.register_layout)
    view.layout, view.name = swizzled(source.shape, k_axis, source.dtype.bytes), source.name
    _insert_before(convert, builder, block)
    return view


def _insert_before(op: Op, builder: Builder, block: Block) -> None:
    position = block.ops.index(op)
    block.ops[position:position] = builder.block.ops
