"""What is known of a kernel before any plan is applied. The planner and each build ask it what is legal."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from treadle.abi.contract import Guards, describable
from treadle.abi.plan import GridPlan
from treadle.analysis.aliasing import AliasAnalysis
from treadle.analysis.boxes import BoxAnalysis, BoxOfAccess
from treadle.analysis.flow import Flow
from treadle.analysis.index_reader import NotABox
from treadle.analysis.queries import blocks_in, users_in
from treadle.errors import CompilationError
from treadle.hardware.machine import Machine
from treadle.ir import Block, Function, Op, OpId
from treadle.ir.records import LONGEST_BOX_SIDE, MAX_BOX_AXES, VECTOR_BYTES

_ONE_EACH = GridPlan()


class Obstacle(NamedTuple):
    """Why something is not legal, in words for the kernel's author."""

    reason: str


class IllegalPlan(CompilationError):
    """A plan asks for something that would be wrong, or that the chip cannot do."""


def refusal(op: Op | Function, wish: str, obstacle: Obstacle) -> IllegalPlan:
    return IllegalPlan(f"the plan {wish}, but {obstacle.reason}", op.span)


class KernelFacts:
    """`function` has its layouts and ids, and is never changed. The `waived` guards may not be relied on."""

    def __init__(
        self,
        function: Function,
        machine: Machine,
        warps: int,
        waived: Guards = frozenset(),
        share: GridPlan = _ONE_EACH,
    ) -> None:
        self.function, self.machine, self.warps, self.waived = function, machine, warps, waived
        self.share = share  # of the grid, that a block has. If its programs are side by side, they are in `function`.
        self.aliasing, self.flow = AliasAnalysis(function.body, waived), Flow(function.body)
        self.nesting, self.users = self.aliasing.nesting, users_in(function.body)
        self.ops: dict[OpId, Op] = ops_by_id(function)
        self._boxes: dict[Op, BoxOfAccess | Obstacle] = {}

    @cached_property
    def homes(self) -> dict[Op, Block]:
        return {op: block for block in blocks_in(self.function.body) for op in block.ops}

    @cached_property
    def _box_analysis(self) -> BoxAnalysis:
        return BoxAnalysis(self.function.body)

    def box(self, access: Op) -> BoxOfAccess | Obstacle:
        """The box of a load or store, if it has one that TMA can copy."""
        if access not in self._boxes:
            self._boxes[access] = self._find_box(access)
        return self._boxes[access]

    def _find_box(self, op: Op) -> BoxOfAccess | Obstacle:
        access, (pointer, mask, data) = op.attrs["access"], op.operands
        if not self.machine.has_tma:
            return Obstacle("the chip has no TMA")
        if access.aligned * data.dtype.bytes < VECTOR_BYTES:
            return Obstacle("its rows are not known to be aligned to 16 bytes")
        if pointer.layout or mask.layout:
            return Obstacle("its addresses or its mask depend on loaded tiles")
        try:
            found = self._box_analysis.box(op, access.axis, VECTOR_BYTES)
        except NotABox as reason:
            return Obstacle(str(reason))
        box = found.box
        if len(box.coordinates) > MAX_BOX_AXES or any(data.shape[axis] > LONGEST_BOX_SIDE for axis in box.axes[1:-1]):
            return Obstacle("the tile has too many axes, or too long ones")
        if describable(box.base) in self.waived:
            return Obstacle("this launch's strides are not positive multiples of 16 bytes")
        return found


def ops_by_id(function: Function) -> dict[OpId, Op]:
    """Of a function to which no plan has been applied."""
    return {op.attrs["id"]: op for op in function.walk() if "id" in op.attrs and op.opcode != "dot_wait"}
