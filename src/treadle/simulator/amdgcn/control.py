"""Branches, calls, barriers and the counters that `s_waitcnt` waits on."""

from __future__ import annotations

import re
from collections.abc import Callable

from treadle.simulator.amdgcn.decoding import Decoding, decodes, family
from treadle.simulator.amdgcn.registers import MODE, Registers
from treadle.simulator.code import Mask
from treadle.simulator.decoding import Unknown, trap
from treadle.simulator.faults import SimulationError
from treadle.simulator.queues import Operation, WarpQueue
from treadle.simulator.releases import Snapshot
from treadle.simulator.warp import Run, Warp

# The wave's queues. The first is counted by vmcnt. The other two share lgkmcnt, and scalar loads return in any order.
VECTOR_MEMORY, LDS, SCALAR_MEMORY = "memory access", "LDS access", "scalar load"
_MAX_OUTSTANDING = {VECTOR_MEMORY: 63, LDS: 15}  # a full counter holds the wave back, and LLVM relies on that
_WRITE_BACK = "the last write-back"
FP16_OVERFLOW = 1 << 23  # of MODE: narrowing conversions saturate
_MODE_BITS = 0xF | FP16_OVERFLOW  # those that are simulated; the lowest four are the rounding directions


def queue(warp: Warp, name: str) -> WarpQueue:
    return warp.queue(name, ordered=True)


def issue(
    warp: Warp,
    name: str,
    stamp: int = 0,
    results: frozenset[int] = frozenset(),
    deliver: Callable[[], None] = lambda: None,
) -> None:
    """Count one instruction in a queue. `deliver` writes the registers in `results`, as late as the counter allows."""
    chosen, timeline = queue(warp, name), warp.block.timeline
    for register in results & warp.being_written.keys():
        earlier = warp.being_written[register].stamp
        if name == SCALAR_MEMORY or timeline.author(earlier) is not chosen.agent:
            message = "a register is loaded while another load, which may return later, is writing it"
            raise SimulationError("in flight", message, [timeline.site(earlier, "written")])
    chosen.issue(Operation(stamp or chosen.stamp(), deliver, writes=results))
    chosen.commit()
    if name in _MAX_OUTSTANDING and len(chosen.pending) > _MAX_OUTSTANDING[name]:
        chosen.wait(_MAX_OUTSTANDING[name])


@decodes("s_waitcnt")
def _wait(d: Decoding) -> Run:
    counts = {name: int(count) for name, count in re.findall(r"(vm|lgkm|exp)cnt\((\d+)\)", d.text)}
    if not counts:
        raise Unknown("it names no counter")
    d.modifiers.clear()
    waits = [(name, counts[counter]) for counter, name in (("vm", VECTOR_MEMORY), ("lgkm", LDS)) if counter in counts]
    if counts.get("lgkm") == 0:  # scalar loads return in any order, so only this count says that one has
        waits.append((SCALAR_MEMORY, 0))

    def run(warp: Warp, _: Mask) -> None:
        for name, leave in waits:
            queue(warp, name).wait(leave)

    return run


@decodes("s_nop s_setprio s_sleep v_nop s_dcache_inv s_dcache_wb s_icache_inv")
def _nothing(d: Decoding) -> Run:
    return lambda warp, _: None


@decodes("buffer_wbl2 buffer_inv buffer_invl2 buffer_wbinvl1 buffer_wbinvl1_vol")
def _cache_control(d: Decoding) -> Run:
    """A release writes the L2 cache back, and an acquire drops the L1 cache once the wave's reads have returned."""
    d.flag("sc0", "sc1")
    reaches = "sc1" in d.text
    acquires = d.opcode.startswith("buffer_wbinvl1") or (d.opcode == "buffer_inv" and reaches)
    releases = d.opcode == "buffer_wbl2" and reaches

    def run(warp: Warp, _: Mask) -> None:
        if acquires and not queue(warp, VECTOR_MEMORY).pending:
            warp.fences.acquire(warp, warp.lanes)
        if releases:
            warp.state[_WRITE_BACK] = Snapshot(warp, warp.program, warp.lanes)

    return run


def complete_release(warp: Warp, chip: str) -> None:
    """Call this before a vector access. A release is complete once `vmcnt` has been zero.

    LLVM leaves that wait out where nothing is outstanding. gfx90a has one L2 cache, so there it is all of a release.
    """
    if queue(warp, VECTOR_MEMORY).pending:
        return
    if chip == "gfx90a":
        warp.fences.last_release = Snapshot(warp, warp.program, warp.lanes)
    else:
        warp.fences.last_release = warp.state.get(_WRITE_BACK)


@decodes("s_memtime s_memrealtime")
def _time(d: Decoding) -> Run:
    write = d.scalar_target(d.expect(1)[0], 2)
    return lambda warp, _: write(warp.registers, warp.time())


@decodes("s_endpgm")
def _end(d: Decoding) -> Run:
    def run(warp: Warp, _: Mask) -> bool:
        for outstanding in warp.queues.values():
            outstanding.wait(0)
        return warp.exit(None)

    return run


@decodes("s_trap")
def _trap(d: Decoding) -> Run:
    return trap


@decodes("s_barrier")
def _barrier(d: Decoding) -> Run:
    def run(warp: Warp, _: Mask) -> bool:
        barrier = warp.block.barrier(0)
        return warp.wait(barrier.wait(warp, warp.arrive(barrier, None)), None)

    return run


@family(r"s_(?:branch|cbranch_(scc|vcc|exec)(0|1|z|nz))")
def _branch(d: Decoding, tested: str | None, sense: str | None) -> Run:
    target, on_zero = d.address(d.expect(1)[0]), sense not in ("1", "nz")
    if tested is None:
        read = d.scalar("0")
    elif tested == "scc":
        read = d.scalar("src_scc")
    else:
        read = d.scalar(tested, 2)

    def run(warp: Warp, _: Mask) -> None:
        if (read(warp.registers) == 0) == on_zero:
            warp.pc = target

    return run


@decodes("s_setpc_b64 s_swappc_b64")
def _jump(d: Decoding) -> Run:
    """The address of code is its position among the instructions."""
    *link, target = d.expect(1 if d.opcode == "s_setpc_b64" else 2)
    read, writers = d.scalar(target, 2), [d.scalar_target(text, 2) for text in link]

    def run(warp: Warp, _: Mask) -> None:
        back, warp.pc = warp.pc, read(warp.registers)
        if warp.pc >= len(warp.block.kernel.instructions):
            raise SimulationError("out of bounds", f"the jump to {warp.pc:#x} leaves the code")
        for write in writers:
            write(warp.registers, back)

    return run


@decodes("s_setreg_imm32_b32 s_setreg_b32")
def _set_mode(d: Decoding) -> Run:
    register, value = d.expect(2)
    found = re.fullmatch(r"hwreg\(HW_REG_MODE, (\d+), (\d+)\)", register)
    if found is None or (field := (1 << int(found[2])) - 1 << int(found[1])) & ~_MODE_BITS:
        raise Unknown("only the rounding directions and the overflow bit of MODE are simulated")
    read, shift = d.scalar(value), int(found[1])

    def run(warp: Warp, _: Mask) -> None:
        registers: Registers = warp.registers
        registers[MODE] = registers[MODE] & ~field | read(registers) << shift & field

    return run
