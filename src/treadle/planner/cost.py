"""Estimates the time of a launch, from a program's workload and the outline of a plan.

A block that is alone on an SM takes the time of its own path: its instructions, its dots and its waits for memory.
Further blocks fill those waits, until the busiest unit is full: issue, tensor cores, memory or what fills the rings.
Blocks run in waves, and the chip starts only so many in a cycle.

The numbers may be arrays, for many plans or launches at once. Those of stretches have the stretch as their first axis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.hardware.rates import Card
from treadle.planner.workload import Stretch

Numbers = Any  # a number, or an array of them


class Costs(NamedTuple):
    """In cycles of an SM, unless it says otherwise. `benchmarks/plans/fit.py` fits them to the timings of an H200.

    Other chips are assumed to have the same, beside their own cards' rates.
    """

    launch: float = 7940  # of any kernel, between two events
    block_start: float = 615
    persistent_start: float = 129  # of each of a persistent block's programs
    tensor_map: float = 595  # what TMA adds to a block's start
    load: float = 485  # the wait for one from memory
    prefetched: float = 0.784  # what is left of that, if it starts a trip early
    exchange: float = 13.2  # a shuffle's latency
    operand_load: float = 626  # for a dot's operands that have no ring
    ring_fill: float = 964  # from a slot's release until it is full again
    box_by_producer: float = 88.4  # to start one
    box_by_consumer: float = 180
    box_row: float = 1.84  # for which one keeps TMA busy
    warp_copy: float = 12.9  # for which a warp's copy keeps the first-level cache busy
    instruction: float = 1.4  # of a warp that waits for no other
    copy: float = 28.9  # instructions, for a vector that a thread copies
    edge: float = 33.2  # instructions, to test whether a box is whole
    looking_ahead: float = 3.21  # instructions, in a trip whose loads start early
    spilled_word: float = 1.03  # instructions
    synchronous_dots: float = 1.24  # their time, over that of asynchronous ones, on a chip that has both
    self_fed_dots: float = 1.1  # the time of asynchronous ones, where their warps stop to fill the rings
    overlapped: float = 0.911  # what is left of a trip whose dots overlap its arithmetic
    unhurried: float = 0.972  # and of one for which the assembler may take any registers
    short_row: float = 16.3  # bytes that one costs
    sharing: float = 0.731  # the power of the programs side by side by which that grows: neighbours' are often adjacent
    cached: float = 0.154  # the cost of a byte from the cache, beside one from memory
    reuse: float = 13.1  # multiply-adds for each byte of operands, at which half of those come from the cache
    bandwidth: float = 0.973  # of memory and the cache together, over the card's stated rate
    bytes_to_one_sm: float = 27.2  # in a cycle, at most


class Outline(NamedTuple):
    """What the model knows of a plan."""

    warps: Numbers  # that compute
    blocks: Numbers  # that fit on an SM
    producers: Numbers = 0  # warps
    slots: Numbers = 0  # of the deepest ring
    tma: Numbers = False
    persistent: Numbers = False
    overlap: Numbers = True
    unhurried: Numbers = False  # whether the assembler is told to expect one block
    spills: Numbers = 0  # bytes
    packed: Numbers = 1
    in_turn: Numbers = 1
    batch: Numbers = 1
    prefetch: Numbers = True


_LANES, _SCHEDULERS = 32, 4
_LEAST_SLOTS_IN_FLIGHT = 0.85  # a single slot is still filled during part of a trip
# Times that overlap, but not perfectly, add up as a norm. The higher it is, the nearer to their maximum.
_QUEUEING, _OVERLAPPING, _APART = 1.5, 2, 5


def cycles(work: Stretch, plan: Outline, programs: Numbers, card: Card, costs: Costs) -> Numbers:
    blocks = np.ceil(programs / (plan.packed * plan.in_turn))
    on_busiest = np.ceil(blocks / card.processors)
    full_waves, in_last_wave = np.divmod(on_busiest, plan.blocks)

    def in_all(each_run: Numbers) -> Numbers:
        return (each_run * work.runs).sum(axis=0)

    warp_copies = (work.copies - work.box_copies * plan.tma) / _LANES
    copying = warp_copies * costs.copy
    own = _instructions(work, plan, costs) + np.where(plan.producers, 0, copying)
    issue = in_all(own + np.where(plan.producers, copying, 0)) / _SCHEDULERS
    dots = _dots(work, plan, card, costs)
    memory = in_all(_bytes(work, plan, costs)) / _bytes_in_a_cycle(blocks / on_busiest, card, costs)
    filling = in_all(warp_copies * costs.warp_copy + work.box_rows * plan.tma * costs.box_row)
    busiest = _norm(_APART, issue, in_all(dots), memory, filling)

    is_unhurried = np.logical_or(plan.unhurried, plan.producers) & (on_busiest <= plan.blocks)
    trip = _path(work, plan, own, dots, costs) * np.where(is_unhurried, costs.unhurried, 1)
    path = in_all(_norm(_OVERLAPPING, trip, _refill(work, plan, costs), _production(work, plan, copying, costs)))
    start = np.where(plan.persistent, costs.persistent_start, costs.block_start + costs.tensor_map * plan.tma)
    alone = _norm(_OVERLAPPING, path + start, memory)

    def wave(resident: Numbers) -> Numbers:
        crowding = np.maximum(resident**_QUEUEING - 1, 0) ** (1 / _QUEUEING)
        return _norm(_QUEUEING, alone, crowding * busiest) * plan.in_turn * (resident > 0)

    # The chip starts one block in a cycle.
    return costs.launch + _norm(_APART, full_waves * wave(plan.blocks) + wave(in_last_wave), blocks)


def _norm(power: float, *times: Numbers) -> Numbers:
    return sum(time**power for time in times) ** (1 / power)


def _instructions(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """Of all the computing warps, without their copies."""
    steps = work.steps + costs.spilled_word * plan.spills / 4 + costs.looking_ahead * _looks_ahead(work, plan)
    steps = steps + costs.edge * work.edges * plan.tma * (plan.producers == 0)
    return plan.warps * steps + work.operations * plan.packed / _LANES


def _dots(work: Stretch, plan: Outline, card: Card, costs: Costs) -> Numbers:
    slowness = np.where(work.asynchronous, np.where(plan.producers, 1, costs.self_fed_dots), costs.synchronous_dots)
    return 2 * work.products / card.matrix_operations * slowness


def _bytes(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """Large tiles' operands are mostly those of other programs too."""
    operands = work.ring_bytes / (1 + work.products / (work.ring_bytes + 1) / costs.reuse)
    short = np.maximum(work.short_rows * costs.short_row * plan.packed**costs.sharing, work.short_bytes * plan.packed)
    return operands + (work.other_bytes + work.cached_bytes * costs.cached) * plan.packed + short


