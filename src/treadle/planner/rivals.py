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


def best_of_rivals(problem: Problem, best: Candidate, notes: Notes) -> Candidate:
    cost, built = _cost(best), 0
    for name, rival_of in _RIVALS.items():
        if cost is None or cost.cycles < cost.busiest * _WORTH_A_BUILD or built == _MAX_RIVALS:
            break
        if (rival := rival_of(problem, best)) is None:
            continue
        built += 1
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


def _with_fewer_registers(problem: Problem, best: Candidate) -> Candidate | None:
    plan, registers = best.build.plan, best.build.code.registers
    limit = next_step_down(problem.facts.machine, registers, plan.warps, plan.blocks_per_sm)
    if not limit or registers - limit > _SQUEEZED_OUT:
        return None
    leaner = best.build.with_registers(plan.registers._replace(limit=limit, accumulator_file=False))
    return Candidate(best.draft, leaner) if leaner else None


def _without_overlap(problem: Problem, best: Candidate) -> Candidate | None:
    machine, plan, registers = problem.facts.machine, best.build.plan, best.build.code.registers
    blocks = _blocks_by_registers(problem, best)
    might_fit = blocks_by_registers(machine, max(registers - _REGISTERS_OF_OVERLAP, registers * 3 // 4), plan.warps)
    is_lonely = blocks == 1 or blocks * plan.warps <= machine.schedulers
    if best.draft.strategy.hint != "auto" or not is_lonely or min(might_fit, plan.blocks_per_sm) <= blocks:
        return None
    draft = _drafted(problem, best, overlap=False)
    return _built(problem, draft) if draft else None


def _with_less_memory(problem: Problem, best: Candidate) -> Candidate | None:
    blocks = best.build.plan.blocks_per_sm
    if _blocks_by_registers(problem, best) <= blocks:
        return None
    # The model's loads all hit the cache, so it cannot tell what a third slot is worth.
    is_deep = best.build.plan.direct_slots > MIN_RING_DEPTH
    for changes in {"minimal_scratch": True}, {"direct": is_deep}:
        if (draft := _drafted(problem, best, **changes)) and draft.plan.blocks_per_sm > blocks:
            return _built(problem, draft)
    return None


def _with_ping_pong(problem: Problem, best: Candidate) -> Candidate | None:
    """It suits a block that is alone, as the waves of several drift apart by themselves."""
    plan = best.build.plan
    is_alone = min(plan.blocks_per_sm, _blocks_by_registers(problem, best)) == 1
    if best.draft.strategy.hint != "auto" or not is_alone or plan.warps != 2 * problem.facts.machine.schedulers:
        return None
    draft = _drafted(problem, best, hint="ping-pong,auto")
    alternates = draft and any(loop.recipe == "ping-pong" for loop in draft.plan.loops)
    return _built(problem, draft) if draft and alternates else None


_RIVALS: dict[str, Callable[[Problem, Candidate], Candidate | None]] = {
    "a limit on the registers": _with_fewer_registers,
    "a plan with no overlap": _without_overlap,
    "a plan with less shared memory": _with_less_memory,
    "ping-pong": _with_ping_pong,
}
