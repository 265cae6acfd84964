"""Scans: up a tree over the bits of the axis, and down again, wherever the layout has put each bit.

On the way up, pairs are combined along the lowest bit. On the way down, the earlier of a pair gets the pair's carry,
and the later one that and the earlier too. For the sums of a b c d:

    up     a+b  c+d
    down   carries of the pairs: none, a+b       of the elements: none, a, a+b, a+b+c

Each element is then combined with its carry.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from treadle.ir import Value
from treadle.ir.layouts import Columns, Layout, axis_bits
from treadle.ir.types import i1
from treadle.layout.movement import without
from treadle.lower import shared
from treadle.lower.context import Handler
from treadle.lower.reductions import Combiner, Item, Items
from treadle.passes.dead_code import has_effect


class _Carry(NamedTuple):
    """All that comes before a group of elements, combined. The first group has none: there it is not `valid`."""

    item: Item
    valid: Value


_Carries = dict[int, _Carry]


class _Scanner(Combiner):
    def run(self) -> None:
        bits = axis_bits(self.op.operands[0].shape)[self.op.attrs["axis"]]
        before = self._carries(self.items, self.layout, bits)
        self.define_results({at: self._extended(before[at], item) for at, item in self.items.items()})

    def _extended(self, carry: _Carry, item: Item) -> Item:
        lowering, (block,) = self.lowering, self.op.blocks
        if carry.valid.constant == 0:
            return item
        if any(map(has_effect, block.walk())):  # an assertion must not see what stands for no carry
            return list(
                lowering.builder.branch(carry.valid, partial(lowering.call, block, carry.item + item), item.copy)
            )
        return self.choose(carry.valid, self.combine(carry.item, item), item)

    def _carries(self, totals: Items, layout: Layout, bits: Columns) -> _Carries:
        """Of the groups that have these totals, and that differ in `bits`."""
        if not bits:
            return {at: _Carry(item, self.lowering.builder.const(0, i1)) for at, item in totals.items()}
        if bits[0] in layout.warps:
            return self._across_warps(totals, layout, bits)
        if bits[0] in layout.registers:
            return self._across_registers(totals, layout, bits)
        return self._across_lanes(totals, layout, bits)

    def _across_registers(self, totals: Items, layout: Layout, bits: Columns) -> _Carries:
        bit, reverse, carries = bits[0], self.op.attrs.get("reverse"), {}
        pairs = {at: (at | bit, at) if reverse else (at, at | bit) for at in totals if not at & bit}
        both = {at: self.combine(totals[early], totals[late]) for at, (early, late) in pairs.items()}
        of_pairs = self._carries(both, without(layout, (bit,)), bits[1:])
        for at, (early, late) in pairs.items():
            carries[early] = of_pairs[at]
            carries[late] = _Carry(self._extended(of_pairs[at], totals[early]), self.lowering.builder.true)
        return carries

    def _across_lanes(self, totals: Items, layout: Layout, bits: Columns) -> _Carries:
        builder, bit, carries = self.lowering.builder, bits[0], {}
        is_late = self.lowering.thread_bit(layout.lanes.index(bit))
        if self.op.attrs.get("reverse"):
            is_late = builder.negation(is_late)
        others = {at: self.neighbour(item, layout, bit) for at, item in totals.items()}
        both = {at: self.combine_pair(is_late, item, others[at]) for at, item in totals.items()}
        for at, carry in self._carries(both, without(layout, (bit,)), bits[1:]).items():
            item = self.choose(is_late, self._extended(carry, others[at]), carry.item)
            carries[at] = _Carry(item, builder.emit("or", is_late, carry.valid))
        return carries

    def _across_warps(self, totals: Items, layout: Layout, bits: Columns) -> _Carries:
        """Every warp reads the totals of all, works out the carries of all, and keeps its own."""
        warps = self.plan.warps
        reader = without(layout, warps)
        reader = reader._replace(registers=warps + reader.registers)
        every = self._carries(self.exchange(totals, layout, reader), reader, bits)
        fields = {at: [*carry.item, carry.valid] for at, carry in every.items()}
        choices, carries = [(layout.threads.index(bit), bit) for bit in warps], {}

        def own(field: int, at: int) -> Value:
            return shared.selected(self.lowering, lambda offset: fields[offset][field], choices, at)

        for at in totals:
            *item, valid = (own(field, at) for field in range(len(fields[at])))
            carries[at] = _Carry(item, valid)
        return carries


HANDLERS: dict[str, Handler] = {"scan": lambda lowering, op: _Scanner(lowering, op).run()}
