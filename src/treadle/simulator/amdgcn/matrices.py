"""MFMA. The layouts are those of AMD's matrix instruction calculator, and owe nothing to treadle's compiler."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from treadle.simulator.amdgcn.conversions import eight_bit_format
from treadle.simulator.amdgcn.decoding import Decoding, family, span_of
from treadle.simulator.amdgcn.floats import widener
from treadle.simulator.amdgcn.registers import LANES, Registers, rows
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.warp import Run, Warp
from treadle.support.numerics import from_e2m1, microscaled

_BITS = {"f64": 64, "f32": 32, "i32": 32, "xf32": 32, "f16": 16, "bf16": 16, "i8": 8, "fp8": 8, "bf8": 8, "fp4": 4}
_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # of the `f8f6f4` MFMAs, which name them by `cbsz` and `blgp`
_INPUTS = r"f8f6f4|xf32|bf16|[fi]\d+|fp8|bf8"
_LONGEST_RUN = 128  # bits

_Matrix = Callable[[Registers], Array]


@cache
def input_places(side: int, depth: int, blocks: int, element_bits: int) -> tuple[Array, Array]:
    """The lane, and the element within that lane's registers, of A[block, i, k]; and so of B[block, k, i].

    A lane holds a run of neighbours along K. Lanes count rows first, then blocks, then runs. If those runs do not
    cover K, each lane has a second.
    """
    block, i, k = np.indices((blocks, side, depth))
    run, runs = min(side * depth * blocks // LANES, _LONGEST_RUN // element_bits), LANES // (side * blocks)
    return (k // run % runs * blocks + block) * side + i, k // (run * runs) * run + k % run


@cache
def result_places(side: int, blocks: int, element_bytes: int) -> tuple[Array, Array]:
    """The same for C and D. A lane holds runs of four rows of a column, or of one for f64."""
    block, i, j = np.indices((blocks, side, side))
    run, across = 1 if element_bytes == 8 else 4, LANES // side
    together = max(across * run // side, 1)  # blocks that lie side by side in the lanes
    lane = (i // run % across * together + block % together) * side + j
    return lane, block // together * (side * side * together // LANES) + i // (run * across) * run + i % run


def _values(d: Decoding, type: str) -> Callable[[Array], Array]:
    """From each lane's bytes to its elements, exactly."""
    if type == "fp4":
        return from_e2m1
    if type in ("fp8", "bf8"):
        return eight_bit_format(d.chip, type).widen
    if type in ("f16", "bf16"):
        widen = widener(d.chip, type)
        return lambda data: widen(data.view(np.uint16))
    if type == "xf32":
        return lambda data: (data.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    return lambda data: data.view(f"{type[0]}{_BITS[type] // 8}").astype(np.float64)


def _matrix(d: Decoding, text: str, type: str, places: tuple[Array, Array]) -> _Matrix:
    values, lane, element = _values(d, type), *places
    if span_of(text) is None:
        dtype = np.dtype(f"{type[0]}{_BITS[type] // 8}" if type in ("f64", "f32", "i32") else np.uint32)
        bits = np.full(lane.size, d.constant(text, dtype), f"u{dtype.itemsize}")
        constant = values(bits.view(np.uint8))[: lane.size].reshape(lane.shape)
        return lambda registers: constant
    span = d.source(text, lane.size * _BITS[type] // (32 * LANES), vector=True)
    index = lane * (lane.size // LANES) + element
    return lambda registers: values(rows(registers, span)).take(index)


def _format(d: Decoding, modifier: str) -> str:
    if (number := d.number(modifier)) not in _FORMATS:
        raise Unknown("the simulator knows no format of 6 bits")
    return _FORMATS[number]


def _with_scales(d: Decoding, numbers: _Matrix, text: str, byte: int, side: int) -> _Matrix:
    """One byte of a register scales each lane's row, in the group of K that the lane's upper bits count."""
    span = d.source(text, 1, vector=True)

    def read(registers: Registers) -> Array:
        exponents = rows(registers, span)[:, byte].reshape(-1, side).T
        scaled: Array = microscaled(numbers(registers), exponents)
        return scaled

    return read


def _factors(d: Decoding, types: list[str], shape: tuple[int, int, int]) -> list[_Matrix]:
    """A and B. `shape` has the side, the depth and the blocks."""
    factors = []
    for text, type in zip(d.operands[1:3], types, strict=True):
        factors.append(_matrix(d, text, type, input_places(*shape, _BITS[type])))
    if len(d.operands) == 4:
        return factors
    scaled = zip(factors, d.operands[4:], d.numbers("op_sel"), d.numbers("op_sel_hi"), strict=False)
    return [_with_scales(d, factor, text, low + 2 * high, shape[0]) for factor, text, low, high in scaled]


@family(rf"v_mfma_(scale_)?(f32|f64|i32)_(\d+)x\3x(\d+)_?(?:\d+b_)?({_INPUTS})(?:_(fp8|bf8)|_1k)?")
def _mfma(d: Decoding, scale: str | None, result: str, side_text: str, depth: str, *inputs: str) -> Run:
    """It takes no notice of EXEC. Sums are made in float64."""
    destination, _, _, c, *_ = d.expect(6 if scale else 4)
    a_type, b_type = inputs
    types = [_format(d, "cbsz"), _format(d, "blgp")] if a_type == "f8f6f4" else [a_type, b_type or a_type]
    side, span = int(side_text), d.target(destination, vector=True)
    dtype = np.dtype(f"{result[0]}{_BITS[result] // 8}")
    blocks = len(span) * 4 * LANES // (side * side * dtype.itemsize)
    read_a, read_b = _factors(d, types, (side, int(depth), blocks))
    lane, element = result_places(side, blocks, dtype.itemsize)
    read_c, order = _matrix(d, c, result, (lane, element)), (lane * lane.size + element).ravel().argsort()

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        product = (read_a(registers) @ read_b(registers).transpose(0, 2, 1) + read_c(registers)).take(order)
        product = (product.astype(np.int64) if result == "i32" else product).astype(dtype)
        registers[span.start : span.stop] = product.view(np.uint32).reshape(LANES, -1).T.copy()

    return run
