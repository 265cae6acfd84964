"""Maps programs to blocks. Programs are unordered, so blocks may take them in any order, and several each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from treadle.abi.contract import FEW_PROGRAMS, OWN_LAUNCHER, Guards
from treadle.abi.plan import GridPlan
from treadle.analysis.lockstep import obstacle_to_lockstep
from treadle.analysis.queries import users_in
from treadle.analysis.threads import only_orders_launches, reads_position
from treadle.hardware.machine import Machine
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.types import i32, u32
from treadle.passes.positions import add_grid_parameters, drop_early_releases
from treadle.schedule.facts import KernelFacts, Obstacle, refusal
from treadle.schedule.scheduling import Scheduling


def obstacle_to_reordering(function: Function) -> Obstacle | None:
    """Why programs must start as the launch orders them, one to a block.

    Safe because a program can wait for another only by an op that is listed here.
    """
    users = users_in(function.body)
    for op in function.walk():
        observes = op.opcode == "atomic" and users[op.result]
        if observes or op.attrs.get("volatile") or (op.attrs.get("pure") is False and not only_orders_launches(op)):
            return Obstacle(f"the {op.opcode} at {op.span} may be how programs wait for each other")
        if op.opcode == "while":
            return Obstacle(f"the loop at {op.span} may be how programs wait for each other")
        if reads_position(op):
            return Obstacle(f"the assembly at {op.span} asks which block it is in")
    return None


def _obstacle_to_turns(function: Function, waived: Guards) -> Obstacle | None:
    """Why a block cannot run several programs, one after the other."""
    if OWN_LAUNCHER in waived:
        return Obstacle("another launcher would not pass the grid")
    return obstacle_to_reordering(function)


def obstacle_to_persistence(function: Function, waived: Guards) -> Obstacle | None:
    if FEW_PROGRAMS in waived:
        return Obstacle("the grid has more programs than a block can count")
    return _obstacle_to_turns(function, waived)


def obstacle_to_sharing(facts: KernelFacts, share: GridPlan) -> Obstacle | None:
    """Why a block cannot have these programs. `facts` are those of one program."""
    if share.along not in range(3) or min(share.packed, share.in_turn) != 1:
        return Obstacle("a block has programs along axis 0, 1 or 2, either side by side or in turn")
    threads = warps_of_a_block(facts.machine, facts.warps, share.packed) * facts.machine.lanes
    if share.packed.bit_count() != 1 or share.packed > threads:
        return Obstacle("programs side by side must be a power of two, and have a thread each")
    if share.packed > 1 and (found := obstacle_to_lockstep(facts.function, share.along)):
        op, reason = found
        return Obstacle(f"the {op.opcode} at {op.span} {reason}")
    return _obstacle_to_turns(facts.function, facts.waived) if share.is_a_parameter else None


def warps_of_a_block(machine: Machine, warps: int, packed: int) -> int:
    """In which so many programs, of so many warps each, run side by side."""
    return max(warps, machine.schedulers) if packed > 1 else warps


def obstacle_to_dependence(facts: KernelFacts) -> Obstacle | None:
    """Safe because each thread waits for the launch before, ahead of its first access to global memory."""
    if not facts.machine.has_dependent_launch:
        return Obstacle("the chip has no such launches")
    return Obstacle("another launcher would not ask for it") if OWN_LAUNCHER in facts.waived else None


def map_programs_to_blocks(function: Function, scheduling: Scheduling) -> None:
    """A block's share has been found legal. Programs that run side by side were packed before the layouts."""
    grid, facts = scheduling.plan.grid, scheduling.facts
    if grid.dependent and (obstacle := obstacle_to_dependence(facts)):
        raise refusal(function, "has a dependent launch", obstacle)
    if grid.reversed_axes:
        if obstacle := obstacle_to_reordering(facts.function):
            raise refusal(function, "starts the last programs first", obstacle)
        _reverse(function, grid.reversed_axes)
    if grid.persistent:
        if obstacle := obstacle_to_persistence(facts.function, facts.waived):
            raise refusal(function, "has a persistent grid", obstacle)
        _loop_over_programs(function, _of_a_resident_block)
    if grid.in_turn > 1:
        _loop_over_programs(function, partial(_along_one_axis, grid.along))


def _reverse(function: Function, axes: tuple[int, ...]) -> None:
    builder = Builder(Block(), function.span)
    for op in [op for op in function.walk() if op.opcode == "program_id" and op.attrs["axis"] in axes]:
        last = builder.emit("sub", builder.emit("num_programs", **op.attrs), builder.const(1, i32))
        op.opcode, op.operands, op.attrs = "sub", [last, builder.emit("program_id", **op.attrs)], {}
    function.body.ops[:0] = builder.block.ops


class _Share(NamedTuple):
    """A block's programs are the numbers `first`, `first + stride` and so on, below `end`."""

    first: Value
    stride: Value
    end: Value
    position: Callable[[Value], list[Value]]  # of the program with a number


def _of_a_resident_block(builder: Builder, extents: list[Value]) -> _Share:
    x, y, z = extents

    def position(program: Value) -> list[Value]:
        row = builder.emit("div", program, x)
        return [builder.emit("rem", program, x), builder.emit("rem", row, y), builder.emit("div", row, y)]

    first, stride = (builder.cast(builder.emit(opcode), u32) for opcode in ("block_id", "num_blocks"))
    return _Share(first, stride, builder.emit("mul", builder.emit("mul", x, y), z), position)


def _along_one_axis(axis: int, builder: Builder, extents: list[Value]) -> _Share:
    """Programs that return early come in runs. A stride gives each block its part of those that do not."""
    block = [builder.cast(builder.emit("program_id", axis=each), u32) for each in range(3)]
    stride = builder.cast(builder.emit("num_programs", axis=axis), u32)
    return _Share(block[axis], stride, extents[axis], lambda program: [*block[:axis], program, *block[axis + 1 :]])


def _loop_over_programs(function: Function, share_of: Callable[[Builder, list[Value]], _Share]) -> None:
    drop_early_releases(function)
    extents = add_grid_parameters(function)
    builder = Builder(Block(function.params), function.span)
    share, one = share_of(builder, [builder.cast(extent, u32) for extent in extents]), builder.const(1, u32)
    later = builder.emit("sub", builder.emit("sub", share.end, share.first), one)
    trips = builder.emit("add", builder.emit("div", later, share.stride), one)
    with builder.inside(Block([Value(u32.scalar, name="program")])) as body:
        ids = share.position(builder.emit("add", share.first, builder.emit("mul", body.args[0], share.stride)))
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
