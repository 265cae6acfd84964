"""The ways to plan a kernel among which the cost model chooses. The plain plan comes first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.abi.plan import GridPlan
from treadle.hardware.occupancy import blocks_by_memory
from treadle.planner.draft import Draft
from treadle.planner.problem import Problem
from treadle.planner.roles import large_dots
from treadle.planner.strategy import Strategy, allowed, as_wished
from treadle.planner.workload import Workload
from treadle.schedule.grid import obstacle_to_sharing, warps_when_packed

_DEPTHS = (2, 3, 4)
_DEPTHS_BY_TMA = (5, 6)  # threads' copies pass through the first-level cache, which has what shared memory leaves
_PACKED, _IN_TURN = (2, 4, 8, 16, 32, 64), (2, 8)
_MAX_PACKED_ELEMENTS = 64  # of one tile, in a thread


def strategies(problem: Problem, work: Workload) -> list[Strategy]:
    """A file's rows are for one plan. Where operands are staged, a finer model chooses: see `rivals.py`."""
    machine, everything = problem.facts.machine, allowed(problem)
    if problem.wishes.loops or machine.stages_operands:
        return [as_wished(problem, everything)]
    found = [replace(everything, producer=False, bytes_in_flight=0)]
    if slot_bytes := max((loop.ring_bytes for loop in work.stretches[1:]), default=0):
        plain = found[0]
        found = [replace(plain, depth=depth) for depth in (min(problem.options.num_stages, plain.depth) or 1, *_DEPTHS)]
        if everything.producer:
            deeper = _DEPTHS_BY_TMA if everything.tma and any(loop.boxes for loop in work.stretches[1:]) else ()
            found += [replace(plain, producer=True, depth=depth) for depth in (*_DEPTHS, *deeper)]
        # Loads may share a ring, so a depth that is just too large is left for its draft to judge.
        found[1:] = [each for each in found[1:] if (each.depth - 2) * slot_bytes < machine.shared_per_block]
    if machine.takes_register_limit and not problem.scale.crowd:  # each block has an SM to itself
        found += [replace(each, max_blocks=1) for each in found if not each.producer]
    return list(dict.fromkeys(as_wished(problem, each) for each in found))


def leaner(problem: Problem, strategy: Strategy, draft: Draft) -> list[Strategy]:
    """For one whose draft has fewer blocks or slots than was hoped. Each saves what kept those out."""
    machine, plan = problem.facts.machine, draft.plan
    if problem.wishes.loops or machine.stages_operands:
        return []
    found = []
    if plan.blocks_per_sm >= blocks_by_memory(machine, draft.shared_bytes, plan.warps):
        found.append(replace(strategy, minimal_scratch=True))
    elif len(plan.roles) > 1 and machine.has_asynchronous_dots and large_dots(problem.facts):
        found.append(replace(strategy, overlap=False))
    return [as_wished(problem, each) for each in found]


def shares(problem: Problem) -> Iterator[GridPlan]:
    """Of the grid, that a block may have. Only the first of those side by side, or in turn, need be asked about."""
    wished, asked, along = dict(problem.wishes.plan), problem.options.programs_per_block, problem.scale.long_axis
    if wished or problem.wishes.loops:
        along, packed, in_turn = (int(wished.get(*pair)) for pair in (("along", 0), ("pack", 1), ("in_turn", 1)))
        yield GridPlan(along=along, packed=packed, in_turn=in_turn)
    elif asked == 1 or "pack" in problem.options.without:
        yield GridPlan()
    elif asked:
        yield next(iter(_legal(problem, along, (asked,), (asked,))), GridPlan())
    else:
        yield from (GridPlan(), *_legal(problem, along, _PACKED, _IN_TURN))


def _legal(problem: Problem, along: int, packed: tuple[int, ...], in_turn: tuple[int, ...]) -> list[GridPlan]:
    facts = problem.facts
    largest = max((value.type.size for op in facts.function.walk() for value in op.results if value.held), default=1)
    room = _MAX_PACKED_ELEMENTS * warps_when_packed(facts) * facts.machine.lanes
    side_by_side = [GridPlan(along=along, packed=count) for count in packed if count * largest <= room]
    kinds = side_by_side, [GridPlan(along=along, in_turn=count) for count in in_turn]
    return [share for kind in kinds if kind and not obstacle_to_sharing(facts, kind[0]) for share in kind]
