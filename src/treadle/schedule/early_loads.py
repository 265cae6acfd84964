"""Which loads of a loop may start before their iteration does."""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import is_arithmetic
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.facts import Obstacle
from treadle.schedule.loop import LoopSchedule


def obstacle_to_loading_early(schedule: LoopSchedule, load: Op, aliasing: AliasAnalysis) -> Obstacle | None:
    """Safe because the checker proves each schedule again, and the expander masks a load that has no iteration."""
    return _obstacle_to_moving(schedule, load, aliasing) or obstacle_to_early_address(schedule, load, aliasing)


def obstacle_to_early_address(schedule: LoopSchedule, load: Op, aliasing: AliasAnalysis) -> Obstacle | None:
    sources = schedule.upstream(load, through_carried=True)
    if load in sources:
        return Obstacle("its address depends on what it loaded before")
    return next(filter(None, (_obstacle_to_moving(schedule, op, aliasing) for op in sources)), None)


def _obstacle_to_moving(schedule: LoopSchedule, op: Op, aliasing: AliasAnalysis) -> Obstacle | None:
    if op.opcode in ("load", "copy_in", "ring_push"):
        if blocker := aliasing.obstacle(op, aliasing.inside(schedule.loop)):
            return Obstacle(f"it must keep its order with the {blocker.opcode} at {blocker.span}")
        return Obstacle("it is volatile") if effect_of(op) & Effect.FENCE else None
    if all(is_arithmetic(inner) or inner.opcode in ("convert", "if", "yield") for inner in op.walk()):
        return None
    return Obstacle(f"its address depends on the {op.opcode} at {op.span}")
