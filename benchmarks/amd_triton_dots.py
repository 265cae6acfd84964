"""Runs Triton's assembly for one small dot of each type and shape in the simulator, and lists the MFMAs that it used.

A right product confirms their layouts. Needs Triton 3.6, and no GPU: `python benchmarks/amd_triton_dots.py gfx950`.
"""

import re
import sys
from unittest import mock

import simulator_on_triton
import torch
import triton
import triton.language as tl

INPUTS = torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float32, torch.float64


@triton.jit
def product(a, b, c, SIDE: tl.constexpr, K: tl.constexpr):
    across, along = tl.arange(0, SIDE), tl.arange(0, K)
    left, right = (
        tl.load(a + across[:, None] * K + along[None, :]),
        tl.load(b + along[:, None] * SIDE + across[None, :]),
    )
    tl.store(c + across[:, None] * SIDE + across[None, :], tl.dot(left, right))


if __name__ == "__main__":
    simulator_on_triton.TYPES |= {torch.int8: "i8", torch.float8_e5m2: "fp8e5", torch.float64: "fp64"}
    confirmed, generator = set(), torch.Generator().manual_seed(0)
    with mock.patch.object(simulator_on_triton, "simulate", wraps=simulator_on_triton.simulate) as simulate:
        for dtype in INPUTS:
            for side, k in ((16, 32), (32, 32), (16, 128), (32, 128)):
                a, b = (torch.randint(-4, 5, shape, generator=generator).to(dtype) for shape in ((side, k), (k, side)))
                c = torch.zeros(side, side)
                simulator_on_triton.launch(product, sys.argv[1], (1,), a, b, c, side, k, num_warps=1)
                assert torch.equal(c, a.float() @ b.float()), (dtype, side, k)
                confirmed.update(re.findall(r"v_mfma\w+|ds_read_b64_tr\w+", simulate.call_args.args[0].assembly))
    print("\n".join(sorted(confirmed)))
