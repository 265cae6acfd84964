"""Where the target models the cycles of its loops, sets a few rivals against the plan that the rules gave.

A rival gives up something for more resident waves, or orders its loops in another way. Each takes a build, so it is
only tried while the loops leave their busiest unit idle, and where its draft shows that it could differ.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from treadle.abi.binary import TripCost
from treadle.hardware.occupancy import blocks_by_registers
from treadle.planner.depth import choose_depth
from treadle.planner.draft import Draft
from treadle.planner.problem import Build, Notes, Problem
from treadle.planner.registers import next_step_down
from treadle.planner.strategy import MIN_RING_DEPTH, as_wished

_MAX_RIVALS = 2
_WORTH_A_BUILD = 1.04  # the cycles of a trip, over those for which its busiest unit works
_WORTH_A_CHANGE = 0.98  # of the cycles: the model tells no finer
_REGISTERS_OF_OVERLAP = 64  # about the most that giving it up frees
_SQUEEZED_OUT = 16  # registers: about the most that a limit saves without a spill


class Candidate(NamedTuple):
    draft: Draft
    build: Build


class _Rival(NamedTuple):
    name: str
    may_differ: Callable[[Problem, Candidate], bool]  # quick, unlike the model
    built: Callable[[Problem, Candidate], Candidate | None]


def best_of_rivals(problem: Problem, best: Candidate, notes: Notes) -> Candidate:
    if not problem.facts.machine.stages_operands:  # the other targets have no such model
        return best
    cost, builds = None, 0
    for name, may_differ, built in _RIVALS:
        if builds == _MAX_RIVALS or not may_differ(problem, best):
            continue
        cost = cost or _cost(best)
        if cost is None or cost.cycles < cost.busiest * _WORTH_A_BUILD:
            break
        if (rival := built(problem, best)) is None:
            continue
        builds += 1
        if rival.build.code.spills > best.build.code.spills or (theirs := _cost(rival)) is None:
            notes.add(
                problem.facts.function, "plan", f"gave up on {name}", f"it spills {rival.build.code.spills} bytes"
            )
            continue
        wins = theirs.cycles < cost.cycles * _WORTH_A_CHANGE
        reason = f"by the model, a trip then takes {theirs.cycles} cycles, against {cost.cycles}"
        notes.add(problem.facts.function, "plan", name if wins else f"gave up on {name}", reason)
        if wins:
            best, cost = rival, theirs
    return best


def _cost(candidate: Candidate) -> TripCost | None:
    return candidate.build.code.model_trip()


def _blocks_by_registers(problem: Problem, candidate: Candidate) -> int:
    return blocks_by_registers(problem.facts.machine, candidate.build.code.registers, candidate.build.plan.warps)


def _drafted(problem: Problem, best: Candidate, **changes: object) -> Draft | None:
    """None if a schedule file has fixed what would change."""
    strategy = as_wished(problem, replace(best.draft.strategy, **changes))  # type: ignore[arg-type]
    return None if strategy == best.draft.strategy else choose_depth(problem, strategy)


def _built(problem: Problem, draft: Draft) -> Candidate:
    return Candidate(draft, problem.compiler.build(draft.plan))


def _near_limit(problem: Problem, best: Candidate) -> int:
    """A limit on the registers that lets another block in, and might not spill; or 0."""
    plan, registers = best.build.plan, best.build.code.registers
    limit = next_step_down(problem.facts.machine, registers, plan.warps, plan.blocks_per_sm)
    return limit if registers - limit <= _SQUEEZED_OUT else 0


def _is_near_a_limit(problem: Problem, best: Candidate) -> bool:
    return _near_limit(problem, best) > 0


def _with_fewer_registers(problem: Problem, best: Candidate) -> Candidate | None:
    registers = best.build.plan.registers._replace(limit=_near_limit(problem, best), accumulator_file=False)
    leaner = best.build.with_registers(registers)
    return Candidate(best.draft, leaner) if leaner else None


def _overlap_keeps_blocks_out(problem: Problem, best: Candidate) -> bool:
    machine, plan, registers = problem.facts.machine, best.build.plan, best.build.code.registers
    blocks = _blocks_by_registers(problem, best)
    might_fit = blocks_by_registers(machine, max(registers - _REGISTERS_OF_OVERLAP, registers * 3 // 4), plan.warps)
    is_lonely = blocks == 1 or blocks * plan.warps <= machine.schedulers
    return best.draft.strategy.hint == "auto" and is_lonely and min(might_fit, plan.blocks_per_sm) > blocks


def _without_overlap(problem: Problem, best: Candidate) -> Candidate | None:
    draft = _drafted(problem, best, overlap=False)
    return _built(problem, draft) if draft else None


def _memory_keeps_blocks_out(problem: Problem, best: Candidate) -> bool:
    return _blocks_by_registers(problem, best) > best.build.plan.blocks_per_sm


def _with_less_memory(problem: Problem, best: Candidate) -> Candidate | None:
    blocks, changes = best.build.plan.blocks_per_sm, [{"minimal_scratch": True}]
    # The model's loads all hit the cache, so it cannot tell what a third slot is worth.
    if best.build.plan.direct_slots == MIN_RING_DEPTH and _blocks_with_staging(problem, best) > blocks:
        changes.append({"direct": False})
    for change in changes:
        if (draft := _drafted(problem, best, **change)) and draft.plan.blocks_per_sm > blocks:
            return _built(problem, draft)
    return None


def _blocks_with_staging(problem: Problem, best: Candidate) -> int:
    """By registers, if the direct loads passed through them. About half of the tiles are there at the fullest point."""
    machine, plan = problem.facts.machine, best.build.plan
    words = sum(problem.facts.ops[load].result.type.bytes for load in plan.direct_loads) // 4
    staging = words // (plan.warps * machine.lanes)
    return blocks_by_registers(machine, best.build.code.registers + staging // 2, plan.warps)


def _suits_ping_pong(problem: Problem, best: Candidate) -> bool:
    """It suits a block that is alone, as the waves of several drift apart by themselves. It reads ahead too."""
    plan, strategy = best.build.plan, best.draft.strategy
    is_alone = min(plan.blocks_per_sm, _blocks_by_registers(problem, best)) == 1
    has_two_groups = plan.warps == 2 * problem.facts.machine.schedulers
    return strategy.hint == "auto" and strategy.overlap and is_alone and has_two_groups


def _with_ping_pong(problem: Problem, best: Candidate) -> Candidate | None:
    draft = _drafted(problem, best, hint="ping-pong,auto")
    alternates = draft and any(loop.recipe == "ping-pong" for loop in draft.plan.loops)
    return _built(problem, draft) if draft and alternates else None


_RIVALS = (
    _Rival("a limit on the registers", _is_near_a_limit, _with_fewer_registers),
    _Rival("a plan with no overlap", _overlap_keeps_blocks_out, _without_overlap),
    _Rival("a plan with less shared memory", _memory_keeps_blocks_out, _with_less_memory),
    _Rival("ping-pong", _suits_ping_pong, _with_ping_pong),
)
