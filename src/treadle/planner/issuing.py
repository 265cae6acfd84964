"""Decides which loops have a role of their own start their dots, and how many accumulators each dot then gets."""

from __future__ import annotations

from collections.abc import Set

from treadle.abi.plan import ISSUE, IssuedLoop, Plan
from treadle.analysis.queries import uses_tensor_memory
from treadle.ir import Op, OpId
from treadle.ir.opcodes import LOOPS
from treadle.ir.records import Role
from treadle.layout.tensor_memory import bytes_of
from treadle.planner.problem import Notes
from treadle.schedule.facts import KernelFacts, Obstacle
from treadle.schedule.issuing import Issue, issue_of

Issues = dict[Op, Issue]  # by loop


def choose_issues(facts: KernelFacts, produced: Set[Op], notes: Notes) -> Issues:
    """`produced` are the loads that a producer makes."""
    has_room = facts.warps + 2 * facts.machine.warpgroup <= facts.machine.max_warps
    if not produced or not has_room or _spare_tensor_memory(facts) < 0:
        return {}
    issues = {}
    for loop in facts.ops.values():
        if loop.opcode == "for" and any(map(uses_tensor_memory, loop.blocks[0].ops)):
            issue = issue_of(loop, facts)
            if isinstance(issue, Obstacle):
                notes.add(loop, "plan", "the computing warps start the dots", issue.reason)
            elif issue.loads <= produced:
                issues[loop] = issue
    return issues


def with_issuer(facts: KernelFacts, plan: Plan[OpId], issues: Issues, notes: Notes) -> Plan[OpId]:
    """A loop that runs again gets a second accumulator, if that fits."""
    if not issues:
        return plan
    spare, loops = _spare_tensor_memory(facts), []
    for loop, issue in issues.items():
        size = sum(bytes_of(sums.memory_layout) for sums in issue.sums)
        runs_again = plan.grid.persistent or any(outer.opcode in LOOPS for outer in facts.nesting[loop])
        slots = 2 if runs_again and size <= spare else 1
        spare -= size * (slots - 1)
        reason = "with two accumulators, so that an epilogue runs during the next dots" if slots > 1 else ""
        notes.add(loop, "plan", "a warp of its own starts the dots", reason)
        loops.append(IssuedLoop(loop.attrs["id"], ISSUE, slots))
    issuer = Role(ISSUE, plan.warps, 1, facts.machine.warpgroup)  # only whole warpgroups can give up registers
    return plan._replace(roles=(*plan.roles, issuer), issued_loops=tuple(loops))


def _spare_tensor_memory(facts: KernelFacts) -> int:
    """A ring lives as long as the kernel, so no tile is taken to share its columns."""
    tiles = (op.result for op in facts.function.walk() if op.opcode == "to_tensor" and "buffer" in op.attrs)
    return facts.machine.tensor_memory - sum(bytes_of(tile.memory_layout) for tile in tiles)
