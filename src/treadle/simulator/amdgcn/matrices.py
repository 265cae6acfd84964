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

_BYTES = {"f64": 8, "f32": 4, "i32": 4, "xf32": 4, "f16": 2, "bf16": 2, "i8": 1, "fp8": 1, "bf8": 1}


@cache
def input_places(side: int, depth: int, blocks: int) -> tuple[Array, Array]:
    """The lane, and the element within that lane's registers, of A[block, i, k]; and so of B[block, k, i].

    A lane holds a run of neighbours along K. Lanes count rows first, then blocks, then runs.
    """
    block, i, k = np.indices((blocks, side, depth))
    run = side * depth * blocks // LANES
    return (k // run * blocks + block) * side + i, k % run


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
    if type in ("fp8", "bf8"):
        return eight_bit_format(d.chip, type).widen
    if type in ("f16", "bf16"):
        widen = widener(d.chip, type)
        return lambda data: widen(data.view(np.uint16))
    if type == "xf32":
        return lambda data: (data.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    return lambda data: data.view(f"{type[0]}{_BYTES[type]}").astype(np.float64)


def _matrix(d: Decoding, text: str, type: str, places: tuple[Array, Array]) -> Callable[[Registers], Array]:
    values, lane, element = _values(d, type), *places
    if span_of(text) is None:
        dtype = np.dtype(f"{type[0]}{_BYTES[type]}") if _BYTES[type] >= 4 and type != "xf32" else np.dtype(np.uint32)
        bits = np.full(lane.size, d.constant(text, dtype), f"u{dtype.itemsize}")
        constant = values(bits.view(np.uint8))[: lane.size].reshape(lane.shape)
        return lambda registers: constant
    span = d.source(text, lane.size * _BYTES[type] // (4 * LANES), vector=True)
    index = lane * (lane.size // LANES) + element
    return lambda registers: values(rows(registers, span)).take(index)


@family(r"v_mfma_(f32|f64|i32)_(\d+)x\2x(\d+)_?(?:\d+b_)?(f8f6f4|xf32|bf16|[fi]\d+|fp8|bf8)(?:_(fp8|bf8)|_1k)?")
def _mfma(d: Decoding, result: str, side_text: str, depth: str, a_type: str, b_type: str | None) -> Run:
    """It takes no notice of EXEC. Sums are made in float64."""
    destination, a, b, c = d.expect(4)
    if a_type == "f8f6f4":
        formats = d.number("cbsz"), d.number("blgp")
        if max(formats) > 1:
            raise Unknown("the simulator knows only its 8-bit formats")
        a_type, b_type = (("fp8", "bf8")[format] for format in formats)
    side, span, dtype = int(side_text), d.target(destination, vector=True), np.dtype(f"{result[0]}{_BYTES[result]}")
    blocks = len(span) * 4 * LANES // (side * side * dtype.itemsize)
    inputs, (lane, element) = input_places(side, int(depth), blocks), result_places(side, blocks, dtype.itemsize)
    read_a, read_b = _matrix(d, a, a_type, inputs), _matrix(d, b, b_type or a_type, inputs)
    read_c, order = _matrix(d, c, result, (lane, element)), (lane * lane.size + element).ravel().argsort()

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        product = (read_a(registers) @ read_b(registers).transpose(0, 2, 1) + read_c(registers)).take(order)
        product = (product.astype(np.int64) if result == "i32" else product).astype(dtype)
        registers[span.start : span.stop] = product.view(np.uint32).reshape(LANES, -1).T.copy()

    return run
