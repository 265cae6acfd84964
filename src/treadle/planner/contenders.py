"""The ways to plan a kernel among which the cost model chooses. The plain plan comes first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.abi.plan import GridPlan
from treadle.abi.scale import CROWDS
from treadle.hardware.machine import Machine
from treadle.hardware.occupancy import blocks_by_memory, registers_of_a_lone_block
from treadle.planner.draft import Draft
from treadle.planner.loops.loads import MAX_BATCH_REGISTERS
from treadle.planner.problem import Problem
from treadle.planner.registers import MIN_FOR_SCALARS
from treadle.planner.roles import large_dots
from treadle.planner.strategy import MIN_RING_DEPTH, Strategy, allowed, as_wished
from treadle.planner.workload import Workload
from treadle.schedule.grid import obstacle_to_sharing, warps_of_a_block

_DEPTHS = (2, 3, 4)
_DEPTHS_BY_TMA = (5, 6)  # threads' copies pass through the first-level cache, which has what shared memory leaves
_PACKED, _IN_TURN = (2, 4, 8, 16, 32, 64), (2, 8)
_BATCHES, _MAX_BATCH_INSTRUCTIONS = (2, 4, 8, 16), 1500
_FEW_WARPS = 16  # for each SM: the launch then has no use for the blocks that ptxas saves registers for
_MAX_PACKED_ELEMENTS = 64  # of one tile, in a thread
_MAX_PACKED_INSTRUCTIONS = 1200  # of the timed plans with more, half take over 1.3 times as long as one program does


def strategies(problem: Problem, work: Workload) -> list[Strategy]:
    """A file's rows are for one plan. Where operands are staged, a finer model chooses: see `rivals.py`."""
    machine, everything = problem.facts.machine, allowed(problem)
    if problem.wishes.loops or machine.stages_operands:
        return [as_wished(problem, everything)]
    if _tiles_fill_the_registers(work, machine):
        everything = replace(everything, producer=False, overlap=False, prefetch=False, max_blocks=1)
    found = [replace(everything, producer=False, bytes_in_flight=0)]
    if slot_bytes := max((loop.ring_bytes for loop in work.stretches[1:]), default=0):
        plain = found[0]
        least = MIN_RING_DEPTH if work.needs_rings else 1
        own = max(min(problem.options.num_stages, plain.depth), least)
        found = [replace(plain, depth=depth) for depth in (own, *_DEPTHS)]
        if everything.tma and any(loop.boxes for loop in work.stretches[1:]):
            found += [replace(each, tma=False) for each in found]
        found.append(replace(plain, depth=least))
        if everything.producer:
            deeper = _DEPTHS_BY_TMA if everything.tma and any(loop.boxes for loop in work.stretches[1:]) else ()
            found += [replace(plain, producer=True, depth=depth) for depth in (*_DEPTHS, *deeper)]
        # Loads may share a ring, so a depth that is just too large is left for its draft to judge.
        found[1:] = [each for each in found[1:] if (each.depth - 2) * slot_bytes < machine.shared_per_block]
    if machine.takes_register_limit and CROWDS[problem.scale.crowd][0] * work.warps <= _FEW_WARPS:
        found += [replace(each, max_blocks=1) for each in found if not each.producer]
    if everything.prefetch:
        found += [replace(found[0], batch=batch) for batch in _BATCHES if _has_room(work, machine, batch)]
    if any(loop.prefetched for loop in work.stretches) and not any(loop.products for loop in work.stretches):
        found.append(replace(found[0], prefetch=False))
    return list(dict.fromkeys(as_wished(problem, each) for each in found))


def _tiles_fill_the_registers(work: Workload, machine: Machine) -> bool:
    """Whatever takes more would spill, and such kernels are the slowest to assemble. Other dots stream their tiles."""
    is_whole = any(stretch.asynchronous for stretch in work.stretches)
    return is_whole and work.tile_registers + MIN_FOR_SCALARS > registers_of_a_lone_block(machine, work.warps)


def _threads(work: Workload, machine: Machine, packed: int) -> int:
    return warps_of_a_block(machine, work.warps, packed) * machine.lanes


def _has_room(work: Workload, machine: Machine, batch: int, packed: int = 1) -> bool:
    """Whether some loop could have such batches, without too many registers or too much code."""
    threads = _threads(work, machine, packed)
    loops = tuple(loop for loop in work.stretches if loop.early_waits)
    registers = max((loop.early_bytes for loop in loops), default=0) * packed / 4 / threads
    instructions = work._replace(stretches=loops).code_size(packed, threads)
    is_long_enough = any(batch < 2 * loop.trips for loop in loops)
    return (
        is_long_enough and batch * registers <= MAX_BATCH_REGISTERS and batch * instructions <= _MAX_BATCH_INSTRUCTIONS
    )


def suits_a_share(strategy: Strategy, share: GridPlan, work: Workload, machine: Machine) -> bool:
    """Whether it is worth weighing for a block that has several programs."""
    if strategy.producer or strategy.max_blocks:
        return False
    return strategy.batch == 1 or _has_room(work, machine, strategy.batch, share.packed)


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


def shares(problem: Problem, work: Workload) -> Iterator[GridPlan]:
    """Of the grid, that a block may have. Only the first of those side by side, or in turn, need be asked about."""
    wished, asked, along = dict(problem.wishes.plan), problem.options.programs_per_block, problem.scale.long_axis
    if wished or problem.wishes.loops:
        along, packed, in_turn = (int(wished.get(*pair)) for pair in (("along", 0), ("pack", 1), ("in_turn", 1)))
        yield GridPlan(along=along, packed=packed, in_turn=in_turn)
    elif asked == 1 or "pack" in problem.options.without:
        yield GridPlan()
    elif asked:
        yield next(iter(_legal(problem, work, along, (asked,), (asked,))), GridPlan())
    else:
        packs = tuple(count for count in _PACKED if _keeps_code_short(work, problem.facts.machine, count))
        yield from (GridPlan(), *_legal(problem, work, along, packs, _IN_TURN))


def _keeps_code_short(work: Workload, machine: Machine, packed: int) -> bool:
    """Long programs have little to gain from sharing a block. Their copies take registers, and long to assemble."""
    alone, together = (work.code_size(count, _threads(work, machine, count)) for count in (1, packed))
    return together <= max(alone, _MAX_PACKED_INSTRUCTIONS)


def _legal(
    problem: Problem, work: Workload, along: int, packed: tuple[int, ...], in_turn: tuple[int, ...]
) -> list[GridPlan]:
    facts = problem.facts
    largest = max((value.type.size for op in facts.function.walk() for value in op.results if value.held), default=1)
    fitting = (
        count for count in packed if count * largest <= _MAX_PACKED_ELEMENTS * _threads(work, facts.machine, count)
    )
    side_by_side = [GridPlan(along=along, packed=count) for count in fitting]
    kinds = side_by_side, [GridPlan(along=along, in_turn=count) for count in in_turn]
    return [share for kind in kinds if kind and not obstacle_to_sharing(facts, kind[0]) for share in kind]
