"""Blackwell's tensor memory: its allocation, and the moves of tiles between it and registers.

A view is lowered to its first column. Zeros are not written: their view gets a flag instead. A dot then leaves out its
addition, and a read that still finds the flag, as after a loop of no trips, writes them first.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir import Op, Value
from treadle.ir.layouts import Columns, Layout, SharedLayout, span
from treadle.ir.records import WORD_BYTES
from treadle.ir.types import i32
from treadle.layout.tensor_memory import COLUMN_BYTES, WORDS_OF_A_MOVE
from treadle.lower.context import Handler, Reader
from treadle.targets.nvidia.context import PtxLowering, register_list

# Barriers order tensor memory only between these two. So each use starts with the one, and a move ends with the other.
AFTER_SYNC, BEFORE_SYNC = "tcgen05.fence::after_thread_sync;", "tcgen05.fence::before_thread_sync;"

_UNWRITTEN = 1 << 9  # beyond the last column
_WORDS_OF_ZEROS = 8


class _Shape(NamedTuple):
    """Of `tcgen05.ld` and `tcgen05.st`, by the bits of tensor memory's lane (l) and column (c)."""

    name: str
    lanes: str  # of a warp
    registers: str  # of one repeat
    repeats_from: int  # the column bit


_SHAPES = (
    _Shape("16x256b", "c1 c2 l0 l1 l2", "c0 l3", 3),  # the sums of `mma.sync`
    _Shape("16x128b", "c0 c1 l0 l1 l2", "l3", 2),  # its first operand
    _Shape("32x32b", "l0 l1 l2 l3 l4", "", 0),
)


def _offsets(bits: str) -> Columns:
    return tuple((COLUMN_BYTES if bit[0] == "c" else WORD_BYTES) << int(bit[1:]) for bit in bits.split())


def as_address(offset: int) -> int:
    """From the count of bytes that layouts and buffers use to the chip's `lane << 16 | column`."""
    column, within = divmod(offset, COLUMN_BYTES)
    return within // WORD_BYTES << 16 | column


def _address_word(lowering: PtxLowering) -> Value:
    """Where in shared memory the allocation leaves its address."""
    assert lowering.buffers.tensor_address is not None
    return lowering.builder.apply("add", lowering.shared, lowering.buffers.tensor_address.offset)


def _columns(lowering: PtxLowering) -> int:
    return lowering.buffers.tensor_allocation() // COLUMN_BYTES


def allocate(lowering: PtxLowering) -> None:
    """A barrier of the whole block must follow, and then `find`."""
    builder, columns = lowering.builder, _columns(lowering)

    def by_one_warp() -> None:
        text = f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {columns};"
        builder.effect(f"{text}\ntcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", _address_word(lowering))

    builder.branch(builder.apply("eq", lowering.warp, 0), by_one_warp)


def find(lowering: PtxLowering) -> None:
    loaded = lowering.builder.op("load_shared", [_address_word(lowering)], [i32.scalar]).result
    lowering.tensor_base = lowering.uniform(loaded)


def free(lowering: PtxLowering) -> None:
    """For the computing warps, which have waited for every dot."""
    builder = lowering.builder
    text = f"{AFTER_SYNC}\ntcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {_columns(lowering)};"
    builder.effect(BEFORE_SYNC)
    lowering.sync()
    builder.branch(builder.apply("eq", lowering.warp, 0), lambda: builder.effect(text, lowering.tensor_base))


def column_of(lowering: PtxLowering, view: Value) -> Value:
    return lowering.builder.apply("and", lowering.scalars[view], _UNWRITTEN - 1)


def address_of(lowering: PtxLowering, view: Value) -> Value:
    return lowering.builder.emit("add", lowering.tensor_base, column_of(lowering, view))


def is_written(lowering: PtxLowering, view: Value) -> Value:
    builder = lowering.builder
    writes = lowering.buffers.makers(view, lambda op: op.opcode in ("to_tensor", "dot_start"))
    if not any(op.attrs.get("zeros") for op in writes):
        return builder.true
    return builder.apply("eq", builder.apply("and", lowering.scalars[view], _UNWRITTEN), 0)


