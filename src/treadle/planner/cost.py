"""Estimates the time of a launch, from a program's workload and the outline of a plan.

A block that is alone on an SM takes the time of its own path: its instructions, its dots and its waits for memory.
Further blocks fill those waits, until the busiest of three units is full: issue, tensor cores or memory. Blocks run in
waves, and the chip starts only so many in a cycle.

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

    launch: float = 10800  # of any kernel, between two events
    block_start: float = 1120
    persistent_start: float = 482  # of each of a persistent block's programs
    load: float = 295  # the wait for one, on average over the caches
    operand_load: float = 437  # for a dot's operands that have no ring
    ring_fill: float = 999  # from a slot's release until it is full again
    box_fill: float = 104  # what TMA adds to that
    box_by_producer: float = 174  # to start one
    box_by_consumer: float = 208
    instruction: float = 1.56  # of a warp that waits for no other
    copy: float = 35.8  # instructions, for a vector that a thread copies
    spilled_word: float = 6.03  # instructions
    synchronous_dots: float = 4.43  # their time, over that of asynchronous ones, on a chip that has both
    self_fed_dots: float = 1.03  # the time of asynchronous ones, where their warps stop to fill the rings
    overlapped: float = 0.949  # what is left of a trip whose dots overlap its arithmetic
    unhurried: float = 0.942  # and of one for which the assembler may take any registers
    scattered: float = 4.33  # bytes that are moved in vain, for an element with no neighbours
    reuse: float = 17.1  # multiply-adds for each byte of operands, at which half of those come from the cache
    bandwidth: float = 1.04  # of memory and the cache together, over the card's stated rate
    bytes_to_one_sm: float = 91  # in a cycle, at most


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


_LANES, _SCHEDULERS = 32, 4
_LEAST_SLOTS_IN_FLIGHT = 0.85  # a single slot is still filled during part of a trip
_SHARING_OF_SECTORS = 0.6  # as a power of the programs side by side: neighbours' scattered elements are often adjacent
# Times that overlap, but not perfectly, add up as a norm. The higher it is, the nearer to their maximum.
_QUEUEING, _OVERLAPPING, _APART = 2, 3, 6


def cycles(work: Stretch, plan: Outline, programs: Numbers, card: Card, costs: Costs) -> Numbers:
    blocks = np.ceil(programs / (plan.packed * plan.in_turn))
    on_busiest = np.ceil(blocks / card.processors)
    full_waves, in_last_wave = np.divmod(on_busiest, plan.blocks)

    def in_all(each_run: Numbers) -> Numbers:
        return (each_run * work.runs).sum(axis=0)

    copying = (work.copies - work.box_copies * plan.tma) * costs.copy / _LANES
    own = _instructions(work, plan, costs) + np.where(plan.producers, 0, copying)
    issue = in_all(own + np.where(plan.producers, copying, 0)) / _SCHEDULERS
    dots = _dots(work, plan, card, costs)
    memory = in_all(_bytes(work, plan, costs)) / _bytes_in_a_cycle(blocks / on_busiest, card, costs)
    busiest = _norm(_OVERLAPPING, issue, in_all(dots), memory)

    is_unhurried = np.logical_or(plan.unhurried, plan.producers) & (on_busiest <= plan.blocks)
    trip = _path(work, plan, own, dots, costs) * np.where(is_unhurried, costs.unhurried, 1)
    path = in_all(_norm(_OVERLAPPING, trip, _refill(work, plan, costs), _production(work, plan, copying, costs)))
    alone = _norm(_OVERLAPPING, path + np.where(plan.persistent, costs.persistent_start, costs.block_start), memory)

    def wave(resident: Numbers) -> Numbers:
        crowding = np.maximum(resident**_QUEUEING - 1, 0) ** (1 / _QUEUEING)
        return _norm(_QUEUEING, alone, crowding * busiest) * plan.in_turn * (resident > 0)

    # The chip starts one block in a cycle.
    return costs.launch + _norm(_APART, full_waves * wave(plan.blocks) + wave(in_last_wave), blocks)


def _norm(power: int, *times: Numbers) -> Numbers:
    return sum(time**power for time in times) ** (1 / power)


def _instructions(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """Of all the computing warps, without their copies."""
    return plan.warps * (work.steps + costs.spilled_word * plan.spills / 4) + work.operations * plan.packed / _LANES


def _dots(work: Stretch, plan: Outline, card: Card, costs: Costs) -> Numbers:
    slowness = np.where(work.asynchronous, np.where(plan.producers, 1, costs.self_fed_dots), costs.synchronous_dots)
    return 2 * work.products / card.matrix_operations * slowness


def _bytes(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """Large tiles' operands are mostly those of other programs too."""
    operands = work.ring_bytes / (1 + work.products / (work.ring_bytes + 1) / costs.reuse)
    in_vain = work.scattered * costs.scattered * plan.packed**_SHARING_OF_SECTORS
    return operands + work.other_bytes * plan.packed + in_vain


def _bytes_in_a_cycle(busy_sms: Numbers, card: Card, costs: Costs) -> Numbers:
    of_the_card = costs.bandwidth * card.gigabytes_per_second / card.gigahertz
    return np.minimum(of_the_card / busy_sms, costs.bytes_to_one_sm)


def _path(work: Stretch, plan: Outline, instructions: Numbers, dots: Numbers, costs: Costs) -> Numbers:
    """Of the computing warps through one trip, if their rings are always full."""
    arithmetic = instructions * np.maximum(costs.instruction / plan.warps, 1 / _SCHEDULERS)
    fetching = np.where(plan.slots, costs.box_by_consumer * work.boxes * plan.tma, costs.operand_load)
    own = arithmetic + work.waits * costs.load + np.where((work.ring_bytes > 0) & (plan.producers == 0), fetching, 0)
    runs_behind = (work.asynchronous > 0) & (plan.slots > 0)
    in_turn = (own + dots) * np.where(np.logical_and(runs_behind, plan.overlap), costs.overlapped, 1)
    return np.where(runs_behind & (work.chained == 0), _norm(_OVERLAPPING, own, dots), in_turn)


def _refill(work: Stretch, plan: Outline, costs: Costs) -> Numbers:
    """The least that a trip takes for its rings' sake. A dot that is still running holds a slot."""
    is_held = (work.asynchronous > 0) & (work.chained == 0)
    in_flight = np.maximum(plan.slots - is_held * 1, _LEAST_SLOTS_IN_FLIGHT)
    has_rings = (work.ring_bytes > 0) & (plan.slots > 0)
    return has_rings * (costs.ring_fill + costs.box_fill * plan.tma) / in_flight


def _production(work: Stretch, plan: Outline, copying: Numbers, costs: Costs) -> Numbers:
    """The producer's path through one trip."""
    path = work.boxes * plan.tma * costs.box_by_producer + copying / np.maximum(plan.producers, 1)
    return np.where(plan.producers, path, 0)
