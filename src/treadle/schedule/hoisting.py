"""Outside loops, starts loads as early as they can, so that a program waits for memory once and not for each in turn.

    x = load p                 x = load p
    store q, x / sum(x)   ->   g = load r, mask & gated
    if gated:                  store q, x / sum(x)
        store s, load r        if gated: store s, g

Safe because a load passes only arithmetic, other loads, and stores that the launch keeps apart from it; and where it
leaves a branch, its mask takes the condition.
"""

from __future__ import annotations

from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.queries import blocks_in, is_arithmetic
from treadle.ir import Block, Effect, Function, Op, effect_of
from treadle.ir.opcodes import LOOPS
from treadle.passes.speculation import leave_branch, needed_by
from treadle.schedule.facts import KernelFacts, Obstacle, ops_by_id, refusal
from treadle.schedule.scheduling import Scheduling


def obstacle_to_hoisting(load: Op, facts: KernelFacts) -> Obstacle | None:
    if load.opcode != "load" or effect_of(load) is not Effect.READ:
        return Obstacle("it is no plain load")
    return Obstacle("it is in a loop") if any(op.opcode in LOOPS for op in facts.nesting[load]) else None


def can_pass(load: Op, op: Op, aliasing: AliasAnalysis) -> bool:
    """A loop is not passed, as the tile would hold registers all through it. An assertion may guard the address."""
    for inner in op.walk():
        if inner.opcode in (*LOOPS, "atomic") or effect_of(inner) & (Effect.LOCAL | Effect.FENCE):
            return False
        if inner.opcode == "store" and aliasing.swap(load, inner) is None:
            return False
    return True


def can_leave_branch(load: Op, facts: KernelFacts) -> bool:
    """Whether it could be the first thing in its arm of an `if`, whose condition is known at once."""
    if not facts.nesting[load] or load.operands[1].layout is not None:
        return False
    ops, condition = facts.homes[load].ops, facts.nesting[load][-1].operands
    before = ops[: ops.index(load)]
    if any(value.made_by("load") for value in facts.flow.upstream(condition)):
        return False
    return all(map(is_arithmetic, needed_by(load, before))) and all(can_pass(load, op, facts.aliasing) for op in before)


def hoist_loads(function: Function, scheduling: Scheduling) -> None:
    """Each goes as far up as it can, but stays behind those that the plan names before it."""
    if not scheduling.plan.hoisted_loads:
        return
    facts, copies, hoisted = scheduling.facts, ops_by_id(function), set[Op]()
    aliasing, homes = AliasAnalysis(function.body, facts.waived), _homes(function)
    for key in scheduling.plan.hoisted_loads:
        load, original = copies[key], facts.ops[key]
        if obstacle := obstacle_to_hoisting(original, facts):
            raise refusal(load, "starts this load early", obstacle)
        passed = []
        if can_leave_branch(original, facts):
            arm, branch = homes[load], aliasing.nesting[load][-1]
            passed += arm.ops[: arm.ops.index(load)]
            leave_branch(load, arm, branch, homes[branch])
            homes[load] = homes[branch]
        passed += _move_up(load, homes[load], hoisted, aliasing)
        scheduling.guards |= aliasing.passing(
            load, (op for each in passed for op in each.walk() if op.opcode == "store")
        )
        hoisted.add(load)


def _homes(function: Function) -> dict[Op, Block]:
    return {op: block for block in blocks_in(function.body) for op in block.ops}


def _move_up(load: Op, block: Block, hoisted: set[Op], aliasing: AliasAnalysis) -> list[Op]:
    """Returns the ops that it passes."""
    start = end = block.ops.index(load)
    needed = set(needed_by(load, block.ops[:end]))
    for op in reversed(block.ops[:end]):
        if op in hoisted or (op in needed and not is_arithmetic(op)) or not can_pass(load, op, aliasing):
            break
        start -= 1
    passed = [op for op in block.ops[start:end] if op not in needed]
    block.ops[start : end + 1] = [*(op for op in block.ops[start:end] if op in needed), load, *passed]
    return passed
