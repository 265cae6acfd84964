"""Slow because a row does not fit in the registers of two warps. Launch it with more.

treadle explain examples/slow/spills.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def normalise(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at)
    peak = tl.max(row, 0)
    tl.store(out + at, row - peak)


x = np.random.default_rng(0).random((4, 32768), np.float32)
out = np.empty_like(x)
normalise[(4,)](x, out, N=32768, num_warps=2)
np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))
