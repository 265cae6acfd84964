"""Reductions and scans: one bit of the axis at a time, wherever the layout has put that bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.ir import Block, Effect, Op, Value, effect_of
from treadle.ir.layouts import Columns, Layout, SharedLayout, apply, axis_bits, deletion, log2, union
from treadle.ir.types import i1
from treadle.layout.movement import without
from treadle.layout.reduction import ReductionPlan, plan_of
from treadle.lower import shared
from treadle.lower.context import Handler, Lowering
from treadle.passes.dead_code import has_effect

Item = list[Value]  # one element of each operand
Items = dict[int, Item]
_SYMMETRIC = frozenset(("add", "mul", "and", "or", "xor", "min", "max", "min_nan", "max_nan", "eq", "ne"))
_MAX_READ_DIRECTLY = 2  # bits: more partial results than that are spread over lanes, and shuffled again


def _commutes(block: Block) -> bool:
    """Whether swapping a combiner's left and right arguments plainly gives the same expressions."""
    if any(op.blocks or len(op.results) > 1 or effect_of(op) is not Effect.NONE for op in block.ops):
        return False
    numbers: dict[object, int] = {}

    def results(arguments: list[Value]) -> list[int]:
        known = {
            value: numbers.setdefault(given, len(numbers)) for value, given in zip(block.args, arguments, strict=True)
        }
        for op in block.ops[:-1]:
            operands = [known.get(value, -id(value)) for value in op.operands]
            if op.opcode in _SYMMETRIC:
                operands.sort()
            key = (op.opcode, op.result.type, *operands, repr(op.attrs))
            known[op.result] = numbers.setdefault(key, len(numbers))
        return [known.get(value, -id(value)) for value in block.yielded]

    half = len(block.args) // 2
    return results(block.args) == results(block.args[half:] + block.args[:half])


class _Combiner:
    def __init__(self, lowering: Lowering, op: Op) -> None:
        self.lowering, self.op = lowering, op
        self.layout: Layout = op.attrs["layout"]
        self.plan: ReductionPlan = plan_of(op)
        readers = [lowering.reader(value, self.layout) for value in op.operands]
        self.items = {offset: [read(offset) for read in readers] for offset in self.layout.offsets}
        self.reverse = op.attrs.get("reverse", False)
        self._combined: dict[tuple[Value, ...], Item] = {}

    def combine(self, first: Item, second: Item) -> Item:
        key = (*first, *second)  # registers that a mask leaves out all hold the same, so this saves real work
        if key not in self._combined:
            self._combined[key] = self.lowering.call(self.op.blocks[0], key)
        return self._combined[key]

    def combine_pair(self, is_late: Value, own: Item, other: Item) -> Item:
        """In the order of the axis, so that both lanes of a pair get the same bits."""
        if _commutes(self.op.blocks[0]):
            return self.combine(own, other)
        return self.combine(self.choose(is_late, other, own), self.choose(is_late, own, other))

    def choose(self, condition: Value, yes: Item, no: Item) -> Item:
        return [self.lowering.builder.emit("select", condition, a, b) for a, b in zip(yes, no, strict=True)]

    def neighbour(self, item: Item, layout: Layout, bit: int) -> Item:
        return [self.lowering.shuffle(value, 1 << layout.lanes.index(bit)) for value in item]

    def exchange(self, items: Items, writer: Layout, reader: Layout) -> Items:
        """Pass partial results between warps."""
        lowering, plan = self.lowering, self.plan
        dtypes = [value.dtype for value in items[0]]
        places, base = {}, lowering.scratch(self.op)
        for member in sorted(range(len(dtypes)), key=lambda member: -dtypes[member].bytes):  # so that each is aligned
            size, bits = dtypes[member].bytes, (1 << bit for bit in range(log2(self.op.operands[0].type.size)))
            layout = SharedLayout(
                tuple(size << plan.exchanged.index(bit) if bit in plan.exchanged else 0 for bit in bits)
            )
            places[member] = layout, base
            shared.write(lowering, {at: item[member] for at, item in items.items()}.__getitem__, writer, layout, base)
            base = lowering.builder.apply("add", base, size << len(plan.exchanged))
        lowering.sync()
        tiles = [shared.read(lowering, dtype, reader, *places[member]) for member, dtype in enumerate(dtypes)]
        return {offset: [tile[offset] for tile in tiles] for offset in reader.offsets}

    def fold(self, items: Items, layout: Layout, bits: Columns) -> Items:
        """Reduce over those of `bits` that are in registers, then over those in lanes."""
        for bit in bits:
            if bit in layout.registers:
                items = {at: self.combine(item, items[at | bit]) for at, item in items.items() if not at & bit}
        for bit in bits:
            if bit in layout.lanes:
                is_late = self.lowering.thread_bit(layout.lanes.index(bit))
                others = {at: self.neighbour(item, layout, bit) for at, item in items.items()}
                items = {at: self.combine_pair(is_late, item, others[at]) for at, item in items.items()}
        return items


