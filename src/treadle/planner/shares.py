"""Decides each block's share of the grid: one program, or several side by side or in turn."""

from __future__ import annotations

from treadle.abi.plan import GridPlan
from treadle.planner.problem import Problem
from treadle.schedule.facts import Obstacle
from treadle.schedule.grid import obstacle_to_packing, obstacle_to_turns, warps_when_packed

_MAX_ELEMENTS = 64  # of one tile, in a thread


def obstacle_to(share: GridPlan, problem: Problem) -> Obstacle | None:
    facts = problem.facts
    if share.along not in range(3) or min(share.packed, share.in_turn) < 1 or min(share.packed, share.in_turn) > 1:
        return Obstacle("a block has programs along axis 0, 1 or 2, either side by side or in turn")
    if share.packed.bit_count() != 1 or share.packed > warps_when_packed(facts) * facts.machine.lanes:
        return Obstacle("programs side by side must be a power of two, and have a thread each")
    if share.packed > 1:
        return obstacle_to_packing(facts.function, facts.waived, share.along)
    return obstacle_to_turns(facts.function, facts.waived) if share.in_turn > 1 else None


def _fits_in_registers(problem: Problem, packed: int) -> bool:
    facts = problem.facts
    largest = max((value.type.size for op in facts.function.walk() for value in op.results if value.held), default=1)
    return largest * packed <= _MAX_ELEMENTS * warps_when_packed(facts) * facts.machine.lanes


def choose_share(problem: Problem) -> GridPlan:
    wished, asked = dict(problem.wishes.plan), problem.options.programs_per_block
    if problem.wishes.origin or wished:
        along, packed, in_turn = (int(wished.get(*pair)) for pair in (("along", 0), ("pack", 1), ("in_turn", 1)))
        share = GridPlan(along=along, packed=packed, in_turn=in_turn)
        if obstacle := obstacle_to(share, problem):
            raise problem.refusal(f"the plan has {share}, but {obstacle.reason}")
        return share
    if asked > 1 and "pack" not in problem.options.without:
        shares = [GridPlan(packed=asked)] if _fits_in_registers(problem, asked) else []
        shares.append(GridPlan(in_turn=asked))
        return next((share for share in shares if not obstacle_to(share, problem)), GridPlan())
    return GridPlan()
