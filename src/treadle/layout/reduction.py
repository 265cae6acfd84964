"""Plans reductions and scans from the layout of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import Op
from treadle.ir.layouts import Columns, Layout, axis_bits


class ReductionPlan(NamedTuple):
    """The bits of the reduced axis, by who holds them."""

    registers: Columns
    lanes: Columns
    warps: Columns
    exchanged: Columns  # the index bits of the partial results that pass between warps
    member_bytes: tuple[int, ...]

    @property
    def per_thread(self) -> int:
        return 1 << len(self.registers)

    @property
    def shuffles(self) -> int:
        return len(self.lanes)

    @property
    def partials(self) -> int:
        return 1 << len(self.warps)

    @property
    def scratch_bytes(self) -> int:
        return sum(self.member_bytes) << len(self.exchanged) if self.warps else 0

    def __str__(self) -> str:
        across = f", {self.partials} partial results in {self.scratch_bytes} bytes" if self.warps else ""
        return f"{self.per_thread} per thread, {self.shuffles} shuffle steps{across}"


def plan_reduction(layout: Layout, bits: Columns, member_bytes: Sequence[int], scan: bool = False) -> ReductionPlan:
    """A reduction meets other warps last. A scan must keep to the order of the axis, so may do so with bits to go."""
    registers, lanes, warps = (tuple(bit for bit in bits if bit in columns) for columns in layout)
    done = [bit for bit in registers + lanes if not (scan and warps and bit > warps[0])]
    remaining = sorted(bit for bit in (*layout.registers, *layout.threads) if bit and bit not in done)
    # Lowest come the bits that one access can cover, and then the lanes', which so fall in different banks.
    vector = (*(bit for bit in remaining if bit in layout.registers), *warps)[:2]
    exchanged = tuple(dict.fromkeys((*vector, *(bit for bit in layout.lanes if bit in remaining), *remaining)))
    return ReductionPlan(registers, lanes, warps, exchanged, tuple(member_bytes))


def plan_of(op: Op) -> ReductionPlan:
    bits = axis_bits(op.operands[0].shape)[op.attrs["axis"]]
    return plan_reduction(op.attrs["layout"], bits, [value.dtype.bytes for value in op.operands], op.opcode == "scan")
