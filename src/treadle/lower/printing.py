"""`device_print`, as calls of C's `printf`. How such a call reaches the host is the target's business."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.ir import DType, Op, Value
from treadle.ir.layouts import Layout
from treadle.ir.types import f64, integer
from treadle.lower.context import Lowering

Printf = Callable[[str, list[Value]], None]


def lower_print(lowering: Lowering, op: Op, printf: Printf) -> None:
    """A line for each element of a tile, and from each thread for a scalar. The first operands name the program."""
    builder, prefix = lowering.builder, op.attrs["prefix"].replace("%", "%%")
    position, values = [lowering.scalars[value] for value in op.operands[:3]], op.operands[3:]
    each_thread = builder.apply("lt", lowering.thread, op.attrs["threads"])

    def lines(value: Value, layout: Layout | None, label: str) -> None:
        read = lowering.reader(value, layout)
        index = ", ".join(f"%{len(str(extent))}u" for extent in value.shape)
        for offset in layout.offsets if layout else (0,):
            point = lowering.points(value.shape, layout.threads)(offset) if layout else ()
            form, shown = _printable(lowering, read(offset), value.dtype, op.attrs["hex"])
            printf(f"pid (%u, %u, %u) idx ({index}){label}{form}\n", [*position, *point, shown])

    if not values:
        builder.branch(each_thread, lambda: printf(f"pid (%u, %u, %u){prefix}\n", position))
    for number, value in enumerate(values):
        layout = op.attrs["layouts"][3 + number] if value.shape else None
        label = f"{prefix}(operand {number}) " if len(values) > 1 else prefix
        prints = lowering.is_first_copy(layout.threads) if layout else each_thread
        builder.branch(prints, partial(lines, value, layout, label))


def _printable(lowering: Lowering, value: Value, dtype: DType, in_hex: bool) -> tuple[str, Value]:
    """The conversion that prints `value`, and the value in the type that C would pass."""
    if dtype.pointee:
        return "%p", value
    length, width = ("ll", 64) if dtype.bits == 64 else ("", 32)
    if in_hex:
        value = lowering.builder.bitcast(value, integer(dtype.bits))
        form, wide = f"0x%0{dtype.bytes * 2}{length}x", integer(width, signed=False)
    elif dtype.is_float:
        form, wide = "%f", f64
    else:
        signed = dtype.kind == "int"
        form, wide = f"%{length}{'i' if signed else 'u'}", integer(width, signed)
    return form, lowering.compute("cast", [value], wide, {})
