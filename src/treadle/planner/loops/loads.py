"""Which plain loads of a loop are worth starting early. Both vendors' policies place them with this."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.liveness import registers_of
from treadle.analysis.queries import holds_dot, is_innermost_loop
from treadle.analysis.trips import fixed_trips, max_trips
from treadle.ir import Effect, Op, effect_of
from treadle.schedule.early_loads import obstacle_to_early_address, obstacle_to_loading_early
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.pipelining import MAX_BATCH, obstacle_to_batches
from treadle.schedule.placement import Cluster

MIN_TRIPS_TO_PREFETCH = 3
WARPS_THAT_HIDE_MEMORY = 24  # on each SM; in a busier launch, cache hints only add traffic
MAX_BATCH_REGISTERS = 96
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


def _repeated_loads(schedule: LoopSchedule, min_trips: int) -> list[Op]:
    """The loads of an innermost loop that runs often enough to look ahead, the last first."""
    if not is_innermost_loop(schedule.loop) or 0 < (fixed_trips(schedule.loop) or 0) < min_trips:
        return []
    moving = (load for load in reversed(schedule.of_kind("load")) if not reads_one_place(schedule, load))
    return [load for load in moving if not division_to_repeat(schedule, load)]


def _is_realigned(load: Op) -> bool:
    """Shifting such a load into place waits for it, so starting it early would gain nothing."""
    return "access" in load.attrs and load.attrs["access"].realigned


def _for_registers(schedule: LoopSchedule, aliasing: AliasAnalysis, min_trips: int) -> list[Op]:
    repeated = (load for load in _repeated_loads(schedule, min_trips) if not _is_realigned(load))
    return [load for load in repeated if not obstacle_to_loading_early(schedule, load, aliasing)]


def batchable(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """The loads that could be made for several trips together, the last first."""
    if obstacle_to_batches(schedule.loop, 2):
        return []
    return _for_registers(schedule, aliasing, min_trips=2)


def registers_of_a_trip(loads: Iterable[Op]) -> int:
    """Of a thread, in which the loads of one trip of a batch wait."""
    return sum(max(registers_of(load.result), 1) for load in loads)


def batch_for(schedule: LoopSchedule, aliasing: AliasAnalysis, most: int) -> int:
    """The trips of a batch: no more than the loop has, or than registers can hold the loads of."""
    registers = registers_of_a_trip(batchable(schedule, aliasing))
    batch = 1
    while registers and 2 * batch <= min(most, MAX_BATCH, MAX_BATCH_REGISTERS // registers):
        if batch >= max_trips(schedule.loop):
            break
        batch *= 2
    return batch


def prefetched(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """The loads that wait in registers for their iteration, the last first."""
    if schedule.batch > 1:
        return batchable(schedule, aliasing)
    plain = _for_registers(schedule, aliasing, MIN_TRIPS_TO_PREFETCH)
    return within_budget(plain, 0 if sweeps_a_row(schedule.loop) else _MAX_PREFETCHED_REGISTERS)


def hintable(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """What cannot wait in registers, or may not pass a store, can at least be on its way to the cache.

    Safe because a hint gives no value and cannot fault.
    """
    held, found = prefetched(schedule, aliasing), []
    for load in _repeated_loads(schedule, MIN_TRIPS_TO_PREFETCH):
        if load in held or not load.result.shape or effect_of(load) is not Effect.READ:
            continue
        is_computed = load.attrs["access"].contiguity > 1 and not any(value.layout for value in load.operands)
        if is_computed and not obstacle_to_early_address(schedule, load, aliasing):
            found.append(load)
    return found


def hinted_to_cache(schedule: LoopSchedule, aliasing: AliasAnalysis) -> list[Op]:
    """Hints slow down a sweep along a row, and a loop that writes where it reads."""
    possible = [] if sweeps_a_row(schedule.loop) else hintable(schedule, aliasing)
    return [load for load in possible if not obstacle_to_loading_early(schedule, load, aliasing)]
