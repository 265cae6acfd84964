"""Moves, logic, shifts and bit fields."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown, by_truth_table
from treadle.simulator.ptx.decoding import Decoding, decodes, integers, listed, plain
from treadle.simulator.ptx.symbols import LANES, storage
from treadle.simulator.ptx.syntax import width
from treadle.simulator.warp import Run, Warp

TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")

# For each mode of `prmt`: the selector, as the generic form takes it, for each value of the two low bits.
PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def interleave(parts: list[Array]) -> Array:
    """One row per lane, with the parts side by side."""
    return parts[0].reshape(-1, 1) if len(parts) == 1 else np.array(parts).T.copy()


@decodes("mov")
def _move(d: Decoding) -> Run:
    type = d.type()
    targets, sources = map(listed, d.expect(2))
    part = f"b{8 * width(type) // max(len(targets), len(sources))}"
    if len(sources) > 1:
        write, readers = d.result(targets[0], type), [d.value(source, part) for source in sources]
        return lambda warp, mask: write(
            warp, interleave([read(warp) for read in readers]).view(storage(type))[:, 0], mask
        )
    if len(targets) > 1:
        read, writers = d.value(sources[0], type), [d.result(target, part) for target in targets]

        def unpack(warp: Warp, mask: Mask) -> None:
            for write, bits in zip(writers, read(warp).view(storage(part)).reshape(LANES, -1).T.copy(), strict=True):
                write(warp, bits, mask)

        return unpack
    if plain(sources[0]).name in TIMERS:
        write = d.result(targets[0], type)
        return lambda warp, mask: write(warp, np.full(LANES, warp.time()).astype(storage(type)), mask)
    return d.lanewise(lambda bits: bits, type, type)


@decodes("and or xor")
def _logic(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(getattr(np, f"bitwise_{d.opcode}"), type, type, type)


@decodes("not cnot")
def _not(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(np.invert if d.opcode == "not" else lambda a: (a == 0).astype(a.dtype), type, type)


@decodes("lop3")
def _any_logic(d: Decoding) -> Run:
    type, table = d.need("b32"), d.immediate(d.expect(5)[4])
    return d.lanewise(lambda a, b, c, _: by_truth_table(table, a, b, c), type, type, type, type, type)


@decodes("shl shr")
def _shift(d: Decoding) -> Run:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    type = d.type()
    bits, values = storage(type), integers(type)
    shift = np.left_shift if d.opcode == "shl" else np.right_shift
    if type in ("b32", "u32"):
        return d.lanewise(shift, type, type, "u32")
    return d.lanewise(
        lambda a, b: shift(a.view(values), np.minimum(b, 64).astype(values)).view(bits), type, type, "u32"
    )


@decodes("shf")
def _funnel_shift(d: Decoding) -> Run:
    left, clamp, type = d.need("l", "r") == "l", d.need("clamp", "wrap") == "clamp", d.need("b32")

    def shift(low: Array, high: Array, amount: Array) -> Array:
        both, amount = high.astype(np.uint64) << 32 | low, np.minimum(amount, 32) if clamp else amount & 31
        return np.asarray(both << amount >> 32 if left else both >> amount).astype(np.uint32)

    return d.lanewise(shift, type, type, type, type)


@decodes("prmt")
def _permute(d: Decoding) -> Run:
    type, mode = d.need("b32"), d.take(*PERMUTE_MODES)
    nibbles, rows = np.arange(0, 16, 4, dtype=np.uint32), 8 * np.arange(LANES)[:, None]

    def permute(a: Array, b: Array, selector: Array) -> Array:
        if mode:
            selector = np.array(PERMUTE_MODES[mode], np.uint32)[selector & 3]
        selectors = selector[:, None] >> nibbles
        chosen = interleave([a, b]).view(np.int8).take(rows + (selectors & 7))
        return np.where(selectors & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]

    return d.lanewise(permute, type, type, type, type)


def _ones(count: Array, like: Array) -> Array:
    ones: Array = ~(~np.zeros_like(like) << count.astype(like.dtype))
    return ones


@decodes("bfe")
def _extract(d: Decoding) -> Run:
    type = d.type()

    def extract(a: Array, position: Array, length: Array) -> Array:
        position, length = (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        shifted, field = (a.view(integers(type)) >> position.view(integers(type))).view(a.dtype), _ones(length, a)
        if type[0] != "s":
            return np.asarray(shifted & field)
        negative = (shifted >> np.minimum(length - 1, 8 * a.itemsize - 1) & 1 == 1) & (length != 0)
        return np.asarray(np.where(negative, shifted | ~field, shifted & field))

    return d.lanewise(extract, type, type, "u32", "u32")


@decodes("bfi")
def _insert(d: Decoding) -> Run:
    type = d.type()

    def insert(a: Array, b: Array, position: Array, length: Array) -> Array:
        field = _ones(length & 255, a) << (position & 255)
        return np.asarray(b & ~field | a << (position & 255) & field)

    return d.lanewise(insert, type, type, type, "u32", "u32")


@decodes("bmsk")
def _bit_mask(d: Decoding) -> Run:
    type, limit = d.need("b32"), _limit(d)
    return d.lanewise(lambda position, length: _ones(limit(length), length) << limit(position), type, type, type)


@decodes("szext")
def _extend(d: Decoding) -> Run:
    type, limit = d.need("s32", "u32"), _limit(d)

    def extend(a: Array, length: Array) -> Array:
        spare = 32 - limit(length)
        return np.asarray((a << spare).view(integers(type)) >> spare).astype(np.uint32)

    return d.lanewise(extend, type, type, "u32")


def _limit(d: Decoding) -> Callable[[Array], Array]:
    return (lambda x: np.minimum(x, 32)) if d.need("clamp", "wrap") == "clamp" else (lambda x: x & 31)


@decodes("popc clz brev bfind")
def _count(d: Decoding) -> Run:
    type = d.type()
    size, as_shift = 8 * width(type), d.opcode == "bfind" and d.flag("shiftamt")
    if size < 32:
        raise Unknown("it takes 32 or 64 bits")

    def find(bits: int) -> int:
        is_negative = type[0] == "s" and bits >> (size - 1)
        if is_negative:  # the highest bit that differs from the sign
            bits ^= 2**size - 1
        if bits == 0:
            return 2**32 - 1
        highest = bits.bit_length() - 1
        return size - 1 - highest if as_shift else highest

    functions: dict[str, Callable[[int], int]] = {
        "popc": int.bit_count,
        "clz": lambda bits: size - bits.bit_length(),
        "brev": lambda bits: int(f"{bits:0{size}b}"[::-1], 2),
        "bfind": find,
    }
    function, result = functions[d.opcode], type if d.opcode == "brev" else "u32"
    return d.lanewise(lambda a: np.array([function(bits) for bits in a.tolist()], storage(result)), result, type)
