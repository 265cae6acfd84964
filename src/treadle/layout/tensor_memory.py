"""Where a dot's tiles lie in Blackwell's tensor memory, and the pass that puts them there.

Tensor memory has 128 lanes by 512 columns of words. Its bytes are counted column after column, so a tile there has a
`SharedLayout` and a `Buffer` like any other. A row of the chip's first operand and of the sums takes a lane.

    x = dot a, b, c      ->      sums = to_tensor c
                                 sums = dot (to_tensor a), b, sums
                                 x = from_tensor sums

Sums that a loop carries stay in tensor memory from one trip to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from treadle.analysis.queries import blocks_in, users_in
from treadle.ir import Block, Builder, Function, Op, Value
from treadle.ir.layouts import Layout, SharedLayout, log2, union
from treadle.ir.matrix import OPERANDS, Bit, DotPlan, Fragment, MatrixInstruction
from treadle.ir.records import WORD_BYTES

LANES = 128
COLUMN_BYTES = LANES * WORD_BYTES
_FEWEST_ALLOCATED, _FEWEST_OF_SCALES = 32, 4  # columns
_LANES_OF_A_WARP = 32
WORDS_OF_A_MOVE = 32  # the most of one instruction, which needs so many adjacent registers


def bytes_of(layout: SharedLayout) -> int:
    """A tile takes whole columns."""
    return max(1 << union(layout.offsets).bit_length(), _FEWEST_OF_SCALES * COLUMN_BYTES)


def bytes_to_allocate(size: int) -> int:
    """For buffers that take `size` bytes."""
    return size and max(1 << (size - 1).bit_length(), _FEWEST_ALLOCATED * COLUMN_BYTES)


def spread(instruction: MatrixInstruction, extents: tuple[int, ...], warps: int) -> DotPlan:
    """Each of four warps reaches a quarter of the lanes. Further warps take other rows, or failing that other columns.

    Where the rows are enough, each thread holds whole ones, which it can reduce with no shuffle.
    """
    _, m, n, k = extents
    rows = [5, 6, *range(7, log2(m)), 4] if m >= LANES else [4, 5]
    bits = [("m", bit) for bit in rows] + [("n", bit) for bit in reversed(range(log2(n)))]
    if m >= warps * _LANES_OF_A_WARP:
        lanes = tuple(("m", bit) for bit in range(log2(_LANES_OF_A_WARP)))
        a = Fragment(tuple(("k", bit) for bit in range(log2(instruction.k))), lanes)
        c = Fragment(tuple(("n", bit) for bit in range(log2(instruction.n))), lanes)
        instruction = replace(instruction, a=a, c=c)
    return DotPlan(instruction, extents, tuple(bits[: log2(warps)]), tuple(range(log2(k))))


def chip_axes(plan: DotPlan) -> tuple[str, str]:
    """The axes that are the chip's rows and its columns."""
    return ("n", "m") if plan.instruction.swapped else ("m", "n")


def layout_of(plan: DotPlan, operand: str) -> SharedLayout:
    """Of the sums, of the chip's first operand, or of scales."""
    places = _places_of_scales(plan, operand) if operand.endswith("scales") else _places_of_matrix(plan, operand)
    offsets = {plan.column(operand, bit): offset for bit, offset in places}
    return SharedLayout(tuple(offsets[1 << bit] for bit in range(len(offsets))))


def _along_a_lane(byte: int) -> int:
    return byte if byte < WORD_BYTES else byte // WORD_BYTES * COLUMN_BYTES


def _places_of_matrix(plan: DotPlan, operand: str) -> Iterator[tuple[Bit, int]]:
    """64 rows take half of each warp's lanes, and more than 128 take further columns."""
    rows, columns = chip_axes(plan)
    across, size = (columns, WORD_BYTES) if operand == "c" else ("k", plan.instruction.inputs[0].bytes)
    for bit in range(log2(plan.extent(across))):
        yield (across, bit), _along_a_lane(size << bit)
    lanes = [1 << bit for bit in range(log2(LANES)) if plan.extent(rows) >= LANES or 2 << bit != _LANES_OF_A_WARP]
    for bit in range(log2(plan.extent(rows))):
        further = size * plan.extent(across) << max(bit - len(lanes), 0)
        yield (rows, bit), lanes[bit] * WORD_BYTES if bit < len(lanes) else _along_a_lane(further)


