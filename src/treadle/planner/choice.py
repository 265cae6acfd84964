"""Chooses the plan for one variant of a kernel.

The strategies are tried in order, each at its best depth, and the first whose code neither spills nor makes the
assembler warn is taken. If there is none, the one that spills least is. Where the target has a model of its loops,
rivals may then beat it.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.abi.plan import Plan
from treadle.abi.wishes import Settings
from treadle.analysis.queries import is_coarsened
from treadle.errors import AssemblerRefusal
from treadle.ir import Decision, OpId
from treadle.planner.depth import choose_depth
from treadle.planner.draft import Draft, with_loops
from treadle.planner.lock import plan_of_lock
from treadle.planner.problem import Build, Notes, Problem
from treadle.planner.registers import carried_sums, next_step_down
from treadle.planner.rivals import Candidate, best_of_rivals
from treadle.planner.roles import for_copies_by_threads, for_short_loops
from treadle.planner.spills import note_spills
from treadle.planner.strategy import Strategy, allowed, as_wished, refuse_impossible_wishes, with_fallbacks
from treadle.schedule.facts import IllegalPlan
from treadle.schedule.placement import Placement

_HARMLESS_SPILL_BYTES = 64  # cheaper than any mechanism that would have to go to avoid them
_HOPELESS_SPILL_BYTES = 1024  # only the plainest strategy, and those that reread, are then worth assembling
_SPILL_BYTES_FOR_A_BLOCK = 16


class Choice(NamedTuple):
    plan: Plan[OpId]
    settings: Settings  # the wishes that would give it
    notes: list[Decision]


def choose_plan(problem: Problem) -> Choice:
    refuse_impossible_wishes(problem)
    notes = Notes()
    draft, build = _locked(problem) if problem.wishes.lock else _best(problem, notes)
    if build.code.spills > _HARMLESS_SPILL_BYTES:
        note_spills(problem, draft.function, build.code, notes)
    return Choice(build.plan, _settings(problem, draft), [*draft.notes, *notes])


def _settings(problem: Problem, draft: Draft) -> Settings:
    settings = dict(draft.strategy.settings(with_hint=problem.facts.machine.stages_operands))
    settings["depth"] = max([draft.strategy.depth, *(ring.slots for ring in draft.plan.rings)])
    share = problem.facts.share
    if share.is_a_parameter:
        settings |= {"pack": share.packed} if share.packed > 1 else {"in_turn": share.in_turn}
        settings["along"] = share.along
    if is_coarsened(draft.function.body):
        settings["coarsen"] = True
    return tuple(settings.items())


def _locked(problem: Problem) -> Candidate:
    try:
        draft = with_loops(problem, as_wished(problem, allowed(problem)), plan_of_lock(problem), Notes())
        return Candidate(draft, problem.compiler.build(draft.plan))
    except IllegalPlan as error:
        message = f"{error.message}. Delete the [kernel.lock] table, and save the schedule again"
        raise problem.refusal(message, error.span) from None


def _best(problem: Problem, notes: Notes) -> Candidate:
    first = allowed(problem)
    if not problem.wishes.loops and "roles" not in dict(problem.wishes.plan):
        first = for_short_loops(problem.facts, first, notes)
        first = for_copies_by_threads(problem.facts, first, problem.options.num_stages, notes)
    tried = _try_in_order(problem, with_fallbacks(problem, first))
    if not tried:
        raise problem.refusal("the plan leaves the computing warps too few registers: set `roles = false`")
    best = min(tried, key=lambda candidate: (bool(candidate.build.code.warning), candidate.build.code.spills))
    for draft, build in tried[: tried.index(best)]:
        reason = build.code.warning or f"it spills {build.code.spills} bytes"
        notes.add(problem.facts.function, "plan", f"gave up on {_describe(draft.strategy)}", reason)
    best = best_of_rivals(problem, best, notes)
    return Candidate(best.draft, _with_fewer_registers(problem, best, notes))


def _describe(strategy: Strategy) -> str:
    mechanisms = ", ".join(word for word, value in strategy.settings(with_hint=False) if value is True)
    return f"depth {strategy.depth} with {mechanisms}" if mechanisms else f"depth {strategy.depth}"


def _try_in_order(problem: Problem, strategies: list[Strategy]) -> list[Candidate]:
    tried: dict[object, Candidate] = {}
    held_back = False  # whether the assembler has spilled with registers to spare, to let more blocks in
    while strategies:
        draft = choose_depth(problem, strategies.pop(0))
        if draft is None or (key := (_essence(draft.plan), held_back)) in tried:
            continue
        try:
            build = _built(problem, draft.plan)
        except AssemblerRefusal:
            # A role's share of the registers may be too few for one instruction.
            if strategies and len(draft.plan.roles) > 1:
                continue
            raise
        tried[key] = Candidate(draft, build)
        if build.code.spills <= _HARMLESS_SPILL_BYTES and not build.code.warning:
            break
        held_back |= _has_registers_to_spare(problem, build)
        if build.code.spills > _HOPELESS_SPILL_BYTES:
            holding = [strategy for strategy in strategies if not strategy.rereads]
            strategies = [strategy for strategy in strategies if strategy not in holding[:-1]]
    return list(tried.values())


def _essence(plan: Plan[OpId]) -> object:
    """Equal for plans that give the same code, but for what the assembler is told of blocks."""
    loops = []
    for loop in plan.loops:
        assert loop.places is not None
        order = Placement(range(len(loop.places.places))).read_back(loop.places).final_order()
        loops.append((loop._replace(places=None), tuple(order)))
    return plan._replace(loops=(), registers=plan.registers._replace(one_block=False), blocks_per_sm=0), tuple(loops)


def _built(problem: Problem, plan: Plan[OpId]) -> Build:
    """MFMAs work in ordinary registers where those are enough, which saves moves."""
    build = problem.compiler.build(plan)
    could_help = problem.facts.machine.has_accumulator_file and carried_sums(problem.facts.function.body)
    if build.code.spills and could_help and not plan.registers.accumulator_file:
        larger = build.with_registers(plan.registers._replace(accumulator_file=True))
        if larger and larger.code.spills < build.code.spills:
            return larger
    return build


def _has_registers_to_spare(problem: Problem, build: Build) -> bool:
    machine = problem.facts.machine
    available = min(machine.registers_per_sm // (build.plan.warps * machine.lanes), machine.max_registers)
    return machine.takes_register_limit and not build.plan.registers.limit and build.code.registers + 8 < available


def _with_fewer_registers(problem: Problem, candidate: Candidate, notes: Notes) -> Build:
    """The assembler takes what registers it finds useful, even if a few less would let in another block."""
    machine, build = problem.facts.machine, candidate.build
    code, plan = build.code, build.plan
    if code.spills or not code.registers or plan.registers.limit or not machine.takes_register_limit:
        return build
    max_blocks = min(candidate.draft.strategy.max_blocks or plan.blocks_per_sm, plan.blocks_per_sm)
    limit = next_step_down(machine, code.registers, plan.warps, max_blocks)
    leaner = build.with_registers(plan.registers._replace(limit=limit)) if limit else None
    if leaner is None or leaner.code.spills > _SPILL_BYTES_FOR_A_BLOCK or leaner.code.warning:
        return build
    reason = f"more blocks then share an SM than with {code.registers}"
    notes.add(problem.facts.function, "plan", f"at most {limit} registers", reason)
    return leaner
