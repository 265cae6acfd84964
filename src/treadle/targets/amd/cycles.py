"""A model of the cycles that one trip through a loop's final assembly takes, for comparing two orders.

It follows one of a compute unit's four SIMDs, with the waves that live on it. The other three are taken to do
the same, so they use their share of the LDS and of the vector cache. A wave issues in order. The hardware has no
scoreboard, and neither has the model: only busy units, `s_waitcnt`, `s_nop` and barriers hold a wave. Waves that have
passed more barriers before the loop stay that many behind the others.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from treadle.hardware.amd import LANES, SIMDS
from treadle.targets.amd.listing.loops import innermost_loops
from treadle.targets.amd.listing.offsets import barriers_before
from treadle.targets.amd.timing import TIMINGS, Timing, parse_mfma

WARM_UP, MEASURED = 2, 4  # trips
_MAX_OUTSTANDING = {"vmcnt": 63, "lgkmcnt": 15}
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_MEMORY = re.compile(r"(buffer|global|flat|scratch)_(load|store|atomic)")


class LoopModel(NamedTuple):
    label: str
    line: int
    instructions: tuple[str, ...]
    cycles: int  # for all of a block's waves to make one trip; with several blocks, each one's share
    matrix_cycles: int  # of those, how many the matrix core works: the least that any order could take
    stalls: dict[str, int]  # the first wave's idle cycles in a trip, by what it waits for


class _Step(NamedTuple):
    """One instruction, as the model sees it."""

    issue: int  # cycles until its wave may issue again
    units: tuple[tuple[str, int], ...] = ()  # it starts when these are free, and holds each for so long
    # A memory instruction then queues for a pipe, holds that, and is counted until its latency has passed too.
    counter: str = ""
    pipe: str = ""
    transfer: int = 0
    latency: int = 0
    waits: tuple[tuple[str, int], ...] = ()  # it starts when each counter is down to this
    is_barrier: bool = False
    priority: int | None = None


@dataclass
class _Wave:
    done: int = 0  # instructions
    time: int = 0
    priority: int = 0
    block: int = 0
    barriers: int = 0  # that it waits at, one after the other
    returns: dict[str, deque[int]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=64)))
    trip_ends: list[int] = field(default_factory=list)
    stalls: Counter[str] = field(default_factory=Counter)


def model_loops(assembly: str, chip: str, waves: int = SIMDS, blocks: int = 1) -> list[LoopModel]:
    """Each innermost loop of a kernel whose blocks have this many `waves`, with so many `blocks` on each SIMD."""
    models = []
    for loop in innermost_loops(assembly):
        passed = [barriers_before(assembly, loop.line, wave) for wave in range(0, waves, SIMDS)]
        models.append(LoopModel(*loop, *model_trip(loop.instructions, chip, waves, passed, blocks)))
    return models


def model_trip(
    instructions: Sequence[str], chip: str, waves: int = SIMDS, passed: Sequence[int] = (), blocks: int = 1
) -> tuple[int, int, dict[str, int]]:
    """The last three fields of a `LoopModel`. `passed` has the barriers before the loop, for each wave of a block."""
    steps = [_step(text, TIMINGS[chip], min(waves, SIMDS)) for text in instructions]
    per_block = -(-waves // SIMDS)
    if not passed or not any(step.is_barrier for step in steps):  # only barriers keep waves apart
        passed = [0] * per_block
    resident = [_Wave(block=block, barriers=count) for block in range(blocks) for count in passed]
    _run(steps, resident)
    start, end = (max(wave.trip_ends[trip - 1] for wave in resident) for trip in (WARM_UP, WARM_UP + MEASURED))
    matrix = per_block * sum(dict(step.units).get("matrix core", 0) for step in steps)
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
    free: dict[str, int] = defaultdict(int)
    blocks = [list(members) for _, members in groupby(waves, lambda wave: wave.block)]

    def earliest(wave: _Wave) -> tuple[int, str]:
        step = steps[wave.done % len(steps)]
        holds = [(free[unit], unit) for unit, _ in step.units]
        holds += [(wave.returns[name][-1 - left], name) for name, left in step.waits if len(wave.returns[name]) > left]
        return max([(wave.time, ""), *holds])

    while any(len(wave.trip_ends) < WARM_UP + MEASURED for wave in waves):
        for block in blocks:
            _release_barriers(block)
        ready = [(earliest(wave), wave) for wave in waves if not wave.barriers]
        (start, cause), wave = min(ready, key=lambda entry: (entry[0][0], -entry[1].priority, entry[1].time))
        step = steps[wave.done % len(steps)]
        _hold(wave, start, cause)
        wave.done, wave.time, wave.barriers = wave.done + 1, start + step.issue, int(step.is_barrier)
        wave.priority = wave.priority if step.priority is None else step.priority
        for unit, cycles in step.units:
            free[unit] = start + cycles
        if step.counter:
            free[step.pipe] = max(free[step.pipe], start) + step.transfer
            returns = wave.returns[step.counter]
            returns.append(max(free[step.pipe] + step.latency, returns[-1] if returns else 0))
        if wave.done % len(steps) == 0:
            wave.trip_ends.append(wave.time)


def _step(text: str, timing: Timing, sharers: int) -> _Step:
    opcode, _, operands = text.partition(" ")
    issue = timing.issue

    def memory(counter: str, pipe: str, issue: int, transfer: int, latency: int) -> _Step:
        room = ((counter, _MAX_OUTSTANDING[counter] - 1),)
        return _Step(issue, ((f"{pipe} port", issue),), counter, pipe, transfer * sharers, latency, room)

    if opcode.startswith("v_mfma"):
        cycles = timing.mfma_cycles(opcode)
        busy = cycles if parse_mfma(opcode)[0] in timing.exclusive else timing.mfma_issue
        return _Step(timing.mfma_issue, (("matrix core", cycles), ("vector ALU", busy)))
    if opcode.startswith("v_"):
        cycles = timing.transcendental if _TRANSCENDENTAL.match(opcode) else issue
        return _Step(cycles, (("vector ALU", cycles),))
    if opcode.startswith("ds_"):
        width = _lane_bytes(opcode)
        transfer = LANES * width // (4 * timing.lds_banks)
        return memory("lgkmcnt", "LDS", timing.lds_read_issue(width), transfer, timing.lds_latency)
    if _MEMORY.match(opcode):
        transfer = LANES * _lane_bytes(opcode) // timing.cache_bytes
        return memory("vmcnt", "vector cache", issue, transfer, timing.memory_latency)
    if opcode.startswith(("s_load", "s_buffer_load")):
        return memory("lgkmcnt", "scalar cache", issue, 1, timing.scalar_latency)
    if opcode == "s_waitcnt":
        return _Step(issue, waits=tuple((name, int(left)) for name, left in re.findall(r"(\w+)\((\d+)\)", operands)))
    if opcode == "s_nop":
        return _Step(issue * (int(operands, 0) + 1))
    if opcode in ("s_barrier", "s_setprio"):
        return _Step(issue, is_barrier=opcode == "s_barrier", priority=int(operands, 0) if operands else None)
    return _Step(issue, (("scalar ALU", issue),))


def _lane_bytes(opcode: str) -> int:
    """What a memory instruction moves for each lane. Less than a dword costs as much as one."""
    found = re.search(r"_(?:dword)?x(\d)|_[buif](\d+)", opcode)
    size = 4 if found is None else 4 * int(found[1]) if found[1] else int(found[2]) // 8
    return max(size, 4) * (2 if opcode.startswith(("ds_read2", "ds_write2")) else 1)
