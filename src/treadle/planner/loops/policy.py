"""Plans each loop: the ops that it gets, and then their places, by the policy for its kind or by a file's rows."""

from __future__ import annotations

from treadle.abi.plan import LoopPlan
from treadle.abi.wishes import LoopRows
from treadle.analysis.aliasing import AliasAnalysis
from treadle.ir import Op, OpId
from treadle.planner.loops import rings, staging
from treadle.planner.loops.loads import batch_for, hintable, hinted_to_cache
from treadle.planner.loops.notes import note_loads
from treadle.planner.loops.overlap import dots_in_a_turn
from treadle.planner.problem import Notes, Problem
from treadle.planner.rows import RowsByLoop
from treadle.planner.strategy import Strategy
from treadle.schedule import steps
from treadle.schedule.loop import LoopSchedule
from treadle.schedule.pipelining import TURN, LoopSite, add_planned_ops, aliasing_in, loop_sites, pipeline, remove_turn
from treadle.schedule.scheduling import Scheduling
from treadle.schedule.staging import loops_with_dots


def plan_loops(
    problem: Problem, strategy: Strategy, scheduling: Scheduling, notes: Notes
) -> tuple[LoopPlan[OpId], ...]:
    """Each loop is expanded once it is planned, since the loop around it must place its prologue."""
    machine, rows, plans = problem.facts.machine, RowsByLoop(problem), []
    locked = {(plan.role, plan.loop): plan for plan in scheduling.plan.loops}
    with_staging = loops_with_dots(scheduling.function) if machine.stages_operands else []
    for site in loop_sites(scheduling):
        loop, wished, aliasing = site.loop, rows.take(site), aliasing_in(site.loop, scheduling)
        if problem.wishes.lock:
            plan = locked.get((site.role.name, loop.attrs["id"])) or LoopPlan(loop.attrs["id"], site.role.name)
        elif loop in with_staging:
            plan = staging.plan_staged_loop(loop, machine, site.role.warps, strategy, aliasing, notes)
        else:
            plan = _added_ops(site, scheduling, strategy, aliasing, wished)
        if wished and not _has_rows_for(wished, *TURN):
            plan = plan._replace(turn=())
        add_planned_ops(site, plan, scheduling)
        schedule = _proposed(loop, strategy, aliasing)
        if wished:
            schedule = rows.placed(wished, schedule, aliasing, notes)
        if steps.has_lasting_names(loop):
            note_loads(schedule, strategy, aliasing, notes)
        plans.append(plan._replace(turn=plan.turn if schedule.of_kind(*TURN) else (), places=schedule.serialise()))
        pipeline(site, schedule, scheduling)
    rows.refuse_leftovers([role.name for role in scheduling.plan.roles])
    return tuple(plans)


def _has_rows_for(wished: LoopRows, *opcodes: str) -> bool:
    return any(row.name.what in (steps.WORDS[opcode] for opcode in opcodes) for row in wished.rows)


def _added_ops(
    site: LoopSite, scheduling: Scheduling, strategy: Strategy, aliasing: AliasAnalysis, wished: LoopRows | None
) -> LoopPlan[OpId]:
    machine, schedule = scheduling.facts.machine, LoopSchedule(site.loop)
    can_alternate = site.role.warps > machine.warpgroup and len(scheduling.plan.roles) > 1 and not machine.tensor_memory
    turn = dots_in_a_turn(schedule) if strategy.overlap and strategy.ping_pong and can_alternate else ()
    batch = batch_for(schedule, aliasing, strategy.batch) if strategy.prefetch else 1
    hints = hintable if wished and _has_rows_for(wished, "prefetch") else hinted_to_cache
    hinted = hints(schedule, aliasing) if strategy.prefetch and machine.has_cache_hints and batch == 1 else []
    return LoopPlan(
        site.loop.attrs["id"],
        site.role.name,
        turn=tuple(dot.attrs["id"] for dot in turn),
        cache_hints=tuple(load.attrs["id"] for load in hinted),
        batch=batch,
    )


def _proposed(loop: Op, strategy: Strategy, aliasing: AliasAnalysis) -> LoopSchedule:
    """Where the checker objects to overlap, the turn goes first, and then the overlap."""
    if "recipe" in loop.attrs:
        return staging.staged(loop, strategy, aliasing)
    opcodes = {op.opcode for op in loop.blocks[0].ops}
    if strategy.overlap and "dot_start" in opcodes:
        if schedule := rings.overlapping(loop, strategy, aliasing):
            return schedule
        if not opcodes.isdisjoint(TURN):
            remove_turn(loop)
            return _proposed(loop, strategy, aliasing)
    return rings.in_source_order(loop, strategy, aliasing)
