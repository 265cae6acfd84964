"""Plans how a tile moves between registers and shared memory, and from one layout to another.

Shared memory has 32 banks of four bytes. Lanes that read down a column of a 32x32 f32 tile are 128 bytes apart, so all
meet in one bank. If each bit of the row also flips one bit of the column, they meet in none, and neither do lanes along
a row. Conflicts are counted by ranks over GF(2), so one function prices every such layout.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from treadle.hardware.machine import Machine
from treadle.ir import Function
from treadle.ir.layouts import Columns, Layout, SharedLayout, log2, rank, union
from treadle.ir.records import Conversion

BANK_ROW = 128  # bytes that shared memory serves at once
_WARP_SCRATCH, _BLOCK_SCRATCH = 2048, 32768
_PERMUTING_BYTES, _MOVING_A_WORD = 0.5, 0.25  # as parts of a pass through the banks, which all of an SM shares


class Transfer(NamedTuple):
    """One instruction moves the registers that differ in `vector`, lowest first.

    As a `matrix` move, each four bytes of them are a thread's part of one 8x8 matrix, and the lanes give the
    addresses of rows: `rows` has the index bit for each bit of the lane number.
    """

    vector: Columns
    cost: int  # passes through the banks, plus instructions, for one warp
    matrix: bool = False
    transposed: bool = False
    rows: Columns = ()


def _conflicts(offsets: list[int], granule: int) -> int:
    """How many passes it takes when the lanes of one phase, which access `granule` bytes each, are at these offsets."""
    words = [offset & -max(granule, 4) for offset in offsets]
    return 1 << rank(words) - rank(word % BANK_ROW for word in words)


@cache
def plan_transfer(layout: Layout, shared: SharedLayout, size: int, matrices: bool) -> Transfer:
    """The cheapest way to move elements of `size` bytes. `matrices` says whether matrix moves exist."""
    at = {bit: shared.offset(bit) for bit in (*layout.registers, *layout.threads)}
    by_offset = {offset: bit for bit, offset in at.items()}

    def adjacent(bits: Columns, first: int = size) -> bool:
        """Whether `bits`, and no others, count through the low offsets."""
        low = (first << len(bits)) - 1
        in_order = all(at[bit] == first << position for position, bit in enumerate(bits))
        return in_order and not any(offset & low for bit, offset in at.items() if bit not in bits)

    vector: Columns = ()
    while (width := size << len(vector)) < 16 and by_offset.get(width) in layout.registers:
        if not adjacent((*vector, by_offset[width])):
            break
        vector = (*vector, by_offset[width])
    phase = log2(BANK_ROW // max(width, 4))
    passes = _conflicts([at[bit] for bit in layout.lanes[:phase]], width) << len(layout.lanes[phase:])
    best = Transfer(vector, (passes + 1) << len(layout.registers) - len(vector))
    if not matrices or size > 4:
        return best
    word = tuple(by_offset.get(size << position, 0) for position in range(log2(4 // size)))
    options = []
    if all(bit in layout.registers for bit in word) and adjacent(word + layout.lanes[:2]):
        options.append((word, layout.lanes[2:], False))
    half = word[:-1]  # a transposing move keeps 16 bits together
    across = tuple(bit for bit in layout.registers if bit not in half)[:1]
    if size <= 2 and across and all(bit in layout.registers for bit in half) and adjacent(half + layout.lanes[2:]):
        options.append((half + across, across + layout.lanes[:2], True))
    for word, rows, transposed in options:
        more = tuple(bit for bit in layout.registers if bit not in word)[:2]
        passes = _conflicts([at[bit] for bit in rows], 16) << len(more)
        cost = (passes + 1) << len(layout.registers) - len(word) - len(more)
        if cost < best.cost:
            best = Transfer(word + more, cost, True, transposed, rows + more)
    return best


def stays_in_thread(source: Layout, target: Layout) -> bool:
    """Whether every thread already holds what it needs, and at most has to select among its registers."""
    pairs = zip(source.threads, target.threads, strict=True)
    return all(old == new or (not old and new in source.registers) for old, new in pairs)


def without(layout: Layout, bits: Columns) -> Layout:
    return layout.mapped(lambda bit: 0 if bit in bits else bit)


def plan_conversions(function: Function, machine: Machine, minimal_scratch: bool) -> None:
    """Say of each conversion that moves data between threads how it goes through scratch memory."""
    for op in function.walk():
        source = op.operands[0].held if op.opcode == "convert" else None
        if source and not stays_in_thread(source, target := op.result.register_layout):
            op.attrs["conversion"] = plan_conversion(source, target, op.result.dtype.bytes, machine, minimal_scratch)


@cache
def plan_conversion(source: Layout, target: Layout, size: int, machine: Machine, minimal: bool) -> Conversion:
    """A `minimal` plan takes as many rounds as it can, to save memory."""
    count = log2(union((*source.registers, *source.threads)) + 1)
    # Warps that hold copies would each need scratch for theirs.
    within_warps = source.warps == target.warps and (all(source.warps) or not minimal)
    fixed = tuple(filter(None, source.warps)) if within_warps else ()
    common = sorted(set(source.registers) & set(target.registers))
    max_round_bytes, min_vector_bytes = (_WARP_SCRATCH if within_warps else _BLOCK_SCRATCH), 8
    if minimal:
        max_round_bytes, min_vector_bytes = 0, 4
    rounds: Columns = ()  # each halves the scratch, and takes a bit that both sides have in registers
    while common and size << (count - len(fixed + rounds)) > max_round_bytes and size << len(common) > min_vector_bytes:
        rounds += (common.pop(),)
    writer, reader = without(source, fixed + rounds), without(target, fixed + rounds)
    bits = [1 << bit for bit in range(count) if 1 << bit not in fixed + rounds]

    def cost(shared: SharedLayout) -> float:
        sides = (writer, machine.matrix_stores), (reader, machine.matrix_loads)
        transfers = [(side, plan_transfer(side, shared, size, matrices)) for side, matrices in sides]
        return sum(transfer.cost + _shuffling(side, transfer, size) for side, transfer in transfers)

    rows = _candidate_rows(common, (reader, writer), size)
    shared = min((_spread_over_banks(count, bits, row, (writer, reader), size) for row in rows), key=cost)
    round_bytes = size << len(bits)
    copies = 1 << len(source.warps) if within_warps else 1
    return Conversion(shared, rounds, within_warps, round_bytes, round_bytes * copies)


def _shuffling(layout: Layout, transfer: Transfer, size: int) -> float:
    """The cost of moves between registers, where a vector's order is not that in which the tile is held and used."""
    words, per_word = (size << len(layout.registers)) / 4, log2(max(4 // size, 1))
    pairs = list(zip(transfer.vector, layout.registers, strict=False))
    if any(moved != held for moved, held in pairs[:per_word]):
        return words * _PERMUTING_BYTES
    return words * _MOVING_A_WORD if any(moved != held for moved, held in pairs) else 0


def _candidate_rows(common: list[int], sides: tuple[Layout, ...], size: int) -> list[Columns]:
    """The index bits that might go to the lowest offsets."""
    per_vector, per_word = log2(16 // size), log2(max(4 // size, 1))
    rows = [tuple(common[:length]) for length in range(per_vector, -1, -1)]
    for side in sides:
        own = [bit for bit in side.registers if bit not in common]
        for_a_vector, for_a_matrix = (*common, *own)[:per_vector], side.registers[:per_word] + side.lanes[:2]
        rows += [for_a_vector, for_a_matrix, side.lanes[2:]]  # the last is for a transposing matrix move
    return [row for row in dict.fromkeys(rows) if all(row) and size << len(row) <= 16]


def _spread_over_banks(count: int, bits: list[int], row: Columns, sides: tuple[Layout, ...], size: int) -> SharedLayout:
    """Put `row` in the lowest offsets, and give the bits that vary within one access different banks on each side."""
    banks = log2(BANK_ROW // size) - len(row)
    varying = []
    for side in sides:
        pair = side.registers[:1] if row and row == side.lanes[2:] else ()
        varying.append([bit for bit in (*pair, *side.lanes) if bit and bit not in row][:banks])
    written, read = varying
    order = list(dict.fromkeys([*row, *written, *read, *bits]))
    offsets = {bit: size << position for position, bit in enumerate(order)}
    unused = [offsets[bit] for bit in order[len(row) :] if offsets[bit] < BANK_ROW and bit not in read]
    for bit in read:
        if offsets[bit] >= BANK_ROW and unused:
            offsets[bit] ^= unused.pop(0)
    return SharedLayout(tuple(offsets.get(1 << bit, 0) for bit in range(count)))
