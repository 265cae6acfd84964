"""Proposes the schedule of a loop: loads early, dots as early as their operands allow, and waits as late."""

from __future__ import annotations

from treadle.ir import Effect, Op, Value, effect_of
from treadle.layout.rules import registers_of
from treadle.passes.queries import is_arithmetic, is_innermost_loop
from treadle.passes.trips import most_trips
from treadle.schedule.checker import last_readers
from treadle.schedule.kernel import Plan
from treadle.schedule.loop import Cluster, LoopSchedule
from treadle.schedule.ordering import Ordering

_MOST_PREFETCHED_REGISTERS = 16
_TRIPS_AHEAD_IN_CACHE = 2
FEWEST_TRIPS_TO_PREFETCH = 3


def upstream_ops(schedule: LoopSchedule, op: Op, through_carried: bool = False) -> list[Op]:
    found = dict.fromkeys(schedule.producers(op, through_carried))
    work = list(found)
    for user in work:
        fresh = [source for source in schedule.producers(user, through_carried) if source not in found]
        found.update(dict.fromkeys(fresh))
        work += fresh
    return list(found)


def obstacle_to_loading_early(schedule: LoopSchedule, load: Op, ordering: Ordering) -> str:
    """Why `load` cannot be made iterations ahead of the rest of its loop, or nothing."""
    return _obstacle_to_moving(schedule, load, ordering) or _obstacle_to_address(schedule, load, ordering)


def _obstacle_to_address(schedule: LoopSchedule, load: Op, ordering: Ordering) -> str:
    sources = upstream_ops(schedule, load, through_carried=True)
    if load in sources:
        return "its address depends on what it loaded before"
    return next(filter(None, (_obstacle_to_moving(schedule, op, ordering) for op in sources)), "")


def _obstacle_to_moving(schedule: LoopSchedule, op: Op, ordering: Ordering) -> str:
    if op.opcode in ("load", "ring_push"):
        if blocker := ordering.obstacle(op, ordering.inside(schedule.loop)):
            return f"it must keep its order with the {blocker.opcode} at {blocker.span}"
        return "it is volatile" if effect_of(op) & Effect.FENCE else ""
    plain = all(is_arithmetic(inner) or inner.opcode in ("convert", "if", "yield") for inner in op.walk())
    return "" if plain else f"its address depends on the {op.opcode} at {op.span}"


def overlapped_dots(schedule: LoopSchedule) -> tuple[Op, Op] | None:
    """A loop's two dots, if the first feeds the second through arithmetic that the matrix unit could hide."""
    starts = [op for op in schedule.ops if op.opcode == "dot_start"]
    if len(starts) != 2 or (most_trips(schedule.loop) or 3) < 3:
        return None
    first, second = starts
    feed = second.operands[0].op
    if any(inner.opcode.startswith("ring") for op in schedule.ops for block in op.blocks for inner in block.walk()):
        return None
    if feed not in schedule.ops or feed is None or first not in upstream_ops(schedule, feed):
        return None
    plain = not any(
        op.opcode in ("to_shared", "convert", "store", "atomic") or op.opcode == "for" for op in schedule.ops
    )
    return (first, second) if plain and second not in upstream_ops(schedule, feed, through_carried=True) else None


def add_turns(loop: Op) -> None:
    """Have the groups of warps start their dots in rotation, so that one's arithmetic hides behind the other's dots."""
    ops = loop.blocks[0].ops
    first, second = (op for op in ops if op.opcode == "dot_start")
    ops.insert(ops.index(first), Op("turn_take", span=first.span))
    ops.insert(ops.index(second) + 1, Op("turn_give", span=second.span))


