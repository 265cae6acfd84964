"""Estimates of registers, and from them how many blocks share a processor and what each role gets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from operator import itemgetter

from treadle.abi.options import Options
from treadle.analysis.queries import behind
from treadle.analysis.threads import counts_computing_warps
from treadle.hardware.machine import Machine
from treadle.ir import Block, Function, Op, Value
from treadle.ir.opcodes import LOOPS
from treadle.layout.rules import registers_of
from treadle.schedule.kernel import KernelSchedule
from treadle.targets.base import Budget

# Registers for addresses, counters and temporaries, beside the tiles: what is worth trying, and what is plenty.
_MIN_FOR_SCALARS, _FOR_SCALARS = 16, 32
_FOR_OPERANDS = 64  # of dots that take them from registers
_PRODUCER, _PER_COPY, _MAX_FOR_PRODUCER = 40, 8, 120
_MAX_AFTER_HANDOVER, _STEP = 240, 8
_MAX_BLOCKS_WITH_ROLES = 8
_AMPLE_BLOCKS, _AMPLE_THREADS = 3, 1024  # on a processor: more seldom hide more


def _live_tiles(block: Block, live_after: Set[Value] = frozenset()) -> Iterator[tuple[Op, Set[Value]]]:
    """Each op, the last first, with the tiles that hold registers after it. The set changes as the walk goes on."""

    def holders(values: Iterable[Value]) -> set[Value]:
        return {behind(value, "broadcast", "reshape", "permute") for value in values if value.layout is not None}

    live = set(live_after)
    for op in reversed(block.ops):
        yield op, live
        live -= set(op.results)
        captured = set(op.inputs()) - set(op.operands) if op.opcode in LOOPS else set()
        for inner in op.blocks:
            yield from _live_tiles(inner, live | holders(captured))
        live |= holders(op.inputs())


def fullest(block: Block, *opcodes: str) -> tuple[int, frozenset[Value]]:
    """The most registers that tiles hold after any op of these kinds, and those tiles."""
    sets = (frozenset(live) for op, live in _live_tiles(block) if op.opcode in opcodes)
    return max(((sum(map(registers_of, live)), live) for live in sets), key=itemgetter(0), default=(0, frozenset()))


def registers_at_dots(block: Block) -> int:
    peak = 0
    for op, live in _live_tiles(block):
        if op.opcode in ("dot_start", "dot"):
            held = op.operands[:1] if op.opcode == "dot_start" else []
            # Arithmetic on a large fresh product needs temporaries in proportion.
            fresh = registers_of(op.result) if op.operands[2].constant == 0 else 0
            peak = max(peak, sum(map(registers_of, {*live, *op.results, *held})) + fresh // 64 * 16)
    return peak


def has_room_to_double(machine: Machine, options: Options) -> bool:
    """Whether twice the warps would each still have all the registers that a thread can have."""
    return 2 * options.num_warps * machine.lanes * machine.max_registers <= machine.registers_per_sm


def overflow(function: Function, machine: Machine, options: Options) -> int:
    """The registers that tiles need, if no thread can have that many and more warps would help.

    This looks at no schedule, so switching a mechanism off cannot change the layouts, and with them the results.
    Loads count only where there are no dots, whose operands may well never pass through registers.
    """
    if not has_room_to_double(machine, options) or counts_computing_warps(function) or options.maxnreg:
        return 0
    needed = registers_at_dots(function.body) or fullest(function.body, "load")[0]
    return needed if needed > machine.max_registers else 0


def _producer_registers(block: Block, threads: int) -> int:
    """A thread keeps addresses for each of the vectors that it copies itself."""
    pushes = [op for op in block.walk() if op.opcode == "ring_push" and "box" not in op.attrs]
    vectors = sum(op.operands[0].type.size // op.attrs["access"].width for op in pushes) // threads
    return min(_PRODUCER + _PER_COPY * vectors, _MAX_FOR_PRODUCER)


def memory_of_each(machine: Machine, blocks: int) -> int:
    """The most shared memory with which that many blocks fit."""
    return machine.shared_per_sm // blocks - (machine.shared_per_sm - machine.shared_per_block)


def blocks_by_memory(machine: Machine, shared_bytes: int, threads: int) -> int:
    overhead = machine.shared_per_sm - machine.shared_per_block
    by_memory = machine.shared_per_sm // max(shared_bytes + overhead, 1)
    return max(min(by_memory, machine.threads_per_sm // threads), 1)


def blocks_by_registers(machine: Machine, registers: int, warps: int) -> int:
    """Each of a group's warps has a scheduler, and each scheduler its own registers."""
    allotted = -(-registers // _STEP) * _STEP * machine.lanes
    return machine.registers_per_sm // machine.warpgroup // allotted * machine.warpgroup // warps


def next_step_down(machine: Machine, registers: int, warps: int, max_blocks: int) -> int:
    """The most registers with which more blocks fit, if more are needed and that is not far below; else 0."""
    blocks = blocks_by_registers(machine, registers, warps)
    if blocks >= max_blocks or (blocks >= _AMPLE_BLOCKS and blocks * warps * machine.lanes >= _AMPLE_THREADS):
        return 0
    limits = range(registers // _STEP * _STEP, registers * 3 // 4 - 1, -_STEP)
    return next((limit for limit in limits if blocks_by_registers(machine, limit, warps) > blocks), 0)


def share_registers(
    machine: Machine, schedule: KernelSchedule, body: Block, max_blocks: int
) -> tuple[int, Budget] | None:
    """The most blocks that leave both roles enough registers, and their budget; None if not even one does."""
    (computing, producer), (work, filling) = schedule.roles, body.ops[0].blocks
    plans = [op.attrs["plan"] for op in work.walk() if op.opcode == "dot_start"]
    tiles = registers_at_dots(work)
    wanted = tiles + _MIN_FOR_SCALARS + (0 if plans else _FOR_OPERANDS)
    for_producer = _producer_registers(filling, producer.warps * machine.lanes)
    # The assembler wants each single instruction to fit in what a thread has at the launch.
    widest = max((1 << len(plan.instruction.c.registers) for plan in plans), default=0) + _FOR_SCALARS

    def whole_steps(registers: int) -> int:
        return registers // _STEP * _STEP

    for blocks in range(min(max_blocks, schedule.plan.blocks or _MAX_BLOCKS_WITH_ROLES), 0, -1):
        warps = (
            -(-blocks * schedule.warps // machine.warpgroup) * machine.warpgroup
        )  # each scheduler has its own registers
        each = machine.registers_per_sm // (warps * machine.lanes)
        each = min(whole_steps(each), machine.max_registers)
        if each < widest:
            continue
        hands_over = not producer.reserved % machine.warpgroup
        if each >= max(wanted + _FOR_SCALARS * hands_over, for_producer) or (blocks == 1 and not hands_over):
            return blocks, Budget(each)
        for kept in (for_producer, _PRODUCER)[: 1 + (blocks == 1)] if hands_over else ():
            most = min(whole_steps(each + (each - kept) * producer.reserved // computing.reserved), _MAX_AFTER_HANDOVER)
            if most >= wanted or (blocks == 1 and kept == _PRODUCER and most > tiles):
                left = whole_steps(each - (most - each) * computing.reserved // producer.reserved)
                return blocks, Budget(each, (most, left) if most > each else ())
    return None
