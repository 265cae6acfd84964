"""Estimates registers, and from that shares an SM's among its blocks and their roles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.abi.plan import Registers
from treadle.analysis.liveness import live_tiles, registers_of
from treadle.analysis.queries import behind
from treadle.hardware.machine import Machine
from treadle.hardware.occupancy import REGISTER_STEP, blocks_by_registers
from treadle.ir import Block, Op, Value
from treadle.ir.records import Role
from treadle.layout.tensor_memory import WORDS_OF_A_MOVE

# Registers for addresses, counters and temporaries, beside the tiles: what is worth trying, and what is plenty.
MIN_FOR_SCALARS, _FOR_SCALARS = 16, 32
_FOR_OPERANDS = 64  # of dots that take them from registers
_MIN_FOR_PRODUCER, _PER_COPY, _MAX_FOR_PRODUCER = 40, 8, 120
_MAX_AFTER_REALLOCATION = 240
_MAX_BLOCKS_WITH_ROLES = 8
_AMPLE_BLOCKS, _AMPLE_THREADS = 3, 1024  # on an SM: more seldom hide more


def registers_at_dots(block: Block, with_loaded_operands: bool = True) -> int:
    """Loaded operands may be left out, as those that come through a ring are read a piece at a time."""
    peak, dots = 0, [op for op in block.walk() if op.opcode == "dot"]
    sources = {_unmoved(operand) for dot in dots for operand in dot.operands[:2]}
    streamed = set() if with_loaded_operands else {value for value in sources if value.made_by("load")}
    for op, live in live_tiles(block):
        if op.opcode in ("dot_start", "dot"):
            held = op.operands[:2] if op.opcode == "dot_start" else []
            # Arithmetic on a large fresh product needs temporaries in proportion.
            fresh = registers_of(op.result) if op.operands[2].constant == 0 else 0
            tiles = [value for value in {*live, *op.results, *held} if _unmoved(value) not in streamed]
            peak = max(peak, sum(map(registers_of, tiles)) + fresh // 64 * 16)
        elif op.opcode == "from_tensor":
            peak = max(peak, sum(map(registers_of, live)))
    return peak


def _unmoved(value: Value) -> Value:
    return behind(value, "convert", "permute", "reshape")


def carried_sums(block: Block) -> int:
    """The most registers in which one loop carries sums straight from its dots."""
    bodies = (op.blocks[0] for op in block.walk() if op.opcode == "for")
    sums = ([value for value in body.yielded if value.made_by("dot")] for body in bodies)
    return max((sum(map(registers_of, values)) for values in sums), default=0)


def next_step_down(machine: Machine, registers: int, warps: int, max_blocks: int) -> int:
    """The most registers with which more blocks fit, if more are needed and that is not far below; else 0."""
    blocks = blocks_by_registers(machine, registers, warps)
    if blocks >= max_blocks or (blocks >= _AMPLE_BLOCKS and blocks * warps * machine.lanes >= _AMPLE_THREADS):
        return 0
    limits = range(_whole_steps(registers), registers * 3 // 4 - 1, -REGISTER_STEP)
    return next((limit for limit in limits if blocks_by_registers(machine, limit, warps) > blocks), 0)


class _Needs(NamedTuple):
    """The registers of one thread."""

    tiles: int  # that the computing role's hold at its fullest dot
    computing: int
    producer: int
    at_launch: int  # the assembler wants each single instruction to fit in what a thread starts with


def share_registers(
    machine: Machine, bodies: Sequence[tuple[Role, Block]], fitting: int, max_blocks: int
) -> tuple[int, Registers] | None:
    """The most blocks, of those `fitting` by memory, that leave all roles enough; None if not even one does.

    A role after the producer gets as many as that has.
    """
    (computing, work), (producer, filling), *others = bodies
    needs = _needs(machine, work, producer, filling)
    helpers = producer._replace(reserved=producer.reserved + sum(role.reserved for role, _ in others))
    for blocks in range(min(fitting, max_blocks or _MAX_BLOCKS_WITH_ROLES), 0, -1):
        if registers := _share(machine, needs, computing, helpers, blocks):
            return blocks, registers._replace(by_role=registers.by_role + registers.by_role[1:] * len(others))
    return None


def _needs(machine: Machine, work: Block, producer: Role, filling: Block) -> _Needs:
    at_once = [_registers_of_one_instruction(op) for op in work.walk() if op.opcode in ("dot_start", "from_tensor")]
    tiles = registers_at_dots(work)
    # A thread keeps addresses for each of the vectors that it copies itself.
    pushes = [op for op in filling.walk() if op.opcode == "ring_push" and "box" not in op.attrs]
    vectors = sum(op.operands[0].type.size // op.attrs["access"].copied for op in pushes)
    copies = vectors // (producer.warps * machine.lanes)
    return _Needs(
        tiles=tiles,
        computing=tiles + MIN_FOR_SCALARS + (0 if at_once else _FOR_OPERANDS),
        producer=min(_MIN_FOR_PRODUCER + _PER_COPY * copies, _MAX_FOR_PRODUCER),
        at_launch=max(at_once, default=0) + _FOR_SCALARS,
    )


def _registers_of_one_instruction(op: Op) -> int:
    if op.opcode == "from_tensor":
        return min(registers_of(op.result), WORDS_OF_A_MOVE)
    return 1 << len(op.attrs["dot"].instruction.c.registers)


def _share(machine: Machine, needs: _Needs, computing: Role, producer: Role, blocks: int) -> Registers | None:
    warps = blocks * (computing.reserved + producer.reserved)
    warps += -warps % machine.warpgroup  # each scheduler has its own registers
    each = min(_whole_steps(machine.registers_per_sm // (warps * machine.lanes)), machine.max_registers)
    if each < needs.at_launch:
        return None
    if producer.reserved % machine.warpgroup:  # only whole warpgroups can reallocate
        return Registers(each) if blocks == 1 or each >= max(needs.computing, needs.producer) else None
    if each >= max(needs.computing + _FOR_SCALARS, needs.producer):
        return Registers(each)

    def left_for_computing(kept: int) -> int:
        gained = (each - kept) * producer.reserved // computing.reserved
        return min(_whole_steps(each + gained), _MAX_AFTER_REALLOCATION)

    own = left_for_computing(needs.producer)
    if own < needs.computing:
        # A lone block has no other way: the producer keeps the least, and the tiles at least must fit.
        own = left_for_computing(_MIN_FOR_PRODUCER)
        if blocks > 1 or own <= needs.tiles:
            return None
    left = _whole_steps(each - (own - each) * computing.reserved // producer.reserved)
    return Registers(each, (own, left) if own > each else ())


def _whole_steps(registers: int) -> int:
    return registers // REGISTER_STEP * REGISTER_STEP
