"""Slow because neighbouring threads read addresses that are a whole row apart. Pass a matrix stored by rows.

treadle explain examples/slow/uncoalesced.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def row_sums(x, out, row_stride, column_stride, N: tl.constexpr):
    row = tl.program_id(0)
    values = tl.load(x + row * row_stride + tl.arange(0, N) * column_stride)
    tl.store(out + row, tl.sum(values, 0))


x = np.random.default_rng(0).random((64, 1024), np.float32)
x = np.asfortranarray(x)
out = np.empty(64, np.float32)
row_sums[(64,)](x, out, *(stride // x.itemsize for stride in x.strides), N=1024)
np.testing.assert_allclose(out, x.sum(1), rtol=1e-5)
