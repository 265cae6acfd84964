"""Reductions: one bit of the axis at a time, wherever the layout has put that bit.

A row of 1,024 in 4 warps has 3 bits in registers, 5 in lanes and 2 in warps. Each thread combines its 8 elements, five
shuffles combine the lanes, and the warps' four partial results meet in shared memory.
"""

from __future__ import annotations

from itertools import groupby

from treadle.analysis.queries import sole_opcode
from treadle.ir import Block, Effect, Op, Value, effect_of
from treadle.ir.layouts import Columns, Layout, SharedLayout, apply, deletion, log2, span, union
from treadle.layout.movement import without
from treadle.layout.reduction import ReductionPlan, plan_of
from treadle.lower import shared
from treadle.lower.context import Handler, Lowering, Reader

Item = list[Value]  # one element of each operand
Items = dict[int, Item]
_SYMMETRIC = frozenset(("add", "mul", "and", "or", "xor", "min", "max", "min_nan", "max_nan", "eq", "ne"))
_MAX_READ_DIRECTLY = 2  # bits: more partial results than that are spread over lanes, and shuffled again


def _is_pure(block: Block) -> bool:
    return not any(op.blocks or len(op.results) > 1 or effect_of(op) is not Effect.NONE for op in block.ops)


def _commutes(block: Block) -> bool:
    """Whether swapping a combiner's left and right arguments plainly gives the same expressions."""
    if not _is_pure(block):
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


def _member(items: Items, member: int) -> Reader:
    return lambda offset: items[offset][member]


class Combiner:
    """The steps that reductions and scans share."""

    def __init__(self, lowering: Lowering, op: Op) -> None:
        self.lowering, self.op = lowering, op
        self.layout: Layout = op.attrs["layout"]
        self.plan: ReductionPlan = plan_of(op)
        readers = [lowering.reader(value, self.layout) for value in op.operands]
        self.items = {offset: [read(offset) for read in readers] for offset in self.layout.offsets}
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
            size = dtypes[member].bytes
            offsets = {bit: size << position for position, bit in enumerate(plan.exchanged)}
            layout = SharedLayout(tuple(offsets.get(1 << bit, 0) for bit in range(log2(self.op.operands[0].type.size))))
            places[member] = layout, base
            shared.write(lowering, _member(items, member), writer, layout, base)
            base = lowering.builder.apply("add", base, size << len(plan.exchanged))
        lowering.sync()
        tiles = [shared.read(lowering, dtype, reader, *places[member]) for member, dtype in enumerate(dtypes)]
        return {offset: [tile[offset] for tile in tiles] for offset in reader.offsets}

    def define_results(self, items: Items) -> None:
        for member, result in enumerate(self.op.results):
            self.lowering.define(result, _member(items, member))

    def fold(self, items: Items, layout: Layout, bits: Columns, for_first_lane: bool = False) -> Items:
        """Reduce over each of `bits` in turn. All are in registers or in lanes.

        `for_first_lane`, the other lanes' results may be wrong. That lane always holds the earlier part.
        """
        for is_in_lanes, neighbours in groupby(bits, layout.lanes.__contains__):
            if is_in_lanes:
                items = self._over_lanes(items, layout, tuple(neighbours), for_first_lane)
            else:
                for bit in neighbours:
                    items = {at: self.combine(item, items[at | bit]) for at, item in items.items() if not at & bit}
        return items

    def _over_lanes(self, items: Items, layout: Layout, bits: Columns, for_first_lane: bool) -> Items:
        if len(bits) == len(layout.lanes) and (reduced := self._by_one_instruction(items)):
            return reduced
        for bit in bits:
            is_late = self.lowering.thread_bit(layout.lanes.index(bit))
            if for_first_lane and _is_pure(self.op.blocks[0]):
                is_late = self.lowering.builder.negation(self.lowering.builder.true)
            others = {at: self.neighbour(item, layout, bit) for at, item in items.items()}
            items = {at: self.combine_pair(is_late, item, others[at]) for at, item in items.items()}
        return items

    def _by_one_instruction(self, items: Items) -> Items | None:
        """Over all the lanes of a warp, where the chip has such an instruction."""
        opcode, lowering = sole_opcode(self.op.blocks[0]), self.lowering
        if opcode is None:
            return None
        reduced = {at: lowering.reduce_lanes(opcode, value) for at, (value,) in items.items()}
        return {at: [value] for at, value in reduced.items() if value is not None}


def _reader_of_partials(kept: Layout, partials: Columns) -> Layout:
    """Each thread reads all partial results; or if they are many, lanes that would hold copies share them out."""
    waiting, lanes = list(partials), list(kept.lanes)
    for position, bit in enumerate(lanes) if len(partials) > _MAX_READ_DIRECTLY else ():
        if waiting and not bit:
            lanes[position] = waiting.pop()
    return Layout((*waiting, *kept.registers), tuple(lanes), kept.warps)


def _chains_of_products(lowering: Lowering, factors: Items, bits: Columns) -> Items:
    """Sums over these bits, which are in registers."""
    sums, steps = {}, span(bits)
    for start in (at for at in factors if not at & union(bits)):
        dtype = factors[start][0].dtype
        total = lowering.compute("mul", factors[start], dtype, {})
        for step in steps[1:]:
            total = lowering.compute("fma", [*factors[start | step], total], dtype, {})
        sums[start] = [total]
    return sums


def _reduce(lowering: Lowering, op: Op) -> None:
    combiner = Combiner(lowering, op)
    plan, layout = combiner.plan, combiner.layout
    items, chained = combiner.items, op.attrs.get("chained", 0)
    if op.attrs.get("products"):
        items = _chains_of_products(lowering, items, plan.early[:chained])
    items = combiner.fold(items, layout, plan.early[chained:], for_first_lane=bool(plan.warps))
    if plan.warps:
        writer = without(layout, plan.early)
        reader = _reader_of_partials(without(writer, plan.warps), plan.warps)
        items = combiner.fold(combiner.exchange(items, writer, reader), reader, plan.late)
    columns = deletion(op.operands[0].type.size, union(plan.early + plan.late))
    combiner.define_results({apply(columns, at): item for at, item in items.items()})


HANDLERS: dict[str, Handler] = {"reduce": _reduce}