def _reduce(lowering: Lowering, op: Op) -> None:
    combiner = _Combiner(lowering, op)
    plan, layout = combiner.plan, combiner.layout
    items = combiner.fold(combiner.items, layout, plan.registers + plan.lanes)
    if plan.warps:
        writer = without(layout, plan.registers + plan.lanes)
        rest, waiting = without(writer, plan.warps), list(plan.warps)
        spread = len(waiting) > _MAX_READ_DIRECTLY
        lanes = tuple(waiting.pop() if spread and waiting and not bit else bit for bit in rest.lanes)
        reader = Layout((*waiting, *rest.registers), lanes, rest.warps)
        items = combiner.fold(combiner.exchange(items, writer, reader), reader, plan.warps)
    columns = deletion(op.operands[0].type.size, union(plan.registers + plan.lanes + plan.warps))
    for member, result in enumerate(op.results):
        lowering.define(result, {apply(columns, at): item[member] for at, item in items.items()}.__getitem__)


class _Carry(NamedTuple):
    """All that comes before a group of elements, combined. The first group has none: there it is not `valid`."""

    item: Item
    valid: Value


def _scan(lowering: Lowering, op: Op) -> None:
    combiner, builder = _Combiner(lowering, op), lowering.builder
    never = builder.const(0, i1)

    def extended(carry: _Carry, item: Item) -> Item:
        if carry.valid is never:
            return item
        if any(map(has_effect, op.blocks[0].walk())):  # an assertion must not see what stands for no carry
            return list(
                builder.branch(carry.valid, lambda: lowering.call(op.blocks[0], carry.item + item), lambda: item)
            )
        return combiner.choose(carry.valid, combiner.combine(carry.item, item), item)

    def carries(totals: Items, layout: Layout, bits: Columns) -> dict[int, _Carry]:
        """Halve the groups along the lowest bit on the way up; on the way down, the later half gets the earlier too."""
        if not bits:
            return {at: _Carry(item, never) for at, item in totals.items()}
        bit, above, result = bits[0], without(layout, bits[:1]), {}
        if bit in layout.warps:
            return across_warps(totals, layout, bits)
        if bit in layout.registers:
            pairs = {at: (at | bit, at)[:: 1 if combiner.reverse else -1] for at in totals if not at & bit}
            upper = carries(
                {at: combiner.combine(totals[a], totals[b]) for at, (a, b) in pairs.items()}, above, bits[1:]
            )
            for at, (early, late) in pairs.items():
                result[early], result[late] = upper[at], _Carry(extended(upper[at], totals[early]), builder.true)
            return result
        is_late = builder.apply("xor", lowering.thread_bit(layout.lanes.index(bit)), combiner.reverse)
        others = {at: combiner.neighbour(item, layout, bit) for at, item in totals.items()}
        both = {at: combiner.combine_pair(is_late, item, others[at]) for at, item in totals.items()}
        for at, carry in carries(both, above, bits[1:]).items():
            item = combiner.choose(is_late, extended(carry, others[at]), carry.item)
            result[at] = _Carry(item, builder.emit("or", is_late, carry.valid))
        return result

    def across_warps(totals: Items, layout: Layout, bits: Columns) -> dict[int, _Carry]:
        """Every warp reads the totals of all, works out the carries of all, and keeps its own."""
        warps = combiner.plan.warps
        reader = without(layout, warps)
        reader = reader._replace(registers=warps + reader.registers)
        every = carries(combiner.exchange(totals, layout, reader), reader, bits)
        choices = [(layout.threads.index(bit), bit) for bit in warps]

        def own(part: Callable[[_Carry], Value], at: int) -> Value:
            return shared.selected(lowering, lambda offset: part(every[offset]), choices, at)

        members = [lambda carry, member=member: carry.item[member] for member in range(len(op.operands))]
        return {
            at: _Carry([own(member, at) for member in members], own(lambda carry: carry.valid, at)) for at in totals
        }

    before = carries(combiner.items, combiner.layout, axis_bits(op.operands[0].shape)[op.attrs["axis"]])
    items = {at: extended(before[at], item) for at, item in combiner.items.items()}
    for member, result in enumerate(op.results):
        lowering.define(result, {at: item[member] for at, item in items.items()}.__getitem__)


HANDLERS: dict[str, Handler] = {"reduce": _reduce, "scan": _scan}
