"""Finds the dots of a loop that can run during its arithmetic, and has the groups of warps take turns at them."""

from __future__ import annotations

from treadle.analysis.trips import max_trips
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.loop import LoopSchedule


def _only_computes(schedule: LoopSchedule) -> bool:
    """Whether the loop neither stores nor moves tiles between threads, and waits for rings only at its own level."""
    nested = (inner for op in schedule.ops for block in op.blocks for inner in block.walk())
    moves = any(op.opcode in ("to_shared", "convert", "store", "atomic", "for") for op in schedule.ops)
    return not moves and not any(inner.opcode.startswith("ring") for inner in nested)


def overlapped_dots(schedule: LoopSchedule) -> tuple[Op, Op] | None:
    """A loop's two dots, if the first feeds the second through arithmetic that the matrix unit could hide."""
    starts = [op for op in schedule.ops if op.opcode == "dot_start"]
    if len(starts) != 2 or (max_trips(schedule.loop) or 3) < 3 or not _only_computes(schedule):
        return None
    first, second = starts
    feed = second.operands[0].op
    if feed not in schedule.ops or feed is None or first not in schedule.upstream(feed):
        return None
    return (first, second) if second not in schedule.upstream(feed, through_carried=True) else None


def starts_by_depth(schedule: LoopSchedule) -> dict[Op, int]:
    """The dots' starts, each with the number of dots that it waits for, fewest first."""
    starts = [op for op in schedule.ops if op.opcode == "dot_start"]
    depths = {start: sum(op in starts for op in schedule.upstream(start)) for start in starts}
    return dict(sorted(depths.items(), key=lambda pair: pair[1]))


def may_reorder_dots(schedule: LoopSchedule) -> bool:
    writes = any(effect_of(op) & (Effect.WRITE | Effect.FENCE) for op in schedule.ops)
    return not writes and not any(effect_of(op) & Effect.LOCAL for op in schedule.ops if op.blocks)


def _dots_in_turns(schedule: LoopSchedule) -> tuple[Op, Op] | None:
    """The first and the last dot of a turn: both of an overlapped pair, or else those that wait for others."""
    if pair := overlapped_dots(schedule):
        return pair
    depths = starts_by_depth(schedule)
    later = [start for start, depth in depths.items() if depth]
    if len(depths) < 3 or not later or not _only_computes(schedule) or not may_reorder_dots(schedule):
        return None
    return (later[0], later[-1]) if schedule.ops.index(later[0]) <= schedule.ops.index(later[-1]) else None


def add_turns(loop: Op) -> None:
    """Have the groups of warps start their dots in rotation, so that one's arithmetic hides behind the other's dots."""
    ops = loop.blocks[0].ops
    if pair := _dots_in_turns(LoopSchedule(loop)):
        ops.insert(ops.index(pair[0]), Op("turn_take", span=pair[0].span))
        ops.insert(ops.index(pair[1]) + 1, Op("turn_give", span=pair[1].span))


def remove_turns(loop: Op) -> bool:
    """True if there were any."""
    (body,) = loop.blocks
    before, body.ops = body.ops, [op for op in body.ops if op.opcode not in ("turn_take", "turn_give")]
    return len(body.ops) < len(before)
