"""Reads the final assembly back, and sets the order that it has beside the one that was asked for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import Decision
from treadle.targets.amd.listing.loops import innermost_loops
from treadle.targets.amd.ordering.blocks import Request
from treadle.targets.amd.ordering.groups import DS_READ, DS_WRITE, MFMA, TRANS, VMEM_READ, VMEM_WRITE, describe
from treadle.targets.amd.ordering.solver import Solution

_PATTERNS = {
    MFMA: re.compile("v_mfma"),
    DS_READ: re.compile("ds_read"),
    DS_WRITE: re.compile("ds_(write|add)"),
    VMEM_READ: re.compile("(buffer|global)_load"),
    VMEM_WRITE: re.compile("(buffer|global)_(store|atomic)"),
    TRANS: re.compile("v_(exp|log|sqrt|rsq)_f32"),
}
_LABEL = re.compile(r"^(\.LBB\w+):\s*; %(\w+)$", re.MULTILINE)  # the assembly's, and in a comment the LLVM IR's
_SPILL = re.compile(r"buffer_\w+ \S+ off, s\[0:3\]")  # on gfx90a, which has no instructions for scratch memory


def class_of(instruction: str) -> int:
    if _SPILL.match(instruction):
        return 0
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(instruction)), 0)


class Outcome(NamedTuple):
    request: Request
    achieved: list[int] | None  # None for code that is no innermost loop of the assembly

    @property
    def in_place(self) -> int:
        """How many instructions stand at a position for which their class was asked."""
        return sum(asked == found for asked, found in zip(self.request.asked, self.achieved or (), strict=False))

    @property
    def summary(self) -> str:
        if self.achieved is None or not self.request.asked:
            return f"{self.request.recipe}: pinned, but not read back"
        total = max(len(self.request.asked), len(self.achieved))
        return f"{self.request.recipe}: {self.in_place} of {total} in place ({100 * self.in_place // total}%)"

    def decision(self) -> Decision:
        request = self.request
        reason = f"asked: {describe(request.asked)}" if request.asked else "it names no class that can be counted"
        if request.asked and self.achieved not in (None, request.asked):
            reason += f"; achieved: {describe(self.achieved or ())}"
        if request.solution.greedy_cost:
            reason += f"; {_costs(request.solution)}"
        return Decision(request.span, "order", self.summary, reason, _advice(request.solution))

    def __str__(self) -> str:
        lines = [f"{self.request.span}: {self.summary}", f"  asked:    {describe(self.request.asked)}"]
        if self.achieved is not None:
            lines.append(f"  achieved: {describe(self.achieved)}")
        if self.request.solution.greedy_cost:
            lines.append(f"  solver:   {_costs(self.request.solution)}")
        return "\n".join(lines)


def _costs(solution: Solution) -> str:
    greedy = f"the greedy order costs {solution.greedy_cost}"
    if solution.branches is None:
        return f"{greedy}, and {solution.candidates} candidates are too many for the exact solver"
    if solution.proven:
        return f"{greedy}, and the best one {solution.cost}"
    return f"{greedy}, and the best of {solution.branches} branches {solution.cost}"


def _advice(solution: Solution) -> str:
    if not solution.cost:
        return ""
    if solution.proven:
        return "dependences or full groups stand in the way of any order"
    option = "solver_cutoff" if solution.branches is None else "solver_max_branches"
    return f"dependences or full groups stood in the way: a larger `{option}` may find a cheaper order"


def read_back(assembly: str, requests: Sequence[Request]) -> list[Outcome]:
    if not requests:
        return []
    name_of = dict(_LABEL.findall(assembly))
    loops = {name_of[loop.label]: loop for loop in innermost_loops(assembly) if loop.label in name_of}
    outcomes = []
    for request in requests:
        achieved = None
        if request.label in loops:
            kinds = map(class_of, loops[request.label].instructions)
            achieved = [kind for kind in kinds if kind & request.classes]
        outcomes.append(Outcome(request, achieved))
    return outcomes
