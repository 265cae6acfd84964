"""Turns a strategy into an exact plan.

Later choices depend on what earlier ones make of the kernel: a loop's places on its ops, and the registers on the
buffers. So each part of the plan is applied to a copy of the kernel as soon as it is chosen. The copy is not lowered.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.abi.plan import Plan, Registers
from treadle.hardware.occupancy import blocks_by_memory, blocks_by_tensor_memory
from treadle.ir import Function, Op, OpId, Space
from treadle.layout.movement import plan_conversions
from treadle.memory.buffers import Buffers
from treadle.passes.dead_code import remove_dead_code
from treadle.planner.grid import choose_grid
from treadle.planner.hoisting import choose_hoisted_loads
from treadle.planner.issuing import choose_issues, with_issuer
from treadle.planner.loops.loads import WARPS_THAT_HIDE_MEMORY
from treadle.planner.loops.policy import plan_loops
from treadle.planner.problem import Notes, Problem
from treadle.planner.registers import carried_sums, share_registers
from treadle.planner.roles import Slots, choose_roles
from treadle.planner.strategy import Strategy
from treadle.planner.transfers import choose_transfers
from treadle.schedule.roles import bodies_of


@dataclass
class Draft:
    strategy: Strategy
    plan: Plan[OpId]
    notes: Notes
    function: Function  # the copy
    buffers: Buffers
    shared_bytes: int  # that it needs, before spare memory goes to the staging of stores


def draft_of(problem: Problem, strategy: Strategy, slots: Slots, notes: Notes) -> Draft:
    """Its plan has all but what `complete` adds."""
    facts = problem.facts
    roles, produced = choose_roles(facts, strategy, slots, notes)
    issues = choose_issues(facts, produced.keys(), notes) if strategy.overlap else {}
    issued = {load for issue in issues.values() for load in issue.loads}
    plan = choose_transfers(facts, strategy, roles, produced or slots, issued, notes)
    plan = plan._replace(hoisted_loads=choose_hoisted_loads(facts, strategy, notes))
    grid = choose_grid(facts, strategy, len(roles) > 1, notes)
    plan = with_issuer(facts, plan._replace(grid=grid, cache_hint_warps=WARPS_THAT_HIDE_MEMORY), issues, notes)
    return with_loops(problem, strategy, plan, notes)


def with_loops(problem: Problem, strategy: Strategy, plan: Plan[OpId], notes: Notes) -> Draft:
    """Place the ops of each loop. A loop that the plan has already keeps the ops that it is given there."""
    scheduling = problem.compiler.restructured(plan)
    plan = plan._replace(loops=plan_loops(problem, strategy, scheduling, notes))
    function = scheduling.function
    remove_dead_code(function)
    plan_conversions(function, problem.facts.machine, plan.minimal_scratch)
    buffers = Buffers(function, plan.roles)
    return Draft(strategy, plan, notes, function, buffers, buffers.pack(Space.SHARED))


def complete(problem: Problem, draft: Draft) -> Draft | None:
    """Add the blocks, the registers and the staging; or None if it plainly has too few registers."""
    machine, plan, strategy = problem.facts.machine, draft.plan, draft.strategy
    blocks, registers = (
        blocks_by_memory(machine, draft.shared_bytes, plan.warps),
        Registers(problem.options.maxnreg or 0),
    )
    if allocated := draft.buffers.tensor_allocation():
        blocks = max(min(blocks, blocks_by_tensor_memory(machine, allocated)), 1)
    if len(plan.roles) > 1:
        shares = share_registers(machine, bodies_of(draft.function, plan.roles), blocks, strategy.max_blocks)
        if shares is None:
            return None
        blocks, registers = shares
    if machine.has_accumulator_file and carried_sums(draft.function.body) >= machine.vector_registers:
        registers = registers._replace(accumulator_file=True)
    # To save registers, the assembler would put a batch's loads off until their values are wanted.
    one_block = strategy.max_blocks == 1 or any(loop.batch > 1 for loop in plan.loops)
    draft.plan = plan._replace(blocks_per_sm=blocks, registers=registers._replace(one_block=one_block))
    _enlarge_staging(problem, draft)
    return draft


def _enlarge_staging(problem: Problem, draft: Draft) -> None:
    """Spare memory lets more of a store be on its way at once."""
    stores = [op for op in draft.function.walk() if op.opcode == "copy_out"]
    last_users = {draft.buffers.of[op]: op for op in stores}
    counts = {buffer: _staging_buffers(problem, draft, op) for buffer, op in last_users.items()}
    by_id = {op.attrs["id"]: counts[draft.buffers.of[op]] for op in stores}
    enlarged = tuple(store._replace(buffers=by_id[store.op]) for store in draft.plan.tma_stores)
    draft.plan = draft.plan._replace(tma_stores=enlarged)


def _staging_buffers(problem: Problem, draft: Draft, store: Op) -> int:
    """Double the store's buffer for as long as that costs no resident block."""
    machine, buffer, count = problem.facts.machine, draft.buffers.of[store], 1
    while count < 1 << len(store.attrs["pieces"].bits):
        buffer.bytes *= 2
        size = draft.buffers.pack(Space.SHARED)
        crowds = blocks_by_memory(machine, size, draft.plan.warps) < draft.plan.blocks_per_sm
        if crowds or size > machine.shared_per_block:
            buffer.bytes //= 2
            break
        count *= 2
    return count
