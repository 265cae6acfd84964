"""Slow because an offset is read from memory, so that nothing is known of it. Promise it with tl.multiple_of.

treadle explain examples/slow/unaligned.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def scatter_pages(x, starts, out, PAGE: tl.constexpr):
    page = tl.program_id(0)
    start = tl.load(starts + page)
    values = tl.load(x + page * PAGE + tl.arange(0, PAGE))
    tl.store(out + start + tl.arange(0, PAGE), values)


x = np.random.default_rng(0).random((8, 1024)).astype(np.float16)
order = np.array([3, 1, 4, 0, 5, 2, 7, 6], np.int32)
out = np.empty_like(x)
scatter_pages[(8,)](x, order * 1024, out, PAGE=1024)
np.testing.assert_array_equal(out[order], x)
