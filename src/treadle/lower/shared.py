"""Moves tiles to and from shared memory, and through it from one layout to another."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.ir import DType, Op, Type, Value
from treadle.ir.layouts import Columns, Layout, SharedLayout, axis_bits, log2, span, union
from treadle.ir.types import i32, integer, u32
from treadle.layout.banks import before_transposing, bits_in_double_word
from treadle.layout.movement import Transfer, plan_transfer, without
from treadle.lower.context import Handler, Lowering, Reader, Tile


def word_types(size: int) -> list[Type]:
    """The words of an access of `size` bytes."""
    return [u32.scalar] * (size // 4) or [integer(8 * size).scalar]


def addresses(
    lowering: Lowering, base: Value, shared: SharedLayout, threads: Columns, extra: tuple[Value, Columns] | None = None
) -> Reader:
    """From the offset of a register to its address. Only what a swizzle mixes with the thread's part costs an XOR."""
    builder, columns = lowering.builder, tuple(map(shared.offset, threads))
    own, varying = lowering.thread_part(columns), union(columns)
    if extra is not None:
        more = tuple(map(shared.offset, extra[1]))
        own, varying = builder.emit("xor", own, builder.linear(extra[0], more)), varying | union(more)

    def address(offset: int) -> Value:
        fixed = shared.offset(offset)
        swizzled = builder.apply("xor", own, fixed & varying)
        return builder.apply("add", builder.emit("add", base, swizzled), fixed & ~varying)

    return address


def _accesses(
    lowering: Lowering, layout: Layout, shared: SharedLayout, base: Value, plan: Transfer
) -> list[tuple[Value, list[int]]]:
    """Each instruction's address, and the registers that it moves."""
    lanes = (*plan.rows, 0, 0)[: len(layout.lanes)] if plan.matrix else layout.lanes
    address = addresses(lowering, base, shared, lanes + layout.warps)
    starts = span(tuple(bit for bit in layout.registers if bit not in plan.vector))
    return [(address(start), [start | offset for offset in span(plan.vector)]) for start in starts]


def write(
    lowering: Lowering, read: Reader, layout: Layout, shared: SharedLayout, base: Value, every_warp: bool = False
) -> None:
    """Of the threads that hold copies, one writes; with `every_warp`, one in each warp."""
    builder, size = lowering.builder, read(0).dtype.bytes
    plan = plan_transfer(layout, shared, size, lowering.machine.matrix_stores and all(layout.lanes))
    writes = lowering.is_first_copy(layout.lanes if every_warp else layout.threads)
    moves = [
        (address, builder.to_words(list(map(read, offsets))))
        for address, offsets in _accesses(lowering, layout, shared, base, plan)
    ]

    def store_matrices() -> None:
        for address, words in moves:
            lowering.move_matrices(plan, address, words)

    if plan.matrix:
        builder.branch(writes, store_matrices)
    else:
        for address, words in moves:
            builder.op("store_shared", [writes, address, *words])


def read(lowering: Lowering, dtype: DType, layout: Layout, shared: SharedLayout, base: Value) -> Tile:
    if transposed := _read_transposing(lowering, dtype, layout, shared, base):
        return transposed
    builder = lowering.builder
    tile: Tile = {}
    plan = plan_transfer(layout, shared, dtype.bytes, lowering.machine.matrix_loads)
    for address, offsets in _accesses(lowering, layout, shared, base, plan):
        if plan.matrix:
            words = lowering.move_matrices(plan, address)
        else:
            words = builder.op("load_shared", [address], word_types(dtype.bytes * len(offsets))).results
        tile.update(zip(offsets, builder.from_words(words, dtype), strict=True))
    return tile


def _read_transposing(lowering: Lowering, dtype: DType, layout: Layout, shared: SharedLayout, base: Value) -> Tile:
    """Empty unless the chip has such reads, and what they would fetch is adjacent."""
    fetched = before_transposing(layout, dtype.bytes) if lowering.machine.has_transposing_reads else None
    if fetched is None:
        return {}
    count = bits_in_double_word(dtype.bytes)
    if plan_transfer(fetched, shared, dtype.bytes, False).vector[:count] != fetched.registers[:count]:
        return {}
    builder, address = lowering.builder, addresses(lowering, base, shared, fetched.threads)
    tile: Tile = {}
    for start in span(layout.registers[count:]):
        words = builder.op("load_shared", [address(start)], word_types(dtype.bytes << count), transposes=dtype.bytes)
        offsets = [start | offset for offset in span(layout.registers[:count])]
        tile.update(zip(offsets, builder.from_words(words.results, dtype), strict=True))
    return tile


