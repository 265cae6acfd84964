"""A model of the cycles that one trip through a loop's final assembly takes, for comparing two orders.

It follows one of a CU's four SIMDs, with the waves that live on it. The other three are taken to do
the same, so they use their share of the LDS and of the vector cache. A wave issues in order. The hardware has no
scoreboard, and neither has the model: only busy units, `s_waitcnt`, `s_nop` and barriers hold a wave. Waves that have
passed more barriers before the loop stay that many behind the others.

On gfx942 an MFMA of 16x16x16 takes 4 cycles to issue, and holds the matrix core for 16. An addition takes 4. So one
wave runs these two loops, of the same instructions, in 32 and in 44 cycles:

    mfma, add, add, add, mfma, add, add, add      the additions fill each MFMA's other 12 cycles
    mfma, mfma, add, add, add, add, add, add      the second MFMA stalls for 12, and three additions outlast it
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from treadle.abi.binary import TripCost
from treadle.hardware.amd import LANES, SIMDS
from treadle.targets.amd.listing.loops import innermost_loops
from treadle.targets.amd.listing.offsets import barriers_before
from treadle.targets.amd.timing import TIMINGS, Timing

WARM_UP, MEASURED = 2, 4  # trips
_MAX_OUTSTANDING = {"vmcnt": 63, "lgkmcnt": 15}
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_NEVER_BESIDE_MFMA = re.compile(r"v_(pk_\w+_[fb]32|dot)")
_INTO_LDS = re.compile(r"_load_lds_| lds\b")
_MEMORY = re.compile(r"(buffer|global|flat|scratch)_(load|store|atomic)")


class LoopModel(NamedTuple):
    label: str
    line: int
    instructions: tuple[str, ...]
    lines: tuple[int, ...]
    cycles: int  # for all of a block's waves to make one trip; with several blocks, each one's share
    matrix_cycles: int  # of those, how many the matrix core works: the least that any order could take
    stalls: dict[str, int]  # the first wave's idle cycles in a trip, by what it waits for


class Spread(NamedTuple):
    """How the addresses of one request lie, on average. Only a simulation can tell."""

    bank_conflicts: float = 0  # passes through the LDS beyond those that its bytes need
    sectors: float = 0  # of the vector cache, which serves one in a cycle


class _Step(NamedTuple):
    """One instruction, as the model sees it."""

    issue: int  # cycles until its wave may issue again
    units: tuple[tuple[str, int], ...] = ()  # it starts when these are free, and holds each for so long
    # A memory instruction then queues for a pipe, holds that, and is counted until its latency has passed too.
    counter: str = ""
    pipe: str = ""
    transfer: int = 0
    latency: int = 0
    into_lds: int = 0  # for which a load that goes straight there holds the LDS too
    waits: tuple[tuple[str, int], ...] = ()  # it starts when each counter is down to this
    is_barrier: bool = False
    priority: int | None = None


@dataclass
class _Wave:
    done: int = 0  # instructions
    time: int = 0  # at which it may issue again
    priority: int = 0
    block: int = 0
    barriers: int = 0  # that it waits at, one after the other
    # By counter, when the latest accesses that it counts will be over.
    returns: dict[str, deque[int]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=64)))
    trip_ends: list[int] = field(default_factory=list)
    stalls: Counter[str] = field(default_factory=Counter)


def model_loops(
    assembly: str, chip: str, waves: int = SIMDS, blocks: int = 1, spreads: Mapping[int, Spread] | None = None
) -> list[LoopModel]:
    """Each innermost loop of a kernel whose blocks have this many `waves`, with so many `blocks` on each SIMD.

    `spreads` are by the assembly's line. An access that has none is taken to be ideal.
    """
    models = []
    for loop in innermost_loops(assembly):
        passed = [barriers_before(assembly, loop.line, wave) for wave in range(0, waves, SIMDS)]
        own = [(spreads or {}).get(line, Spread()) for line in loop.lines]
        models.append(LoopModel(*loop, *model_trip(loop.instructions, chip, waves, passed, blocks, own)))
    return models


def cost_of_trips(assembly: str, chip: str, waves: int, blocks: int) -> TripCost | None:
    """What the planner compares. None if no loop has an MFMA."""
    loops = [loop for loop in innermost_loops(assembly) if any(text.startswith("v_mfma") for text in loop.instructions)]
    on_a_simd = max(blocks * min(waves, SIMDS) // SIMDS, 1)  # blocks of fewer than four waves spread over them
    cycles = busiest = 0
    for loop in loops:
        passed = [barriers_before(assembly, loop.line, wave) for wave in range(0, waves, SIMDS)]
        cycles += model_trip(loop.instructions, chip, waves, passed, on_a_simd)[0]
        busiest += _busiest(loop.instructions, chip, waves)
    return TripCost(cycles, busiest) if loops else None


def _busiest(instructions: Sequence[str], chip: str, waves: int) -> int:
    work: Counter[str] = Counter()
    for text in instructions:
        step = _step(text, Spread(), TIMINGS[chip], min(waves, SIMDS))
        work.update(dict([*step.units, (step.pipe, step.transfer)]))
    return max(work.values()) * math.ceil(waves / SIMDS)


def model_trip(
    instructions: Sequence[str],
    chip: str,
    waves: int = SIMDS,
    passed: Sequence[int] = (),
    blocks: int = 1,
    spreads: Sequence[Spread] = (),
) -> tuple[int, int, dict[str, int]]:
    """The last three fields of a `LoopModel`. `passed` has the barriers before the loop, for each wave of a block."""
    spreads = spreads or [Spread()] * len(instructions)
    steps = [_step(*pair, TIMINGS[chip], min(waves, SIMDS)) for pair in zip(instructions, spreads, strict=True)]
    per_block = math.ceil(waves / SIMDS)
    if not passed or not any(step.is_barrier for step in steps):  # only barriers keep waves apart
        passed = [0] * per_block
    resident = [_Wave(block=block, barriers=count) for block in range(blocks) for count in passed]
    _run(steps, resident)
    start = max(wave.trip_ends[WARM_UP - 1] for wave in resident)
    end = max(wave.trip_ends[WARM_UP + MEASURED - 1] for wave in resident)
    matrix = per_block * sum(TIMINGS[chip].mfma_cycles(text) for text in instructions if text.startswith("v_mfma"))
    stalls = {cause: round(cycles / MEASURED) for cause, cycles in resident[0].stalls.most_common() if cycles}
    return round((end - start) / MEASURED / blocks), matrix, stalls


def _hold(wave: _Wave, until: int, cause: str) -> None:
    if WARM_UP <= len(wave.trip_ends) < WARM_UP + MEASURED:
        wave.stalls[cause] += until - wave.time
    wave.time = until


def _release_barriers(block: list[_Wave]) -> None:
    while all(wave.barriers for wave in block):
        release = max(wave.time for wave in block)
        for wave in block:
            _hold(wave, release, "barrier")
            wave.barriers -= 1


def _run(steps: list[_Step], waves: list[_Wave]) -> None:
    """The wave whose instruction can start first issues it. On a tie: the highest priority, then the longest idle."""
    free: dict[str, int] = defaultdict(int)  # from when on each unit and each pipe is
    blocks = [list(members) for _, members in groupby(waves, lambda wave: wave.block)]

    def urgency(wave: _Wave) -> tuple[int, int, int]:
        start, _ = _earliest(wave, steps[wave.done % len(steps)], free)
        return start, -wave.priority, wave.time

    while any(len(wave.trip_ends) < WARM_UP + MEASURED for wave in waves):
        for block in blocks:
            _release_barriers(block)
        wave = min((wave for wave in waves if not wave.barriers), key=urgency)
        _issue(wave, steps[wave.done % len(steps)], free)
        if wave.done % len(steps) == 0:
            wave.trip_ends.append(wave.time)


def _earliest(wave: _Wave, step: _Step, free: dict[str, int]) -> tuple[int, str]:
    """When `step` can start, and what holds it until then."""
    holds = [(wave.time, "")]
    holds += [(free[unit], unit) for unit, _ in step.units]
    for counter, left in step.waits:
        returns = wave.returns[counter]
        if len(returns) > left:
            holds.append((returns[-1 - left], counter))
    return max(holds)


def _issue(wave: _Wave, step: _Step, free: dict[str, int]) -> None:
    start, cause = _earliest(wave, step, free)
    _hold(wave, start, cause)
    wave.done += 1
    wave.time = start + step.issue
    if step.is_barrier:
        wave.barriers = 1
    if step.priority is not None:
        wave.priority = step.priority
    for unit, cycles in step.units:
        free[unit] = start + cycles
    if step.counter:
        free[step.pipe] = max(free[step.pipe], start) + step.transfer
        if step.into_lds:
            free["LDS"] = max(free["LDS"], start) + step.into_lds
        returns = wave.returns[step.counter]
        previous = returns[-1] if returns else 0  # they come back in order
        returns.append(max(free[step.pipe] + step.latency, previous))


def _step(text: str, spread: Spread, timing: Timing, sharers: int) -> _Step:
    """`sharers` is the number of SIMDs that use the CU's memory pipes."""
    opcode, _, operands = text.partition(" ")
    if opcode.startswith("v_"):
        return _vector_step(text, timing)
    if opcode.startswith(("ds_", "s_load", "s_buffer_load")) or _MEMORY.match(opcode):
        return _memory_step(text, spread, timing, sharers)
    issue = timing.issue
    match opcode:
        case "s_waitcnt":
            waits = tuple((name, int(left)) for name, left in re.findall(r"(\w+)\((\d+)\)", operands))
            return _Step(issue, waits=waits)
        case "s_nop":
            return _Step(issue * (int(operands, 0) + 1))
        case "s_barrier":
            return _Step(issue, is_barrier=True)
        case "s_setprio":
            return _Step(issue, priority=int(operands, 0))
    return _Step(issue, (("scalar ALU", issue),))


