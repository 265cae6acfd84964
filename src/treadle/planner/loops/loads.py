"""Which plain loads of a loop are worth starting early. Both vendors' policies place them with this."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.liveness import registers_of
from treadle.analysis.queries import holds_dot, is_innermost_loop
from treadle.analysis.trips import fixed_trips
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.early_loads import obstacle_to_early_address, obstacle_to_loading_early
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.placement import Cluster

MIN_TRIPS_TO_PREFETCH = 3
WARPS_THAT_HIDE_MEMORY = 24  # on each SM; in a busier launch, cache hints only add traffic
_MAX_PREFETCHED_REGISTERS = 16
_TRIPS_THAT_REPAY_A_DIVISION = 8
_SHORTEST_SWEEP = 256  # elements in a step


def place_early(schedule: LoopSchedule, op: Op, stage: int, cluster: Cluster) -> None:
    """Move `op` there unless it is earlier already, and all that it depends on with it."""
    schedule.insert_minimum(op, stage, cluster)
    schedule.insert_dependencies(op, stage, cluster, through_carried=True, if_earlier=True)


def start_a_trip_early(schedule: LoopSchedule, loads: Iterable[Op], cluster: Cluster) -> None:
    """Users must come first, so that a loaded address gets ahead of the load that it is for."""
    for load in loads:
        if schedule.places[load].stage > 0:
            place_early(schedule, load, schedule.places[load].stage - 1, cluster)


def within_budget(loads: Iterable[Op], registers: int) -> list[Op]:
    chosen = []
    for load in loads:
        if registers_of(load.result) <= registers:
            registers -= registers_of(load.result)
            chosen.append(load)
    return chosen


def sweeps_a_row(loop: Op) -> bool:
    """Such kernels have a program for each row. Other programs then hide the wait, if registers leave them room."""
    return loop.attrs.get("step", 1) >= _SHORTEST_SWEEP and not holds_dot(loop)


def division_to_repeat(schedule: LoopSchedule, load: Op) -> Op | None:
    """A division on the way to this load, if looking ahead would cost more by it than it may gain.

    Looking ahead works out addresses for one trip more than the loop has, and a division takes dozens of instructions.
    That is small beside many trips, or beside a dot. And a loaded address has two waits to hide, one after the other.
    """
    if holds_dot(schedule.loop) or (fixed_trips(schedule.loop) or 0) >= _TRIPS_THAT_REPAY_A_DIVISION:
        return None
    sources = schedule.upstream(load, through_carried=True)
    if any(source.opcode == "load" for source in sources):
        return None
    divisions = (op for source in sources for op in source.walk() if op.opcode in ("div", "rem"))
    return next((op for op in divisions if op.operands[1].constant is None), None)


def reads_one_place(schedule: LoopSchedule, load: Op) -> bool:
    """Whether every trip has the same addresses. The first-level cache has those, and hints would go past it."""
    inputs = {value for op in (load, *schedule.upstream(load)) for value in op.inputs()}
    return inputs.isdisjoint(schedule.body.args)


def _repeated_loads(schedule: LoopSchedule) -> list[Op]:
    """The loads of an innermost loop that runs often enough to look ahead, the last first."""
    if not is_innermost_loop(schedule.loop) or 0 < (fixed_trips(schedule.loop) or 0) < MIN_TRIPS_TO_PREFETCH:
        return []
    moving = (load for load in reversed(schedule.of_kind("load")) if not reads_one_place(schedule, load))
    return [load for load in moving if not division_to_repeat(schedule, load)]


def prefetched(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """The loads that wait in registers for their iteration, the last first."""
    early = (load for load in _repeated_loads(schedule) if not obstacle_to_loading_early(schedule, load, aliasing))
    # Shifting a realigned load into place waits for it, so starting it early would gain nothing.
    plain = (load for load in early if not ("access" in load.attrs and load.attrs["access"].realigned))
    return within_budget(plain, 0 if sweeps_a_row(schedule.loop) else _MAX_PREFETCHED_REGISTERS)


def hinted_to_cache(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """What cannot wait in registers, or may not pass a store, can at least be on its way to the cache.

    Safe because a hint gives no value and cannot fault.
    """
    held, hinted = prefetched(schedule, aliasing), []
    for load in _repeated_loads(schedule):
        if load in held or not load.result.shape or effect_of(load) is not Effect.READ:
            continue
        is_computed = load.attrs["access"].contiguity > 1 and not any(value.layout for value in load.operands)
        if is_computed and not obstacle_to_early_address(schedule, load, aliasing):
            hinted.append(load)
    return hinted
