"""Slow because the tensor cores cannot multiply float32 exactly. Ask for "tf32x3", which is nearly as exact.

treadle explain examples/slow/scalar_dot.py
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x = tl.load(a + tile)
    y = tl.load(b + tile)
    z = tl.dot(x, y, input_precision="ieee")
    tl.store(c + tile, z)


a, b, c = np.random.default_rng(0).random((3, 32, 32), np.float32)
product[(1,)](a, b, c, N=32)
np.testing.assert_allclose(c, a @ b, rtol=1e-5)
