"""Asynchronous copies: `cp.async`, and the bulk copies of the tensor memory accelerator."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from treadle.abi.contract import TensorMap
from treadle.simulator.barriers import PhaseBarrier
from treadle.simulator.clocks import ASYNC, Agent
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.memory import require_aligned
from treadle.simulator.ptx.accesses import CACHE_HINTS, address, shared_address, state_space
from treadle.simulator.ptx.barriers import mbarrier_at
from treadle.simulator.ptx.decoding import Decoding, decodes, listed, plain
from treadle.simulator.ptx.syntax import Operand
from treadle.simulator.ptx.tensor_maps import CHUNK, Box, box_addresses, fetch
from treadle.simulator.queues import Operation, WarpQueue
from treadle.simulator.warp import Run, Warp

Transfers = Callable[[Warp, Mask], Iterator[tuple[int, Box, Array]]]
"""For each active lane: its number, its box, and the shared addresses of that box's chunks."""


@decodes("cp")
def _copy(d: Decoding) -> Run:
    d.need("async")
    d.ignore(*CACHE_HINTS)
    if d.flag("bulk"):
        d.require_architecture(90)
        return _bulk(d)
    if d.flag("mbarrier"):
        return _arrive_when_landed(d)
    action = d.take("commit_group", "wait_group", "wait_all")
    if action is None:
        return _copy_per_lane(d)
    leave = d.immediate(d.expect(1)[0]) if action == "wait_group" else 0

    def run(warp: Warp, mask: Mask) -> None:
        if action != "wait_group":
            warp.queue("cp.async").commit(mask)
        if action != "commit_group":
            warp.queue("cp.async").wait(leave, mask, privately=True)

    return run


def _copy_per_lane(d: Decoding) -> Run:
    level, target, source, amount, *rest = d.need("ca", "cg"), *d.expect(3, 4, 5)
    size = d.immediate(amount)
    if size not in ((16,) if level == "cg" else (4, 8, 16)):
        raise Unknown(f"it cannot copy {size} bytes")
    targets_of, sources_of = shared_address(d, target, state_space(d)), address(d, source, d.need("global"))[1]
    # After the size come: how much to read, or a predicate that says to read nothing; then a cache policy.
    declared = d.statement.scope.find(plain(rest[0]).name) if rest else None
    type = "pred" if declared and declared.type == "pred" else "u32"
    limit_of = d.value(rest[0], type) if rest and not (declared and declared.size == 8) else None

    def run(warp: Warp, mask: Mask) -> None:
        block, lanes, queue = warp.block, warp.active(mask), warp.queue("cp.async")
        targets, sources = targets_of(warp, mask), sources_of(warp, mask)
        limits = np.full(len(lanes), size) if limit_of is None else limit_of(warp)[lanes]
        limits = ~limits * size if type == "pred" else limits
        whole = limits == size
        cut = (limits != 0) & ~whole
        rows, columns = (np.arange(size) < (limits * cut)[:, None]).nonzero() if cut.any() else (lanes[:0], lanes[:0])
        if len(rows):
            if limits.max() > size:
                raise SimulationError("undefined", f"a copy of {size} bytes is told to read {limits.max()}")
            require_aligned(sources[cut], size, "global")
            block.memory.check(sources[rows] + columns, 1)
        block.memory.check(sources[whole], size)
        stamp = block.shared.touch(warp, "written", targets, size, queue.agent, lanes=lanes)
        block.counters.shared_request(warp.instruction, lanes, targets, size)
        block.counters.global_request(warp.instruction, sources[whole | cut], size)
        if block.races:
            block.races.read(warp, lanes[whole], sources[whole], size, stamp=stamp)
            if len(rows):
                block.races.read(warp, lanes[rows], sources[rows] + columns, 1, stamp=stamp)

        def land() -> None:
            data = np.zeros((len(targets), size), np.uint8)
            data[whole] = block.memory.load(sources[whole], size)
            if len(rows):
                data[rows, columns] = block.memory.load(sources[rows] + columns, 1)[:, 0]
            block.shared.store(targets, data)

        queue.issue(Operation(stamp, land), mask)

    return run


