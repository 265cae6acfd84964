"""Writes down what a variant knows of its launches: the lengths of rows, signs, and how wide each access is."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.accesses import tile_accesses
from treadle.analysis.integers.dividends import signed_divisions
from treadle.analysis.queries import blocks_in
from treadle.analysis.row_lengths import measured_parameters, value_range
from treadle.ir import Block, Builder, Function, Op, Value, tile
from treadle.ir.records import VECTOR_BYTES, Access
from treadle.passes.simplify import simplify

_NEGLIGIBLE = 16  # a tile so many times smaller than the largest is not worth advice


def apply_row_lengths(function: Function, parts: Sequence[int]) -> None:
    function.ranges = {
        position: value_range(function.params[position], step, count)
        for (position, step), count in zip(measured_parameters(function), parts, strict=True)
    }


def mark_unsigned_divisions(function: Function, positions: Sequence[int]) -> None:
    divisions = signed_divisions(function)
    for at in positions:
        divisions[at].attrs["unsigned"] = True


def apply_widths(function: Function, accesses: Sequence[Access]) -> None:
    """Give each access of a tile its attribute `access`."""
    for op, access in zip(tile_accesses(function), accesses, strict=True):
        op.attrs["access"] = access
    if any(access.repeats for access in accesses):
        _load_repeats_once(function)
        simplify(function)
    ops = tile_accesses(function)
    largest = max((op.operands[2].type.bytes for op in ops), default=0)
    for op in ops:
        _record_width(function, op, matters=op.operands[2].type.bytes * _NEGLIGIBLE > largest)


def _record_width(function: Function, op: Op, matters: bool) -> None:
    access, size = op.attrs["access"], op.operands[2].dtype.bytes
    reason = advice = ""
    if access.contiguity == 1 and op.operands[0].type.size > 1:
        reason = "no axis of the tile is known to have adjacent addresses"
        advice = "make one axis run over adjacent elements, with a stride of 1"
    elif access.aligned < access.contiguity:
        reason = f"the addresses are not known to be multiples of {access.contiguity * size} bytes"
        advice = "pad the rows to a multiple of 16 bytes, or promise the alignment with tl.multiple_of"
    elif access.whole < access.aligned:
        reason = "the mask may change inside a vector"
        advice = f"make the mask's bound a multiple of {access.aligned}"
    width = f"{access.width * size} bytes"
    if access.realigned:
        width = f"{VECTOR_BYTES} bytes, {'shifted' if access.aligned < access.contiguity else 'masked'} at run time"
    function.decide(op, "width", width, reason, advice if matters else "")


def _load_repeats_once(function: Function) -> None:
    """Where a tile's addresses repeat along an axis, load the distinct ones and repeat the values.

    Safe because the address, the mask and `other` are all proved to repeat, with no hint, and the load is not volatile.
    """
    for block in blocks_in(function.body):
        builder, replaced = Builder(Block()), {}
        for op in block.ops:
            builder.span = op.span
            if "access" in op.attrs and (repeats := op.attrs["access"].repeats):
                replaced[op.result] = _load_distinct(builder, op, repeats)
                function.decide(op, "repeats", f"one load for every {list(repeats)} elements", "their addresses repeat")
            else:
                builder.block.ops.append(op)
        block.ops = builder.block.ops
        block.substitute(replaced)


def _load_distinct(builder: Builder, load: Op, repeats: Sequence[int]) -> Value:
    def sampled(value: Value) -> Value:
        for axis, step in enumerate(repeats):
            if step > 1:
                shape = tuple(n // step if other == axis else n for other, n in enumerate(value.shape))
                value = builder.emit("sample", value, type=tile(value.dtype, shape), axis=axis, step=step)
        return value

    small = builder.emit("load", *map(sampled, load.operands), **load.attrs)
    pairs = list(zip(small.shape, repeats, strict=True))
    column = builder.reshape(small, tuple(n for extent, _ in pairs for n in (extent, 1)))
    return builder.reshape(builder.broadcast(column, tuple(n for pair in pairs for n in pair)), load.result.shape)
