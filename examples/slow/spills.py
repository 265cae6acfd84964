"""Slow because 32 rows do not fit in the registers of a processor. Give each program fewer.

treadle explain examples/slow/spills.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def normalise(x, out, ROWS: tl.constexpr, N: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + tl.arange(0, N)[None, :]
    rows = tl.load(x + at)
    peaks = tl.max(rows, 1)
    tl.store(out + at, rows - peaks[:, None])


ROWS = 32
x = np.random.default_rng(0).random((32, 4096), np.float32)
out = np.empty_like(x)
normalise[(32 // ROWS,)](x, out, ROWS=ROWS, N=4096, num_warps=8)
np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))
