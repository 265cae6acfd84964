"""What differs between neighbouring programs, and whether several can run as one, op by op."""

from __future__ import annotations

from treadle.analysis.queries import ACCESSES, carried_values, deciders_of, sole_opcode
from treadle.analysis.threads import counts_computing_warps
from treadle.ir import Block, Function, Op, Value
from treadle.ir.opcodes import CONTROL

_EXACT_ON_ANY_TYPE = ("min", "max", "min_nan", "max_nan")
_EXACT_ON_INTEGERS = ("add", "mul", "and", "or", "xor")


class Divergence:
    """Of programs that differ only in their position along one axis of the grid."""

    def __init__(self, function: Function, axis: int) -> None:
        self.axis = axis
        self.varying: set[Value] = set()
        self.predicated: set[Op] = set()  # the branches and loops whose blocks only some of the programs run
        known = -1
        while known < len(self.varying):  # a loop can carry a difference back to its start
            known = len(self.varying)
            self._visit(function.body, is_predicated=False)

    def _visit(self, block: Block, is_predicated: bool) -> None:
        for op in block.ops:
            if op.opcode in CONTROL:
                self._visit_control(op, is_predicated)
            elif self.runs_for_each(op, is_predicated):
                self.varying.update(op.results)

    def runs_for_each(self, op: Op, is_predicated: bool) -> bool:
        """Whether each program needs its own. Under a predicate, an access must not be made if no program makes it."""
        if op.opcode == "program_id":
            return op.attrs["axis"] == self.axis
        if op.opcode == "atomic" or (is_predicated and op.opcode in (*ACCESSES, "assert")):
            return True
        return not self.varying.isdisjoint(op.operands)

    def _visit_control(self, op: Op, is_predicated: bool) -> None:
        # A loop that no program reaches could be of any length, so it gets its trips from those that do.
        if not self.varying.isdisjoint(deciders_of(op)) or (is_predicated and op.opcode != "if"):
            self.predicated.add(op)
        for block in op.blocks:
            self._visit(block, is_predicated or op in self.predicated)
        for index in range(len(op.results)):
            members, sources = carried_values(op, index)
            if op in self.predicated or not self.varying.isdisjoint(sources):
                self.varying.update(members)


def combines_exactly(op: Op) -> bool:
    """Whether a reduction or a scan gives the same bits in any order."""
    opcode = sole_opcode(op.blocks[0])
    return opcode in _EXACT_ON_ANY_TYPE or (opcode in _EXACT_ON_INTEGERS and not op.operands[0].dtype.is_float)


def obstacle_to_lockstep(function: Function, axis: int) -> tuple[Op, str] | None:
    """An op that cannot run for several programs at once with the same result, and why."""
    if op := counts_computing_warps(function):
        return op, "can tell which threads run it"
    varying = Divergence(function, axis).varying
    for op in function.walk():
        if op.opcode in ("dot", "dot_start", "histogram", "print", "sample", "while"):
            return op, "is made for one program at a time"
        if op.opcode == "scan" and not combines_exactly(op):
            return op, "would take its terms in another order"
        if op.attrs.get("pack", 1) > 1:
            return op, "would get other elements together"
        if op.blocks and op.opcode not in CONTROL and not varying.isdisjoint(set(op.inputs()) - set(op.operands)):
            return op, "uses a value that differs between programs"
    return None
