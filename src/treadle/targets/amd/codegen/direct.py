"""Loads that go straight into the LDS. A wave gives one address there, and its lanes' vectors land side by side."""

from __future__ import annotations

from itertools import dropwhile

from treadle.analysis.queries import blocks_in
from treadle.ir import Op, Value
from treadle.ir.attributes import only
from treadle.ir.types import i32, u32
from treadle.lower import shared
from treadle.lower.accesses import vectors
from treadle.targets.amd.codegen.builder import OUT_OF_RANGE
from treadle.targets.amd.codegen.context import AmdLowering
from treadle.targets.amd.codegen.instructions import wait_for_loads


def copy_in(lowering: AmdLowering, op: Op) -> None:
    builder, layout, in_lds = lowering.builder, op.attrs["layout"], op.result.memory_layout
    pointer, mask = (lowering.reader(value, layout) for value in op.operands[:2])
    trip = lowering.scalars[op.operands[3]]
    slots = builder.const(op.attrs["slots"], trip.dtype)
    slot = builder.cast(lowering.compute("rem", [trip, slots], trip.dtype, {}), i32)
    base = builder.emit("add", lowering.scratch(op), builder.apply("mul", slot, op.result.type.bytes))
    of_wave = shared.addresses(lowering, base, in_lds, (0,) * len(layout.lanes) + layout.warps)
    cache = only(op.attrs, "cache")

    def through_registers(first: int) -> None:
        zeros: list[Value] = [builder.const(0, u32)] * 4
        words = builder.op("load_global", [mask(first), pointer(first), *zeros], **cache).results
        builder.op(
            "store_shared", [builder.true, shared.addresses(lowering, base, in_lds, layout.threads)(first), *words]
        )

    firsts = [first for first, *_ in vectors(op, layout, op.attrs["access"].width)]
    # A mask that is one scalar, as for a trip beyond the last, empties the descriptor. That takes no lane's time.
    is_scalar = len(set(map(mask, firsts))) == 1 and mask(firsts[0]) in lowering.scalars.values()
    length = builder.const(OUT_OF_RANGE, u32)
    if is_scalar:
        length = lowering.uniform(builder.emit("select", mask(firsts[0]), length, builder.const(0, u32)))
    lowering.copies[op] = 0
    for first in firsts:
        offset = builder.buffer_offset(builder.true if is_scalar else mask(first), pointer(first))
        if offset is None or builder.base is None:  # such as a pointer that a branch has chosen
            through_registers(first)
        else:
            builder.op("copy_global", [of_wave(first), offset, length], **cache | {"base": builder.base})
            lowering.copies[op] += 1
    lowering.scalars[op.result] = base


def copy_wait(lowering: AmdLowering, op: Op) -> None:
    lowering.copy_waits[op] = lowering.wait_for_copies()
    lowering.scalars[op.result] = lowering.scalars[op.operands[0]]


def relax_waits(lowering: AmdLowering, loop: Op) -> None:
    """Let each wait of a lowered loop leave in flight the copies that surely began after the one that it is for."""
    (body,) = loop.blocks
    home = next(block for block in blocks_in(lowering.kernel.function.body) if loop in block.ops)
    before = home.ops[: home.ops.index(loop)]

    def ways_from(copy: Value, ops: list[Op], trips: int) -> list[list[Op]]:
        """What runs from the making of `copy` to the end of `ops`, on each way that it can have come."""
        if copy.op in ops:
            return [ops[ops.index(copy.op) :]]
        if copy not in body.args[1:] or not trips:
            return [ops]
        position = body.args.index(copy) - 1
        earlier = ways_from(body.yielded[position], body.ops, trips - 1)
        earlier += ways_from(loop.operands[3 + position], before, 0)
        return [way + ops for way in earlier]

    def later_copies(way: list[Op]) -> int:
        # Safe because copies may change places with each other, but none passes a wait.
        return sum(lowering.copies.get(op, 0) for op in dropwhile(lambda op: op.opcode != "copy_wait", way))

    for at, wait in enumerate(body.ops):
        if wait.opcode == "copy_wait":
            ways = ways_from(wait.operands[0], body.ops[:at], len(body.args))
            lowering.copy_waits[wait].attrs["text"] = wait_for_loads(min(map(later_copies, ways)))
