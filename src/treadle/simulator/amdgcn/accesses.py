"""Global, buffer, scratch and scalar memory instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.ir import Span
from treadle.simulator.amdgcn.control import SCALAR_MEMORY, VECTOR_MEMORY, complete_release, issue
from treadle.simulator.amdgcn.decoding import Decoding, Reader, family
from treadle.simulator.amdgcn.lds import touch
from treadle.simulator.amdgcn.registers import LANES, WORD, Registers, executing_lanes, pair
from treadle.simulator.amdgcn.syntax import Statement
from treadle.simulator.amdgcn.transfers import Form, atomic_update, in_pieces, loaded, stored
from treadle.simulator.atomics import update_in_turn
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.releases import PLAIN, Order
from treadle.simulator.warp import Run, Warp

PER_LANE = 1 << 23  # ADD_TID_ENABLE, in a descriptor's last word: only the one for scratch has it
_DATA_FORMAT = 0xF << 15  # in the same word; with none, a descriptor reaches nothing
_COHERENT, _STREAMING = ("glc", "sc0", "sc1", "scc"), ("slc", "nt")
_ATOMIC = Order(strong=True, observes=True, reaches=True)  # the cache controls around it say the rest


class Place(NamedTuple):
    """Where the executing lanes' access goes."""

    addresses: Array
    private: bool = False
    room: Array | None = None  # for a buffer: the bytes from each address to the end of its range


Locate = Callable[[Registers, Array], Place]


def _offset(d: Decoding, text: str) -> Reader:
    read = d.vector("0" if text == "off" else text)
    return lambda registers: read(registers).astype(np.int64)


def _locator(d: Decoding, space: str, texts: Sequence[str]) -> Locate:
    """`texts` are the operands other than the data."""
    offset = d.number("offset")
    if space == "buffer":
        return _buffer(d, offset, *texts)
    if space == "scratch":
        first, second = (_offset(d, text) for text in texts)
        return lambda registers, lanes: Place((first(registers) + second(registers) + offset)[lanes] & WORD, True)
    if space == "flat" or texts[1] == "off":
        read = d.vector(texts[0], np.uint64)
        return lambda registers, lanes: Place(read(registers).view(np.int64)[lanes] + offset)
    each, base = _offset(d, texts[0]), d.vector(texts[1], np.uint64)
    return lambda registers, lanes: Place((base(registers).view(np.int64) + each(registers))[lanes] + offset)


