"""Confirms the layout of each MFMA that treadle emits, by running Triton's assembly for it in the simulator.

Triton lays the operands out by its own tables, so an exact product means that the simulator's layout is Triton's; and
treadle's dots are tested there. Needs Triton 3.9, and no GPU: `python benchmarks/amd_triton_dots.py gfx950`.
"""

import re
import sys
from itertools import product
from unittest import mock

import simulator_on_triton
import torch
import triton
import triton.language as tl

from treadle.hardware.amd import machine_of
from treadle.ir.matrix import narrow_operand, scale_group
from treadle.simulator import simulate
from treadle.support.numerics import microscaled

TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "f32": torch.float32,
    "f64": torch.float64,
    "u8": torch.uint8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}


@triton.jit
def multiply(a, b, c, SIDE: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    across, along = tl.arange(0, SIDE), tl.arange(0, K)
    left = tl.load(a + across[:, None] * K + along[None, :])
    right = tl.load(b + along[:, None] * SIDE + across[None, :])
    tl.store(c + across[:, None] * SIDE + across[None, :], tl.dot(left, right, input_precision=PRECISION))


def launched(kernel, chip, *arguments, **options):
    """Runs it, and gives its MFMAs."""
    run = mock.Mock(wraps=simulate)
    simulator_on_triton.launch(kernel, chip, run, (1,), *arguments, **options)
    return set(re.findall(r"v_mfma\w+", run.call_args.args[0].assembly))


def tritons_mfmas(chip, instruction, left, right):
    """Those that Triton uses for a dot of the instruction's own shape, whose product must be exact."""
    side, k, generator = instruction.m, instruction.k, torch.Generator().manual_seed(0)
    a = torch.randint(-4, 5, (side, k), generator=generator).to(TYPES[left.name])
    b = torch.randint(-4, 5, (k, side), generator=generator).to(TYPES[right.name])
    c, precision = torch.zeros(side, side), "tf32" if instruction.rounds_inputs else "ieee"
    used = launched(multiply, chip, a, b, c, side, k, precision, num_warps=1)
    assert torch.equal(c, a.float() @ b.float()), (instruction.name, left, right)
    return used


@triton.jit
def multiply_scaled(a, b, scales, c, SIDE: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    GROUPS: tl.constexpr = K // 32
    A_BYTES: tl.constexpr = K // 2 if A == "e2m1" else K
    B_BYTES: tl.constexpr = K // 2 if B == "e2m1" else K
    across = tl.arange(0, SIDE)
    left = tl.load(a + across[:, None] * A_BYTES + tl.arange(0, A_BYTES)[None, :])
    right = tl.load(b + tl.arange(0, B_BYTES)[:, None] + across[None, :] * B_BYTES)
    of_rows = scales + across[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
    total = tl.dot_scaled(left, tl.load(of_rows), A, right, tl.load(of_rows + SIDE * GROUPS), B)
    tl.store(c + across[:, None] * SIDE + across[None, :], total)


def tritons_scaled_mfmas(chip, instruction, *types):
    """The same, with scales that differ from group to group. K is for two instructions, which may share a register."""
    side, generator = instruction.m, torch.Generator().manual_seed(0)
    groups = 2 * instruction.k // instruction.scale_group
    scales = torch.randint(125, 130, (2, side, groups), generator=generator, dtype=torch.uint8)
    stored, numbers = [], []
    for type, exponents in zip(types, scales, strict=True):
        limits = (0, 256) if type.is_integer else (-4, 5)
        drawn = torch.randint(*limits, (side, groups * scale_group(type)), generator=generator)
        stored.append(drawn.to(TYPES[type.name]))
        numbers.append(microscaled((stored[-1] if type.is_integer else drawn).numpy(), exponents.numpy()))
    c, formats = torch.zeros(side, side), ["e2m1" if type.is_integer else type.name for type in types]
    options = {"num_warps": 2, "matrix_instr_nonkdim": side}  # in one wave, Triton decodes in software
    used = launched(multiply_scaled, chip, *stored, scales, c, side, 32 * groups, *formats, **options)
    assert (c.numpy() == numbers[0] @ numbers[1].T).all(), (instruction.name, *types)
    return used


def main(chip):
    unconfirmed = 0
    for instruction in machine_of(chip, 32).matrix_instructions:
        shape = "_" + re.search(r"\d+x\d+x\d+", instruction.name)[0]
        for left, right in product(instruction.inputs, repeat=2):
            if narrow_operand(left, right) != instruction.narrow:
                continue
            used = (tritons_scaled_mfmas if instruction.a_scales else tritons_mfmas)(chip, instruction, left, right)
            confirmed = len(used) == 1 and re.search(rf"{shape}(?!\d)", *used)
            unconfirmed += not confirmed
            print(f"{instruction.name}, {left} by {right}: {'exact' if confirmed else 'UNCONFIRMED'} with", *used)
    return unconfirmed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
