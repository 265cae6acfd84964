"""Fits a strategy's rings into shared memory. Short loops get fewer slots, and if the rings do not fit, all do."""

from __future__ import annotations

import sys
from dataclasses import replace

from treadle.errors import OutOfResources
from treadle.ir import Decision, Space
from treadle.planner.draft import Draft, complete, draft_of
from treadle.planner.problem import Notes, Problem
from treadle.planner.rings import loads_for_rings
from treadle.planner.roles import Slots, is_short
from treadle.planner.rows import loads_with_rows
from treadle.planner.strategy import MIN_RING_DEPTH, Strategy, as_wished
from treadle.planner.transfers import loop_depth
from treadle.schedule.facts import KernelFacts
from treadle.schedule.rings import obstacle_to_ring


def choose_depth(problem: Problem, strategy: Strategy) -> Draft | None:
    """The strategy's plan at the greatest depth that fits, or None if it plainly has too few registers."""
    draft = _deepest_that_fits(problem, strategy)
    while draft and not problem.wishes.plan and _crowds_out_waves(problem, draft):
        draft = _deepest_that_fits(problem, replace(draft.strategy, depth=draft.plan.direct_slots - 1))
    return draft


def _drafted(problem: Problem, strategy: Strategy, max_slots: int = sys.maxsize) -> Draft:
    notes = Notes()
    wanted, kept = _slots(problem.facts, strategy, notes), loads_with_rows(problem)
    slots = {load: min(depth, max_slots) for load, depth in wanted.items() if load not in kept}
    return draft_of(problem, strategy, slots, notes)


def _slots(facts: KernelFacts, strategy: Strategy, notes: Notes) -> Slots:
    """The loads that are worth a ring, and how many slots each wants."""
    if not facts.machine.has_async_copies or strategy.depth < 2:
        return {}
    slots = {}
    for load, depth in _worth_a_ring(facts, strategy).items():
        if obstacle := obstacle_to_ring(load, facts):
            notes.add(load, "prefetch", "no ring", obstacle.reason, "align the rows to 4 bytes, and use other=0")
        else:
            slots[load] = depth
    # Small tiles need more slots than large ones to keep enough bytes on their way from memory.
    full = [load for load, depth in slots.items() if depth == strategy.depth]
    if full and strategy.producer and strategy.depth > 2 and not strategy.minimal_scratch:
        needed = strategy.bytes_in_flight // sum(load.result.type.bytes for load in full)
        slots |= dict.fromkeys(full, max(strategy.depth, min(needed, strategy.max_slots)))
    return slots


def _worth_a_ring(facts: KernelFacts, strategy: Strategy) -> Slots:
    """A dot's operand outside such a loop gets one."""
    slots = {}
    for load, loop in loads_for_rings(facts).items():
        depth = max(loop_depth(loop, strategy), MIN_RING_DEPTH) if loop else 1
        slots[load] = min(depth, 2) if loop and is_short(loop, strategy) else depth
    return slots


def _deepest_that_fits(problem: Problem, strategy: Strategy) -> Draft | None:
    """At each depth, less scratch memory is tried before fewer slots. What a schedule file has fixed stays."""
    wished, room = dict(problem.wishes.plan), problem.facts.machine.shared_per_block
    is_fixed = "depth" in wished and bool(problem.wishes.loops)  # the rows are for that depth
    depths = [strategy.depth] if is_fixed else range(max(strategy.depth, 1), 0, -1)
    scratches = [strategy.minimal_scratch] if "frugal" in wished or strategy.minimal_scratch else [False, True]
    too_large: list[Decision] = []
    for depth in depths:
        for minimal_scratch in scratches:
            draft = _drafted(problem, replace(strategy, depth=depth, minimal_scratch=minimal_scratch))
            if draft.shared_bytes <= room:
                draft.notes += too_large
                return complete(problem, draft)
            if draft.plan.direct_loads and draft.plan.direct_slots == MIN_RING_DEPTH:
                return _deepest_that_fits(problem, replace(strategy, direct=False))
            choice = f"a depth below {depth}" if minimal_scratch else "less scratch memory, and more barriers"
            reason = f"a depth of {depth} would take {draft.shared_bytes} bytes of shared memory, and there are {room}"
            too_large = [Decision(problem.facts.function.span, "plan", choice, reason)]
        if depth == MIN_RING_DEPTH and (squeezed := _squeezed(problem, draft.strategy, reason)):
            return squeezed
        if depth <= MIN_RING_DEPTH and strategy.rereads and "reread" not in wished:
            return None  # the registers are not worth the rings
    raise OutOfResources(draft.shared_bytes, room, "shared memory", draft.buffers.users_of(Space.SHARED))


def _squeezed(problem: Problem, strategy: Strategy, reason: str) -> Draft | None:
    """Two ways to keep rings that do not fit at their least depth.

    With no producer, rings end with their loop, and the epilogue can have their memory. With one, a single slot for
    each load still overlaps something: one tile is copied while the dot of another runs.
    """
    if not strategy.producer:
        return None
    ways = {"no producer": (False, MIN_RING_DEPTH), "one slot in each ring": (True, 1)}
    for choice, (producer, max_slots) in ways.items():
        draft = _drafted(problem, as_wished(problem, replace(strategy, producer=producer)), max_slots)
        if draft.plan.rings and draft.shared_bytes <= problem.facts.machine.shared_per_block:
            draft.notes.add(problem.facts.function, "plan", choice, reason)
            return complete(problem, draft)
    return None


def _crowds_out_waves(problem: Problem, draft: Draft) -> bool:
    """Whether direct loads have more slots than they need, and leave some scheduler with a single wave."""
    plan = draft.plan
    return plan.direct_slots > MIN_RING_DEPTH and plan.blocks_per_sm * plan.warps < 2 * problem.facts.machine.schedulers
