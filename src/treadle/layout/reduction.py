"""Plans reductions and scans from the layout of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from treadle.ir import Op
from treadle.ir.layouts import Columns, Layout, axis_bits

_MAX_CHAINED = 3  # bits: a longer chain saves little more, and each of its steps waits for the one before


class ReductionPlan(NamedTuple):
    """The bits of the reduced axis, by who holds them."""

    registers: Columns
    lanes: Columns
    warps: Columns
    early: Columns  # those that a reduction combines before it meets other warps, in order
    late: Columns  # and the rest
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


def plan_reduction(layout: Layout, bits: Columns, member_bytes: Sequence[int], order: Columns = ()) -> ReductionPlan:
    """Warps meet last, unless the bits must be taken in a given `order`."""
    registers, lanes, warps = (tuple(bit for bit in bits if bit in columns) for columns in layout)
    order = order or registers + lanes + warps
    early = tuple(takewhile(lambda bit: bit not in warps, order))
    remaining = sorted(bit for bit in (*layout.registers, *layout.threads) if bit and bit not in early)
    # Lowest come the bits that one access can cover, and then the lanes', which so fall in different banks.
    vector = (*(bit for bit in remaining if bit in layout.registers), *warps)[:2]
    exchanged = tuple(dict.fromkeys((*vector, *(bit for bit in layout.lanes if bit in remaining), *remaining)))
    return ReductionPlan(registers, lanes, warps, early, order[len(early) :], exchanged, tuple(member_bytes))


def plan_of(op: Op) -> ReductionPlan:
    """A scan keeps to the order of the axis."""
    bits = axis_bits(op.operands[0].shape)[op.attrs["axis"]]
    order = bits if op.opcode == "scan" else tuple(bits[position] for position in op.attrs.get("tree", ()))
    return plan_reduction(op.attrs["layout"], bits, [value.dtype.bytes for value in op.results], order)


def tree_of(reduction: Op) -> tuple[int, ...]:
    """The attribute `tree` with which it would give the same bits in any other layout."""
    plan, bits = plan_of(reduction), axis_bits(reduction.operands[0].shape)[reduction.attrs["axis"]]
    return tuple(map(bits.index, plan.early + plan.late))


def with_chains_in_threads(reduction: Op, layout: Layout) -> Layout:
    """For a sum of products. Its chains are as long as this layout allows, unless another layout has settled them."""
    bits = axis_bits(reduction.operands[0].shape)[reduction.attrs["axis"]]
    length = reduction.attrs.setdefault("chained", min(sum(bit in layout.registers for bit in bits), _MAX_CHAINED))
    chain = [bits[position] for position in reduction.attrs.get("tree", ())[:length]]
    lacking = tuple(bit for bit in chain if bit not in layout.registers)
    shared_out = layout.mapped(lambda bit: 0 if bit in lacking else bit)
    return shared_out._replace(registers=layout.registers + lacking)
