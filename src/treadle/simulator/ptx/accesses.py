"""Addresses, state spaces, loads and stores."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.bits import interleave
from treadle.simulator.ptx.decoding import Decoding, decodes, listed, plain
from treadle.simulator.ptx.symbols import LANES, storage
from treadle.simulator.ptx.syntax import Group, Name, Operand, width
from treadle.simulator.releases import PLAIN, Order
from treadle.simulator.warp import Run, Warp

# Where each state space lies among generic addresses. Global addresses are the host's, far below.
WINDOWS = {"shared": 1 << 60, "local": 2 << 60}
SCOPES = ("cta", "cluster", "gpu", "sys")
CACHE_HINTS = ("L1::", "L2::")

Address = Callable[[Warp, Mask], Array]
"""Gives the addresses of the active lanes."""


def state_space(d: Decoding) -> str:
    """With no clusters, a block's own shared memory is all that `shared::cluster` can name."""
    found = d.take(
        "global", "const", "local", "shared", "shared::cta", "shared::cluster", "param", "param::entry", "param::func"
    )
    if found is None:
        return "generic"
    return "global" if found == "const" else found.partition("::")[0]


def address(d: Decoding, operand: Operand, space: str) -> tuple[str, Address]:
    """The space that `operand` is really in (a function's parameters are local memory), and its addresses there."""
    if not isinstance(operand, Group) or operand.bracket != "[":
        raise Unknown("an address belongs in square brackets")
    base = plain(operand.items[0])
    offset = int(base.offset)
    if place := d.place(base) if base.name else (space, 0):
        space, start = place
        fixed = np.full(LANES, start + offset, np.int64)
        return space, lambda warp, mask: fixed if mask is None else fixed[mask]
    slot = d.source(Name(base.name), "b32")
    wraps = np.uint32(offset % 2**32) if d.held_as(slot).itemsize == 4 else None

    def addresses(warp: Warp, mask: Mask) -> Array:
        bits = warp.registers[slot] if mask is None else warp.registers[slot][mask]
        found: Array = bits.view(np.int64) + offset if wraps is None else (bits + wraps).astype(np.int64)
        return found

    return space, addresses


def shared_address(d: Decoding, operand: Operand, space: str) -> Address:
    space, addresses = address(d, operand, space)
    if space not in ("shared", "generic"):
        raise Unknown(f"it takes shared memory, not {space}")
    return addresses if space == "shared" else lambda warp, mask: addresses(warp, mask) - WINDOWS["shared"]


def resolve(space: str, addresses: Array) -> tuple[str, Array]:
    """Find the state space of generic addresses."""
    if space != "generic":
        return space, addresses
    for name, start in WINDOWS.items():
        if (inside := addresses >> 60 == start >> 60).any():
            if not inside.all():
                raise SimulationError("unknown instruction", "the lanes of one access name different state spaces")
            return name, addresses - start
    return "global", addresses


def load(
    warp: Warp, space: str, lanes: Array, addresses: Array, size: int, order: Order = PLAIN, partial: bool = False
) -> Array:
    block = warp.block
    space, addresses = resolve(space, addresses)
    if space == "shared":
        block.shared.touch(warp, "read", addresses, size, lanes=lanes)
        block.counters.shared_request(warp.instruction, lanes, addresses, size)
        return block.shared.load(addresses, size)
    if space == "local":
        return warp.local.load(lanes, addresses, size)
    if space == "param":
        return block.memory.load(addresses + block.launch.parameters, size)
    block.counters.global_request(warp.instruction, addresses, size)
    read = block.memory.load_partly if partial else block.memory.load
    data = read(addresses, size)
    if block.races:
        block.races.read(warp, lanes, addresses, size, order, partial)
    return data


def store(warp: Warp, space: str, lanes: Array, addresses: Array, data: Array, order: Order) -> None:
    block, size = warp.block, data.shape[1]
    space, addresses = resolve(space, addresses)
    if space == "shared":
        block.shared.touch(warp, "written", addresses, size, data=data, lanes=lanes)
        block.counters.shared_request(warp.instruction, lanes, addresses, size)
        block.shared.store(addresses, data)
    elif space == "local":
        warp.local.store(lanes, addresses, data)
    else:
        block.counters.global_request(warp.instruction, addresses, size)
        if block.races:
            block.races.write(warp, lanes, addresses, data, order)
        block.memory.store(addresses, data)


