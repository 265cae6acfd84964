"""Builds the plan of one strategy, and gives up what it must for code with no spills and no warning."""

from __future__ import annotations

from treadle.abi.plan import Plan
from treadle.errors import AssemblerRefusal
from treadle.hardware.occupancy import registers_of_a_lone_block
from treadle.ir import OpId
from treadle.planner.depth import choose_depth
from treadle.planner.draft import Draft
from treadle.planner.problem import Build, Notes, Problem
from treadle.planner.registers import carried_sums, next_step_down
from treadle.planner.rivals import Candidate, best_of_rivals
from treadle.planner.strategy import Strategy, with_fallbacks
from treadle.schedule.placement import Placement

HARMLESS_SPILL_BYTES = 64  # cheaper than any mechanism that would have to go to avoid them
_HOPELESS_SPILL_BYTES = 1024  # only the plainest strategy, and those that reread, are then worth assembling
_SPILL_BYTES_FOR_A_BLOCK = 16


class Attempts:
    """The strategy and its fallbacks, in order."""

    def __init__(self, problem: Problem, strategy: Strategy) -> None:
        self.problem, self.strategies = problem, with_fallbacks(problem, strategy)
        self._drafts: dict[Strategy, Draft | None] = {}

    def _draft(self, strategy: Strategy) -> Draft | None:
        if strategy not in self._drafts:
            self._drafts[strategy] = choose_depth(self.problem, strategy)
        return self._drafts[strategy]

    def first_draft(self) -> Draft:
        if draft := next(filter(None, map(self._draft, self.strategies)), None):
            return draft
        raise self.problem.refusal("the plan leaves the computing warps too few registers: set `roles = false`")

    def best(self, useful_blocks: int, notes: Notes) -> Candidate:
        """If all spill, the one that spills least. The launch has no more than `useful_blocks` for each SM."""
        problem, tried = self.problem, self._try_in_order()
        best = min(tried, key=lambda candidate: (bool(candidate.build.code.warning), candidate.build.code.spills))
        for draft, build in tried[: tried.index(best)]:
            reason = build.code.warning or f"it spills {build.code.spills} bytes"
            notes.add(problem.facts.function, "plan", f"gave up on {_describe(draft.strategy)}", reason)
        best = best_of_rivals(problem, best, notes)
        return Candidate(best.draft, _with_fewer_registers(problem, best, useful_blocks, notes))

    def _try_in_order(self) -> list[Candidate]:
        problem, strategies = self.problem, list(self.strategies)
        tried: dict[object, Candidate] = {}
        held_back = False  # whether the assembler has spilled with registers to spare, to let more blocks in
        while strategies:
            draft = self._draft(strategies.pop(0))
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
            if build.code.spills <= HARMLESS_SPILL_BYTES and not build.code.warning:
                break
            held_back |= _has_registers_to_spare(problem, build)
            if build.code.spills > _HOPELESS_SPILL_BYTES:
                holding = [strategy for strategy in strategies if not strategy.rereads]
                strategies = [strategy for strategy in strategies if strategy not in holding[:-1]]
        return list(tried.values())


def _describe(strategy: Strategy) -> str:
    mechanisms = ", ".join(word for word, value in strategy.settings(with_hint=False) if value is True)
    return f"depth {strategy.depth} with {mechanisms}" if mechanisms else f"depth {strategy.depth}"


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
    available = registers_of_a_lone_block(machine, build.plan.warps)
    return machine.takes_register_limit and not build.plan.registers.limit and build.code.registers + 8 < available


def _with_fewer_registers(problem: Problem, candidate: Candidate, useful_blocks: int, notes: Notes) -> Build:
    """The assembler takes what registers it finds useful, even if a few less would let in another block."""
    machine, build = problem.facts.machine, candidate.build
    code, plan = build.code, build.plan
    if code.spills or not code.registers or plan.registers.limit or not machine.takes_register_limit:
        return build
    max_blocks = min(candidate.draft.strategy.max_blocks or useful_blocks, useful_blocks, plan.blocks_per_sm)
    limit = next_step_down(machine, code.registers, plan.warps, max_blocks)
    leaner = build.with_registers(plan.registers._replace(limit=limit)) if limit else None
    if leaner is None or leaner.code.spills > _SPILL_BYTES_FOR_A_BLOCK or leaner.code.warning:
        return build
    reason = f"more blocks then share an SM than with {code.registers}"
    notes.add(problem.facts.function, "plan", f"at most {limit} registers", reason)
    return leaner