def _bytes_in_a_cycle(busy_sms: Numbers, card: Card, costs: Costs) -> Numbers:
    of_the_card = costs.bandwidth * card.gigabytes_per_second / card.gigahertz
    return np.minimum(of_the_card / busy_sms, costs.bytes_to_one_sm)


def _path(work: Stretch, plan: Outline, instructions: Numbers, dots: Numbers, costs: Costs) -> Numbers:
    """Of the computing warps through one trip, if their rings are always full."""
    arithmetic = instructions * np.maximum(costs.instruction / plan.warps, 1 / _SCHEDULERS)
    fetching = np.where(plan.slots, costs.box_by_consumer * work.boxes * plan.tma, costs.operand_load)
    waiting = _waits(work, plan, costs) * costs.load + work.exchanges * costs.exchange
    own = arithmetic + waiting + np.where((work.ring_bytes > 0) & (plan.producers == 0), fetching, 0)
    runs_behind = (work.asynchronous > 0) & (plan.slots > 0)
    in_turn = (own + dots) * np.where(np.logical_and(runs_behind, plan.overlap), costs.overlapped, 1)
    return np.where(runs_behind & (work.chained == 0), _norm(_OVERLAPPING, own, dots), in_turn)


def _looks_ahead(work: Stretch, plan: Outline) -> Numbers:
    return work.prefetched * plan.prefetch * (plan.batch == 1)


def _waits(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """For memory, in one trip."""
    trips = np.maximum(work.trips, 1)
    one_by_one = 1 - _looks_ahead(work, plan) * (1 - costs.prefetched) * (trips - 1) / trips
    left = np.where(plan.batch > 1, 1 / np.minimum(trips, plan.batch), one_by_one)
    return work.waits - work.early_waits * (1 - left)


def _refill(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """The least that a trip takes for its rings' sake. A dot that is still running holds a slot."""
    is_held = (work.asynchronous > 0) & (work.chained == 0)
    in_flight = np.maximum(plan.slots - is_held * 1, _LEAST_SLOTS_IN_FLIGHT)
    has_rings = (work.ring_bytes > 0) & (plan.slots > 0)
    return has_rings * costs.ring_fill / in_flight


def _production(work: Stretch, plan: Outline, copying: Numbers, costs: Costs) -> Numbers:
    """The producer's path through one trip."""
    path = work.boxes * plan.tma * costs.box_by_producer + copying / np.maximum(plan.producers, 1)
    return np.where(plan.producers, path, 0)
