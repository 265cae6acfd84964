"""Loads that go straight into the LDS. A wave gives one address there, and its lanes' vectors land side by side."""

from __future__ import annotations

from treadle.ir import Op, Value
from treadle.ir.attributes import only
from treadle.ir.types import i32, u32
from treadle.lower import shared
from treadle.lower.accesses import vectors
from treadle.targets.amd.codegen.context import AmdLowering


def copy_in(lowering: AmdLowering, op: Op) -> None:
    builder, layout, in_lds = lowering.builder, op.attrs["layout"], op.result.memory_layout
    pointer, mask = (lowering.reader(value, layout) for value in op.operands[:2])
    half = builder.apply("and", builder.cast(lowering.scalars[op.operands[3]], i32), 1)
    base = builder.emit("add", lowering.scratch(op), builder.apply("mul", half, op.result.type.bytes))
    of_wave = shared.addresses(lowering, base, in_lds, (0,) * len(layout.lanes) + layout.warps)
    cache = only(op.attrs, "cache")

    def through_registers(first: int) -> None:
        zeros: list[Value] = [builder.const(0, u32)] * 4
        words = builder.op("load_global", [mask(first), pointer(first), *zeros], **cache).results
        builder.op(
            "store_shared", [builder.true, shared.addresses(lowering, base, in_lds, layout.threads)(first), *words]
        )

    for first, *_ in vectors(op, layout, op.attrs["access"].width):
        offset = builder.buffer_offset(mask(first), pointer(first))
        if offset is None or builder.base is None:  # such as a pointer that a branch has chosen
            through_registers(first)
        else:
            builder.op("copy_global", [of_wave(first), offset], **cache | {"base": builder.base})
    lowering.scalars[op.result] = base


def copy_wait(lowering: AmdLowering, op: Op) -> None:
    lowering.wait_for_copies()
    lowering.scalars[op.result] = lowering.scalars[op.operands[0]]
