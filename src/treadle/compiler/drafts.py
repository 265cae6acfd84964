"""Shares a processor's registers and memory among the blocks and roles of a scheduled kernel."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.compiler import resources
from treadle.hardware.machine import Machine
from treadle.ir import Function
from treadle.memory.barriers import insert_barriers
from treadle.memory.buffers import Buffers
from treadle.memory.packing import pack
from treadle.schedule.kernel import KernelSchedule
from treadle.targets.base import Budget


@dataclass
class Draft:
    """A kernel that is scheduled and has its memory, but no code yet."""

    function: Function
    schedule: KernelSchedule
    buffers: Buffers
    shared_bytes: int
    budget: Budget
    blocks: int  # that can share a processor: by its memory, and where the kernel has roles by their registers
    least_bytes: int = 0  # of shared memory, before spare memory went to staging


def completed(draft: Draft, machine: Machine, cautious: bool) -> Draft | None:
    """`draft` with its registers, staging and barriers; or None if it plainly has too few registers."""
    threads = draft.schedule.warps * machine.lanes
    draft.least_bytes = draft.shared_bytes
    draft.blocks = resources.blocks_by_memory(machine, draft.shared_bytes, threads)
    if len(draft.schedule.roles) > 1:
        shares = resources.share_registers(machine, draft.schedule, draft.function.body, draft.blocks)
        if shares is None:
            return None
        draft.blocks, draft.budget = shares
    _enlarge_staging(draft, machine, threads)
    insert_barriers(draft.function, draft.buffers, None if cautious else draft.schedule.disjoint)
    return draft


def _enlarge_staging(draft: Draft, machine: Machine, threads: int) -> None:
    """Spare memory lets more of a store be on its way at once."""
    stores = [op for op in draft.function.walk() if op.opcode == "copy_out"]
    for buffer, op in {draft.buffers.of[op]: op for op in stores}.items():
        count = 1
        while count < 1 << len(op.attrs["pieces"].bits):
            buffer.bytes *= 2
            size = pack(draft.buffers.all())
            crowded = resources.blocks_by_memory(machine, size, threads) < draft.blocks
            if crowded or size > machine.shared_per_block:
                buffer.bytes //= 2
                break
            count *= 2
        for store in stores:
            if draft.buffers.of[store] is buffer:
                store.attrs["buffers"] = count
    draft.shared_bytes = pack(draft.buffers.all())
