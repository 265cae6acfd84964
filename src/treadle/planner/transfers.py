"""Decides how each tile travels: through which ring, by TMA or by threads, or through registers into shared memory."""

from __future__ import annotations

from collections.abc import Set

from treadle.abi.plan import COMPUTE, ISSUE, Plan, RingLoad, RingPlan, TmaStore
from treadle.ir import Op, OpId, Value
from treadle.ir.records import Role
from treadle.planner.problem import Notes
from treadle.planner.roles import Slots
from treadle.planner.strategy import MAX_DIRECT_SLOTS, MIN_RING_DEPTH, Strategy
from treadle.schedule import rings, staging
from treadle.schedule.early_loads import obstacle_to_loading_early
from treadle.schedule.facts import KernelFacts, Obstacle
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.tma import in_background

_Staged = dict[Op, dict[Value, staging.Need]]

_SMALLEST_TMA_LOAD = 4096  # bytes, where the computing warps start their own copies
_SMALLEST_TMA_STORE = 8192  # bytes: below that, fetching the tensor map takes longer than the store


def choose_transfers(
    facts: KernelFacts, strategy: Strategy, roles: tuple[Role, ...], slots: Slots, issued: Set[Op], notes: Notes
) -> Plan[OpId]:
    """A plan that has only its roles and its transfers. With a producer, `slots` are the loads that it makes.

    Those that are `issued` are for the role that starts dots.
    """
    if len(roles) == 1:
        slots = _started_early(facts, slots, notes)
    by_tma = _loaded_by_tma(facts, slots, len(roles) > 1, notes) if strategy.tma else set()
    groups = _sharing_rings(facts, list(slots), issued, strategy.minimal_scratch)
    ring_of = {load: number for number, group in enumerate(groups) for load in group}
    staged = _staged(facts, strategy)
    direct = _direct(facts, staged, notes) if strategy.direct else ()
    return Plan(
        roles=roles,
        rings=tuple(
            RingPlan(max(slots[load] for load in group), roles[-1].name, ISSUE if group[0] in issued else COMPUTE)
            for group in groups
        ),
        ring_loads=tuple(RingLoad(load.attrs["id"], ring_of[load], load in by_tma) for load in slots),
        staged_loads=tuple(load.attrs["id"] for load in staged),
        direct_loads=direct,
        direct_slots=min(strategy.depth, MAX_DIRECT_SLOTS) if direct else MIN_RING_DEPTH,
        tma_stores=_stored_by_tma(facts, notes) if strategy.tma and slots else (),
        minimal_scratch=strategy.minimal_scratch,
        rereads_operands=strategy.rereads,
    )


def _started_early(facts: KernelFacts, slots: Slots, notes: Notes) -> Slots:
    """With no producer, a ring only pays if the loop itself can fill it ahead."""
    early, addresses = {}, set()
    for load, depth in slots.items():
        around = facts.nesting[load]
        if depth > 1 and around and around[-1].opcode == "for":
            schedule = LoopSchedule(around[-1])
            if obstacle := obstacle_to_loading_early(schedule, load, facts.aliasing):
                notes.add(load, "prefetch", "none", obstacle.reason)
            else:
                early[load] = depth
                addresses.update(schedule.upstream(load, through_carried=True))
    return {load: depth for load, depth in early.items() if load not in addresses}


def _loaded_by_tma(facts: KernelFacts, slots: Slots, by_producer: bool, notes: Notes) -> set[Op]:
    if by_producer or any(load.result.type.bytes >= _SMALLEST_TMA_LOAD for load in slots):
        return {load for load in slots if _has_box(facts, load, notes)}
    for load in slots:
        notes.add(load, "copy", "by threads", "the engine is slower with tiles that are all so small")
    return set()


def _stored_by_tma(facts: KernelFacts, notes: Notes) -> tuple[TmaStore[OpId], ...]:
    """The large stores that would otherwise need a conversion."""
    stores = (op for op in facts.ops.values() if op.opcode == "store")
    large = (op for op in stores if op.operands[2].type.bytes >= _SMALLEST_TMA_STORE)
    possible = (op for op in large if not isinstance(in_background(op, facts), Obstacle))
    return tuple(TmaStore(op.attrs["id"]) for op in possible if _has_box(facts, op, notes))


def _has_box(facts: KernelFacts, access: Op, notes: Notes) -> bool:
    found = facts.box(access)
    if isinstance(found, Obstacle):
        notes.add(access, "copy", "by threads", found.reason)
        return False
    edges = "tiles that wrap, or that the mask cuts, are copied by threads" if found.box.has_edges else ""
    notes.add(access, "copy", "by the copy engine", edges)
    return True


def _sharing_rings(facts: KernelFacts, loads: list[Op], issued: Set[Op], saves_memory: bool) -> list[list[Op]]:
    """Loads of one size that follow one another share a ring. In one block that delays the later, so it must pay."""

    def can_follow(load: Op, earlier: Op) -> bool:
        if rings.slot_bytes(load) != rings.slot_bytes(earlier) or (load in issued) != (earlier in issued):
            return False
        if rings.are_in_separate_blocks(load, earlier, facts):
            return True
        return saves_memory and rings.comes_after_last_use(load, earlier, facts)

    groups: list[list[Op]] = []
    for load in loads:
        group = next((group for group in groups if all(can_follow(load, earlier) for earlier in group)), None)
        if group is None:
            groups.append([load])
        else:
            group.append(load)
    return groups


def loop_depth(loop: Op, strategy: Strategy) -> int:
    """The strategy's, unless the loop has a smaller `num_stages` of its own."""
    return min(strategy.depth, loop.attrs.get("num_stages") or strategy.depth)


def _staged(facts: KernelFacts, strategy: Strategy) -> _Staged:
    """Each operand that is a matrix with an element for every thread, and that no address depends on."""
    staged = {}
    is_staging = facts.machine.stages_operands and strategy.depth > 1
    for loop in staging.loops_with_dots(facts.function) if is_staging else ():
        (body,) = loop.blocks
        addresses = facts.flow.upstream(value for op in body.walk() if op.opcode == "load" for value in op.operands)
        for load, needs in staging.operand_loads(body).items():
            tile = load.result
            is_matrix = sum(extent > 1 for extent in tile.shape) > 1
            if is_matrix and tile.type.size >= 1 << len(tile.register_layout.threads) and tile not in addresses:
                staged[load] = staging.with_other_users(load, needs, facts.users[tile])
    return staged


def _direct(facts: KernelFacts, staged: _Staged, notes: Notes) -> tuple[OpId, ...]:
    direct = []
    for load, needs in staged.items():
        if isinstance(obstacle := staging.direct_layouts(load, needs, facts), Obstacle):
            notes.add(load, "copy", "through registers", obstacle.reason)
        else:
            notes.add(load, "copy", "straight into shared memory")
            direct.append(load.attrs["id"])
    return tuple(direct)