def _arrive_when_landed(d: Decoding) -> Run:
    d.need("arrive")
    d.need("b64")
    counted, addresses_of = d.flag("noinc"), shared_address(d, d.expect(1)[0], state_space(d))

    def signal(warp: Warp, barrier: PhaseBarrier, lanes: Array) -> None:
        queue, instruction, count = warp.queue("cp.async"), warp.instruction, int(lanes.sum())
        if not counted:
            barrier.missing += count
            places = np.full(count, barrier.address)
            barrier.raisers[warp.agent] = warp.block.shared.touch(warp, "read", places, 8, lanes=warp.active(lanes))
        barrier.follow(warp)

        def arrive(stamp: int) -> None:
            barrier.vouch(queue.agent, stamp)
            barrier.arrive(instruction, count)

        queue.signal(lanes, arrive)

    def run(warp: Warp, mask: Mask) -> None:
        addresses = addresses_of(warp, None)
        for at in set(addresses[warp.active(mask)].tolist()):
            signal(warp, mbarrier_at(warp, at), (addresses == at) & (True if mask is None else mask))

    return run


def _store_queues(warp: Warp) -> tuple[WarpQueue, WarpQueue]:
    """A bulk store first reads shared memory and then writes global memory, and each can be waited for."""
    return warp.queue("bulk store", ASYNC), warp.queue("bulk store's write", ASYNC)


def _bulk(d: Decoding) -> Run:
    if d.flag("commit_group"):

        def commit(warp: Warp, mask: Mask) -> None:
            for queue in _store_queues(warp):
                queue.commit(mask)

        return commit
    if d.flag("wait_group"):
        leave, stages = d.immediate(d.expect(1)[0]), 1 if d.flag("read") else 2

        def wait(warp: Warp, mask: Mask) -> None:
            for queue in _store_queues(warp)[:stages]:
                queue.wait(leave, mask, privately=True)

        return wait
    tensor = d.flag("tensor") and d.need("1d", "2d", "3d", "4d", "5d")
    d.flag("tile")
    if d.flag("prefetch"):
        d.ignore("L2", "global")
        return lambda warp, mask: None
    spaces = state_space(d), state_space(d)
    if spaces == ("shared", "global") and d.need("mbarrier::complete_tx::bytes"):
        target, source, *rest = d.expect(3, 4) if tensor else d.expect(4, 5)
        transfers = (
            _tensor_transfers(d, source, target, False) if tensor else _flat_transfers(d, source, target, rest.pop(0))
        )
        return _bulk_load(transfers, shared_address(d, rest[0], "shared"))
    if spaces == ("global", "shared") and d.need("bulk_group"):
        target, source, *rest = d.expect(2, 3) if tensor else d.expect(3, 4)
        d.stores_globally = True
        return _bulk_store(
            _tensor_transfers(d, target, source, True) if tensor else _flat_transfers(d, target, source, rest[0])
        )
    raise Unknown("the simulator copies only between global and shared memory")


def _tensor_transfers(d: Decoding, tensor: Operand, shared: Operand, stores: bool) -> Transfers:
    if len(listed(tensor)) != 2:
        raise Unknown("it needs a tensor map and coordinates")
    maps_of, starts_of = address(d, tensor, "generic")[1], shared_address(d, shared, "shared")
    coordinates = [d.value(item, "s32") for item in listed(listed(tensor)[1])]

    def transfers(warp: Warp, mask: Mask) -> Iterator[tuple[int, Box, Array]]:
        for lane in warp.active(mask).tolist():
            map = fetch(warp.block.memory, int(maps_of(warp, None)[lane]))
            corner = [int(read(warp).view(np.int32)[lane]) for read in coordinates]
            if stores and min(corner) < 0:
                raise SimulationError(
                    "out of bounds", f"a tensor store cannot start at the negative coordinates {corner}"
                )
            box = Box(map, corner, stores)
            yield lane, box, box_addresses(int(starts_of(warp, None)[lane]), box.size, map.swizzle_bytes)

    return transfers


