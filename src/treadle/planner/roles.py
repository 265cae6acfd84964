"""Decides the roles: whether a producer fills the rings, with which loads, and on how many warps."""

from __future__ import annotations

from treadle.abi.plan import COMPUTE, PRODUCE
from treadle.analysis.queries import holds_dot, is_innermost_loop
from treadle.analysis.trips import fixed_trips
from treadle.ir import Op
from treadle.ir.opcodes import LOOPS
from treadle.ir.records import Role
from treadle.planner.problem import Notes
from treadle.planner.strategy import Strategy
from treadle.schedule.facts import KernelFacts, Obstacle
from treadle.schedule.roles import obstacle_to_producers, production_of

Slots = dict[Op, int]  # the loads that go through rings, with the depth that each wants

_ROWS_OF_A_LARGE_DOT = 64


def large_dots(facts: KernelFacts) -> list[Op]:
    """Those that keep an SM's tensor cores busy: the asynchronous ones, or on a chip with none, dots of their size."""
    machine = facts.machine
    if machine.has_asynchronous_dots:
        return [op for op in facts.function.walk() if op.opcode == "dot_start"]
    dots = (op for op in facts.function.walk() if op.opcode == "dot" and not op.attrs["dot"].scalar)
    return [op for op in dots if facts.warps >= machine.warpgroup and op.result.shape[-2] >= _ROWS_OF_A_LARGE_DOT]


def is_short(loop: Op, strategy: Strategy) -> bool:
    """Whether it has a small, constant number of trips."""
    trips = fixed_trips(loop) if loop.opcode == "for" else None
    return trips is not None and trips < strategy.short_trips


def choose_roles(facts: KernelFacts, strategy: Strategy, slots: Slots, notes: Notes) -> tuple[tuple[Role, ...], Slots]:
    """The roles, and those of `slots` that the producer fills, if there is one."""
    computing = Role(COMPUTE, 0, facts.warps, facts.warps)
    produced = _producible(facts, slots, notes) if strategy.producer else {}
    pipelined = (load for load, depth in produced.items() if depth > 1 or _is_in_steady_loop(load, facts))
    loops = {op for load in pipelined for op in facts.nesting[load] if op.opcode in LOOPS}
    if all(is_short(loop, strategy) for loop in loops):
        return (computing,), {}
    # One warp can feed TMA. Copies by threads need more, and so does giving registers to large dots.
    group = min(facts.warps, facts.machine.warpgroup)
    boxes = [facts.box(load) for load in produced] if strategy.tma else []
    only_tma = bool(boxes) and not any(isinstance(found, Obstacle) or found.box.has_edges for found in boxes)
    warps = 1 if only_tma else group
    return (computing, Role(PRODUCE, facts.warps, warps, group if large_dots(facts) else warps)), produced


def _is_in_steady_loop(load: Op, facts: KernelFacts) -> bool:
    return any(is_innermost_loop(op) and holds_dot(op) for op in facts.nesting[load])


def _producible(facts: KernelFacts, slots: Slots, notes: Notes) -> Slots:
    if slots and (obstacle := obstacle_to_producers(facts)):
        notes.add(facts.function, "plan", "no producer", obstacle.reason)
        return {}
    producible, repeated = {}, set()
    for load, depth in slots.items():
        production = production_of(load, facts)
        if isinstance(production, Obstacle):
            notes.add(load, "prefetch", "not by the producer", production.reason)
        else:
            producible[load] = depth
            repeated |= production.repeated
    return {load: depth for load, depth in producible.items() if load not in repeated}