def _vector_step(text: str, timing: Timing) -> _Step:
    if text.startswith("v_mfma"):
        cycles = timing.mfma_cycles(text)
        busy = cycles - timing.idle_alu_cycles(text)
        return _Step(timing.mfma_issue, (("matrix core", cycles), ("vector ALU", busy)))
    if timing.shares_packed_unit and _NEVER_BESIDE_MFMA.match(text):
        return _Step(timing.issue, (("matrix core", timing.issue), ("vector ALU", timing.issue)))
    cycles = timing.transcendental if _TRANSCENDENTAL.match(text) else timing.issue
    return _Step(cycles, (("vector ALU", cycles),))


def _memory_step(text: str, spread: Spread, timing: Timing, sharers: int) -> _Step:
    opcode = text.partition(" ")[0]
    width, issue, requests = _lane_bytes(opcode), timing.issue, 2 if _is_pair(opcode) else 1
    lds_passes = LANES * width // (4 * timing.lds_banks)
    if opcode.startswith("ds_"):
        counter, pipe, latency = "lgkmcnt", "LDS", timing.lds_latency
        issue = timing.lds_read_issue(width)
        transfer = lds_passes + requests * spread.bank_conflicts
    elif opcode.startswith("s_"):
        counter, pipe, latency = "lgkmcnt", "scalar cache", timing.scalar_latency
        transfer = 1
    else:
        counter, pipe, latency = "vmcnt", "vector cache", timing.memory_latency
        transfer = max(LANES * width // timing.cache_bytes, spread.sectors)
    port = f"{pipe} port", issue
    room = counter, _MAX_OUTSTANDING[counter] - 1
    into_lds = lds_passes * sharers if _INTO_LDS.search(text) else 0
    return _Step(issue, (port,), counter, pipe, round(transfer * sharers), latency, into_lds, waits=(room,))


def _is_pair(opcode: str) -> bool:
    return opcode.startswith(("ds_read2", "ds_write2"))


def _lane_bytes(opcode: str) -> int:
    """What a memory instruction moves for each lane. Less than a dword costs as much as one."""
    size = 4
    if found := re.search(r"_(?:dword)?x(\d)|_[buif](\d+)", opcode):
        dwords, bits = found.groups()
        size = 4 * int(dwords) if dwords else max(int(bits) // 8, 4)
    return 2 * size if _is_pair(opcode) else size