def _buffer(d: Decoding, offset: int, address: str, descriptor: str, shared_offset: str) -> Locate:
    """Raw buffers. The scalar offset counts in the range check, and does not wrap, as the other two do."""
    each, common = _offset(d, address if d.flag("offen") else "off"), d.scalar(shared_offset)
    first = d.source(descriptor, 4, vector=False).start

    def locate(registers: Registers, lanes: Array) -> Place:
        base, size, flags = pair(registers, first), registers[first + 2], registers[first + 3]
        offsets = each(registers)[lanes] + offset & WORD
        if flags & PER_LANE:
            return Place(offsets + (base % 2**48 + common(registers)) // LANES, True)
        if base >> 63 and len(lanes):
            raise SimulationError("unknown instruction", "swizzled buffers are not simulated")
        offsets += common(registers)
        return Place((offsets + base % 2**48) % 2**48, False, (size if flags & _DATA_FORMAT else 0) - offsets)

    return locate


class Manner(NamedTuple):
    """How an instruction accesses global memory."""

    order: Order | None  # None if it cannot race
    partly: bool = False


def _take_order(d: Decoding, observes: bool) -> Order:
    """An access that goes past the compute unit's cache is how LLVM spells a volatile or an atomic one."""
    passes_cache = "sc1" in d.modifiers or ("glc" in d.modifiers and "slc" not in d.modifiers)
    d.flag(*_COHERENT, *_STREAMING)
    return Order(strong=True, observes=observes, reaches=True) if passes_cache else PLAIN


def first_guesses(statements: Sequence[Statement]) -> set[int]:
    """The lines of the plain loads with which LLVM starts loops of compare-and-swap. A stale value does no harm."""
    last_loads: dict[Span | None, int] = {}
    guesses = set()
    for statement in statements:
        if "_load_" in statement.opcode:
            last_loads[statement.span] = statement.line
        elif "_atomic_cmpswap" in statement.opcode and statement.span in last_loads:
            guesses.add(last_loads[statement.span])
    return guesses


def _transfer(warp: Warp, lanes: Array, place: Place, size: int, manner: Manner, data: Array | None = None) -> Array:
    """Load, or store `data`. Each dword past a buffer's range reads as zero, and is not written."""
    addresses, private, room = place
    if room is not None and np.count_nonzero(room < size):
        kept, result = np.clip(room & -min(size, 4), 0, size), np.zeros((len(lanes), size), np.uint8)
        for length in set(kept.tolist()) - {0}:
            rows = kept == length
            inside = None if data is None else data[rows, :length]
            result[rows, :length] = _transfer(warp, lanes[rows], Place(addresses[rows]), length, manner, inside)
        return result
    block, (pieces, piece) = warp.block, in_pieces(addresses, size)
    if not private:
        block.counters.global_request(warp.instruction, pieces, piece)
    if data is not None:
        _store_pieces(warp, lanes.repeat(size // piece), Place(pieces, private), data.reshape(-1, piece), manner)
        return data
    if private:
        return warp.local.load(lanes.repeat(size // piece), pieces, piece).reshape(-1, size)
    load = block.memory.load_partly if manner.partly else block.memory.load
    found = load(pieces, piece)
    if block.races and manner.order:
        block.races.read(warp, lanes, addresses, size, manner.order, manner.partly)
    return found.reshape(-1, size)


def _store_pieces(warp: Warp, lanes: Array, place: Place, data: Array, manner: Manner) -> None:
    block, data = warp.block, np.ascontiguousarray(data)
    if place.private:
        warp.local.store(lanes, place.addresses, data)
        return
    if block.races and manner.order:
        block.races.write(warp, lanes, place.addresses, data, manner.order)
    block.memory.store(place.addresses, data)


def _split(space: str, texts: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The operand with the data that a store or an atomic sends, and the others."""
    return (texts[0], texts[1:]) if space == "buffer" else (texts[1], [texts[0], *texts[2:]])


_OPERANDS = {"flat": 2, "global": 3, "scratch": 3, "buffer": 4}
_SIZES_TO_LDS = {"gfx90a": (4,), "gfx942": (4,), "gfx950": (4, 16)}


def _to_lds(d: Decoding, size: int) -> Callable[[Warp, Array, Array, int], None]:
    """Lanes write side by side, from M0 and the instruction's offset on. Only `vmcnt` tells when they have."""
    if size not in _SIZES_TO_LDS[d.chip]:
        raise Unknown(f"the simulator does not load {size} bytes into the LDS of {d.chip}")
    start, offset = d.scalar("m0"), int(d.modifiers.get("offset", "0"), 0)

    def send(warp: Warp, lanes: Array, data: Array, _: int) -> None:
        addresses = start(warp.registers) + offset + lanes * size
        issue(warp, VECTOR_MEMORY, touch(warp, "written", lanes, addresses, size, data, VECTOR_MEMORY))

    return send


@family(r"(flat|global|scratch|buffer)_load_(lds_)?(\w+)")
def _load(d: Decoding, space: str, to_lds: str | None, name: str) -> Run:
    form = Form.named(name)
    if to_lds or d.flag("lds"):
        send, texts = _to_lds(d, form.size), d.expect(_OPERANDS[space] - 1)
    else:
        send, texts = loaded(d, d.operands[0], form, VECTOR_MEMORY), d.expect(_OPERANDS[space])[1:]
    locate = _locator(d, space, texts)
    may_spin, order, chip = not d.modifiers.keys().isdisjoint(_COHERENT), _take_order(d, observes=True), d.chip
    manner = Manner(None if d.guesses else order, d.partial)

    def run(warp: Warp, _: Mask) -> bool | None:
        complete_release(warp, chip)
        lanes = executing_lanes(warp.registers)
        if not len(lanes):
            issue(warp, VECTOR_MEMORY)
            return None
        place = locate(warp.registers, lanes)
        data = _transfer(warp, lanes, place, form.size, manner)
        send(warp, lanes, data, 0)
        return may_spin and warp.observe(place.addresses.tobytes() + data.tobytes())

    return run


@family(r"(flat|global|scratch|buffer)_store_(\w+)")
def _store(d: Decoding, space: str, name: str) -> Run:
    form, (value, texts) = Form.named(name), _split(space, d.expect(_OPERANDS[space]))
    locate, read = _locator(d, space, texts), stored(d, value, form)
    manner, chip = Manner(_take_order(d, observes=False)), d.chip
    d.stores_globally = space != "scratch"

    def run(warp: Warp, _: Mask) -> None:
        complete_release(warp, chip)
        lanes = executing_lanes(warp.registers)
        if len(lanes):
            _transfer(warp, lanes, locate(warp.registers, lanes), form.size, manner, read(warp.registers, lanes))
        issue(warp, VECTOR_MEMORY)

    return run


@family(r"(flat|global|buffer)_atomic_(?:pk_)?(?:([su])(?=min|max))?([a-z]+)(?:_(x2|f32|f64|b?f16))?")
def _atomic(d: Decoding, space: str, sign: str | None, name: str, suffix: str | None) -> Run:
    returns, partly, chip = d.flag("glc", "sc0"), d.partial, d.chip
    d.flag(*_COHERENT, *_STREAMING)
    size = 8 if suffix in ("x2", "f64") else 4
    count = 2 if name == "cmpswap" else 1
    integer_type = f"i{8 * size}" if sign == "s" else f"u{8 * size}"
    update = atomic_update(name, suffix if suffix and suffix != "x2" else integer_type)
    separate = returns and space != "buffer"  # a buffer atomic returns in its data's first registers
    sources = d.expect(_OPERANDS[space] + 1)[1:] if separate else d.expect(_OPERANDS[space])
    value, texts = _split(space, sources)
    locate, read = _locator(d, space, texts), stored(d, value, Form(size * count))
    first = d.span(d.operands[0]).start % 256
    destination = d.operands[0] if separate else f"{value[0]}[{first}:{first + size // 4 - 1}]"
    send = loaded(d, destination, Form(size), VECTOR_MEMORY) if returns else None

    def run(warp: Warp, _: Mask) -> bool | None:
        complete_release(warp, chip)
        lanes = executing_lanes(warp.registers)
        addresses, _private, room = locate(warp.registers, lanes)
        found = np.zeros((len(lanes), size), np.uint8)
        inside = slice(None) if room is None else room >= size
        addresses = addresses[inside]
        if len(addresses):
            warp.block.counters.global_request(warp.instruction, addresses, size)
            operands = np.hsplit(read(warp.registers, lanes[inside]), count)
            memory = warp.block.memory  # an atomic on less than a dword updates all of it, and is marked as partial
            load, store = (memory.load_partly, memory.store_partly) if partly else (memory.load, memory.store)
            found[inside] = update_in_turn(load, store, addresses, update, operands)
            if warp.block.races:
                warp.block.races.update(warp, lanes[inside], addresses, size, _ATOMIC, partly)
        if send is None:
            issue(warp, VECTOR_MEMORY)
            return None
        send(warp, lanes, found, 0)
        return len(addresses) > 0 and warp.observe(addresses.tobytes() + found.tobytes())

    return run


@family(r"s_load_dword(?:x(\d+))?")
def _scalar_load(d: Decoding, count: str | None) -> Run:
    destination, base, offset = d.expect(3)
    span, read_base = d.span(destination, int(count or 1), vector=False), d.scalar(base, 2)
    fixed = int(offset, 0) if offset[0] in "-0123456789" else 0
    read_offset, fixed = d.scalar("0" if fixed else offset), fixed + d.number("offset")
    results, size = frozenset(span), 4 * len(span)
    d.flag("glc")
    guesses = d.guesses

    def run(warp: Warp, _: Mask) -> None:
        registers, memory = warp.registers, warp.block.memory
        address = np.array([read_base(registers) + read_offset(registers) + fixed & ~3], np.uint64).view(np.int64)
        # LLVM widens an aligned scalar load, since that cannot reach another page.
        words = memory.load_partly(*in_pieces(address, size)).view(np.uint32).ravel().tolist()
        if warp.block.races and not guesses:
            warp.block.races.read(warp, warp.lanes[:1], address, size, partly=True)

        def deliver() -> None:
            registers[span.start : span.stop] = words

        issue(warp, SCALAR_MEMORY, 0, results, deliver)

    return run
