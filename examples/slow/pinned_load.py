"""Slow because each load must wait for the store before it, which might write what it reads. Store elsewhere.

treadle explain examples/slow/pinned_load.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def running_totals(x, steps, N: tl.constexpr):
    columns = tl.arange(0, N)
    total = tl.zeros((N,), tl.float32)
    for step in range(steps):
        total += tl.load(x + step * N + columns)
        tl.store(x + step * N + columns, total)


x = np.random.default_rng(0).random((64, 512), np.float32)
expected = x.cumsum(0)
out = x
running_totals[(1,)](x, 64, N=512)
np.testing.assert_allclose(out, expected, rtol=1e-5)
