"""NVIDIA's chips, and their matrix instructions."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.hardware.machine import Machine
from treadle.ir import DType
from treadle.ir.layouts import log2
from treadle.ir.matrix import Fragment, MatrixInstruction, scale_group
from treadle.ir.types import bf16, e4m3, e5m2, f16, f32, f64, i8, i32, u8


class _Limits(NamedTuple):
    """What one SM holds at once. ptxas checks each of these against a kernel's directives."""

    shared_kilobytes: int
    threads: int
    blocks: int


_SMS = {
    80: _Limits(164, 2048, 32),
    86: _Limits(100, 1536, 16),
    87: _Limits(164, 1536, 16),
    88: _Limits(100, 1536, 16),
    89: _Limits(100, 1536, 24),
    90: _Limits(228, 2048, 32),
    100: _Limits(228, 2048, 32),
    103: _Limits(228, 2048, 32),
    107: _Limits(228, 1024, 16),
    110: _Limits(228, 1536, 24),
    120: _Limits(100, 1536, 24),
    121: _Limits(100, 1536, 24),
}
_LEAST = _Limits(100, 1024, 16)  # for a chip that is not listed
_TEGRA = (87, 101, 110)  # these share binaries with no other chip
_WITH_ROLES = (90, 100, 103, 120, 121)  # and with TMA
_TENSOR_MEMORY = 256 * 1024
_RESERVED_SHARED = 1024  # the system's, in each block


def _mma(inputs: tuple[DType, ...], result: DType) -> MatrixInstruction:
    """A thread holds 32 bits of k, four lanes hold 16 bytes of it, and the instruction takes two such halves."""
    packed = {8: 2, 16: 1, 32: 0}[inputs[0].bits]
    word, lanes = " ".join(f"k{bit}" for bit in range(packed)), f"k{packed} k{packed + 1}"
    return MatrixInstruction(
        name=f"mma.m16n8k{8 << packed}",
        inputs=inputs,
        result=result,
        m=16,
        n=8,
        k=8 << packed,
        a=Fragment.parse(f"{word} m3 k{packed + 2} / {lanes} m0 m1 m2"),
        b=Fragment.parse(f"{word} k{packed + 2} / {lanes} n0 n1 n2"),
        c=Fragment.parse("n0 m3 / n1 n2 m0 m1 m2"),
        rounds_inputs=inputs[0] is f32,
    )


_EVERYWHERE = (_mma((f16,), f32), _mma((bf16,), f32), _mma((f32,), f32), _mma((i8, u8), i32))
_FP8 = _mma((e4m3, e5m2), f32)
_F64 = MatrixInstruction(
    name="mma.m8n8k4",
    inputs=(f64,),
    result=f64,
    m=8,
    n=8,
    k=4,
    a=Fragment.parse("/ k0 k1 m0 m1 m2"),
    b=Fragment.parse("/ k0 k1 n0 n1 n2"),
    c=Fragment.parse("n0 / n1 n2 m0 m1 m2"),
)
_WGMMA = tuple(replace(mma, name="wgmma", group=4, asynchronous=True) for mma in (*_EVERYWHERE, _FP8))


def _scaled_mma(inputs: tuple[DType, ...], scale_type: DType) -> MatrixInstruction:
    """Of each four lanes, one has a word of scales for a row or column, and the next for the row eight below."""
    plain = _mma(inputs, f32)
    word = " ".join(f"k{bit}" for bit in range(log2(scale_group(inputs[0], scale_type)), log2(plain.k)))
    a, b = Fragment.parse(f"{word} / m3 - m0 m1 m2"), Fragment.parse(f"{word} / - - n0 n1 n2")
    return replace(plain, name="mma.block_scale", a_scales=a, b_scales=b, scale_type=scale_type)


def _tcgen05(mma: MatrixInstruction) -> MatrixInstruction:
    """Its fragments say how threads hold the tiles that they move to tensor memory, or from there."""
    moved = replace(mma, name=f"tcgen05.{'block_scale' if mma.a_scales else 'mma'}", group=4)
    if mma.a_scales:
        rows = Fragment.parse("/ m0 m1 m2 m3 m4")
        moved = replace(moved, a_scales=rows, b_scales=rows.transposed())
    return replace(moved, asynchronous=True, in_tensor_memory=True)


_SCALED = (_scaled_mma((e4m3, e5m2), u8), _scaled_mma((u8,), u8), _scaled_mma((u8,), e4m3))
_TCGEN05 = tuple(map(_tcgen05, (*_EVERYWHERE[:3], _FP8, *_SCALED)))
# The instructions that no GPU has run for us, which a chip gets only at the user's word.
UNVERIFIED = {100: (*_TCGEN05, _tcgen05(_mma((i8,), i32))), 103: _TCGEN05, 120: _SCALED, 121: _SCALED}


def machine_of(capability: int, is_generic: bool = False, unverified: bool = False) -> Machine:
    """Code that `is_generic` is for an earlier chip's architecture, and has no instructions of this chip's own."""
    if capability < 80:
        raise TreadleError(f"sm{capability} is not supported: treadle needs sm80 (Ampere) or newer")
    hopper, has_roles = capability == 90, capability in _WITH_ROLES and not is_generic
    # Hopper's own fp8 is in wgmma alone: its mma.sync would widen the operands, as we do.
    instructions = [*_EVERYWHERE, _F64]
    if hopper:
        instructions[:0] = _WGMMA
    elif capability >= 89:
        instructions.append(_FP8)
    if unverified and not is_generic:
        instructions[:0] = UNVERIFIED.get(capability, ())
    limits = _SMS.get(capability, _LEAST)
    shared = limits.shared_kilobytes * 1024
    return Machine(
        name=f"sm{capability}",
        lanes=32,
        shared_per_block=shared - _RESERVED_SHARED,
        shared_per_sm=shared,
        registers_per_sm=65536,
        max_registers=255,
        matrix_instructions=tuple(instructions),
        packed_dots=((i8, i32, 4),),
        tensor_memory=_TENSOR_MEMORY if any(each.in_tensor_memory for each in instructions) else 0,
        threads_per_sm=limits.threads,
        blocks_per_sm=limits.blocks,
        warpgroup=4,
        vector_atomics=capability >= 90,
        swaps_operands=True,
        matrix_loads=True,
        matrix_stores=capability >= 90,
        has_cache_hints=True,
        has_async_copies=True,
        has_tma=has_roles,
        has_dependent_launch=capability >= 90,
        max_roles=7 if has_roles else 1,
        takes_register_limit=True,
    )


def own_architecture(capability: int) -> str:
    """The suffix `a` allows the instructions that only this chip has, which inline PTX may use."""
    return f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"


def architecture_of(capability: int, known: Container[str]) -> str | None:
    """The best of the `known` architectures whose code the chip runs.

    Code runs on later chips of the same major version, unless it has the suffix `a`. With `f`, it may use what that
    whole family has. So sm107 gets sm_107a, or else sm_103f, or from an assembler with no families sm_100.
    """
    names = [own_architecture(capability)]
    if capability not in _TEGRA:
        earlier = [number for number in range(capability - 1, capability // 10 * 10 - 1, -1) if number not in _TEGRA]
        names += [f"sm_{number}{suffix}" for number in earlier for suffix in ("f", "")]
    return next((name for name in names if name in known), None)
