"""The asynchronous matrix product of a warpgroup. Each of its four warps computes 16 rows, and waits for itself."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.clocks import ASYNC
from treadle.simulator.code import Instruction, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.decoding import Decoding, decodes, listed, plain
from treadle.simulator.ptx.descriptors import DEPTH_BYTES, operand_chunks, read_operand
from treadle.simulator.ptx.matrices import Fragment, take_shape
from treadle.simulator.ptx.syntax import Operand, width
from treadle.simulator.ptx.tensor_maps import CHUNK
from treadle.simulator.ptx.warpwide import aligned
from treadle.simulator.queues import Operation, WarpQueue
from treadle.simulator.uniformity import Claim
from treadle.simulator.warp import Run, Warp

GROUP_THREADS = 128
ROWS_PER_WARP = 16


def _queue(warp: Warp) -> WarpQueue:
    return warp.queue("wgmma", ASYNC)


def _fence(warp: Warp, mask: Mask) -> None:
    warp.executed.clear()
    warp.state["wgmma.fence"] = True


@decodes("wgmma")
def _wgmma(d: Decoding) -> Run:
    if (architecture := d.symbols.module.architecture) != 90:
        raise Unknown(f"it needs sm_90, and the module is for sm_{architecture}")
    action = d.need("fence", "commit_group", "wait_group", "mma_async")
    if action == "wait_group":
        leave = d.immediate(d.expect(1)[0])
        return aligned(d, lambda warp, mask: _queue(warp).wait(leave))
    if action == "commit_group":
        return aligned(d, lambda warp, mask: _queue(warp).commit())
    return aligned(d, _fence if action == "fence" else _multiply(d))


def _descriptor(d: Decoding, operand: Operand, matrix: str) -> Callable[[Warp, Mask], int]:
    """Reads a descriptor, which all four warps of a group must have alike."""
    read, claim = d.value(operand, "b64"), Claim(f"the descriptor of {matrix}", GROUP_THREADS - 1, np.dtype(np.uint64))

    def agreed(warp: Warp, mask: Mask) -> int:
        warp.block.agreements.require(warp, mask, claim, read(warp))
        return int(read(warp)[0])

    return agreed


def _multiply(d: Decoding) -> Run:
    (m, n, k), (type, a_type, b_type), saturate = take_shape(d), (d.type() for _ in range(3)), d.flag("satfinite")
    if m != 64 or n % 8 or not 8 <= n <= 256 or k * width(a_type) != DEPTH_BYTES or width(a_type) != width(b_type):
        raise Unknown("there is no such shape for these types")
    in_registers = len(d.operands) > 1 and len(listed(d.operands[1])) > 1
    signs, transposes = 0 if type == "s32" else 2, 2 - in_registers if width(a_type) == 2 else 0
    target, a, b, keep, *rest = d.expect(4 + signs + transposes)
    sign = int(np.prod([d.immediate(operand) for operand in rest[:signs]]))
    a_mn_major, b_mn_major = [False, False, *(bool(d.immediate(operand)) for operand in rest[signs:])][-2:]
    total = Fragment(d, target, type, (ROWS_PER_WARP, n), "d")
    fragment = Fragment(d, a, a_type, (ROWS_PER_WARP, k), "a") if in_registers else None
    a_of, b_of = None if in_registers else _descriptor(d, a, "A"), _descriptor(d, b, "B")
    keeps = d.uniform(keep, "pred" if plain(keep).name else "b32")
    writes, reads = frozenset(total.slots), frozenset(fragment.slots if fragment else ())
    d.writes -= writes  # products may follow each other on one accumulator, so `_require_ordered` checks these

    def run(warp: Warp, mask: Mask) -> None:
        shared, queue, accumulates = warp.block.shared, _queue(warp), keeps(warp, mask)
        if warp.index // 4 * 4 + 4 > warp.block.activity.warps:
            raise SimulationError("undefined", "the warp is not in a whole warpgroup")
        if warp.block.checks:
            _require_ordered(warp, writes, reads)
        b_chunks = chunks = operand_chunks(b_of(warp, mask), n, b_mn_major, width(b_type))
        if a_of is not None:
            a_chunks = operand_chunks(a_of(warp, mask), m, a_mn_major, width(a_type))
            chunks = np.concatenate([a_chunks, b_chunks])

        def land() -> None:
            if fragment is None:
                top = warp.index % 4 * ROWS_PER_WARP
                left = read_operand(shared, a_chunks, a_type, m, a_mn_major)[top : top + ROWS_PER_WARP]
            else:
                left = fragment.read(warp.registers)
            product = (left * sign).dot(read_operand(shared, b_chunks, b_type, n, b_mn_major).T)
            total.write(warp.registers, product + total.read(warp.registers) if accumulates else product, saturate)

        queue.issue(Operation(shared.touch(warp, "read", chunks, CHUNK, queue.agent), land, reads, writes))

    return run


def _shape(instruction: Instruction) -> str:
    return next(part for part in instruction.text.split(".") if part.startswith("m64"))


def _require_ordered(warp: Warp, accumulator: frozenset[int], fragment: frozenset[int]) -> None:
    """A `wgmma.fence` must stand between a product and every earlier use of its registers, but by its own kind."""
    if not warp.state.get("wgmma.fence"):
        raise SimulationError("race", "there is no wgmma.fence before the warp's first wgmma")
    timeline = warp.block.timeline
    for register in accumulator & warp.being_read.keys():
        site = timeline.site(warp.being_read[register].stamp, "read")
        raise SimulationError("in flight", "an accumulator is being read by a product that was not waited for", [site])
    for operation in set(map(warp.being_written.get, accumulator)):
        if operation is None or (earlier := timeline.instruction(operation.stamp)) not in warp.executed:
            continue
        if _shape(earlier) != _shape(warp.instruction):
            message = "products of two shapes share an accumulator, with no wgmma.fence between them"
            raise SimulationError("race", message, [timeline.site(operation.stamp, "written")])
    for earlier in warp.executed:
        if not (
            accumulator.isdisjoint(earlier.reads)
            and accumulator.isdisjoint(earlier.writes)
            and fragment.isdisjoint(earlier.writes)
        ):
            message = "there is no wgmma.fence between a product and an earlier use of its registers"
            raise SimulationError("race", message, [earlier.site("the earlier use")])
