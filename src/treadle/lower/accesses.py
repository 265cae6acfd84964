"""Loads, stores and atomics in global memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from treadle.ir import Op, Value
from treadle.ir.attributes import only
from treadle.ir.layouts import Layout, axis_bits, log2, span
from treadle.ir.records import VECTOR_BYTES, Access
from treadle.ir.types import bf16, f16, f32, i32, u32
from treadle.lower import shared
from treadle.lower.context import Handler, Lowering, Reader, Tile, thread_type

_PASSED_ON = ("cache", "eviction", "volatile", "kind", "sem", "scope")


def vectors(op: Op, layout: Layout | None, most: int) -> list[list[int]]:
    """The offsets of the registers that each instruction moves, at most `most` of them."""
    if layout is None:
        return [[0]]
    bits = axis_bits(op.operands[0].shape)[op.attrs["access"].axis]
    inner = bits[: log2(min(most, layout.vector(bits)))]
    starts = span(tuple(sorted(bit for bit in layout.registers if bit not in inner)))
    return [[start | offset for offset in span(inner)] for start in starts]


class _Access:
    def __init__(self, lowering: Lowering, op: Op) -> None:
        self.lowering, self.builder, self.op = lowering, lowering.builder, op
        self.layout: Layout | None = op.attrs.get("layout")
        self.access: Access = op.attrs.get("access", Access(0, 1, 1, 1))
        self.pointer, self.mask, *self.data = (lowering.reader(value, self.layout) for value in op.operands)
        self.dtype = thread_type(op.operands[2].dtype)
        self.attrs = only(op.attrs, *_PASSED_ON)
        self.vectors = vectors(op, self.layout, self.access.width)
        whole = vectors(op, self.layout, self.access.contiguity)
        # The mask, or the alignment, is left to be seen at run time.
        self.ragged = (
            self.access.realigned
            and len(whole[0]) == self.access.contiguity
            and "realign" not in lowering.options.without
        )
        if self.ragged:
            self.vectors = whole

    def words(self, read: Reader, offsets: Sequence[int]) -> list[Value]:
        return self.builder.to_words([read(offset) for offset in offsets])

    def is_cut(self) -> Value:
        """Whether the mask drops any element. It keeps a prefix of each vector, so the last ones tell."""
        builder, whole = self.builder, self.builder.true
        for offsets in self.vectors:
            if self.mask(offsets[0]).constant != 0:
                whole = builder.emit("and", whole, self.mask(offsets[-1]))
        return builder.negation(whole)

    def fresh_mask(self) -> Reader:
        """For use inside a branch."""
        return self.lowering.reader(self.op.operands[1], self.layout)

    def load(self) -> None:
        builder, tile = self.builder, {}
        made: dict[tuple[Value, ...], Sequence[Value]] = {}
        self.attrs["partial"] = self.ragged
        once = self.op in self.lowering.buffers.of
        takes_part = self.lowering.is_first_copy(self.layout.threads if self.layout else None) if once else builder.true
        for offsets in self.vectors:
            wanted = builder.emit("and", self.mask(offsets[0]), takes_part)
            operands = (wanted, self.pointer(offsets[0]), *self.words(self.data[0], offsets))
            if operands[0].constant == 0:
                made[operands] = operands[2:]
            elif self.ragged and self.access.aligned < self.access.contiguity:
                made[operands] = self._realigned(offsets, *operands[:2])
            elif operands not in made:
                made[operands] = builder.op("load_global", operands, **self.attrs).results
            tile[offsets[0]] = made[operands]
        if self.ragged:
            tile = self._with_other(tile)
        elements: Tile = {}
        for offsets in self.vectors:
            dropped = self.mask(offsets[0]).constant == 0
            values = map(self.data[0], offsets) if dropped else builder.from_words(tile[offsets[0]], self.dtype)
            elements.update(zip(offsets, values, strict=True))
        self.lowering.define(self.op.result, (self._told_to_copies(elements) if once else elements).__getitem__)

    def _told_to_copies(self, tile: Tile) -> Tile:
        """Pass what the first holder of each element got to the others."""
        lowering, result = self.lowering, self.op.result
        layout = self.layout or Layout((), (0,) * log2(lowering.machine.lanes), (0,) * log2(lowering.role.warps))
        place = shared.row_major(result.type), lowering.scratch(self.op)
        shared.write(lowering, tile.__getitem__, layout, *place)
        lowering.sync()
        return shared.read(lowering, self.dtype, layout, *place)

    def _realigned(self, offsets: list[int], wanted: Value, address: Value) -> list[Value]:
        """Load the one or two aligned vectors that hold any wanted element, and shift those elements into place."""
        lowering, builder, op = self.lowering, self.builder, self.op
        skew = builder.apply("and", address, VECTOR_BYTES - 1)
        start, skew = builder.emit("sub", address, skew), builder.cast(skew, i32)
        assert self.layout is not None
        point = list(lowering.points(op.result.shape, self.layout.threads)(offsets[0]))
        in_first = builder.apply("shr", builder.emit("sub", builder.index(VECTOR_BYTES), skew), log2(self.dtype.bytes))
        point[self.access.axis] = builder.emit("add", point[self.access.axis], in_first)
        second = builder.true if self.mask(offsets[-1]).constant else lowering.evaluator()(op.operands[1], tuple(point))
        spills = builder.emit("and", builder.apply("ne", skew, 0), second)
        # The zeros are never used, but with undefined registers an assembler may take a masked-off load as made.
        zeros, words = [builder.const(0, u32)] * 4, []
        for needed, at in ((wanted, start), (spills, builder.apply("add", start, VECTOR_BYTES))):
            words += builder.op("load_global", [needed, at, *zeros], **self.attrs).results
        for step in (2, 1):
            moves = builder.apply("ne", builder.apply("and", skew, 4 * step), 0)
            words = [builder.emit("select", moves, high, low) for low, high in zip(words, words[step:], strict=False)]
        if self.dtype.bytes == 4:
            return words[:4]
        bits = builder.cast(builder.apply("mul", builder.apply("and", skew, 3), 8), u32)
        return [builder.emit("funnel", low, high, bits) for low, high in pairwise(words)]

    def _with_other(self, tile: dict[int, Sequence[Value]]) -> dict[int, Sequence[Value]]:
        builder = self.builder
        cut = [v for v in self.vectors if self.mask(v[-1]).constant != 1 and self.mask(v[0]).constant != 0]

        def mended() -> list[Value]:
            mask, other, words = self.fresh_mask(), self.lowering.reader(self.op.operands[2], self.layout), []
            for offsets in cut:
                pairs = zip(offsets, builder.from_words(tile[offsets[0]], self.dtype), strict=True)
                words += builder.to_words([builder.emit("select", mask(at), value, other(at)) for at, value in pairs])
            return words

        words = builder.branch(self.is_cut(), mended, lambda: [w for v in cut for w in tile[v[0]]], keeps=(True, False))
        return tile | {offsets[0]: words[4 * index : 4 * index + 4] for index, offsets in enumerate(cut)}

    def store(self) -> None:
        builder, first = self.builder, self.lowering.is_first_copy(self.layout.threads if self.layout else None)
        self.attrs["store"] = next(self.lowering.store_numbers)

        def emit(wanted: Value, address: Value, words: list[Value]) -> None:
            builder.op("store_global", [builder.emit("and", wanted, first), address, *words], **self.attrs)

        def remainders() -> None:
            mask, value = self.fresh_mask(), self.lowering.reader(self.op.operands[2], self.layout)
            for offsets in self.vectors:
                for position, offset in enumerate(offsets[:-1]):
                    wanted = builder.emit("and", mask(offset), builder.negation(mask(offsets[-1])))
                    if wanted.constant != 0:
                        address = builder.apply("add", self.pointer(offsets[0]), position * self.dtype.bytes)
                        emit(wanted, address, self.words(value, [offset]))

        for offsets in self.vectors:
            wanted, address = self.mask(offsets[-1 if self.ragged else 0]), self.pointer(offsets[0])
            if wanted.constant != 0:
                emit(wanted, address, self.words(self.data[0], offsets))
        if self.ragged:
            builder.branch(self.is_cut(), remainders, keeps=(True, False))

    def atomic(self) -> None:
        lowering, op, attrs = self.lowering, self.op, self.attrs
        first = lowering.is_first_copy(self.layout.threads if self.layout else None)
        attrs["unused"] = not lowering.buffers.users[op.result]
        in_vectors, sem = self._adds_vectors(), attrs["sem"]
        in_pairs = self.dtype in (f16, bf16) and attrs["kind"] == "add"
        groups = self.vectors if in_vectors else vectors(op, self.layout, min(self.access.width, 2 if in_pairs else 1))
        fenced = in_vectors or len(groups) > 1  # one fence on each side, in place of one for each instruction
        if fenced:
            attrs["sem"] = "relaxed"
        if fenced and sem in ("release", "acq_rel"):
            lowering.fence(attrs["scope"])
        tile: Tile = {}
        for offsets in groups:
            wanted = self.builder.emit("and", self.mask(offsets[0]), first)
            old = self._add_vector(wanted, offsets) if in_vectors else self._update(wanted, offsets)
            if not attrs["unused"]:
                tile.update(zip(offsets, old, strict=True))
        if fenced and sem in ("acquire", "acq_rel"):
            lowering.fence(attrs["scope"])
        if op in lowering.buffers.of:
            tile = self._told_to_copies(tile)
        if not attrs["unused"]:
            lowering.define(op.result, tile.__getitem__)

    def _adds_vectors(self) -> bool:
        adds_floats = self.attrs["kind"] == "add" and self.dtype in (f16, bf16, f32)
        return adds_floats and self.lowering.machine.vector_atomics and len(self.vectors[0]) * self.dtype.bytes > 4

    def _add_vector(self, wanted: Value, offsets: list[int]) -> list[Value]:
        address, terms = self.pointer(offsets[0]), list(map(self.data[0], offsets))
        return self.lowering.add_vector(wanted, address, terms, self.attrs["scope"], self.attrs["unused"])

    def _update(self, wanted: Value, offsets: list[int]) -> list[Value]:
        """One atomic instruction, on one element or a packed pair. Returns the old values."""
        builder, attrs = self.builder, self.attrs.copy()
        if len(offsets) > 1:
            attrs["packed"] = self.dtype
            values = [builder.pack(list(map(read, offsets))) for read in self.data]
        else:
            values = [read(offsets[0]) for read in self.data]
        old = builder.op("atomic_global", [wanted, self.pointer(offsets[0]), *values], **attrs).result
        return builder.unpack(old, self.dtype)


HANDLERS: dict[str, Handler] = {
    "load": lambda lowering, op: _Access(lowering, op).load(),
    "store": lambda lowering, op: _Access(lowering, op).store(),
    "atomic": lambda lowering, op: _Access(lowering, op).atomic(),
}