def gatherer(d: Decoding, operand: Operand, type: str, count: int) -> Callable[[Warp, Mask], Array]:
    """Reads a vector operand, as one row of bytes for each active lane."""
    readers = [d.value(item, type) for item in _vector(operand, count)]

    def gather(warp: Warp, mask: Mask) -> Array:
        rows = interleave([read(warp) for read in readers]).view(np.uint8)
        return rows if mask is None else rows[mask]

    return gather


def scatterer(d: Decoding, operand: Operand, type: str, count: int) -> Callable[[Warp, Array, Mask], None]:
    """The reverse of `gatherer`."""
    writers, bits = [d.result(item, type) for item in _vector(operand, count)], storage(type)

    def scatter(warp: Warp, data: Array, mask: Mask) -> None:
        if mask is not None:
            rows, data = data, np.zeros((LANES, data.shape[1]), np.uint8)
            data[mask] = rows
        for write, column in zip(writers, data.view(bits).T.copy(), strict=True):
            write(warp, column, mask)

    return scatter


def _vector(operand: Operand, count: int) -> tuple[Operand, ...]:
    if len(listed(operand)) != count:
        raise Unknown(f"it needs a vector of {count}")
    return listed(operand)


def vector_length(d: Decoding) -> int:
    return int((d.take("v2", "v4", "v8") or "v1")[1])


def order_of(semantics: str | None, scope: str | None, observes: bool) -> Order:
    """With no clusters, only the scopes `gpu` and `sys` take in other blocks. A volatile access has the latter."""
    if semantics in (None, "weak"):
        return PLAIN
    reaches = scope not in ("cta", "cluster")
    acquires = reaches and semantics in ("acquire", "acq_rel", "sc")
    releases = reaches and semantics in ("release", "acq_rel", "sc")
    return Order(True, observes, reaches, acquires, releases)


def _take_order(d: Decoding, observes: bool) -> Order:
    """Every access here is coherent at once, so orders, scopes and cache operators change no value."""
    d.ignore(*CACHE_HINTS)
    d.take("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    return order_of(d.take("weak", "volatile", "relaxed", "acquire", "release"), d.take(*SCOPES), observes)


@decodes("ld ldu")
def _load(d: Decoding) -> Run:
    d.flag("nc")
    order, count, type = _take_order(d, observes=True), vector_length(d), d.type()
    target, source = d.expect(2, 3)[:2]
    space, addresses_of = address(d, source, state_space(d))
    scatter, size = scatterer(d, target, type, count), count * width(type)
    partial = d.statement.line in d.symbols.module.partial_lines

    def run(warp: Warp, mask: Mask) -> bool:
        addresses = addresses_of(warp, mask)
        data = load(warp, space, warp.active(mask), addresses, size, order, partial)
        scatter(warp, data, mask)
        return order.strong and warp.observe(addresses.tobytes() + data.tobytes())

    return run


@decodes("st")
def _store(d: Decoding) -> Run:
    order, count, type = _take_order(d, observes=False), vector_length(d), d.type()
    target, source = d.expect(2, 3)[:2]
    space, addresses_of = address(d, target, state_space(d))
    if space == "param":
        raise Unknown("a kernel's parameters cannot be written")
    gather = gatherer(d, source, type, count)
    d.stores_globally = space in ("global", "generic")
    return lambda warp, mask: store(warp, space, warp.active(mask), addresses_of(warp, mask), gather(warp, mask), order)


@decodes("cvta")
def _convert_address(d: Decoding) -> Run:
    to_space, space, type = d.flag("to"), state_space(d), d.need("u64")
    write, read = d.result(d.expect(2)[0], type), d.value(d.operands[1], type)

    def run(warp: Warp, mask: Mask) -> None:
        start = warp.block.launch.parameters if space == "param" else WINDOWS.get(space, 0)
        write(warp, read(warp) - start if to_space else read(warp) + start, mask)

    return run


@decodes("isspacep")
def _is_in_space(d: Decoding) -> Run:
    window = WINDOWS.get(state_space(d), 0)
    return d.lanewise(lambda generic: generic >> 60 == window >> 60, "pred", "u64")


@decodes("createpolicy")
def _cache_policy(d: Decoding) -> Run:
    d.ignore(*CACHE_HINTS, "fractional")
    write = d.result(d.operands[0], d.need("b64"))
    return lambda warp, mask: write(warp, np.zeros(LANES, np.uint64), mask)


@decodes("prefetch prefetchu")
def _prefetch(d: Decoding) -> Run:
    state_space(d)
    d.ignore("L1", "L2", "tensormap")
    return lambda warp, mask: None
