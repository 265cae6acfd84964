"""Finds the asynchronous dots of a loop that can run during its arithmetic, and those worth taking turns at."""

from __future__ import annotations

from treadle.analysis.trips import fixed_trips
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.loop import LoopSchedule

_MIN_TRIPS_TO_OVERLAP = 3


def _only_computes(schedule: LoopSchedule) -> bool:
    """Whether the loop neither stores nor moves tiles between threads, and waits for rings only at its own level."""
    nested = (inner for op in schedule.ops for block in op.blocks for inner in block.walk())
    moves = schedule.of_kind("to_shared", "convert", "store", "atomic", "for")
    return not moves and not any("ring" in inner.attrs for inner in nested)


def overlapped_dots(schedule: LoopSchedule) -> tuple[Op, Op] | None:
    """A loop's two dots, if the first feeds the second through arithmetic that the tensor cores could hide."""
    starts, trips = schedule.of_kind("dot_start"), fixed_trips(schedule.loop)
    if len(starts) != 2 or (trips and trips < _MIN_TRIPS_TO_OVERLAP) or not _only_computes(schedule):
        return None
    first, second = starts
    feed = second.operands[0].op
    if feed is None or feed not in schedule.position or first not in schedule.upstream(feed):
        return None
    return (first, second) if second not in schedule.upstream(feed, through_carried=True) else None


def scaled_dot(schedule: LoopSchedule) -> tuple[Op, Op] | None:
    """A loop's one dot, and the op that adds its product to a total, if another op scales that product first.

    The scaled product has registers of its own, so the next dot can run while it is added.
    """
    starts, trips = schedule.of_kind("dot_start"), fixed_trips(schedule.loop)
    if len(starts) != 1 or (trips and trips < _MIN_TRIPS_TO_OVERLAP) or not _only_computes(schedule):
        return None
    (start,) = starts
    if 1 << len(start.result.register_layout.warps) == start.attrs["dot"].instruction.group:
        return None  # a second block hides as much, and a third copy of the product would keep it out
    for total, following in schedule.carried.items():
        update = following.made_by("add", "fma")
        if update is None or [op for op in schedule.ops if {total, following} & set(op.inputs())] != [update]:
            continue
        terms = [value.op for value in update.operands if value.op in schedule.position]
        products = [op for op in terms if op is not None and start in schedule.upstream(op)]
        if products and not any(op.opcode == "dot_wait" for op in products):
            return start, update
    return None


def starts_by_depth(schedule: LoopSchedule) -> dict[Op, int]:
    """The dots' starts, each with the number of dots that it waits for, fewest first."""
    starts = schedule.of_kind("dot_start")
    depths = {start: sum(op in starts for op in schedule.upstream(start)) for start in starts}
    return dict(sorted(depths.items(), key=lambda pair: pair[1]))


def may_reorder_dots(schedule: LoopSchedule) -> bool:
    writes = any(effect_of(op) & (Effect.WRITE | Effect.FENCE) for op in schedule.ops)
    return not writes and not any(effect_of(op) & Effect.LOCAL for op in schedule.ops if op.blocks)


def dots_in_a_turn(schedule: LoopSchedule) -> tuple[Op, ...]:
    """For ping-pong, in which one warpgroup's arithmetic hides behind the other's dots: a turn's first and last dot.

    Those are both of an overlapped pair, or else the dots that wait for others. A scaled dot takes no turns: its
    warps have more to issue than the tensor cores have to do, so a barrier only delays them.
    """
    if pair := overlapped_dots(schedule):
        return pair
    depths = starts_by_depth(schedule)
    later = [start for start, depth in depths.items() if depth]
    if len(depths) < 3 or not later or not _only_computes(schedule) or not may_reorder_dots(schedule):
        return ()
    return (later[0], later[-1]) if schedule.position[later[0]] <= schedule.position[later[-1]] else ()