def beyond(element: Reader, start: int) -> Reader:
    return lambda offset: element(start | offset)


def row_major(type: Type) -> SharedLayout:
    return SharedLayout(tuple(type.dtype.bytes << bit for bit in range(log2(type.size))))


def _to_shared(lowering: Lowering, op: Op) -> None:
    layout, base = op.attrs["layout"], lowering.scratch(op)
    write(lowering, lowering.reader(op.operands[0], layout), layout, op.result.memory_layout, base)
    lowering.scalars[op.result] = base


def _from_shared(lowering: Lowering, op: Op) -> None:
    view, result = op.operands[0], op.result
    lowering.tiles[result] = read(
        lowering, result.dtype, result.register_layout, view.memory_layout, lowering.scalars[view]
    )


def selected(lowering: Lowering, element: Reader, choices: list[tuple[int, int]], offset: int) -> Value:
    """The element at `offset`, plus the index bit of each choice whose bit of the thread's number is set."""
    if not choices:
        return element(offset)
    (position, bit), *rest = choices
    low, high = (selected(lowering, element, rest, offset | extra) for extra in (0, bit))
    return lowering.builder.emit("select", lowering.thread_bit(position), high, low)


def _convert(lowering: Lowering, op: Op) -> None:
    builder, target = lowering.builder, op.result.register_layout
    source = op.operands[0].held or target
    element = lowering.reader(op.operands[0], source)
    if op not in lowering.buffers.of:
        pairs = enumerate(zip(source.threads, target.threads, strict=True))
        choices = [(position, new) for position, (old, new) in pairs if old != new]
        lowering.define(op.result, partial(selected, lowering, element, choices))
        return
    plan = op.attrs["conversion"]
    base, fixed = lowering.scratch(op), plan.rounds
    wait: Callable[[], object] = lowering.sync
    if plan.within_warps:
        base = builder.emit("add", base, builder.apply("mul", lowering.warp, plan.round_bytes))
        fixed, wait = fixed + source.warps, partial(builder.op, "warp_sync")
    tile: Tile = {}
    for start in span(plan.rounds):
        if start or plan.within_warps:
            wait()
        write(lowering, beyond(element, start), without(source, fixed), plan.shared, base, plan.within_warps)
        wait()
        part = read(lowering, element(0).dtype, without(target, fixed), plan.shared, base)
        tile.update({start | offset: value for offset, value in part.items()})
    lowering.tiles[op.result] = tile


def _gather(lowering: Lowering, op: Op) -> None:
    builder, (view, indices), result, axis = lowering.builder, op.operands, op.result, op.attrs["axis"]
    index, points = (
        lowering.reader(indices, result.register_layout),
        lowering.points(result.shape, result.register_layout.threads),
    )
    dtype = integer(64) if result.dtype.pointee else result.dtype

    def element(offset: int) -> Value:
        point, address = list(points(offset)), builder.index(0)
        point[axis] = lowering.compute("cast", [index(offset)], i32, {})
        for coordinate, bits in zip(point, axis_bits(view.shape), strict=True):
            address = builder.emit(
                "xor", address, builder.linear(coordinate, [view.memory_layout.offset(bit) for bit in bits])
            )
        words = builder.op(
            "load_shared", [builder.emit("add", lowering.scalars[view], address)], word_types(dtype.bytes)
        )
        return builder.from_words(words.results, dtype)[0]

    lowering.define(result, element)


def _histogram(lowering: Lowering, op: Op) -> None:
    builder, result, layout, base = lowering.builder, op.result, op.attrs["layout"], lowering.scratch(op)
    write(lowering, lambda _: builder.index(0), result.register_layout, row_major(result.type), base)
    lowering.sync()
    value, mask = (lowering.reader(operand, layout) for operand in op.operands)
    for offset in layout.offsets:
        wide = lowering.compute("cast", [value(offset)], integer(max(value(offset).dtype.bits, 32)), {})
        counts = builder.emit("and", mask(offset), builder.apply("lt", wide, result.type.size))
        address = builder.emit("add", base, builder.apply("mul", builder.cast(wide, i32), 4))
        builder.op(
            "add_shared",
            [builder.emit("and", counts, lowering.is_first_copy(layout.threads)), address, builder.const(1, u32)],
        )
    lowering.sync()
    lowering.tiles[result] = read(lowering, i32, result.register_layout, row_major(result.type), base)


HANDLERS: dict[str, Handler] = {
    "to_shared": _to_shared,
    "from_shared": _from_shared,
    "convert": _convert,
    "gather": _gather,
    "histogram": _histogram,
}
