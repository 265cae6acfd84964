"""Counts the tensor memory that a kernel's dots could need at once, under any schedule.

A tile there lives no longer than the loop or branch that its dot is in. So at each dot, only those count that stand in
the blocks around it.
"""

from __future__ import annotations

from treadle.analysis.queries import nesting_in
from treadle.ir import Function, Op
from treadle.ir.matrix import OPERANDS, DotPlan
from treadle.layout.operands import loaded
from treadle.layout.tensor_memory import bytes_of, layout_of


class TensorBudget:
    def __init__(self, function: Function, capacity: int) -> None:
        self.nesting, self.capacity = nesting_in(function.body), capacity
        self.taken: dict[Op, int] = {}

    def has_room_for(self, dot: Op, plan: DotPlan) -> bool:
        wanted = self.taken | {dot: _bytes_for(dot, plan)}
        at_each = (sum(size for other, size in wanted.items() if self._is_around(other, inner)) for inner in wanted)
        return max(at_each) <= self.capacity

    def take(self, dot: Op, plan: DotPlan) -> None:
        self.taken[dot] = _bytes_for(dot, plan)

    def _is_around(self, dot: Op, inner: Op) -> bool:
        return self.nesting[inner][: len(self.nesting[dot])] == self.nesting[dot]


def _bytes_for(dot: Op, plan: DotPlan) -> int:
    instruction, names = plan.instruction, list(OPERANDS[2 : len(dot.operands)])
    first = dot.operands[instruction.left]
    is_read_in_place = loaded(first) and first.dtype in instruction.inputs and not plan.transposes_left
    if not is_read_in_place and not instruction.a_scales:
        names.append(OPERANDS[instruction.left])
    return sum(bytes_of(layout_of(plan, name)) for name in names)
