"""Matrix fragments, and the instructions of one warp on them: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`.

Every fragment is made of tiles of 8 rows, one to a register. Lane `4 * g + t` holds the t-th quarter of row g. The
manual leaves the order and the rounding of a product's sums open: here they are made in float64 and rounded once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.faults import SimulationError
from treadle.simulator.ptx.accesses import shared_address, state_space
from treadle.simulator.ptx.decoding import Decoding, decodes, integers, is_float, listed
from treadle.simulator.ptx.floats import format_of
from treadle.simulator.ptx.integers import saturate32
from treadle.simulator.ptx.symbols import LANES
from treadle.simulator.ptx.syntax import Operand, width
from treadle.simulator.ptx.warpwide import aligned
from treadle.simulator.rounding import E4M3, fma64
from treadle.simulator.warp import Run, Warp

ROW_BYTES = 16

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), _E2M1.repeat(16)], axis=1)
_SCALES = {"ue8m0": np.append(2.0 ** np.arange(-127, 128), np.nan), "ue4m3": E4M3.widen(np.arange(256) % 128)}
# For each kind of block-scaled `mma`: its K, and the scales of each row that it can take with each type.
_SCALED_KINDS = {
    "kind::mxf8f6f4": (32, {("ue8m0", 1)}),
    "kind::mxf4": (64, {("ue8m0", 2)}),
    "kind::mxf4nvf4": (64, {("ue8m0", 2), ("ue8m0", 4), ("ue4m3", 4)}),
}


def take_shape(d: Decoding) -> tuple[int, int, int]:
    for modifier in d.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            d.need(modifier)
            return int(match[1]), int(match[2]), int(match[3])
    raise Unknown("a shape is missing")


@cache
def widener(type: str) -> Callable[[Array], Array]:
    """From an array of any type to the float64 values of the `type`s in its bytes."""
    if not is_float(type):
        return lambda raw: raw.view(integers(type)).astype(np.float64)
    if type == "e2m1x2":  # the low half of a byte comes first
        return lambda raw: _E2M1_PAIRS[raw.view(np.uint8)].reshape(*raw.shape[:-1], -1)
    format = format_of(type)
    if type == "tf32":  # the hardware ignores the low bits
        return lambda raw: format.widen(raw.view(np.uint32) & 0xFFFF_E000)
    return lambda raw: format.widen(raw.view(format.bits))


def scaled(values: Array, codes: Array, scale_type: str) -> Array:
    """Each row of `values` is cut into as many equal blocks as it has `codes`."""
    return np.asarray(values * _SCALES[scale_type][codes].repeat(values.shape[1] // codes.shape[1], axis=1))


@cache
def _positions(rows: int, columns: int, quarter: int, per_register: int) -> Array:
    """For each element of a matrix: where it is in its fragment's registers, laid end to end.

    A lane holds `quarter` neighbours of each tile's row, `per_register` in one register. Tiles run down, then across.
    """
    row, column = np.indices((rows, columns))
    tile, within = column // (4 * quarter) * (rows // 8) + row // 8, column % quarter
    lane = row % 8 * 4 + column // quarter % 4
    register = tile * (quarter // per_register) + within // per_register
    return np.asarray((register * LANES + lane) * per_register + within % per_register)


class Fragment:
    """A matrix in registers. B is held transposed, as N by K."""

    def __init__(self, d: Decoding, operand: Operand, type: str, shape: tuple[int, int], role: str) -> None:
        per_register = 8 if type == "e2m1x2" else max(4 // width(type), 1)
        self.type, self.widen = type, widener(type)
        register = type if width(type) >= 4 else "b32"
        slot_of = d.target if role == "d" else d.source
        self.slots = [slot_of(item, register) for item in listed(operand)]
        if len(self.slots) * LANES * per_register != shape[0] * shape[1]:
            raise Unknown(f"its operand {role} cannot be {len(self.slots)} registers")
        self.positions = _positions(*shape, 2 if role in "cd" else per_register, per_register)
        self.order = self.positions.ravel().argsort() if role == "d" else self.positions

    def read(self, registers: Sequence[Array]) -> Array:
        return self.widen(np.concatenate([registers[slot] for slot in self.slots])).take(self.positions)

    def write(self, registers: list[Array], matrix: Array, saturate: bool = False) -> None:
        values = matrix.take(self.order)
        if self.type == "s32":
            bits = (saturate32(values) if saturate else values.astype(np.int64)).astype(np.uint32)
        else:
            bits = format_of(self.type).round(values).view(np.uint64 if self.type == "f64" else np.uint32)
        for slot, row in zip(self.slots, bits.reshape(-1, LANES), strict=True):
            registers[slot] = row


def _exact(*matrices: Array) -> bool:
    """Whether these are whole numbers, so small that their products and sums need no rounding."""
    values = np.concatenate(matrices, axis=None)
    return bool((np.rint(values.clip(-(2**24), 2**24)) == values).all())


@decodes("mma")
def _multiply(d: Decoding) -> Run:
    (m, n, k), types, saturate = take_shape(d), [d.type() for _ in range(4)], d.flag("satfinite")
    if [d.need("row", "col") for _ in range(2)] != ["row", "col"] or (m, k, types[1]) == (8, 4, "f16"):
        raise Unknown("the simulator knows only .row.col, on whole warps")
    if types[1][0] == "e":
        d.require_architecture(89)
    if kind := d.take(*_SCALED_KINDS):
        return aligned(d, _multiply_scaled(d, kind, (m, n, k), types))
    if "e2m1" in types:
        raise Unknown("the simulator knows e2m1 only with block scales")
    shapes = (m, n), (m, k), (n, k), (m, n)
    result, a, b, c = (Fragment(d, *row) for row in zip(d.expect(4), types, shapes, "dabc", strict=True))

    def run(warp: Warp, mask: Mask) -> None:
        registers = warp.registers
        left, right, total = a.read(registers), b.read(registers), c.read(registers)
        # For f64 the manual fixes the bits: one fused multiply-add after another.
        if a.type == "f64" and not _exact(left, right, total):
            for step in range(k):
                total = fma64(left[:, step].repeat(n), np.tile(right[:, step], m), total.ravel())
        else:
            total = left.dot(right.T) + total
        result.write(registers, total, saturate)

    return aligned(d, run)


def _multiply_scaled(d: Decoding, kind: str, shape: tuple[int, int, int], types: list[str]) -> Run:
    (m, n, k), (depth, scalings) = shape, _SCALED_KINDS[kind]
    if d.symbols.module.architecture // 10 != 12:
        raise Unknown("only sm_120 and sm_121 have it")
    d.need("block_scale")
    scale_type, count = d.need(*_SCALES), int(d.need("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")[-2])
    inputs = {"e4m3": "e4m3", "e5m2": "e5m2"} if k == 32 else {"e2m1": "e2m1x2"}
    if shape != (16, 8, depth) or (scale_type, count) not in scalings or not set(types[1:3]) <= inputs.keys():
        raise Unknown("its shape, its types and its scales do not go together, or are not simulated")
    operands, held = d.expect(8), [inputs.get(type, type) for type in types]
    shapes = (m, n), (m, k), (n, k), (m, n)
    result, a, b, c = (Fragment(d, *row) for row in zip(operands[:4], held, shapes, "dabc", strict=True))
    a_scales, b_scales = _scales(d, operands[4:6], m, count), _scales(d, operands[6:], n, count)

    def run(warp: Warp, mask: Mask) -> None:
        registers = warp.registers
        left = scaled(a.read(registers), a_scales(warp), scale_type)
        right = scaled(b.read(registers), b_scales(warp), scale_type)
        result.write(registers, left.dot(right.T) + c.read(registers))

    return run


def _scales(d: Decoding, operands: Sequence[Operand], rows: int, count: int) -> Callable[[Warp], Array]:
    """Of each four lanes, one has the scales of a row of the first eight, and the next one those of the other eight."""
    data, selector = operands
    words_of, (byte_of, thread_of) = d.value(data, "b32"), (d.uniform(item, "b16") for item in listed(selector))
    row, givers = np.arange(rows), rows // 8

    def read(warp: Warp) -> Array:
        first, thread = byte_of(warp, None), thread_of(warp, None) * givers
        if first not in range(0, 4, count) or thread >= 4:
            raise SimulationError("undefined", f"there are no scales at byte {first} of thread {thread}")
        words = words_of(warp)[row % 8 * 4 + thread + row // 8]
        return np.asarray(words.view(np.uint8).reshape(rows, 4)[:, first : first + count])

    return read


def _transposed(tiles: Array) -> Array:
    return tiles.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy()


@decodes("ldmatrix stmatrix")
def _move_tiles(d: Decoding) -> Run:
    """Lane `8 * i + r` gives the address of row r of tile i."""
    loads, count, transposes = d.opcode == "ldmatrix", int(d.need("x1", "x2", "x4")[1]), d.flag("trans")
    d.require_architecture(75 if loads else 90)
    d.need("m8n8")
    d.need("b16")
    vector, place = d.expect(2) if loads else d.expect(2)[::-1]
    slot_of = d.target if loads else d.source
    slots = [slot_of(item, "b32") for item in listed(vector)]
    addresses_of, lanes = shared_address(d, place, state_space(d)), np.arange(8 * count)
    if len(slots) != count:
        raise Unknown(f"it needs {count} registers")

    def run(warp: Warp, mask: Mask) -> None:
        block, registers, addresses = warp.block, warp.registers, addresses_of(warp, None)[: 8 * count]
        if loads:
            block.shared.touch(warp, "read", addresses, ROW_BYTES)
            tiles = block.shared.load(addresses, ROW_BYTES)
            words = (_transposed(tiles) if transposes else tiles).view(np.uint32).reshape(count, LANES)
            for slot, tile in zip(slots, words, strict=True):
                registers[slot] = tile
        else:
            tiles = np.concatenate([registers[slot] for slot in slots])
            data = (_transposed(tiles) if transposes else tiles).view(np.uint8).reshape(-1, ROW_BYTES)
            block.shared.touch(warp, "written", addresses, ROW_BYTES, data=data)
            block.shared.store(addresses, data)
        block.counters.shared_request(warp.instruction, lanes, addresses, ROW_BYTES)

    return aligned(d, run)


@decodes("movmatrix")
def _transpose(d: Decoding) -> Run:
    for modifier in ("m8n8", "trans", "b16"):
        d.need(modifier)
    return aligned(d, d.lanewise(lambda tile: _transposed(tile).view(np.uint32).ravel(), "b32", "b32"))
