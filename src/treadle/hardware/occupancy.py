"""How many blocks share an SM, by each resource."""

from __future__ import annotations

from treadle.hardware.machine import Machine

REGISTER_STEP = 8  # registers are allotted in multiples of this


def blocks_by_threads(machine: Machine, warps: int) -> int:
    return max(machine.threads_per_sm // (warps * machine.lanes), 1)


def blocks_by_memory(machine: Machine, shared_bytes: int, warps: int) -> int:
    """By shared memory and by threads."""
    by_memory = machine.shared_per_sm // max(shared_bytes + machine.shared_overhead, 1)
    return max(min(by_memory, blocks_by_threads(machine, warps)), 1)


def blocks_by_tensor_memory(machine: Machine, allocated: int) -> int:
    return machine.tensor_memory // allocated if allocated else machine.blocks_per_sm


def memory_of_each(machine: Machine, blocks: int) -> int:
    """The most shared memory with which that many blocks fit."""
    return machine.shared_per_sm // blocks - machine.shared_overhead


def blocks_by_registers(machine: Machine, registers: int, warps: int) -> int:
    """Each of a warpgroup's warps has a scheduler, and each scheduler its own registers."""
    allotted = -(-max(registers, 1) // REGISTER_STEP) * REGISTER_STEP * machine.lanes
    warps_of_each_scheduler = machine.registers_per_sm // machine.warpgroup // allotted
    return warps_of_each_scheduler * machine.warpgroup // warps


def registers_of_a_lone_block(machine: Machine, warps: int) -> int:
    """The most that each of its threads can have."""
    return min(machine.registers_per_sm // (warps * machine.lanes), machine.max_registers)