def _places_of_scales(plan: DotPlan, operand: str) -> Iterator[tuple[Bit, int]]:
    """Each 32 rows take a column, of which each warp's lanes get a copy. A word has four scales along k."""
    rows = "m" if operand == "a_scales" else "n"
    for bit in range(log2(plan.extent(rows))):
        row = 1 << bit
        yield (rows, bit), row * WORD_BYTES if row < _LANES_OF_A_WARP else row // _LANES_OF_A_WARP * COLUMN_BYTES
    columns = max(plan.extent(rows) // _LANES_OF_A_WARP, _FEWEST_OF_SCALES)
    for byte, bit in enumerate(range(log2(plan.instruction.scale_group), log2(plan.extent("k")))):
        yield ("k", bit), _along_a_lane(1 << byte) * (1 if 1 << byte < WORD_BYTES else columns)


def move_to_tensor_memory(function: Function) -> None:
    for block in list(blocks_in(function.body)):
        if any(op.opcode == "dot" and op.attrs["dot"].instruction.in_tensor_memory for op in block.ops):
            _move_operands(block)
            _join_dots(block)
    for block in list(blocks_in(function.body)):
        for loop in [op for op in block.ops if op.opcode == "for"]:
            for index in range(len(loop.results)):
                _carry_sums(block, loop, index)


def _is_zero(value: Value) -> bool:
    return bool(value.constant == 0) and math.copysign(1, value.constant) > 0


def _read(view: Value, like: Value, builder: Builder) -> Value:
    """Append a read of `view`, in the layout that `like` has."""
    op = builder.op("from_tensor", [view])
    op.results = [like.like(op)]
    return op.result


def _move_operands(block: Block) -> None:
    builder, read = Builder(Block()), {}
    for op in block.ops:
        if op.opcode != "dot" or not op.attrs["dot"].instruction.in_tensor_memory:
            builder.block.ops.append(op)
            continue
        builder.span, plan, held = op.span, op.attrs["dot"], op.result
        for position, (value, name) in enumerate(zip(op.operands, OPERANDS, strict=False)):
            if not value.type.in_memory:
                buffer = f"{name} of the dot {op.attrs['id']}"  # copies of the op share it
                zeros = name == "c" and _is_zero(value)
                view = builder.emit("to_tensor", value, layout=plan.layout(name), buffer=buffer, zeros=zeros)
                view.layout, view.name, op.operands[position] = layout_of(plan, name), value.name, view
        op.results = [op.operands[2].like(op)]
        builder.block.ops.append(op)
        read[held] = _read(op.result, held, builder)
    block.ops = builder.block.ops
    block.substitute(read)


def _fits(write: Op, read: Op) -> bool:
    """Whether each thread would write its elements just where it has read them."""
    held: Layout = read.result.register_layout
    return write.result.layout == read.operands[0].layout and held.holds_like(write.attrs["layout"])


def _join_dots(block: Block) -> None:
    """A dot that only goes on with another's sums finds them where they are."""
    users = users_in(block)
    for dot in [op for op in block.ops if op.opcode == "dot"]:
        write = dot.operands[2].made_by("to_tensor")
        read = write and write.operands[0].made_by("from_tensor")
        if write and read and read in block.ops and users[read.result] == [write] and _fits(write, read):
            dot.operands[2] = read.operands[0]
            block.ops = [op for op in block.ops if op not in (read, write)]


def _first_write(view: Value) -> Op | None:
    while dot := view.made_by("dot"):
        view = dot.operands[2]
    return view.made_by("to_tensor")


def _carry_sums(block: Block, loop: Op, index: int) -> None:
    """If the loop only passes on what it reads from tensor memory, that is read in the next trip, or after the last."""
    (body,) = loop.blocks
    users, argument = users_in(body), body.args[1 + index]
    read = body.yielded[index].made_by("from_tensor")
    if read is None or read not in body.ops or users[read.result] != body.ops[-1:]:
        return
    write = _first_write(read.operands[0])
    if write is None or not _fits(write, read) or not argument.register_layout.holds_like(write.attrs["layout"]):
        return
    before, inside, after = (Builder(Block(), read.span) for _ in range(3))
    start = loop.operands[3 + index]
    initial = before.emit("to_tensor", start, **write.attrs | {"zeros": _is_zero(start)})
    initial.layout, initial.name = write.result.layout, argument.name
    carried, held = initial.like(), loop.results[index]
    loop.operands[3 + index], body.args[1 + index], loop.results[index] = initial, carried, initial.like(loop)
    body.yielded[index] = read.operands[0]
    body.ops.remove(read)
    if users[argument] == [write]:
        body.substitute({write.result: carried})
        body.ops.remove(write)
    else:
        first = next(op for op in body.ops if op is write or argument in op.inputs())
        body.substitute({argument: _read(carried, argument, inside)})
        body.ops.insert(body.ops.index(first), *inside.block.ops)
        write.operands.append(carried)
        del write.attrs["buffer"]
    block.substitute({held: _read(loop.results[index], held, after)})
    position = block.ops.index(loop)
    block.ops[position : position + 1] = [*before.block.ops, loop, *after.block.ops]
