"""A wave's registers, as positions in one list. A scalar register holds an int, and a vector register 64 uint32."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from treadle.simulator.code import Array, Mask

LANES, WORD = 64, 0xFFFFFFFF
FLAT_SCRATCH, VCC, M0, EXEC, SCC, MODE, VGPRS, AGPRS, COUNT = 102, 106, 124, 126, 128, 129, 256, 512, 768
UNWRITTEN = 0x7FFD7FFD  # a NaN as f32, f16 and bf16, and a stray address
LANE = np.arange(LANES)

Registers = list[Any]


def fresh() -> Registers:
    registers: Registers = [UNWRITTEN] * VGPRS + [spread(UNWRITTEN)] * (COUNT - VGPRS)
    registers[EXEC : MODE + 1] = WORD, WORD, 0, 0
    return registers


@lru_cache(maxsize=4096)
def spread(bits: int, dwords: int = 1) -> Array:
    """A scalar, in every lane."""
    return np.full(LANES, bits, np.uint32 if dwords == 1 else np.uint64)


@lru_cache(maxsize=4096)
def lanes_of(bits: int) -> Array:
    return np.unpackbits(np.frombuffer(bits.to_bytes(8, "little"), np.uint8), bitorder="little").view(bool)


def bits_of(lanes: Array) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def pair(registers: Registers, first: int) -> int:
    bits: int = registers[first] | registers[first + 1] << 32
    return bits


def executing(registers: Registers) -> Mask:
    return None if registers[EXEC] & registers[EXEC + 1] == WORD else lanes_of(pair(registers, EXEC))


def executing_lanes(registers: Registers) -> Array:
    mask = executing(registers)
    return LANE if mask is None else mask.nonzero()[0]


def rows(registers: Registers, span: range) -> Array:
    """Vector registers as one row of bytes for each lane."""
    return np.array(registers[span.start : span.stop]).T.copy().view(np.uint8)


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
