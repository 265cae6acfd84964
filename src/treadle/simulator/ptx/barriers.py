"""Named barriers, mbarriers and fences."""

from __future__ import annotations

from collections import Counter

import numpy as np

from treadle.simulator.barriers import PhaseBarrier
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.accesses import SCOPES, order_of, shared_address, state_space
from treadle.simulator.ptx.decoding import Decoding, decodes
from treadle.simulator.ptx.symbols import LANES, storage
from treadle.simulator.ptx.warpwide import among_members
from treadle.simulator.releases import Snapshot
from treadle.simulator.warp import Run, Warp

NAMED_BARRIERS = 16


@decodes("bar barrier")
def _named_barrier(d: Decoding) -> Run:
    if d.flag("warp"):
        return among_members(d, d.expect(1)[0], lambda warp, mask: None)
    d.ignore("cta", "aligned")
    action, operands = d.need("sync", "arrive", "red"), d.operands
    if action == "red":
        reduction, type = d.need("popc", "and", "or"), d.need("u32", "pred")
        write, vote, operands = d.result(operands[0], type), d.value(d.expect(3, 4)[-1], "pred"), operands[1:-1]
    if len(operands) not in ((2,) if action == "arrive" else (1, 2)):
        raise Unknown("it takes a barrier and a count of threads")
    number_of, *count_of = (d.uniform(operand, "u32") for operand in operands)

    def run(warp: Warp, mask: Mask) -> bool:
        if warp.converge(warp.everyone, mask):
            return True
        number, threads = number_of(warp, mask), count_of[0](warp, mask) if count_of else None
        if number >= NAMED_BARRIERS or (threads is not None and (threads % LANES or not threads)):
            raise SimulationError("undefined", f"there is no barrier {number} for {threads or 'all'} threads")
        barrier = warp.block.barrier(number)
        meeting = warp.arrive(barrier, threads and threads // LANES)
        if action != "red":
            return action == "arrive" or warp.wait(barrier.wait(warp, meeting), mask)
        meeting.votes += vote(warp)[warp.active(mask)].tolist()

        def reduce() -> None:
            votes = meeting.votes
            if reduction == "popc":
                result = sum(votes)
            elif reduction == "and":
                result = all(votes)
            else:
                result = any(votes)
            write(warp, np.full(LANES, result, storage(type)), mask)

        return warp.wait(barrier.wait(warp, meeting, reduce), mask)

    return run


@decodes("fence membar")
def _fence(d: Decoding) -> Run:
    """Memory is coherent at once here, so fences matter only to the race checks."""
    if d.flag("proxy") and d.flag("async"):
        d.require_architecture(90)
        return _proxy_fence(state_space(d))
    order = order_of(d.take("sc", "acq_rel", "acquire", "release") or "acq_rel", d.take("gl", *SCOPES) or "cta", False)
    if d.take("mbarrier_init", "tensormap::generic", "alias"):
        return lambda warp, mask: None

    def run(warp: Warp, mask: Mask) -> None:
        if order.acquires:
            warp.fences.acquire(warp, warp.active(mask))
        if order.releases:
            warp.fences.last_release = Snapshot(warp, warp.program, warp.active(mask))

    return run


def _proxy_fence(space: str) -> Run:
    def run(warp: Warp, mask: Mask) -> None:
        if space != "global":
            warp.fence_shared_proxies()
        if space != "shared":
            warp.fence_global_proxies(warp.active(mask))

    return run


def mbarrier_at(warp: Warp, address: int) -> PhaseBarrier:
    """Using a barrier reads it, as the checks see it: that must come after its `init`, and before its bytes' reuse."""
    warp.block.shared.touch(warp, "read", np.array([address]), 8)
    barrier = warp.block.phase_barriers.get(address)
    if barrier is None or not barrier.valid:
        raise SimulationError("uninitialised", f"there is no mbarrier at shared address {address:#x}")
    if (site := warp.block.shared.overwritten(address, barrier.created)) is not None:
        raise SimulationError("undefined", f"{barrier.name} has been overwritten", [site])
    return barrier


def _lanes_by(*columns: Array) -> list[tuple[tuple[int, ...], int]]:
    """Each distinct row of values, and how many lanes have it."""
    return list(Counter(zip(*(column.tolist() for column in columns), strict=True)).items())


@decodes("mbarrier")
def _mbarrier(d: Decoding) -> Run:
    action = d.need("init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx", "test_wait", "try_wait")
    d.need("b64")
    d.take(*SCOPES)
    if action in ("try_wait", "expect_tx", "complete_tx") or "expect_tx" in d.modifiers:
        d.require_architecture(90)
    if action.endswith("wait"):
        return _wait(d)
    return _arrive(d, action == "arrive_drop") if action.startswith("arrive") else _maintain(d, action)


def _maintain(d: Decoding, action: str) -> Run:
    d.flag("relaxed")
    place, *rest = d.expect(1 if action == "inval" else 2)
    addresses_of, readers = shared_address(d, place, state_space(d)), [d.value(operand, "u32") for operand in rest]

    def run(warp: Warp, mask: Mask) -> None:
        block, lanes = warp.block, warp.active(mask)
        for (address, *count), repeats in _lanes_by(addresses_of(warp, mask), *(read(warp)[lanes] for read in readers)):
            if action == "init":
                created = block.shared.touch(warp, "written", np.array([address]), 8)
                block.phase_barriers[address] = PhaseBarrier(block, "mbarrier", address, count[0], created)
            elif action == "inval":
                mbarrier_at(warp, address).valid = False
                block.shared.touch(warp, "written", np.array([address]), 8)
            else:
                barrier, size = mbarrier_at(warp, address), count[0] * repeats
                barrier.follow(warp)
                barrier.expect(warp.instruction, size if action == "expect_tx" else -size)

    return run


def _arrive(d: Decoding, drops: bool) -> Run:
    expects, releases = d.flag("expect_tx"), d.take("release", "relaxed") != "relaxed"
    d.flag("noComplete")
    state, place, *rest = d.expect(3) if expects else d.expect(2, 3)
    write, addresses_of = d.result(state, "b64"), shared_address(d, place, state_space(d))
    amount_of = d.value(rest[0], "u32") if rest else lambda warp: np.ones(LANES, np.uint32)

    def run(warp: Warp, mask: Mask) -> bool:
        addresses, lanes = addresses_of(warp, mask), warp.active(mask)
        phases = np.zeros(LANES, np.uint64)
        for (address, amount), repeats in _lanes_by(addresses, amount_of(warp)[lanes]):
            barrier, count = mbarrier_at(warp, address), repeats * (1 if expects else amount)
            phases[lanes[addresses == address]] = barrier.phase
            barrier.follow(warp, lanes if releases else None)
            if expects:
                barrier.expect(warp.instruction, amount * repeats)
            barrier.count -= count * drops
            barrier.arrive(warp.instruction, count)
        write(warp, phases, mask)
        return True

    return run


def _wait(d: Decoding) -> Run:
    """The state that `arrive` returns is the number of the phase, so both forms test a parity."""
    type, acquires = "u32" if d.flag("parity") else "b64", d.take("acquire", "relaxed") != "relaxed"
    target, place, phase = d.expect(3, 4)[:3]
    write, phase_of = d.result(target, "pred"), d.value(phase, type)
    addresses_of = shared_address(d, place, state_space(d))

    def run(warp: Warp, mask: Mask) -> bool:
        addresses, lanes = addresses_of(warp, mask), warp.active(mask)
        parities, over, unfinished = phase_of(warp)[lanes] & 1, np.zeros(LANES, bool), []
        for (address, parity), _ in _lanes_by(addresses, parities):
            barrier = mbarrier_at(warp, address)
            if barrier.test(warp, parity, acquires):
                over[lanes[(addresses == address) & (parities == parity)]] = True
            else:
                unfinished.append(barrier)
        write(warp, over, mask)
        return bool(unfinished) and warp.wait(unfinished[0].poll(), warp.mask)

    return run
