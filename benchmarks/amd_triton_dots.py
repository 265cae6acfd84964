"""Confirms the layout of each MFMA that treadle emits, by running Triton's assembly for it in the simulator.

Triton lays the operands out by its own tables, so an exact product means that the simulator's layout is Triton's; and
treadle's dots are tested in that simulator. Needs Triton, and no GPU: `python benchmarks/amd_triton_dots.py gfx950`.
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

TYPES = {
    "f16": (torch.float16, "fp16"), "bf16": (torch.bfloat16, "bf16"), "i8": (torch.int8, "i8"),
    "f32": (torch.float32, "fp32"), "f64": (torch.float64, "fp64"),
    "e4m3": (torch.float8_e4m3fn, "fp8e4nv"), "e5m2": (torch.float8_e5m2, "fp8e5"),
    "e4m3fnuz": (torch.float8_e4m3fnuz, "fp8e4b8"), "e5m2fnuz": (torch.float8_e5m2fnuz, "fp8e5b16"),
}  # fmt: skip


@triton.jit
def multiply(a, b, c, SIDE: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    across, along = tl.arange(0, SIDE), tl.arange(0, K)
    left = tl.load(a + across[:, None] * K + along[None, :])
    right = tl.load(b + along[:, None] * SIDE + across[None, :])
    tl.store(c + across[:, None] * SIDE + across[None, :], tl.dot(left, right, input_precision=PRECISION))


def tritons_mfmas(chip, instruction, left, right):
    """Those that Triton uses for a dot of the instruction's own shape, whose product must be exact."""
    side, k, generator = instruction.m, instruction.k, torch.Generator().manual_seed(0)
    a = torch.randint(-4, 5, (side, k), generator=generator).to(TYPES[left.name][0])
    b = torch.randint(-4, 5, (k, side), generator=generator).to(TYPES[right.name][0])
    c, precision = torch.zeros(side, side), "tf32" if instruction.rounds_inputs else "ieee"
    with mock.patch.object(simulator_on_triton, "simulate", wraps=simulator_on_triton.simulate) as simulate:
        simulator_on_triton.launch(multiply, chip, (1,), a, b, c, side, k, precision, num_warps=1)
    assert torch.equal(c, a.float() @ b.float()), (instruction.name, left, right)
    return set(re.findall(r"v_mfma\w+", simulate.call_args.args[0].assembly))


def main(chip):
    simulator_on_triton.TYPES |= dict(TYPES.values())
    unconfirmed = 0
    for instruction in machine_of(chip, 32).matrix_instructions:
        shape = f"_{instruction.m}x{instruction.n}x{instruction.k}"
        for left, right in product(instruction.inputs, repeat=2):
            used = tritons_mfmas(chip, instruction, left, right)
            confirmed = len(used) == 1 and re.search(rf"{shape}(?!\d)", *used)
            unconfirmed += not confirmed
            print(f"{instruction.name}, {left} by {right}: {'exact' if confirmed else 'UNCONFIRMED'} with", *used)
    return unconfirmed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
