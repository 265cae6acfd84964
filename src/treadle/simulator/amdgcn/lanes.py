"""Moves between the lanes of a wave."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from treadle.simulator.amdgcn.decoding import Decoding, Reader, decodes, family
from treadle.simulator.amdgcn.registers import LANE, LANES, Registers, executing, executing_lanes
from treadle.simulator.code import Array, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.uniformity import Claim, agreed_value
from treadle.simulator.warp import Run, Warp

_ROW, _COLUMN = LANE & ~15, LANE & 15
_NOBODY = -1

# The lane that each lane reads, by the DPP control and its number.
_PATTERNS: dict[str, Callable[[int], Array]] = {
    "row_shl": lambda by: np.where(_COLUMN + by < 16, LANE + by, _NOBODY),
    "row_shr": lambda by: np.where(by <= _COLUMN, LANE - by, _NOBODY),
    "row_ror": lambda by: _ROW + (_COLUMN - by) % 16,
    "wave_shl": lambda by: np.where(LANE + by < LANES, LANE + by, _NOBODY),
    "wave_shr": lambda by: np.where(by <= LANE, LANE - by, _NOBODY),
    "wave_rol": lambda by: (LANE + by) % LANES,
    "wave_ror": lambda by: (LANE - by) % LANES,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda last: _ROW - 1 if last == 15 else np.where(LANE >= 32, 31, _NOBODY),
    "row_newbcast": lambda column: _ROW + column,
}


def data_parallel(d: Decoding, read: Reader) -> tuple[Reader, Callable[[Registers], Mask]]:
    """DPP: the first source as the control moves it, and the lanes that write.

    A lane whose source is missing or switched off reads zero with `bound_ctrl`, and does not write without it.
    """
    if "quad_perm" in d.modifiers:
        origin = (LANE & ~3) + np.array(d.numbers("quad_perm"))[LANE & 3]
    elif control := next((name for name in _PATTERNS if name in d.modifiers), None):
        origin = _PATTERNS[control](int(d.modifiers.pop(control) or 0))
    else:
        raise Unknown("it has no DPP control that the simulator knows")
    enabled: Array = (d.number("row_mask", 15) >> LANE // 16 & d.number("bank_mask", 15) >> LANE // 4 % 4 & 1) == 1
    reads_zero, exists = d.flag("bound_ctrl"), np.not_equal(origin, _NOBODY)

    def valid(mask: Mask) -> Array:
        lanes: Array = exists if mask is None else exists & mask[origin]
        return lanes

    def moved(registers: Registers) -> Array:
        values = read(registers)
        return np.where(valid(executing(registers)), values.take(origin), np.zeros_like(values))

    def writing(registers: Registers) -> Mask:
        mask = executing(registers)
        lanes = enabled if mask is None else enabled & mask
        return lanes if reads_zero else lanes & valid(mask)

    return moved, writing


def _bits_marked(pattern: str, marks: str) -> int:
    """A pattern such as "01pip" has a character for each of a lane number's five low bits, the highest first."""
    return sum(16 >> position for position, mark in enumerate(pattern) if mark in marks)


def swizzle_origins(text: str) -> Array:
    """The lane that each lane reads, by the `offset` of `ds_swizzle_b32`."""
    mode, *fields = re.findall(r"\w+", text.removeprefix("swizzle"))
    if mode == "QUAD_PERM":
        origins: Array = (LANE & ~3) + np.array([*map(int, fields)])[LANE & 3]
    elif mode == "BITMASK_PERM":
        keep, force, flip = (_bits_marked(fields[0], marks) for marks in ("pi", "1", "i"))
        origins = (LANE & (32 | keep) | force) ^ flip
    elif mode == "SWAP":
        origins = LANE ^ int(fields[0])
    elif mode == "REVERSE":
        origins = LANE ^ (int(fields[0]) - 1)
    elif mode == "BROADCAST":
        origins = LANE // int(fields[0]) * int(fields[0]) + int(fields[1])
    else:
        raise Unknown(f"the simulator does not know the swizzle {text}")
    return origins


@decodes("v_readlane_b32 v_readfirstlane_b32")
def _read_lane(d: Decoding) -> Run:
    destination, value, *lane = d.expect(3 if d.opcode == "v_readlane_b32" else 2)
    read, write = d.vector(value), d.scalar_target(destination)
    if d.uniform and not lane:
        return _read_uniform(value, read, write)
    chosen = d.scalar(lane[0]) if lane else lambda registers: next(iter(executing_lanes(registers)), 0)
    return lambda warp, _: write(warp.registers, int(read(warp.registers)[chosen(warp.registers) % LANES]))


def _read_uniform(name: str, read: Reader, write: Callable[[Registers, int], None]) -> Run:
    """Only where the compiler says so: LLVM also reads the first lane on purpose, to take the lanes in turn."""

    def run(warp: Warp, _: Mask) -> None:
        registers, lanes = warp.registers, executing_lanes(warp.registers)
        write(registers, agreed_value(warp, lanes if len(lanes) else LANE[:1], f"the operand {name}", read(registers)))

    return run


@decodes("remark")
def _remark(d: Decoding) -> Run:
    *words, register = d.expect(4)
    claim, read = Claim.remarked(*words), d.vector(register)
    return lambda warp, _: warp.block.agreements.require(warp, executing(warp.registers), claim, read(warp.registers))


@decodes("v_writelane_b32")
def _write_lane(d: Decoding) -> Run:
    destination, value, lane = d.expect(3)
    read, chosen, write = d.vector(value), d.scalar(lane), d.vector_target(destination)
    return lambda warp, _: write(warp.registers, read(warp.registers), np.equal(LANE, chosen(warp.registers) % LANES))


@family(r"v_(?:permlane(16|32)_)?swap_b32")
def _swap(d: Decoding, distance: str | None) -> Run:
    """With a distance, the first register's upper lanes change places with the second's lower ones."""
    d.flag("bound_ctrl", "fi")
    (read_first, write_first), (read_second, write_second) = ((d.vector(x), d.vector_target(x)) for x in d.expect(2))
    partner = LANE ^ int(distance or 0)

    def run(warp: Warp, _: Mask) -> None:
        registers = warp.registers
        first, second, mask = read_first(registers), read_second(registers), executing(registers)
        write_first(registers, np.where(partner <= LANE, second[partner], first), mask)
        write_second(registers, np.where(partner >= LANE, first[partner], second), mask)

    return run