class _Moves:
    """The instructions that move one warp's part of a tile."""

    def __init__(self, lowering: PtxLowering, view: Value, held: Layout, most_words: int = WORDS_OF_A_MOVE) -> None:
        placed: SharedLayout = view.memory_layout
        bit_at = {placed.offset(bit): bit for bit in held.registers}
        shape = next(shape for shape in _SHAPES if _offsets(shape.lanes) == tuple(map(placed.offset, held.lanes)))
        words, repeats = list(_offsets(shape.registers)), 1
        while 1 << len(words) < most_words and (following := COLUMN_BYTES * repeats << shape.repeats_from) in bit_at:
            words, repeats = [*words, following], repeats * 2
        in_word = sorted(offset for offset in bit_at if offset < WORD_BYTES)
        self.lowering, self.form = lowering, f"sync.aligned.{shape.name}.x{repeats}.b32"
        self.elements = span(tuple(bit_at.pop(offset) for offset in (*in_word, *words)))
        self.starts = {start: as_address(placed.offset(start)) for start in span(tuple(bit_at.values()))}
        # A warp can reach only the 32 lanes that its number, modulo 4, gives it.
        by_warp = [32 << 16, 64 << 16, *(as_address(placed.offset(bit)) for bit in held.warps[2:])]
        self.own = lowering.builder.linear(lowering.warp, by_warp)

    def write(self, address: Value, element: Reader) -> None:
        builder = self.lowering.builder
        for start, offset in self.starts.items():
            values = [element(start | index) for index in self.elements]
            words = values if values[0].dtype.bytes == WORD_BYTES else builder.to_words(values)
            text = f"tcgen05.st.{self.form} [$0+{offset}], {register_list(1, len(words))};"
            builder.effect(text, builder.emit("add", address, self.own), *words)
        builder.effect("tcgen05.wait::st.sync.aligned;")

    def read(self, address: Value, like: Value) -> dict[int, Value]:
        builder, count, tile = self.lowering.builder, len(self.elements), dict[int, Value]()
        for start, offset in self.starts.items():
            text = f"tcgen05.ld.{self.form} {register_list(0, count)}, [${count}+{offset}];"
            own = builder.emit("add", address, self.own)
            op = builder.op("native_effect", [own], [like.dtype.scalar] * count, text=text)
            tile.update(zip((start | index for index in self.elements), op.results, strict=True))
        builder.effect("tcgen05.wait::ld.sync.aligned;")
        return tile


def _to_tensor(lowering: PtxLowering, op: Op) -> None:
    builder, (value, *target), held = lowering.builder, op.operands, op.attrs["layout"]
    column = column_of(lowering, *target) if target else builder.index(as_address(lowering.buffers.of[op].offset))
    lowering.scalars[op.result] = builder.apply("or", column, _UNWRITTEN if op.attrs["zeros"] else 0)

    def write() -> None:
        builder.effect(AFTER_SYNC)
        _Moves(lowering, op.result, held).write(address_of(lowering, op.result), lowering.reader(value, held))
        builder.effect(BEFORE_SYNC)

    if not op.attrs["zeros"]:  # of warpgroups that hold copies, one writes
        copies = sum(1 << position for position, bit in enumerate(held.warps) if position >= 2 and not bit)
        builder.branch(builder.apply("eq", builder.apply("and", lowering.warp, copies), 0), write)


def _from_tensor(lowering: PtxLowering, op: Op) -> None:
    builder, (view, *condition), held = lowering.builder, op.operands, op.result.register_layout
    address, zero = address_of(lowering, view), builder.const(0, view.dtype)
    written = lowering.scalars[condition[0]] if condition else is_written(lowering, view)

    def write_zeros() -> None:
        _Moves(lowering, view, held, _WORDS_OF_ZEROS).write(address, lambda _: zero)

    builder.effect(AFTER_SYNC)
    builder.branch(builder.negation(written), write_zeros, keeps=(True, False))
    lowering.tiles[op.result] = _Moves(lowering, view, held).read(address, op.result)
    builder.effect(BEFORE_SYNC)


HANDLERS: dict[str, Handler] = {"to_tensor": _to_tensor, "from_tensor": _from_tensor}