def propose(loop: Op, plan: Plan, ordering: Ordering) -> LoopSchedule:
    schedule = LoopSchedule(loop)
    # Room for the loads that run ahead; what stays empty is cut off at the end.
    stage = plan.depth + 4
    pair = overlapped_dots(schedule) if plan.overlap else None
    if pair:
        _place_overlapped(schedule, stage, *pair)
    else:
        _place_in_one_stage(schedule, stage, plan.overlap)
    _place_loads(schedule, stage, plan, ordering)
    schedule.insert_all_dependencies()
    schedule.shrink_to_fit()
    return schedule


def _tagged(schedule: LoopSchedule, opcode: str) -> dict[int, Op]:
    return {op.attrs["tag"]: op for op in schedule.ops if op.opcode == opcode}


def _place(schedule: LoopSchedule, op: Op, stage: int, cluster: Cluster | None = None) -> Cluster:
    """Place `op`, and with it whatever it needs that has no place yet."""
    cluster = cluster or schedule.cluster_at_back()
    schedule.insert_if_absent(op, stage, cluster)
    schedule.insert_dependencies(op, stage, cluster)
    return cluster


def _place_releases(schedule: LoopSchedule) -> None:
    """Each slot is freed as soon as its last reader is done."""
    for op in schedule.ops:
        if op.opcode == "ring_release":
            places = [schedule.places[reader] for reader in last_readers(schedule.ops, op.operands[0])]
            schedule.insert(op, *max(places, key=lambda place: (place.stage, schedule.clusters.index(place.cluster))))


def _place_rest(schedule: LoopSchedule, stage: int) -> None:
    cluster = schedule.cluster_at_back()
    for op in schedule.ops:
        schedule.insert_if_absent(op, stage, cluster)


def _place_in_one_stage(schedule: LoopSchedule, stage: int, reorder: bool) -> None:
    starts, waits = _tagged(schedule, "dot_start"), _tagged(schedule, "dot_wait")
    accesses = any(effect_of(op) & (Effect.WRITE | Effect.FENCE) for op in schedule.ops)
    in_branches = any(effect_of(op) & Effect.LOCAL for op in schedule.ops if op.blocks)
    if reorder and not accesses and not in_branches:  # dots that need no other's result start together
        for start in sorted(
            starts.values(), key=lambda op: sum(o.opcode == "dot_start" for o in upstream_ops(schedule, op))
        ):
            _place(schedule, start, stage)
    _place_rest(schedule, stage)
    # A dot that only accumulates, from rings, runs on while the next one starts.
    slots = {op.result for op in schedule.ops if op.opcode == "ring_wait"}
    pushes_ahead = all(op.attrs["ring"].depth > 1 for op in schedule.ops if op.opcode == "ring_wait")

    def steady(value: Value) -> bool:
        while op := value.made_by("permute"):
            value = op.operands[0]
        return value.type.shared and (value in slots or value.op not in schedule.ops)

    lagging = [waits[tag] for tag, op in starts.items() if not waits[tag].results and all(map(steady, op.operands[:2]))]
    if pushes_ahead and len(lagging) == len(starts):
        cluster = schedule.cluster_at_back()
        for wait in lagging:
            schedule.insert(wait, stage + 1, cluster)
    _place_releases(schedule)


def _place_overlapped(schedule: LoopSchedule, stage: int, first: Op, second: Op) -> None:
    """The second dot runs one iteration behind, so both are in flight during the arithmetic between them."""
    waits = _tagged(schedule, "dot_wait")
    feed = second.operands[0].op
    assert feed is not None
    late = {second, waits[second.attrs["tag"]]}
    for op in schedule.ops * 2:  # twice, to follow carried values
        if not late.isdisjoint(schedule.producers(op, through_carried=True)):
            late.add(op)
    needed = upstream_ops(schedule, feed)
    late.update(
        op for op in upstream_ops(schedule, second) if op.opcode in ("ring_wait", "permute") and op not in needed
    )
    operands, taking, starting, following, between, ahead, finishing, feeding = (
        schedule.cluster_at_back() for _ in range(8)
    )
    schedule.insert(first, stage, starting)
    for op in upstream_ops(schedule, first):
        if op.opcode == "ring_wait":
            # Waiting for the next tile ends a basic block, which keeps the assembler from moving the wait for the
            # second dot up into the arithmetic that is to hide it.
            schedule.insert(op, stage - 1, ahead)
    schedule.insert_dependencies(first, stage, operands)
    schedule.insert(feed, stage, feeding)  # after the wait, so that it can reuse the registers that the dot read
    for op in schedule.ops:
        if op.opcode == "turn_take":
            schedule.insert(op, stage + 1, taking)
        elif op in late or op.opcode == "turn_give":
            started = op.opcode == "turn_give" or schedule.ops.index(op) <= schedule.ops.index(second)
            schedule.insert_if_absent(op, stage + 1, following if started else finishing)
        else:
            schedule.insert_if_absent(op, stage, feeding if feed in upstream_ops(schedule, op) else between)
    _place_releases(schedule)


