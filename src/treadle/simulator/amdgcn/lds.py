"""The local data share. Bytes move at the issue; results, and what other waves may rely on, come later."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.amdgcn.control import LDS, issue, queue
from treadle.simulator.amdgcn.decoding import Decoding, decodes, family
from treadle.simulator.amdgcn.lanes import swizzle_origins
from treadle.simulator.amdgcn.registers import LANE, LANES, Registers, executing_lanes
from treadle.simulator.amdgcn.transfers import Form, atomic_update, in_pieces, loaded, stored
from treadle.simulator.atomics import update_in_turn
from treadle.simulator.code import Array, Mask
from treadle.simulator.faults import SimulationError
from treadle.simulator.races import Access
from treadle.simulator.warp import Run, Warp

# The order in which the banks serve a 16-byte read, in groups of four lanes; the upper 32 lanes follow alike.
_WIDE_READ_ORDER = {32: (0, 5, 1, 4, 2, 7, 3, 6), 64: (0, 3, 5, 6, 1, 2, 4, 7)}
_WIDE_READ_TURNS = {
    banks: LANE & 35 | np.argsort(order)[LANE // 4 % 8] * 4 for banks, order in _WIDE_READ_ORDER.items()
}


def _addresses(d: Decoding, text: str, offset: int) -> Callable[[Registers, Array], Array]:
    read, wrapping = d.vector(text), np.uint32(offset)
    return lambda registers, lanes: (read(registers)[lanes] + wrapping).astype(np.int64)


def touch(
    warp: Warp, access: Access, lanes: Array, addresses: Array, size: int, data: Array | None = None, by: str = LDS
) -> int:
    """Check and count an access that the queue `by` makes, and store its `data`. Gives its stamp."""
    block = warp.block
    pieces, piece = in_pieces(addresses, size)
    data = None if data is None else data.reshape(-1, piece)
    stamp = block.shared.touch(warp, access, pieces, piece, queue(warp, by).agent, data)
    if access == "read" and size == 16:
        lanes = _WIDE_READ_TURNS[block.kernel.machine.banks][lanes]
    block.counters.shared_request(warp.instruction, lanes, addresses & ~3, max(size, 4))
    if data is not None:
        block.shared.store(pieces, data)
    return stamp


def _offsets(d: Decoding, two: str | None, spaced: str | None, size: int) -> list[int]:
    if not two:
        return [d.number("offset")]
    unit = 64 * size if spaced else size
    return [d.number("offset0") * unit, d.number("offset1") * unit]


@family(r"ds_read(2)?(st64)?_([bui]\d+(?:_d16(?:_hi)?)?)(?:_tr_b(8|16))?")
def _read(d: Decoding, two: str | None, spaced: str | None, name: str, transposed: str | None) -> Run:
    (destination, address), form = d.expect(2), Form.named(name)
    places = [_addresses(d, address, offset) for offset in _offsets(d, two, spaced, form.size)]
    send = loaded(d, destination, form._replace(size=form.size * len(places)), LDS)

    def run(warp: Warp, _: Mask) -> None:
        lanes, parts, stamp = executing_lanes(warp.registers), [], 0
        if not len(lanes):
            return issue(warp, LDS)
        for place in places:
            addresses = place(warp.registers, lanes)
            stamp = touch(warp, "read", lanes, addresses, form.size)
            parts.append(warp.block.shared.load(*in_pieces(addresses, form.size)).reshape(len(lanes), -1))
        data = np.concatenate(parts, axis=1)
        return send(warp, lanes, _transposed(data, int(transposed) // 8) if transposed else data, stamp)

    return run


def _transposed(data: Array, element_bytes: int) -> Array:
    """Each 16 lanes have read the rows of a matrix 16 elements wide, and each lane gets a column."""
    if len(data) < LANES:
        raise SimulationError("undefined", "a transposing read needs every lane switched on")
    return data.reshape(4, -1, 16, element_bytes).transpose(0, 2, 1, 3).reshape(LANES, -1)


@family(r"ds_write(2)?(st64)?_(b\d+(?:_d16_hi)?)")
def _write(d: Decoding, two: str | None, spaced: str | None, name: str) -> Run:
    (address, *texts), form = d.expect(3 if two else 2), Form.named(name)
    offsets = _offsets(d, two, spaced, form.size)
    parts = [(_addresses(d, address, at), stored(d, text, form)) for at, text in zip(offsets, texts, strict=True)]

    def run(warp: Warp, _: Mask) -> None:
        registers, stamp = warp.registers, 0
        lanes = executing_lanes(registers)
        if len(lanes):
            for place, read in parts:
                stamp = touch(warp, "written", lanes, place(registers, lanes), form.size, read(registers, lanes))
        issue(warp, LDS, stamp)

    return run


@decodes("ds_bpermute_b32 ds_permute_b32 ds_swizzle_b32")
def _exchange(d: Decoding) -> Run:
    """These use the crossbar and none of the memory. A lane that nobody sends to gets zero."""
    destination, *address, value = d.expect(2 if d.opcode == "ds_swizzle_b32" else 3)
    read, send = stored(d, value, Form(4)), loaded(d, destination, Form(4), LDS)
    if address:
        place = _addresses(d, address[0], d.number("offset"))
    else:
        origins = 4 * swizzle_origins(d.modifiers.pop("offset", "(BROADCAST,32,0)"))
        place = lambda registers, lanes: origins[lanes]  # noqa: E731
    pushes = d.opcode == "ds_permute_b32"

    def run(warp: Warp, _: Mask) -> None:
        lanes, crossbar = executing_lanes(warp.registers), np.zeros((LANES, 4), np.uint8)
        others = place(warp.registers, lanes) // 4 % LANES
        crossbar[others if pushes else lanes] = read(warp.registers, lanes)
        send(warp, lanes, crossbar[lanes if pushes else others], 0)

    return run


@family(r"ds_(pk_)?([a-z]+)_(rtn_)?([biuf](?:32|64)|b?f16)")
def _atomic(d: Decoding, packed: str | None, name: str, returns: str | None, type: str) -> Run:
    update = atomic_update(name, type if packed else type.replace("b", "u"))
    form = Form(8 if "64" in type else 4)
    sources = 3 if name == "cmpst" else 2
    address, *texts = d.expect(sources + 1)[1:] if returns else d.expect(sources)
    place, readers = _addresses(d, address, d.number("offset")), [stored(d, text, form) for text in texts]
    send = loaded(d, d.operands[0], form, LDS) if returns else None

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        lanes = executing_lanes(registers)
        if not len(lanes):
            return issue(warp, LDS)
        addresses = place(registers, lanes)
        stamp = touch(warp, "updated", lanes, addresses, form.size)
        shared = warp.block.shared
        found = update_in_turn(
            shared.load, shared.store, addresses, update, [read(registers, lanes) for read in readers]
        )
        return send(warp, lanes, found, stamp) if send else issue(warp, LDS, stamp)

    return run
