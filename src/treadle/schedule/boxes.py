"""Decides which accesses the copy engine makes."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from treadle.analysis.accesses import VECTOR_BYTES
from treadle.analysis.aliasing import AliasAnalysis, Pairs
from treadle.analysis.boxes import AffineAnalysis
from treadle.analysis.index_reader import NotABox
from treadle.analysis.queries import index_tiles
from treadle.ir import Effect, Function, Op
from treadle.ir.box import Box
from treadle.ir.layouts import Columns, Layout, SharedLayout, axis_bits, deletion, log2, swizzled, union

LONGEST_SIDE, _MAX_AXES, _ROW_BYTES = 256, 5, 128
_MAX_PIECE_BYTES = 2048
_SMALLEST_LOAD = 4096  # bytes, where the computing warps start their own copies
_SMALLEST_STORE = 8192  # bytes: below that, fetching the tensor map takes longer than the store


class Pieces(NamedTuple):
    """How each warp stores its part of a tile: box after box, each staged in shared memory first."""

    shape: tuple[int, ...]  # of one box, along the tile's axes
    shared: SharedLayout  # of one box, by the tile's index bits
    bits: Columns  # the index bits that tell a warp's boxes apart
    bytes: int


class Boxes:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.affine, self.indices = AffineAnalysis(function.body), index_tiles(function.body)

    def of_loads(self, loads: Collection[Op], by_producer: bool) -> dict[Op, Box | None]:
        if by_producer or any(load.result.type.bytes >= _SMALLEST_LOAD for load in loads):
            return {load: self.of(load) for load in loads}
        for load in loads:
            self.function.decide(load, "copy", "by threads", "the engine is slower with tiles that are all so small")
        return {}

    def of(self, op: Op) -> Box | None:
        """The box of a load or store, if it has one that the engine can copy. Records why not."""
        access, data = op.attrs["access"], op.operands[2]
        try:
            if access.aligned * data.dtype.bytes < VECTOR_BYTES:
                raise NotABox("its rows are not known to be aligned to 16 bytes")
            if not self.indices.issuperset(op.operands[:2]):
                raise NotABox("its addresses or its mask depend on loaded tiles")
            box = self.affine.box(op, access.axis, VECTOR_BYTES)
            if len(box.coordinates) > _MAX_AXES or any(data.shape[axis] > LONGEST_SIDE for axis in box.axes[1:-1]):
                raise NotABox("the tile has too many axes, or too long ones")
        except NotABox as reason:
            self.function.decide(op, "copy", "by threads", str(reason))
            return None
        edges = "tiles that wrap, or that the mask cuts, are copied by threads" if box.has_edges else ""
        self.function.decide(op, "copy", "by the copy engine", edges)
        return box

    def send_out_stores(self, ordering: AliasAnalysis) -> Pairs:
        """Hand to the engine the stores that would have needed a conversion. They then finish in the background."""
        pairs: Pairs = set()
        for op in self.function.walk():
            conversion = op.operands[2].made_by("convert") if op.opcode == "store" else None
            if conversion is None or op.attrs["access"].width < op.attrs["access"].run:
                continue
            if op.operands[2].type.bytes < _SMALLEST_STORE:
                continue
            value, later = conversion.operands[0], ordering.after(op)
            # A later barrier or releasing atomic tells others that the store is done, so it must not be in flight.
            signals = any(other.opcode == "atomic" or Effect.FENCE in ordering.effects[other] for other in later)
            earlier_writes = [other for other in ordering.before(op) if _may_write(other, ordering)]
            pieces = _pieces(value.shape, op.attrs["access"].axis, value.layout, value.dtype.bytes)
            if pieces and not signals and not ordering.obstacle(op, later + earlier_writes) and (box := self.of(op)):
                pairs |= ordering.passing(op, later + earlier_writes)
                op.opcode, op.operands = "copy_out", [*op.operands[:2], value, *box.inputs]
                op.attrs.update(box=box, layout=value.layout, pieces=pieces, buffers=1, ordered=op in later)
                op.attrs["buffer"] = (
                    "staging",
                    pieces.bytes,
                    len(pieces.bits),
                )  # stores that are alike take turns in it
        return pairs


def _may_write(op: Op, ordering: AliasAnalysis) -> bool:
    """Whether it writes, or may be how the program learns of what others have written."""
    return op.opcode != "barrier" and bool(ordering.effects[op] & (Effect.WRITE | Effect.FENCE))


def _pieces(shape: tuple[int, ...], axis: int, layout: Layout, size: int) -> Pieces | None:
    rows = [other for other, extent in enumerate(shape) if other != axis and extent > 1]
    if len(rows) != 1 or 0 in layout.threads:
        return None
    sides, budget = [1] * len(shape), _MAX_PIECE_BYTES // size
    for own, most in ((axis, _ROW_BYTES // size), (rows[0], LONGEST_SIDE)):
        bits = axis_bits(shape)[own]
        unbroken = next((count for count, bit in enumerate(bits) if bit in layout.warps), len(bits))
        sides[own] = min(1 << unbroken, most, budget)
        budget //= sides[own]
    inside = union(bit for bits, side in zip(axis_bits(shape), sides, strict=True) for bit in bits[: log2(side)])
    if sides[axis] * size < 2 * VECTOR_BYTES or sides[rows[0]] < 8 or union(layout.lanes) & ~inside:
        return None
    whole = union((*layout.registers, *layout.threads))
    small = swizzled(tuple(sides), axis, size)
    shared = small._replace(offsets=tuple(map(small.offset, deletion(whole + 1, whole & ~inside))))
    others = tuple(bit for bit in layout.registers if not bit & inside)
    return Pieces(tuple(sides), shared, others, sides[axis] * sides[rows[0]] * size)
