"""Which loads of a loop can start before their iteration does, and which are worth it."""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import holds_dot, is_arithmetic, is_innermost_loop
from treadle.analysis.trips import max_trips
from treadle.ir import Effect, Op, effect_of
from treadle.layout.rules import registers_of
from treadle.schedule.loop import LoopSchedule

MIN_TRIPS_TO_PREFETCH = 3
_MAX_PREFETCHED_REGISTERS = 16
_SHORTEST_SWEEP = 256  # elements in a step


def obstacle_to_loading_early(schedule: LoopSchedule, load: Op, ordering: AliasAnalysis) -> str:
    """Why `load` cannot be made iterations ahead of the rest of its loop, or nothing."""
    return _obstacle_to_moving(schedule, load, ordering) or _obstacle_to_address(schedule, load, ordering)


def _obstacle_to_address(schedule: LoopSchedule, load: Op, ordering: AliasAnalysis) -> str:
    sources = schedule.upstream(load, through_carried=True)
    if load in sources:
        return "its address depends on what it loaded before"
    return next(filter(None, (_obstacle_to_moving(schedule, op, ordering) for op in sources)), "")


def _obstacle_to_moving(schedule: LoopSchedule, op: Op, ordering: AliasAnalysis) -> str:
    if op.opcode in ("load", "ring_push"):
        if blocker := ordering.obstacle(op, ordering.inside(schedule.loop)):
            return f"it must keep its order with the {blocker.opcode} at {blocker.span}"
        return "it is volatile" if effect_of(op) & Effect.FENCE else ""
    plain = all(is_arithmetic(inner) or inner.opcode in ("convert", "if", "yield") for inner in op.walk())
    return "" if plain else f"its address depends on the {op.opcode} at {op.span}"


def _repeated_loads(schedule: LoopSchedule) -> list[Op]:
    """The loads of an innermost loop that runs often enough to look ahead, the last first."""
    if not is_innermost_loop(schedule.loop) or 0 < (max_trips(schedule.loop) or 0) < MIN_TRIPS_TO_PREFETCH:
        return []
    return [op for op in reversed(schedule.ops) if op.opcode == "load"]


def early_loads(schedule: LoopSchedule, ordering: AliasAnalysis) -> list[Op]:
    """Those that may start before their iteration does."""
    return [load for load in _repeated_loads(schedule) if not obstacle_to_loading_early(schedule, load, ordering)]


def sweeps_a_row(loop: Op) -> bool:
    """Such kernels have a program for each row. Other programs then hide the wait, if registers leave them room."""
    return loop.attrs.get("step", 1) >= _SHORTEST_SWEEP and not holds_dot(loop)


def into_registers(loop: Op, loads: list[Op]) -> list[Op]:
    chosen, budget = [], 0 if sweeps_a_row(loop) else _MAX_PREFETCHED_REGISTERS
    for load in loads:
        # Shifting a realigned load into place waits for it, so starting it early would gain nothing.
        if registers_of(load.result) <= budget and not ("access" in load.attrs and load.attrs["access"].realigned):
            budget -= registers_of(load.result)
            chosen.append(load)
    return chosen


def add_cache_hints(loop: Op, ordering: AliasAnalysis) -> None:
    """What cannot wait in registers, or may not pass a store, can at least be on its way to the cache."""
    schedule, ops = LoopSchedule(loop), loop.blocks[0].ops
    held = into_registers(loop, early_loads(schedule, ordering))
    for load in _repeated_loads(schedule):
        if load in held or not load.result.shape or effect_of(load) is not Effect.READ:
            continue
        computed = load.attrs["access"].run > 1 and not any(value.layout for value in load.operands)
        if computed and not _obstacle_to_address(schedule, load, ordering):
            ops.insert(ops.index(load), Op("prefetch", load.operands, (), dict(load.attrs), span=load.span))
