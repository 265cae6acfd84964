"""Explains what holds a loop's loads back, with advice for the kernel's author."""

from __future__ import annotations

from collections import defaultdict

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.liveness import registers_of
from treadle.analysis.trips import fixed_trips
from treadle.ir import Effect, Op, effect_of
from treadle.planner.loops.loads import MIN_TRIPS_TO_PREFETCH, division_to_repeat, reads_one_place, sweeps_a_row
from treadle.planner.problem import Notes
from treadle.planner.strategy import Strategy
from treadle.schedule.early_loads import obstacle_to_loading_early
from treadle.schedule.loop import LoopSchedule


def note_loads(schedule: LoopSchedule, strategy: Strategy, aliasing: AliasAnalysis, notes: Notes) -> None:
    """Say how far ahead of its users each plain load of a tile runs in this schedule, or what holds it back."""
    loads = [op for op in schedule.of_kind("load") if op.result.shape]
    hinted = {op.attrs["id"] for op in schedule.of_kind("prefetch")}
    users = defaultdict(list)
    for op in schedule.ops if loads else ():
        for value in op.inputs():
            users[value].append(op)
    for load in loads:
        stage, _ = schedule.time(load)
        lead = min((schedule.time(user)[0] for user in users[load.result]), default=stage) - stage
        choice = "only into the cache, in small launches" if load.attrs["id"] in hinted else "none"
        if lead and schedule.batch > 1:
            notes.add(load, "prefetch", f"for {schedule.batch} iterations at once, in registers")
        elif lead:
            notes.add(load, "prefetch", f"{lead} {'iteration' if lead == 1 else 'iterations'} ahead, in registers")
        elif obstacle := obstacle_to_loading_early(schedule, load, aliasing):
            notes.add(load, "prefetch", choice, obstacle.reason, _how_to_free(load, schedule.loop, aliasing))
        else:
            notes.add(load, "prefetch", choice, _why_not_early(load, schedule, strategy))


def _why_not_early(load: Op, schedule: LoopSchedule, strategy: Strategy) -> str:
    loop = schedule.loop
    if not strategy.prefetch:
        return "the plan has no prefetch"
    if (trips := fixed_trips(loop)) and trips < MIN_TRIPS_TO_PREFETCH:
        return f"the loop runs at most {trips} times"
    if reads_one_place(schedule, load):
        return "every trip reads the same addresses"
    if division := division_to_repeat(schedule, load):
        return f"the loop may be short, and the division at {division.span} would be made for a trip that never comes"
    if sweeps_a_row(loop):
        return "the loop sweeps a row, and the programs of other rows hide its wait"
    if load.attrs["access"].realigned:
        return "shifting it into place would wait for it"
    return f"it could, but would hold {registers_of(load.result)} more registers of each thread"


def _how_to_free(load: Op, loop: Op, aliasing: AliasAnalysis) -> str:
    blocker = aliasing.obstacle(load, aliasing.inside(loop))
    if blocker is None or Effect.FENCE in effect_of(load):
        return ""
    if Effect.FENCE in aliasing.effects[blocker]:
        return f"move that {blocker.opcode} out of the loop"
    if "roots" not in load.attrs or "roots" not in blocker.attrs:
        return "pass the pointers as arguments: one that is read from memory may point anywhere"
    return "read and write through different arguments, whose memory does not overlap"
