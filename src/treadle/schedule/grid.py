"""Maps programs to blocks. Programs are unordered, so blocks may take them in any order, and several each."""

from __future__ import annotations

from treadle.abi.contract import FEW_PROGRAMS
from treadle.analysis.threads import reads_position
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import i32, u32
from treadle.schedule.facts import KernelFacts, Obstacle, refusal
from treadle.schedule.scheduling import Scheduling

GRID_PARAMETERS = 3


def obstacle_to_reordering(facts: KernelFacts) -> Obstacle | None:
    """Why programs must start as the launch orders them, one to a block.

    Safe because a program can wait for another only by an op that is listed here.
    """
    for op in facts.function.walk():
        observes = op.opcode == "atomic" and facts.users[op.result]
        if observes or op.attrs.get("volatile") or op.attrs.get("pure") is False:
            return Obstacle(f"the {op.opcode} at {op.span} may be how programs wait for each other")
        if op.opcode == "while":
            return Obstacle(f"the loop at {op.span} may be how programs wait for each other")
        if reads_position(op):
            return Obstacle(f"the assembly at {op.span} asks which block it is in")
    return None


def obstacle_to_persistence(facts: KernelFacts) -> Obstacle | None:
    if FEW_PROGRAMS in facts.waived:
        return Obstacle("the grid has more programs than a block can count")
    return obstacle_to_reordering(facts)


def map_programs_to_blocks(function: Function, scheduling: Scheduling) -> None:
    grid, facts = scheduling.plan.grid, scheduling.facts
    if grid.reversed_axes:
        if obstacle := obstacle_to_reordering(facts):
            raise refusal(function, "starts the last programs first", obstacle)
        _reverse(function, grid.reversed_axes)
    if grid.persistent:
        if obstacle := obstacle_to_persistence(facts):
            raise refusal(function, "has a persistent grid", obstacle)
        _make_persistent(function)


def _reverse(function: Function, axes: tuple[int, ...]) -> None:
    builder = Builder(Block(), function.span)
    for op in [op for op in function.walk() if op.opcode == "program_id" and op.attrs["axis"] in axes]:
        last = builder.emit("sub", builder.emit("num_programs", **op.attrs), builder.const(1, i32))
        op.opcode, op.operands, op.attrs = "sub", [last, builder.emit("program_id", **op.attrs)], {}
    function.body.ops[:0] = builder.block.ops


def _make_persistent(function: Function) -> None:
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


def is_over_programs(op: Op) -> bool:
    return bool(op.attrs.get("over_programs"))
