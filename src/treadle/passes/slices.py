"""Rewrites each `slice` in ops that layouts know, the cheapest that will do. Extents are powers of two by now.

offsets[4:8]       an index tile is computed again, so it stays one
x[:, 64:128]       a half or a quarter is split off, which is free where each thread has all parts
x[5]               one of many parts is what a reduction leaves when the others are zeroed
x[3:7], x[::-1]    anything else is gathered, through shared memory
"""

from __future__ import annotations

from treadle.analysis.queries import index_tiles
from treadle.ir import Block, Builder, Function, Op, Shape, Value
from treadle.ir.types import i32, integer
from treadle.passes.reindexing import Reindexer, along, arange
from treadle.passes.rewriting import rewrite_in_order, stand_for

_MAX_PARTS_SPLIT = 4


def lower_slices(function: Function) -> None:
    indices = index_tiles(function.body)

    def rewrite(builder: Builder, op: Op) -> None:
        if op.opcode == "slice":
            stand_for(op, _lowered(builder, op, op.result in indices))

    rewrite_in_order(function.body, rewrite)


def _lowered(builder: Builder, op: Op, is_index: bool) -> Value:
    (source,), shape, axis = op.operands, op.result.shape, op.attrs["axis"]
    start, step, count = op.attrs["start"], op.attrs["step"], shape[axis]
    span = count * step
    if not is_index and step > 0 and source.shape[axis] % span == 0 and start % span < step:
        # With the axis seen as [parts, count, step], the slice has one position on the first and one on the last.
        view = _with_axis(shape, axis, source.shape[axis] // span, count, step)
        part = _pick(builder, builder.reshape(source, view), axis, start // span)
        return _pick(builder, part, axis + 1, start % span)
    reindexer = Reindexer(builder, shape)
    point = reindexer.in_source_of(op, reindexer.own)
    if is_index:
        return reindexer.elements(source, point)
    return builder.emit("gather", source, point[axis], axis=axis)


def _with_axis(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _pick(builder: Builder, value: Value, axis: int, position: int) -> Value:
    """The elements at one position along `axis`, without that axis."""
    extent = value.shape[axis]
    if extent == 1:
        return builder.reshape(value, _with_axis(value.shape, axis))
    if extent > _MAX_PARTS_SPLIT:
        return _pick_by_reducing(builder, value, axis, position)
    halves = builder.reshape(value, _with_axis(value.shape, axis, 2, extent // 2))
    order = (*range(axis), *range(axis + 1, len(halves.shape)), axis)
    side, rest = divmod(position, extent // 2)
    half = builder.op("split", [builder.emit("permute", halves, order=order)]).results[side]
    return _pick(builder, half, axis, rest)


def _pick_by_reducing(builder: Builder, value: Value, axis: int, position: int) -> Value:
    """It works on the bits, which keeps a NaN and the sign of a zero."""
    bits, extent = integer(value.dtype.bits), value.shape[axis]
    is_wanted = builder.emit("eq", arange(builder, extent), builder.const(position, i32, (extent,)))
    mask, zeros = along(builder, is_wanted, axis, value.shape), builder.const(0, bits, value.shape)
    kept = builder.emit("select", mask, builder.bitcast(value, bits), zeros)
    with builder.inside(Block([Value(bits.scalar), Value(bits.scalar)])) as combiner:
        builder.op("yield", [builder.emit("or", *combiner.args)])
    return builder.bitcast(builder.op("reduce", [kept], blocks=[combiner], axis=axis).result, value.dtype)
