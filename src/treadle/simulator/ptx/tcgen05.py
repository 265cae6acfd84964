"""The instructions that allocate tensor memory, move tiles between it and registers, and order its accesses."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx import tcgen05_mma
from treadle.simulator.ptx.accesses import shared_address, state_space
from treadle.simulator.ptx.decoding import Decoding, decodes, listed
from treadle.simulator.ptx.symbols import LANES
from treadle.simulator.ptx.tensor_memory import Area, Port, TensorMemory, split_address
from treadle.simulator.ptx.warpwide import aligned
from treadle.simulator.queues import Operation
from treadle.simulator.waiting import Wait
from treadle.simulator.warp import Run, Warp

_ARCHITECTURES = range(100, 120)

# For each shape of `ld` and `st`: the registers of one repeat, and the lane and column of register r in thread t.
_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda r, t: (t, r)),
    "16x32bx2": (1, lambda r, t: (t % 16, r)),  # the upper threads' columns lie further on, by an immediate
    "16x64b": (1, lambda r, t: (t // 4 + t % 2 * 8, t // 2 % 2 + r * 2)),
    "16x128b": (2, lambda r, t: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4)),
    "16x256b": (4, lambda r, t: (t // 4 + r // 2 % 2 * 8, r % 2 + t % 4 * 2 + r // 4 * 8)),
}
_MOST_REGISTERS = 128


@decodes("tcgen05")
def _tcgen05(d: Decoding) -> Run:
    if (architecture := d.symbols.module.architecture) not in _ARCHITECTURES:
        raise Unknown(f"sm_{architecture} has no tensor memory")
    action = d.need(*_ACTIONS)
    if action in ("alloc", "dealloc", "relinquish_alloc_permit", "mma", "commit"):
        d.need("cta_group::1")
    return _ACTIONS[action](d)


def _allocate(d: Decoding) -> Run:
    d.need("b32")
    place, columns = d.expect(2)
    places_of, count_of = shared_address(d, place, state_space(d)), d.uniform(columns, "u32")

    def run(warp: Warp, mask: Mask) -> bool:
        memory, count = TensorMemory.of(warp.block), count_of(warp, mask)
        start = memory.room_for(count)
        if start is None:
            wait = Wait(lambda: memory.room_for(count) is not None, lambda: f"{count} free columns of tensor memory")
            return warp.wait(wait, mask, again=True)
        memory.allocate(start, count, warp.instruction)
        address = places_of(warp, mask)[:1]
        warp.block.shared.touch(warp, "written", address, 4)
        warp.block.shared.store(address, np.array([[start]], np.uint32).view(np.uint8))
        return False

    return aligned(d, run)


def _free(d: Decoding) -> Run:
    d.need("b32")
    address_of, count_of = (d.uniform(operand, "u32") for operand in d.expect(2))

    def run(warp: Warp, mask: Mask) -> None:
        TensorMemory.of(warp.block).free(Port.of(warp), address_of(warp, mask), count_of(warp, mask))

    return aligned(d, run)


def _relinquish(d: Decoding) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        TensorMemory.of(warp.block).largest_allowed = 0

    return aligned(d, run)


def _move(d: Decoding, kind: str) -> Run:
    shape, repeats = d.need(*_SHAPES), int(d.need(*(f"x{1 << bit}" for bit in range(8)))[1:])
    d.need("b32")
    operands = d.expect(3 if shape == "16x32bx2" else 2)
    vector, place, *split = operands if kind == "ld" else (operands[-1], *operands[:-1])
    slot_of, (per_repeat, position) = d.target if kind == "ld" else d.source, _SHAPES[shape]
    slots, address_of = [slot_of(item, "b32") for item in listed(vector)], tcgen05_mma.tensor_address(d, place)
    if len(slots) != per_repeat * repeats or len(slots) > _MOST_REGISTERS:
        raise Unknown(f"it cannot move {len(slots)} registers")
    register, thread = np.indices((len(slots), LANES))
    lanes, columns = position(register, thread)
    if split:
        columns = columns + thread // 16 * d.immediate(split[0])
    extent = Area(np.unique(lanes), np.unique(columns))

    def run(warp: Warp, mask: Mask) -> None:
        memory, port = TensorMemory.of(warp.block), Port.of(warp)
        lane, column = split_address(address_of(warp, mask))
        if lane // LANES != warp.index % 4 or lane % len(extent.lanes):
            message = f"warp {warp.index} cannot reach {len(extent.lanes)} lanes of tensor memory from lane {lane} on"
            raise SimulationError("out of bounds", message)
        queue, index = port.moves(kind), (lanes + lane, columns + column)
        stamp, area = queue.stamp(), Area(extent.lanes + lane, extent.columns + column)
        memory.touch(port, "read" if kind == "ld" else "written", area, stamp)
        if kind == "ld":  # a use of its registers waits for it anyway
            for slot, row in zip(slots, memory.words[index], strict=True):
                warp.registers[slot] = row
            queue.issue(Operation(stamp, lambda: None))
        else:
            words = np.array([warp.registers[slot] for slot in slots])
            queue.issue(Operation(stamp, lambda: memory.words.__setitem__(index, words)))
        queue.commit()

    return aligned(d, run)


def _wait(d: Decoding, kind: str) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        port = Port.of(warp)
        port.moves(kind).wait(0)
        if not warp.block.settings.tensor_fences:
            port.before_thread_sync()

    return aligned(d, run)


_ACTIONS: dict[str, Callable[[Decoding], Run]] = {
    "alloc": _allocate,
    "dealloc": _free,
    "relinquish_alloc_permit": _relinquish,
    "ld": lambda d: _move(d, "ld"),
    "st": lambda d: _move(d, "st"),
    "wait::ld": lambda d: _wait(d, "ld"),
    "wait::st": lambda d: _wait(d, "st"),
    "fence::before_thread_sync": lambda d: lambda warp, mask: Port.of(warp).before_thread_sync(),
    "fence::after_thread_sync": lambda d: lambda warp, mask: Port.of(warp).after_thread_sync(),
    "mma": tcgen05_mma.multiply,
    "commit": tcgen05_mma.commit,
}
