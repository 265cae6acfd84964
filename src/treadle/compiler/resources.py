"""Estimates of registers, and from them how many blocks share a processor and what each role gets."""

from __future__ import annotations

from treadle.ir import Block, Value
from treadle.machine import Machine
from treadle.schedule.kernel import KernelSchedule
from treadle.schedule.policy import registers_of
from treadle.targets.base import Budget

_FOR_SCALARS = 32  # registers for addresses, counters and temporaries, beside the tiles
_LEAST_FOR_SCALARS = 16  # worth trying, if it lets another block in
_FOR_OPERANDS = 64
_PRODUCER, _MOST_AFTER_HANDOVER, _STEP = 40, 240, 8
_MOST_BLOCKS, _MOST_RESIDENT_THREADS = 8, 2048


def tile_registers(block: Block, live_after: frozenset[Value] = frozenset()) -> int:
    """The most registers that tiles hold at once, in what stays live for a while: across dots and around loops."""
    live, peak = set(live_after), 0
    for op in reversed(block.ops):
        if op.opcode in ("dot_start", "dot", "for"):
            held = op.operands[:1] if op.opcode == "dot_start" else []
            peak = max(peak, sum(map(registers_of, {*live, *op.results, *held})))
        live -= set(op.results)
        captured = set(op.inputs()) - set(op.operands) if op.opcode in ("for", "while") else set()
        for inner in op.blocks:
            peak = max(peak, tile_registers(inner, frozenset(live | captured)))
        live.update(value for value in op.inputs() if value.layout is not None)
    return peak


def blocks_by_memory(machine: Machine, shared_bytes: int, threads: int) -> int:
    overhead = machine.shared_per_processor - machine.shared_per_block
    return max(
        min(machine.shared_per_processor // max(shared_bytes + overhead, 1), _MOST_RESIDENT_THREADS // threads), 1
    )


def share_registers(
    machine: Machine, schedule: KernelSchedule, body: Block, most_blocks: int
) -> tuple[int, Budget] | None:
    """The most blocks that leave the computing warps enough registers, and their budget; None if one does not."""
    computing, producer = schedule.roles
    tiles = tile_registers(body)
    wanted = tiles + _LEAST_FOR_SCALARS
    # The assembler wants each single instruction to fit in what a thread has at the launch.
    plans = [op.attrs["plan"] for op in body.walk() if op.opcode == "dot_start"]
    widest = max((1 << len(plan.instruction.c.registers) for plan in plans), default=0)
    if not plans:  # operands pass through registers too
        wanted += _FOR_OPERANDS
    for blocks in range(min(most_blocks, schedule.plan.blocks or _MOST_BLOCKS), 0, -1):
        each = machine.registers_per_processor // (blocks * schedule.warps * machine.lanes)
        each = min(each // _STEP * _STEP, machine.most_registers)
        if each < widest + _FOR_SCALARS:
            continue
        if each >= wanted + _FOR_SCALARS or (producer.reserved % machine.group and (each >= wanted or blocks == 1)):
            return blocks, Budget(each)
        spare = (each - _PRODUCER) * producer.reserved // computing.reserved
        most = min((each + spare) // _STEP * _STEP, _MOST_AFTER_HANDOVER)
        if not producer.reserved % machine.group and (most >= wanted or (blocks == 1 and most > tiles)):
            left = each - (most - each) * computing.reserved // producer.reserved
            return blocks, Budget(each, (most, left // _STEP * _STEP)) if most > each else Budget(each)
    return None