def _flat_transfers(d: Decoding, far: Operand, shared: Operand, amount: Operand) -> Transfers:
    bases_of, starts_of = address(d, far, "global")[1], shared_address(d, shared, "shared")
    sizes_of = d.value(amount, "u32")

    def transfers(warp: Warp, mask: Mask) -> Iterator[tuple[int, Box, Array]]:
        for lane in warp.active(mask).tolist():
            size = int(sizes_of(warp)[lane])
            if size % CHUNK or not size:
                raise SimulationError("misaligned", f"a bulk copy has {size} bytes, not a positive multiple of {CHUNK}")
            box = Box(TensorMap(int(bases_of(warp, None)[lane]), 1, (size,), (), (size,), 0), [0])
            yield lane, box, starts_of(warp, None)[lane] + np.arange(0, size, CHUNK)

    return transfers


def _begin(warp: Warp, lane: int, box: Box, chunks: Array, loads: bool, agent: Agent) -> int:
    """Check and count a bulk copy, and give its stamp. The block must not end, and free its memory, under the copy."""
    block = warp.block
    box.check(block.memory)
    for size, _, addresses in box.pieces:
        block.counters.global_request(warp.instruction, addresses, size)
    stamp = block.shared.touch(warp, "written" if loads else "read", chunks, CHUNK, agent, lanes=np.array([lane]))

    def require_finished() -> None:
        if block.checks and stamp > agent.finished:
            site = block.timeline.site(stamp, "written" if loads else "read")
            raise SimulationError("in flight", "the block ends while a bulk copy still uses its shared memory", [site])

    block.at_exit[agent] = require_finished
    return stamp


def _bulk_load(transfers: Transfers, barriers_of: Callable[[Warp, Mask], Array]) -> Run:
    def issue(warp: Warp, lane: int, box: Box, chunks: Array) -> None:
        block, instruction = warp.block, warp.instruction
        barrier = mbarrier_at(warp, int(barriers_of(warp, None)[lane]))
        stamp = _begin(warp, lane, box, chunks, True, barrier.copies.agent)
        barrier.follow(warp)
        if block.races:
            for size, _, addresses in box.pieces:
                block.races.read(warp, np.full(len(addresses), lane), addresses, size, stamp=stamp)

        def land() -> None:
            block.shared.store(chunks, box.load(block.memory))
            barrier.vouch(barrier.copies.agent, stamp)
            barrier.expect(instruction, -box.size)

        barrier.copies.launch(Operation(stamp, land))

    return _for_each(transfers, issue)


def _bulk_store(transfers: Transfers) -> Run:
    def issue(warp: Warp, lane: int, box: Box, chunks: Array) -> None:
        block, (reads, writes), data = warp.block, _store_queues(warp), []
        stamp = _begin(warp, lane, box, chunks, False, reads.agent)
        read = Operation(stamp, lambda: data.append(block.shared.load(chunks, CHUNK)))
        written = writes.stamp()
        if block.races:
            ((_, positions, addresses),) = box.pieces  # a store writes whole chunks
            sent = block.shared.load(chunks[positions], CHUNK)
            block.races.write(warp, np.full(len(addresses), lane), addresses, sent, stamp=written)
            # Only a race could see these bytes early, and a later store must be compared with them, landed or not.
            block.memory.store(addresses, sent)

        def write() -> None:
            reads.land_through(read)
            box.store(block.memory, data[0])

        reads.issue(read, warp.lanes == lane)
        writes.issue(Operation(written, write), warp.lanes == lane)

    return _for_each(transfers, issue)


def _for_each(transfers: Transfers, issue: Callable[[Warp, int, Box, Array], None]) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        for transfer in transfers(warp, mask):
            issue(warp, *transfer)

    return run
