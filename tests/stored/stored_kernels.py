"""Kernels whose schedules were saved by each format's first release. Editing one makes its files stale."""

import numpy as np

import treadle
import treadle.language as tl


@treadle.jit
def product(a, b, c, n, PRECISION: tl.constexpr, CHAINED: tl.constexpr, SHORT: tl.constexpr, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for step in range(n % 5 if SHORT else n):
        x = tl.load(a + step * N * N + tile)
        y = tl.load(b + step * N * N + tile)
        if CHAINED:
            x = tl.dot(x, y, input_precision=PRECISION).to(y.dtype)
        total = tl.dot(tl.trans(x) if CHAINED == 2 else x, y, total, input_precision=PRECISION)
    tl.store(c + tile, total)


@treadle.jit
def sweep(a, b, c, n, N: tl.constexpr):
    for start in range(0, n * N * N, N * N):
        at = start + tl.arange(0, N * N)
        tl.store(c + at, tl.load(a + at) * tl.load(b + at))


@treadle.jit
def three_dots(a, b, c, n, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    own, total = tl.load(a + tile), tl.zeros((N, N), tl.float32)
    for step in range(n):
        y = tl.load(b + step * N * N + tile)
        total += tl.dot((tl.dot(own, y) > tl.dot(own, tl.trans(y))).to(y.dtype), y)
    tl.store(c + tile, total)


@treadle.jit
def rectify(a, b, c, n, N: tl.constexpr):
    """Its file has a row for a cast that only a maximum in f32 needs, and none for the checks of overflow."""
    for start in range(0, n * N * N, N * N):
        at = start + tl.arange(0, N * N)
        negated = -tl.load(a + at)
        kept = tl.maximum(negated, 0.0).to(tl.float16)
        tl.device_assert(at + 1 > 0)
        tl.store(c + at, kept + tl.load(b + at))


@treadle.jit
def inner_product(a, b, c, n, N: tl.constexpr):
    """Its file has a row for the product, which the sum has since taken over."""
    total = 0.0
    for start in range(0, n * N * N, N * N):
        at = start + tl.arange(0, N * N)
        terms = tl.load(a + at)
        factors = tl.load(b + at)
        products = terms * factors
        total += tl.sum(products)
    tl.store(c, total)


# By name: the kernel, its operands' type, whether it writes over the first, and its constexprs and options.
CASES = {
    "multiply-adds": (product, np.float32, False, ("ieee", 0, False, 32), {}),
    "chained-tf32": (product, np.float32, False, ("tf32", 1, False, 16), {"num_warps": 1}),
    "transposed-chain": (product, np.float16, False, ("ieee", 2, False, 64), {}),
    "short-loop": (product, np.float16, False, ("ieee", 0, True, 64), {"num_stages": 4}),
    "long-loop": (product, np.float16, False, ("ieee", 0, False, 64), {"num_warps": 8}),
    "three-dots": (three_dots, np.float16, False, (128,), {"num_warps": 8}),
    "sweep": (sweep, np.float32, False, (64,), {}),
    "rectify-debug": (rectify, np.float16, False, (32,), {"debug": True}),
    "long-loop-debug": (product, np.float16, False, ("ieee", 0, False, 64), {"num_warps": 8, "debug": True}),
    "inner-product": (inner_product, np.float32, False, (32,), {}),
    "in-place": (sweep, np.float32, True, (32,), {}),
}


def launch(name, **options):
    """Gives the compiled kernel and its output. The operands are small integers, so every target gives the same."""
    kernel, dtype, in_place, constants, own = CASES[name]
    a, b = np.random.default_rng(0).integers(-1, 2, (2, 4, constants[-1] ** 2)).astype(dtype)
    c = a if in_place else np.zeros(a.shape, np.float32)
    return kernel[(1,)](a, b, c, 4, *constants, **own, **options), c
