"""The policy for loops whose operands come through rings, or need no staging.

Loads go early, dots as early as their operands allow, and waits as late. Attention's loop becomes, with k the
iteration that is starting:

    start S(k) = Q K(k)      start O += P(k-1) V(k-1)      finish S(k)      P(k) = softmax S(k)      finish O
"""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import VIEWS, behind, is_innermost_loop, last_readers, scales_of, uses_tensor_memory
from treadle.ir import Op, OpId, Value
from treadle.planner.loops.loads import place_early, prefetched, start_a_trip_early
from treadle.planner.loops.overlap import may_reorder_dots, overlapped_dots, scaled_dot, starts_by_depth
from treadle.planner.loops.tensor_memory import place_dots
from treadle.planner.strategy import Strategy
from treadle.schedule.checker import is_legal
from treadle.schedule.loop import LoopSchedule

_TRIPS_AHEAD_IN_CACHE = 2
_SPARE_STAGES = 4  # for the loads of addresses, ahead of the rings; what stays empty is cut off


def overlapping(loop: Op, strategy: Strategy, aliasing: AliasAnalysis) -> LoopSchedule | None:
    """Overlap is proposed by the dots' pattern alone, so this is None where the checker objects."""
    for lead in (1, 0):
        schedule, stage = LoopSchedule(loop), strategy.depth + _SPARE_STAGES
        if any(map(uses_tensor_memory, schedule.ops)):
            _place_in_tensor_memory(schedule, stage, starts_early=bool(lead))
        elif pair := overlapped_dots(schedule):
            _place_overlapped(schedule, stage, lead, *pair)
        elif pair := scaled_dot(schedule):
            _place_scaled(schedule, stage, *pair)
        else:
            _start_independent_dots_first(schedule, stage)
            _place_in_one_stage(schedule, stage)
        if is_legal(_finished(schedule, stage, strategy, aliasing), aliasing):
            return schedule
    return None


def in_source_order(loop: Op, strategy: Strategy, aliasing: AliasAnalysis) -> LoopSchedule:
    schedule, stage = LoopSchedule(loop), strategy.depth + _SPARE_STAGES
    _place_in_one_stage(schedule, stage)
    return _finished(schedule, stage, strategy, aliasing)


def _finished(schedule: LoopSchedule, stage: int, strategy: Strategy, aliasing: AliasAnalysis) -> LoopSchedule:
    _place_loads(schedule, stage, prefetched(schedule, aliasing) if strategy.prefetch else [])
    schedule.insert_all_dependencies()
    schedule.shrink_to_fit()
    return schedule


def _by_dot(schedule: LoopSchedule, opcode: str) -> dict[OpId, Op]:
    return {op.attrs["id"]: op for op in schedule.of_kind(opcode)}


def _place_in_tensor_memory(schedule: LoopSchedule, stage: int, starts_early: bool) -> None:
    if is_innermost_loop(schedule.loop) and schedule.of_kind("dot_wait"):
        place_dots(schedule, stage, starts_early)
        _place_releases(schedule)
    else:
        _place_in_one_stage(schedule, stage)


def _start_independent_dots_first(schedule: LoopSchedule, stage: int) -> None:
    for start in starts_by_depth(schedule) if may_reorder_dots(schedule) else ():
        cluster = schedule.cluster_at_back()
        schedule.insert_if_absent(start, stage, cluster)
        schedule.insert_dependencies(start, stage, cluster)


def _place_in_one_stage(schedule: LoopSchedule, stage: int) -> None:
    for op in schedule.of_kind("turn_take", "turn_give"):  # each goes with the dot beside it
        dot = schedule.ops[schedule.position[op] + (1 if op.opcode == "turn_take" else -1)]
        if dot in schedule.places:
            schedule.insert(op, *schedule.places[dot])
    rest = schedule.cluster_at_back()
    for op in schedule.ops:
        schedule.insert_if_absent(op, stage, rest)
    if waits := _waits_that_can_lag(schedule):
        lagging = schedule.cluster_at_back()
        for wait in waits:
            schedule.insert(wait, stage + 1, lagging)
    _place_releases(schedule)


def _waits_that_can_lag(schedule: LoopSchedule) -> list[Op]:
    """If all dots only accumulate, from rings, each runs on while the next one starts."""
    starts, waits = _by_dot(schedule, "dot_start"), _by_dot(schedule, "dot_wait")
    slots = {op.result: op.attrs["ring"] for op in schedule.of_kind("ring_wait")}

    def stays_in_place(operand: Value) -> bool:
        view = behind(operand, *VIEWS)
        return view.type.in_memory and (view in slots or view.op not in schedule.position)

    if not waits or any(ring.slots == 1 for ring in slots.values()):  # a role that only starts dots has no waits
        return []
    for dot, start in starts.items():
        if waits[dot].results or not all(map(stays_in_place, (*start.operands[:2], *scales_of(start)))):
            return []
    return [waits[dot] for dot in starts]


