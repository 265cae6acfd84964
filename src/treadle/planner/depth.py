"""Decides the depth of the rings.

It starts from the strategy's, which is `num_stages`. Small tiles get more slots, and short loops fewer. If that does
not fit in shared memory, the depth shrinks. If it leaves one warpgroup alone on an SM, it shrinks to let a second block
in. If it leaves memory that no further block could use, it grows.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import cache

from treadle.analysis.queries import holds_dot, is_innermost_loop
from treadle.errors import OutOfResources
from treadle.hardware.occupancy import memory_of_each
from treadle.ir import Decision, Effect, Op, Space, effect_of
from treadle.planner.draft import Draft, complete, draft_of
from treadle.planner.problem import Notes, Problem
from treadle.planner.roles import Slots, is_short
from treadle.planner.rows import loads_with_rows
from treadle.planner.strategy import MIN_RING_DEPTH, Strategy, as_wished
from treadle.planner.transfers import loop_depth
from treadle.schedule.facts import KernelFacts
from treadle.schedule.rings import obstacle_to_ring

_SMALLEST_TILE = 16  # bytes
_AMPLE_DEPTH = 6


def choose_depth(problem: Problem, strategy: Strategy) -> Draft | None:
    """The strategy's plan at the best depth, or None if it plainly has too few registers."""
    draft = _deepest_that_fits(problem, strategy)
    while draft and not problem.wishes.plan and _crowds_out_waves(problem, draft):
        draft = _deepest_that_fits(problem, replace(draft.strategy, depth=draft.plan.direct_slots - 1))
    if draft is None or strategy.max_blocks or problem.wishes.plan:
        return draft
    leaner = _with_a_second_block(problem, draft.strategy) if _idles_alone(problem, draft) else None
    return leaner or _with_spare_memory(problem, draft)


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
    """The loads of the innermost loops with dots; and with one slot, the dots' other operands."""

    @cache
    def is_innermost_with_dots(loop: Op) -> bool:
        return holds_dot(loop) and not any(op.opcode == "for" and holds_dot(op) for op in loop.blocks[-1].walk())

    slots = {}
    for op in facts.ops.values():
        if op.opcode != "load" or op.result.type.bytes < _SMALLEST_TILE or effect_of(op) is not Effect.READ:
            continue
        loop = next((outer for outer in reversed(facts.nesting[op]) if outer.opcode != "if"), None)
        if loop and is_innermost_with_dots(loop):
            depth = max(loop_depth(loop, strategy), MIN_RING_DEPTH)
            slots[op] = min(depth, 2) if is_short(loop, strategy) else depth
        elif all(user.opcode == "to_shared" for user in facts.users[op.result]):
            slots[op] = 1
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


def _idles_alone(problem: Problem, draft: Draft) -> bool:
    """Whether one warpgroup is alone on its SM, whose tensor cores then rest during arithmetic."""
    if draft.plan.blocks_per_sm > 1 or problem.facts.warps != problem.facts.machine.warpgroup:
        return False
    loops = (op for op in draft.function.walk() if op.opcode == "for" and is_innermost_loop(op))
    return any(inner.opcode == "dot_wait" and inner.results for loop in loops for inner in loop.walk())


def _with_a_second_block(problem: Problem, strategy: Strategy) -> Draft | None:
    without_overlap = replace(strategy, overlap=False)
    depths = sorted({min(strategy.depth, depth) for depth in (2, 3)}, reverse=True)
    leans = dict.fromkeys((strategy, without_overlap, replace(without_overlap, producer=False)))
    candidates = [replace(lean, depth=depth, minimal_scratch=True) for lean in leans for depth in depths]
    if problem.options.num_stages == 1:
        candidates.append(replace(strategy, depth=1))
    for candidate in candidates:
        draft = _deepest_that_fits(problem, candidate)
        if draft is not None and draft.plan.blocks_per_sm > 1:
            reason = "two blocks then share an SM, and one's dots run during the other's arithmetic"
            draft.notes.add(problem.facts.function, "plan", _without(strategy, candidate), reason)
            return draft
    return None


def _without(strategy: Strategy, leaner: Strategy) -> str:
    lost = {"overlap": strategy.overlap and not leaner.overlap, "producer": strategy.producer and not leaner.producer}
    return ", ".join(["a leaner one", *(f"no {mechanism}" for mechanism, is_lost in lost.items() if is_lost)])


def _gathers_words(draft: Draft) -> bool:
    """Such copies come back to the same lines of the first-level cache, which has what shared memory leaves."""
    pushes = (op for op in draft.function.walk() if op.opcode == "ring_push")
    return any(op.attrs["access"].contiguity == 1 for op in pushes)


def _with_spare_memory(problem: Problem, draft: Draft) -> Draft:
    """Memory that no further block could use gives a producer more slots."""
    strategy, plan, machine = draft.strategy, draft.plan, problem.facts.machine
    step = sum(ring.slot_bytes for ring in draft.buffers.rings if ring.slots >= strategy.depth)
    if len(plan.roles) == 1 or strategy.minimal_scratch or not step or _gathers_words(draft):
        return draft
    spare = memory_of_each(machine, plan.blocks_per_sm) - draft.shared_bytes
    depth = min(strategy.depth + spare // step, _AMPLE_DEPTH)
    if depth <= strategy.depth:
        return draft
    larger = _drafted(problem, replace(strategy, depth=depth))
    deeper = complete(problem, larger) if larger.shared_bytes <= machine.shared_per_block else None
    if deeper and (deeper.plan.blocks_per_sm, deeper.plan.registers) == (plan.blocks_per_sm, plan.registers):
        return deeper
    return draft
