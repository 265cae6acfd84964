"""Hands stores to TMA. Each warp stages its own part of the tile, and the store then finishes in the background."""

from __future__ import annotations

from typing import NamedTuple

from treadle.abi.contract import Guard
from treadle.analysis.aliasing import AliasAnalysis
from treadle.ir import Effect, Function, Op, Shape, Value
from treadle.ir.layouts import Layout, axis_bits, deletion, log2, swizzled, union
from treadle.ir.records import LONGEST_BOX_SIDE, VECTOR_BYTES, Pieces
from treadle.schedule.facts import KernelFacts, Obstacle, ops_by_id, refusal
from treadle.schedule.scheduling import Scheduling

_ROW_BYTES = 128  # the widest swizzle
_MAX_PIECE_BYTES = 2048


class BackgroundStore(NamedTuple):
    value: Value  # as it is held before the conversion that the plain store needs
    pieces: Pieces
    guards: set[Guard]
    repeats: bool  # whether it is in a loop


def in_background(store: Op, facts: KernelFacts) -> BackgroundStore | Obstacle:
    """How `store` would run in the background, given a box.

    Safe because nothing that it could meet runs while it is in flight: every other access that follows it, or writes
    before it, goes through parameters that the launch keeps apart, and nothing later tells others that it is done.
    """
    access, aliasing = store.attrs["access"], facts.aliasing
    conversion = store.operands[2].made_by("convert")
    if conversion is None:
        return Obstacle("its tile is already held as a plain store needs it")
    if access.width < access.contiguity:
        return Obstacle("its mask may cut a vector, all of which TMA would write")
    value, later = conversion.operands[0], aliasing.after(store)
    if any(other.opcode == "atomic" or Effect.FENCE in aliasing.effects[other] for other in later):
        return Obstacle("a later barrier or atomic may tell others that it is done")
    others = later + [other for other in aliasing.before(store) if _may_write(other, aliasing)]
    if blocker := aliasing.obstacle(store, others):
        return Obstacle(f"it must keep its order with the {blocker.opcode} at {blocker.span}")
    pieces = _pieces(value.shape, access.axis, value.register_layout, value.dtype.bytes)
    if pieces is None:
        return Obstacle("its warps do not each hold whole boxes")
    return BackgroundStore(value, pieces, aliasing.passing(store, others), store in later)


def _may_write(op: Op, aliasing: AliasAnalysis) -> bool:
    """Whether it writes, or may be how the program learns of what others have written."""
    return op.opcode != "barrier" and bool(aliasing.effects[op] & (Effect.WRITE | Effect.FENCE))


def store_by_tma(function: Function, scheduling: Scheduling) -> None:
    facts, copies = scheduling.facts, ops_by_id(function)
    for planned in scheduling.plan.tma_stores:
        original, op = facts.ops[planned.op], copies[planned.op]
        store, found = in_background(original, facts), facts.box(original)
        if isinstance(store, Obstacle) or isinstance(found, Obstacle):
            obstacle = next(each for each in (store, found) if isinstance(each, Obstacle))
            raise refusal(op, "has TMA make this store", obstacle)
        if planned.buffers not in (1 << count for count in range(len(store.pieces.bits) + 1)):
            raise refusal(op, f"has {planned.buffers} buffers", Obstacle("they must divide the store's pieces"))
        scheduling.guards |= store.guards
        op.opcode, op.operands[2:] = "copy_out", scheduling.copies_of([store.value, *found.inputs])
        op.attrs["layout"], op.attrs["box"] = store.value.register_layout, found.box
        op.attrs["pieces"], op.attrs["staging"], op.attrs["ordered"] = store.pieces, planned.buffers, store.repeats
        # Stores that are alike take turns in one buffer.
        op.attrs["buffer"] = f"{planned.buffers} of {1 << len(store.pieces.bits)} pieces of {store.pieces.bytes} bytes"


def _pieces(shape: Shape, axis: int, layout: Layout, size: int) -> Pieces | None:
    rows = [other for other, extent in enumerate(shape) if other != axis and extent > 1]
    if len(rows) != 1 or 0 in layout.threads:
        return None
    sides, budget = [1] * len(shape), _MAX_PIECE_BYTES // size
    for own, longest in ((axis, _ROW_BYTES // size), (rows[0], LONGEST_BOX_SIDE)):
        bits = axis_bits(shape)[own]
        unbroken = next((count for count, bit in enumerate(bits) if bit in layout.warps), len(bits))
        sides[own] = min(1 << unbroken, longest, budget)
        budget //= sides[own]
    inside = union(bit for bits, side in zip(axis_bits(shape), sides, strict=True) for bit in bits[: log2(side)])
    if sides[axis] * size < 2 * VECTOR_BYTES or sides[rows[0]] < 8 or union(layout.lanes) & ~inside:
        return None
    whole = union((*layout.registers, *layout.threads))
    small = swizzled(tuple(sides), axis, size)
    shared = small._replace(offsets=tuple(map(small.offset, deletion(whole + 1, whole & ~inside))))
    others = tuple(bit for bit in layout.registers if not bit & inside)
    return Pieces(tuple(sides), shared, others, sides[axis] * sides[rows[0]] * size)
