"""Schedules the grid. Programs are unordered, so blocks may take them in any order, and several each."""

from __future__ import annotations

from treadle.analysis.queries import Flow, holds_dot, users_in
from treadle.analysis.threads import reads_position
from treadle.analysis.trips import max_trips
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import i32, u32

GRID_PARAMETERS = 3


def obstacle_to_reordering(function: Function) -> str:
    """Why programs must start as the launch orders them, one to a block; or nothing."""
    users = users_in(function.body)
    for op in function.walk():
        if (op.opcode == "atomic" and users[op.result]) or op.attrs.get("volatile") or op.attrs.get("pure") is False:
            return f"the {op.opcode} at {op.span} may be how programs wait for each other"
        if op.opcode == "while":
            return f"the loop at {op.span} may be how programs wait for each other"
        if reads_position(op):
            return f"the assembly at {op.span} asks which block it is in"
    return ""


def unequal_work(function: Function) -> str:
    """Why programs should not be dealt to blocks in turn, or nothing."""
    flow = Flow(function.body)
    for op in function.walk():
        holds_work = op.opcode in ("for", "if") and holds_dot(op)
        varies = holds_work and not (op.opcode == "for" and max_trips(op))
        if varies and any(value.made_by("program_id") for value in flow.upstream(op.operands[:3])):
            return f"the {op.opcode} at {op.span} gives programs unequal work"
    return ""


def make_persistent(function: Function) -> None:
    """Wrap the body in a loop over this block's programs. The grid becomes three more parameters."""
    extents = [Value(i32.scalar, name=f"grid_{axis}") for axis in "xyz"]
    builder = Builder(Block([*function.params, *extents]), function.span)
    x, y, z = (builder.cast(extent, u32) for extent in extents)
    first, stride = (builder.cast(builder.emit(opcode), u32) for opcode in ("block_id", "num_blocks"))
    one, plane = builder.const(1, u32), builder.emit("mul", x, y)
    later = builder.emit("sub", builder.emit("sub", builder.emit("mul", plane, z), first), one)
    trips = builder.emit("add", builder.emit("div", later, stride), one)
    with builder.inside(Block([Value(u32.scalar, name="program")])) as body:
        program = builder.emit("add", first, builder.emit("mul", body.args[0], stride))
        row = builder.emit("div", program, x)
        ids = [builder.emit("rem", program, x), builder.emit("rem", row, y), builder.emit("div", row, y)]
        for op in function.walk():
            if op.opcode in ("program_id", "num_programs"):
                source = (ids if op.opcode == "program_id" else extents)[op.attrs["axis"]]
                op.opcode, op.operands, op.attrs = "cast", [source], {}
        body.ops += function.body.ops
    builder.op("for", [builder.const(0, u32), trips, one], blocks=[body], over_programs=True)
    builder.op("yield")
    function.body = builder.block


def _growth(value: Value, axis: int, depth: int = 16) -> int:
    """1 if `value` plainly grows with the program's position along `axis`, -1 if it shrinks, and otherwise 0."""
    op = value.op
    if op is None or not depth or op.blocks or op.opcode == "load":
        return 0
    if op.opcode == "program_id":
        return int(op.attrs["axis"] == axis)
    operands = (
        op.operands[1:]
        if op.opcode == "select"
        else op.operands[:1]
        if op.opcode in ("div", "in_range")
        else op.operands
    )
    signs = [_growth(operand, axis, depth - 1) for operand in operands] if op.opcode != "rem" else []
    total = signs[0] - signs[1] if op.opcode == "sub" else sum(signs)
    return (total > 0) - (total < 0)


def start_heaviest_first(function: Function) -> bool:
    """Reverse the axes along which loops grow longer, so that the last blocks to finish are short ones."""
    loops = [op for op in function.walk() if op.opcode == "for"]
    axes = [axis for axis in range(3) if sum(_growth(loop.operands[1], axis) for loop in loops) > 0]
    builder = Builder(Block(), function.span)
    for op in [op for op in function.walk() if op.opcode == "program_id" and op.attrs["axis"] in axes]:
        last = builder.emit("sub", builder.emit("num_programs", **op.attrs), builder.const(1, i32))
        op.opcode, op.operands, op.attrs = "sub", [last, builder.emit("program_id", **op.attrs)], {}
    function.body.ops[:0] = builder.block.ops
    return bool(axes)


def is_over_programs(op: Op) -> bool:
    return bool(op.attrs.get("over_programs"))
