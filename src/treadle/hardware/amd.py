"""AMD's chips, and their matrix instructions."""

from __future__ import annotations

from dataclasses import replace

from treadle.hardware.machine import Machine
from treadle.ir import DType
from treadle.ir.layouts import log2
from treadle.ir.matrix import Bit, Fragment, MatrixInstruction, scale_group
from treadle.ir.types import bf16, e4m3, e4m3fnuz, e5m2, e5m2fnuz, f16, f32, f64, i8, i32, u8

LANES = 64
SIMDS, MAX_WAVES = 4, 8  # of a compute unit, and on each of those
REGISTERS_PER_SIMD, MAX_VECTOR_REGISTERS = 512, 256  # for each lane; the rest of a wave's can only accumulate
LDS_BANKS = {"gfx90a": 32, "gfx942": 32, "gfx950": 64}
OWN_FP8 = {"gfx90a": (), "gfx942": (e4m3fnuz, e5m2fnuz), "gfx950": (e4m3, e5m2)}

# The inputs, the result, K at a side of 16, and how LLVM's intrinsic ends. The best comes first.
_Row = tuple[tuple[DType, ...], DType, int, str]
_HALVES: list[_Row] = [((f16,), f32, 16, "f16"), ((bf16,), f32, 16, "bf16.1k")]
_WIDE: list[_Row] = [((f32,), f32, 4, "f32"), ((f64,), f64, 4, "f64")]
_MFMAS: dict[str, list[_Row]] = {
    "gfx90a": [*_HALVES, ((i8,), i32, 16, "i8"), *_WIDE],
    "gfx942": [*_HALVES, ((i8,), i32, 32, ".i8"), (OWN_FP8["gfx942"], f32, 32, ""), ((f32,), f32, 8, ".xf32"), *_WIDE],
    "gfx950": [
        ((f16,), f32, 32, ".f16"), ((bf16,), f32, 32, ".bf16"), *_HALVES, ((i8,), i32, 64, ".i8"),
        ((i8,), i32, 32, ".i8"), (OWN_FP8["gfx950"], f32, 128, ".f8f6f4"), (OWN_FP8["gfx950"], f32, 32, ""), *_WIDE,
    ],
}  # fmt: skip
# With a scale for each 32 numbers. K counts bytes, which for u8 hold two numbers of 4 bits.
SCALED_MFMAS: dict[str, list[_Row]] = {
    "gfx950": [(OWN_FP8["gfx950"], f32, 128, ".f8f6f4"), ((u8,), f32, 64, ".f8f6f4")]
}
_LONGEST_RUN = 4  # bits: a lane holds at most 16 neighbours along k, and any more lie beyond those of all lanes


def _bits(axis: str, positions: range | tuple[int, ...]) -> tuple[Bit, ...]:
    return tuple((axis, position) for position in positions)


def _mfma(row: _Row, side: int) -> MatrixInstruction:
    """We have it compute the transposed product, from b and a, so that a lane's results are adjacent along n.

    They are then in the layout of the next dot's a, and can be stored as vectors.
    """
    # Safe because each of these is tested in the simulator (test_each_type_has_its_mfma), where Triton's code for it
    # gives exact products too (benchmarks/amd_triton_dots.py).
    inputs, result, k, ending = row
    k = k * 16 // side
    run, across = min(log2(k * side // LANES), _LONGEST_RUN), range(log2(side))
    by_lane = range(run, run + log2(LANES // side))
    own = tuple(position for position in range(log2(k)) if position not in by_lane)
    a, b = (Fragment(_bits("k", own), _bits(axis, across) + _bits("k", by_lane)) for axis in "mn")
    registers, lanes = ((2, 3), (0, 1)) if result is f64 else ((0, 1), (2, 3)) if side == 16 else ((0, 1, 3, 4), (2,))
    c = Fragment(_bits("n", registers), _bits("m", across) + _bits("n", lanes))
    name = f"mfma.{result}.{side}x{side}x{k}{ending}"
    return MatrixInstruction(name, inputs, result, side, side, k, a, b, c, rounds_inputs=ending == ".xf32")


def _scaled_mfma(row: _Row, side: int) -> MatrixInstruction:
    plain = _mfma(row, side)
    group = scale_group(plain.inputs[0])
    groups = _bits("k", range(log2(group), log2(plain.k)))
    a, b = (Fragment((), _bits(axis, range(log2(side))) + groups) for axis in "mn")
    name = f"mfma.scale.f32.{side}x{side}x{plain.k * 32 // group}.f8f6f4"
    return replace(plain, name=name, a_scales=a, b_scales=b)


def _with_e2m1(of_fp8: MatrixInstruction, narrow: str) -> MatrixInstruction:
    """In the `narrow` operand, a lane's one run is twice as long."""
    run = _LONGEST_RUN + 1
    across = _bits("m" if narrow == "a" else "n", range(log2(of_fp8.m)))
    fragment = Fragment(_bits("k", range(run)), across + _bits("k", range(run, log2(of_fp8.k))))
    a, b = (fragment, of_fp8.b) if narrow == "a" else (of_fp8.a, fragment)
    return replace(of_fp8, inputs=(*of_fp8.inputs, u8), a=a, b=b, narrow=narrow)


def _mfmas_of(chip: str, side: int) -> tuple[MatrixInstruction, ...]:
    plain = (_mfma(row, side) for row in _MFMAS[chip] if side == 16 or row[1] is not f64)
    scaled = [_scaled_mfma(row, side) for row in SCALED_MFMAS.get(chip, ())]
    mixed = (_with_e2m1(each, operand) for each in scaled if u8 not in each.inputs for operand in "ab")
    return (*plain, *scaled, *mixed)


def machine_of(chip: str, side: int = 0, waves: int = 1) -> Machine:
    """`side` is the preferred m and n of an MFMA, if it is 16 or 32. So many `waves` must fit on a SIMD together."""
    small, large = _mfmas_of(chip, 16), _mfmas_of(chip, 32)
    shared, registers = (160 if chip == "gfx950" else 64) * 1024, REGISTERS_PER_SIMD // waves
    packed_dots = [(f16, f32, 2), (i8, i32, 4)]
    if chip == "gfx950":
        packed_dots.append((bf16, f32, 2))
    return Machine(
        name=chip,
        lanes=LANES,
        shared_per_block=shared,
        shared_per_sm=shared,
        registers_per_sm=SIMDS * LANES * REGISTERS_PER_SIMD,
        max_registers=REGISTERS_PER_SIMD,
        matrix_instructions=large + small if side == 32 else small,
        instructions_for_chains=() if side == 16 else large,
        packed_dots=tuple(packed_dots),
        banks=LDS_BANKS[chip],
        adds_fp8_coarsely=False,
        has_transposing_reads=chip == "gfx950",
        has_direct_loads=chip == "gfx950",  # the older chips move only a word for each lane, at a quarter of the rate
        stages_operands=True,
        vector_registers=min(registers, MAX_VECTOR_REGISTERS),
        has_accumulator_file=registers > MAX_VECTOR_REGISTERS,
    )