def _place_loads(schedule: LoopSchedule, stage: int, plan: Plan, ordering: Ordering) -> None:
    releases = {op.attrs["ring"]: op for op in schedule.ops if op.opcode == "ring_release"}
    front, back = schedule.cluster_at_front(), schedule.cluster_at_back()

    def place(op: Op, early: int, cluster: Cluster) -> None:
        schedule.insert_minimum(op, early, cluster)
        schedule.insert_dependencies(op, early, cluster, through_carried=True, if_earlier=True)

    # A producer's pushes stay in source order, among its branches and inner loops, which may push too.
    pushes = [op for op in schedule.ops if op.opcode == "ring_push" and op.attrs["ring"] in releases]
    for push in pushes:
        ring = push.attrs["ring"]  # a slot is refilled as soon as it is free
        place(push, schedule.places[releases[ring]].stage - ring.depth, back)
    early = _early_loads(schedule, ordering) if plan.prefetch else []
    for load in _into_registers(early):  # users first, so that a loaded address is ahead of the load that it is for
        if schedule.places[load].stage > 0:
            place(load, schedule.places[load].stage - 1, front)
    for op in schedule.ops:
        if op.opcode == "prefetch":
            place(op, stage - _TRIPS_AHEAD_IN_CACHE, back)


def _repeated_loads(schedule: LoopSchedule) -> list[Op]:
    """The loads of an innermost loop that runs often enough to look ahead, the last first."""
    if not is_innermost_loop(schedule.loop) or 0 < (most_trips(schedule.loop) or 0) < FEWEST_TRIPS_TO_PREFETCH:
        return []
    return [op for op in reversed(schedule.ops) if op.opcode == "load"]


def _early_loads(schedule: LoopSchedule, ordering: Ordering) -> list[Op]:
    """Those that may start before their iteration does."""
    return [load for load in _repeated_loads(schedule) if not obstacle_to_loading_early(schedule, load, ordering)]


def _into_registers(loads: list[Op]) -> list[Op]:
    chosen, budget = [], _MOST_PREFETCHED_REGISTERS
    for load in loads:
        # Shifting a realigned load into place waits for it, so starting it early would gain nothing.
        if registers_of(load.result) <= budget and not ("access" in load.attrs and load.attrs["access"].realigned):
            budget -= registers_of(load.result)
            chosen.append(load)
    return chosen


def add_cache_hints(loop: Op, ordering: Ordering) -> None:
    """What cannot wait in registers, or may not pass a store, can at least be on its way to the cache."""
    schedule, ops = LoopSchedule(loop), loop.blocks[0].ops
    held = _into_registers(_early_loads(schedule, ordering))
    for load in _repeated_loads(schedule):
        if load in held or not load.result.shape or effect_of(load) is not Effect.READ:
            continue
        computed = load.attrs["access"].run > 1 and not any(value.layout for value in load.operands)
        if computed and not _obstacle_to_address(schedule, load, ordering):
            ops.insert(ops.index(load), Op("prefetch", load.operands, (), dict(load.attrs), span=load.span))
