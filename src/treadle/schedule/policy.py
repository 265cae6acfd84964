"""Proposes the schedule of a loop: loads early, dots as early as their operands allow, and waits as late."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import behind, is_innermost_loop
from treadle.ir import Op, Value
from treadle.schedule.checker import IllegalSchedule, check, last_readers
from treadle.schedule.kernel import Plan
from treadle.schedule.lookahead import early_loads, into_registers
from treadle.schedule.loop import Cluster, LoopSchedule
from treadle.schedule.overlap import may_reorder_dots, overlapped_dots, remove_turns, starts_by_depth

_TRIPS_AHEAD_IN_CACHE = 2


def propose(loop: Op, plan: Plan, ordering: AliasAnalysis) -> LoopSchedule:
    """Overlap is proposed by the dots' pattern alone. Where the checker objects, less and less of it is."""
    if not plan.overlap or not any(op.opcode == "dot_start" for op in loop.blocks[0].ops):
        return _proposal(loop, plan, ordering, 0)
    for lead in (1, 0):
        schedule = _proposal(loop, plan, ordering, lead)
        with suppress(IllegalSchedule):
            check(schedule, ordering)
            return schedule
    return propose(loop, replace(plan, overlap=remove_turns(loop)), ordering)


def _proposal(loop: Op, plan: Plan, ordering: AliasAnalysis, lead: int) -> LoopSchedule:
    schedule = LoopSchedule(loop)
    # Room for the loads that run ahead; what stays empty is cut off at the end.
    stage = plan.depth + 4
    pair = overlapped_dots(schedule) if plan.overlap else None
    if pair:
        _place_overlapped(schedule, stage, lead, *pair)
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
    if reorder and may_reorder_dots(schedule):  # dots that need no other's result start together
        for start in starts_by_depth(schedule):
            _place(schedule, start, stage)
    for position, op in enumerate(schedule.ops):
        if neighbour := {"turn_take": 1, "turn_give": -1}.get(op.opcode):
            schedule.insert(op, *schedule.places[schedule.ops[position + neighbour]])
    _place_rest(schedule, stage)
    # A dot that only accumulates, from rings, runs on while the next one starts.
    slots = {op.result for op in schedule.ops if op.opcode == "ring_wait"}
    pushes_ahead = all(op.attrs["ring"].depth > 1 for op in schedule.ops if op.opcode == "ring_wait")

    def steady(value: Value) -> bool:
        value = behind(value, "permute")
        return value.type.shared and (value in slots or value.op not in schedule.ops)

    lagging = [waits[tag] for tag, op in starts.items() if not waits[tag].results and all(map(steady, op.operands[:2]))]
    if pushes_ahead and len(lagging) == len(starts):
        cluster = schedule.cluster_at_back()
        for wait in lagging:
            schedule.insert(wait, stage + 1, cluster)
    _place_releases(schedule)


def _place_overlapped(schedule: LoopSchedule, stage: int, lead: int, first: Op, second: Op) -> None:
    """The second dot runs one iteration behind, so both are in flight during the arithmetic between them.

    The first one's tiles are waited for `lead` iterations early.
    """
    waits = _tagged(schedule, "dot_wait")
    feed = second.operands[0].op
    assert feed is not None
    late = {second, waits[second.attrs["tag"]]}
    for op in schedule.ops * 2:  # twice, to follow carried values
        if not late.isdisjoint(schedule.producers(op, through_carried=True)):
            late.add(op)
    needed = schedule.upstream(feed)
    late.update(op for op in schedule.upstream(second) if op.opcode in ("ring_wait", "permute") and op not in needed)
    operands, taking, starting, following, between, ahead, finishing, feeding = (
        schedule.cluster_at_back() for _ in range(8)
    )
    schedule.insert(first, stage, starting)
    for op in schedule.upstream(first):
        if op.opcode == "ring_wait":
            # Waiting for the next tile ends a basic block, which keeps the assembler from moving the wait for the
            # second dot up into the arithmetic that is to hide it.
            schedule.insert(op, stage - lead, ahead if lead else operands)
    schedule.insert_dependencies(first, stage, operands)
    schedule.insert(feed, stage, feeding)  # after the wait, so that it can reuse the registers that the dot read
    for op in schedule.ops:
        if op.opcode == "turn_take":
            schedule.insert(op, stage + 1, taking)
        elif op in late or op.opcode == "turn_give":
            started = op.opcode == "turn_give" or schedule.ops.index(op) <= schedule.ops.index(second)
            schedule.insert_if_absent(op, stage + 1, following if started else finishing)
        else:
            schedule.insert_if_absent(op, stage, feeding if feed in schedule.upstream(op) else between)
    _place_releases(schedule)


def _place_loads(schedule: LoopSchedule, stage: int, plan: Plan, ordering: AliasAnalysis) -> None:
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
    early = early_loads(schedule, ordering) if plan.prefetch else []
    # Users come first, so that a loaded address is ahead of the load that it is for.
    for load in into_registers(schedule.loop, early):
        if schedule.places[load].stage > 0:
            place(load, schedule.places[load].stage - 1, front)
    # An outer loop's hints are those of its inner loops' prologues, and are early enough already.
    for op in schedule.ops if is_innermost_loop(schedule.loop) else ():
        if op.opcode == "prefetch":
            place(op, stage - _TRIPS_AHEAD_IN_CACHE, back)
