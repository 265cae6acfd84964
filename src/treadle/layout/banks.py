"""Lays a dot's operand out in the LDS, so that neither its writes nor its reads meet in a bank."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations, takewhile

from treadle.hardware.machine import Machine
from treadle.ir import Op
from treadle.ir.layouts import Columns, Layout, SharedLayout, apply, axis_bits, coalesced, log2, rank, union
from treadle.ir.records import VECTOR_BYTES

_BANK_BYTES, _DOUBLE_WORD, _CACHE_LINE = 4, 8, 128
_LANES_THAT_TRANSPOSE = 4  # bits of the lane number
# The lanes that the LDS serves together are a subspace: mostly neighbours, but for reads of 16 bytes, by the number
# of banks, those that these span. With 32 banks, lanes 0 to 3 go with lanes 20 to 23.
_WIDE_READ_PHASE = {32: (1, 2, 20), 64: (1, 2, 12, 20)}


def phase(width: int, banks: int, writes: bool) -> Columns:
    """A basis of the lanes that access the LDS together, when each moves `width` bytes."""
    if width == VECTOR_BYTES and not writes:
        return _WIDE_READ_PHASE[banks]
    return tuple(1 << bit for bit in range(log2(banks * _BANK_BYTES // max(width, _BANK_BYTES))))


def bits_in_double_word(size: int) -> int:
    """How many index bits count through 8 bytes of such elements."""
    return log2(max(_DOUBLE_WORD // size, 1))


def before_transposing(reader: Layout, size: int) -> Layout | None:
    """The layout in which the lanes of a transposing read fetch their 8 bytes, if one could give `reader`.

    What 16 lanes fetch is a matrix with 16 columns, and each gets one of those. With 16-bit elements:

        fetched   n0 n1 / n2 n3 k0 k1 ...          (registers / lanes)
        given     k0 k1 / n0 n1 n2 n3 ...
    """
    count = bits_in_double_word(size)
    rows, columns = reader.registers[:count], reader.lanes[:_LANES_THAT_TRANSPOSE]
    if size >= _BANK_BYTES or len(rows) < count or not all(columns[:count]):
        return None
    lanes = (*columns[count:], *rows, *reader.lanes[_LANES_THAT_TRANSPOSE:])
    return Layout((*columns[:count], *reader.registers[count:]), lanes, reader.warps)


def _as_fetched(writer: Layout, reader: Layout, size: int, machine: Machine) -> Layout | None:
    """That layout, if the chip has such reads and they would fetch what the writer has in a row."""
    fetched = before_transposing(reader, size) if machine.has_transposing_reads else None
    count = bits_in_double_word(size)
    return fetched if fetched and fetched.registers[:count] == writer.registers[:count] else None


def loading_layout(load: Op, reader: Layout, machine: Machine) -> Layout:
    """A layout for loading a tile that `reader` will need.

    If the reader's vectors run across the loaded ones, and no read can transpose, each thread takes a small block and
    transposes it as it writes. Whole words are better read one by one than moved between registers.
    """
    shape, size = load.result.shape, load.result.dtype.bytes
    axis, vector = load.attrs["access"].axis, load.attrs["access"].vector
    plain = coalesced(shape, axis, vector, 1 << len(reader.lanes), 1 << len(reader.warps))
    along, held = axis_bits(shape)[axis], len(plain.registers)
    across = tuple(takewhile(lambda bit: bit not in along, reader.registers[: log2(VECTOR_BYTES // size)]))
    if not across or not held or size >= _BANK_BYTES or _as_fetched(plain, reader, size, machine):
        return plain
    least = bits_in_double_word(size)
    own = min(log2(vector), len(along), held, max(held - min(len(across), least), least))
    taken = (*along[:own], *across[: held - own])
    rest = [bit for bit in (*plain.registers[: log2(vector)], *plain.threads, *plain.registers) if bit not in taken]
    rest = sorted(dict.fromkeys(rest), key=lambda bit: bit not in along)
    lanes, threads = len(plain.lanes), len(plain.threads)
    return Layout((*taken, *rest[threads:]), tuple(rest[:lanes]), tuple(rest[lanes:threads]))


def _extended(basis: Iterable[int], candidates: Iterable[int], length: int) -> list[int]:
    """`basis`, and those of `candidates` that add to its span, up to `length` vectors."""
    found = list(basis)
    for vector in candidates:
        if len(found) < length and rank((*found, vector)) > len(found):
            found.append(vector)
    return found


def conflict_free(writer: Layout, reader: Layout, count: int, size: int, machine: Machine) -> SharedLayout:
    """For a tile of 2**`count` elements of `size` bytes."""
    low, high = _by_offset(writer, reader, count, size, machine)
    return _with_offsets([*low, *high], size)


def for_direct_load(load: Op, reader: Layout, machine: Machine) -> tuple[Layout, SharedLayout] | None:
    """Which thread loads what, if each wave's vectors land side by side; and how they then lie. None if they cannot.

    The swizzle moves to the side of global memory: lanes trade columns, so their layout has sums of two index bits.
    """
    tile, access = load.result, load.attrs["access"]
    size, count, threads = tile.dtype.bytes, log2(tile.type.size), len(reader.threads)
    if access.width * size != VECTOR_BYTES or access.realigned or tile.type.bytes < VECTOR_BYTES << threads:
        return None
    plain = coalesced(tile.shape, access.axis, access.width, machine.lanes, 1 << len(reader.warps))
    own, in_double_word = log2(access.width), bits_in_double_word(size)
    fetched = _as_fetched(plain, reader, size, machine) or reader
    if size < _BANK_BYTES and fetched.registers[:in_double_word] != plain.registers[:in_double_word]:
        return None
    # Rows of one cache line are the shortest that load at full speed. They leave the fewest bits to swizzle, and so the
    # fewest addresses for the reads to work out in each trip.
    beyond_a_line = axis_bits(tile.shape)[access.axis][log2(_CACHE_LINE // size) :]
    by_lane = sorted(plain.threads + plain.registers[own:], key=lambda bit: bit in beyond_a_line)
    writer = Layout(plain.registers, tuple(by_lane[: len(plain.lanes)]), plain.warps)
    low, high = _by_offset(writer, reader, count, size, machine, plain.registers[:own])
    # A register's index is added to its thread's, so the two may share no bit.
    swizzling = union(vector for vector in (*low, *high) if vector.bit_count() > 1)
    columns = (*low, *sorted(high, key=lambda vector: (not vector & swizzling, vector in fetched.registers)))
    lanes, rest = own + len(reader.lanes), own + threads
    layout = Layout((*columns[:own], *columns[rest:]), columns[own:lanes], columns[lanes:rest])
    return None if union(layout.registers) & swizzling else (layout, _with_offsets(list(columns), size))


def _with_offsets(columns: list[int], size: int) -> SharedLayout:
    return SharedLayout(tuple(size * offset for offset in _inverse(columns)))


def _by_offset(
    writer: Layout, reader: Layout, count: int, size: int, machine: Machine, vector: Columns = ()
) -> tuple[list[int], list[int]]:
    """What each bit of an element's offset adds to its index: those that span the banks, and the higher ones.

    The low offsets go to `vector`, or to one that both sides hold. What is left of the tile's index space has two
    subspaces, the elements of one phase on each side. Elements may share a bank if they differ by a vector of a third,
    which meets neither of those; it gets the high offsets.
    """
    bits, banks = [1 << bit for bit in range(count)], machine.banks
    fetched = _as_fetched(writer, reader, size, machine)
    wanted = vector or (writer if fetched else reader).registers[: log2(VECTOR_BYTES // size)]
    reader = fetched or reader
    row = list(takewhile(writer.registers.__contains__, wanted))
    if size << len(row) < _BANK_BYTES:  # then the writer scatters
        row = list(wanted)
    width, low = size << len(row), min(log2(banks * _BANK_BYTES // size), count)
    row = _extended(row, (*reader.registers, *bits), log2(max(_BANK_BYTES // size, 1)))

    def one_phase(side: Layout) -> list[int]:
        """The elements that `side` accesses together, filled up to as many as the banks hold."""
        own_width = _DOUBLE_WORD if side is fetched else min(width, size * side.vector(tuple(row))) if vector else width
        lanes = (apply(side.lanes, lane) for lane in phase(own_width, banks, side is writer))
        return _extended(row, (*lanes, *bits), low)

    written, read = one_phase(writer), one_phase(reader)
    # Single bits of registers come first, since they become an instruction's constant offset.
    single = sorted(bits, key=lambda bit: (bit not in reader.registers, bit not in writer.registers))
    high: list[int] = []
    for column in (*single, *(a ^ b for a, b in combinations(single, 2))):
        if all(rank((*side, *high, column)) > low + len(high) for side in (written, read)):
            high.append(column)
    return written, high


def _inverse(columns: list[int]) -> list[int]:
    """Of a square matrix over GF(2), by Gauss and Jordan's elimination."""
    pairs = [[column, 1 << position] for position, column in enumerate(columns)]
    for bit in range(len(pairs)):
        pivot = next(at for at in range(bit, len(pairs)) if pairs[at][0] >> bit & 1)
        pairs[bit], pairs[pivot] = pairs[pivot], pairs[bit]
        for at, pair in enumerate(pairs):
            if at != bit and pair[0] >> bit & 1:
                pair[:] = pair[0] ^ pairs[bit][0], pair[1] ^ pairs[bit][1]
    return [image for _, image in pairs]