def _place_overlapped(schedule: LoopSchedule, stage: int, lead: int, first: Op, second: Op) -> None:
    """The second dot runs one iteration behind, so both are in flight during the arithmetic between them.

    The first one's tiles are waited for `lead` iterations early.
    """
    feed = second.operands[0].op
    assert feed is not None
    late = _behind_with(schedule, second, feed)
    starting, following, between, ahead, finishing, feeding = (schedule.cluster_at_back() for _ in range(6))
    schedule.insert(first, stage, starting)
    for op in schedule.upstream(first) if lead else ():
        if op.opcode == "ring_wait":
            # Waiting for the next tile ends a basic block, which keeps the assembler from moving the wait for the
            # second dot up into the arithmetic that is to hide it.
            schedule.insert(op, stage - lead, ahead)
    # The turn is taken between the first dot and all that it needs.
    schedule.insert_dependencies(first, stage, starting)
    taking = schedule.cluster_before(schedule.split_cluster_before(first))
    schedule.insert(feed, stage, feeding)  # after the wait, so that it can reuse the registers that the dot read
    for op in schedule.ops:
        if op.opcode == "turn_take":
            schedule.insert(op, stage + 1, taking)
        elif op in late or op.opcode == "turn_give":
            is_start = op.opcode == "turn_give" or schedule.position[op] <= schedule.position[second]
            schedule.insert_if_absent(op, stage + 1, following if is_start else finishing)
        elif op not in schedule.places:
            schedule.insert(op, stage, feeding if feed in schedule.upstream(op) else between)
    _place_releases(schedule)


def _place_scaled(schedule: LoopSchedule, stage: int, start: Op, update: Op) -> None:
    """Each scaled product is added an iteration late, while the next dot runs."""
    starting, adding, finishing = (schedule.cluster_at_back() for _ in range(3))
    schedule.insert(start, stage, starting)
    schedule.insert_dependencies(start, stage, starting)
    for read in schedule.of_kind("from_shared"):  # of the scales
        schedule.insert_if_absent(read, stage, starting)
        schedule.insert_dependencies(read, stage, starting)
    schedule.insert(update, stage + 1, adding)
    for op in schedule.ops:  # the releases stay together, so that their rings can share barriers
        schedule.insert_if_absent(op, stage, finishing)


def _behind_with(schedule: LoopSchedule, second: Op, feed: Op) -> set[Op]:
    """The second dot, all that follows from it, and the waits for the tiles that only it reads."""
    late = {second, _by_dot(schedule, "dot_wait")[second.attrs["id"]]}
    for op in schedule.ops * 2:  # twice, to follow carried values
        if not late.isdisjoint(schedule.producers(op, through_carried=True)):
            late.add(op)
    needed_early = schedule.upstream(feed)
    operands = (op for op in schedule.upstream(second) if op.opcode in ("ring_wait", "permute", "reshape"))
    return late.union(op for op in operands if op not in needed_early)


def _place_releases(schedule: LoopSchedule) -> None:
    """Each slot is freed as soon as its last reader is done."""
    for release in schedule.of_kind("ring_release"):
        last = max(last_readers(schedule.ops, release.operands[0]), key=schedule.time)
        schedule.insert(release, *schedule.places[last])


def _place_loads(schedule: LoopSchedule, stage: int, into_registers: list[Op]) -> None:
    releases = {op.attrs["ring"]: op for op in schedule.of_kind("ring_release")}
    front, back = schedule.cluster_at_front(), schedule.cluster_at_back()
    for push in schedule.of_kind("ring_push"):
        # A slot is refilled as soon as it is free. A producer has no releases, and its pushes stay in source order.
        if release := releases.get(push.attrs["ring"]):
            place_early(schedule, push, schedule.places[release].stage - push.attrs["ring"].slots, back)
    start_a_trip_early(schedule, into_registers, front)
    # An outer loop's hints are those of its inner loops' prologues, and are early enough already.
    for hint in schedule.of_kind("prefetch") if is_innermost_loop(schedule.loop) else ():
        place_early(schedule, hint, stage - _TRIPS_AHEAD_IN_CACHE, back)
