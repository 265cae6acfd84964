# mypy: ignore-errors
"""The kernels of the self-test. They are plain Triton, so that Triton can compile the same text."""

import treadle
import treadle.language as tl


@treadle.jit
def tile_of(matrix, rows, depths, ROWS: tl.constexpr, K, ACROSS: tl.constexpr):
    """Of a matrix of ROWS by K. If it is stored ACROSS k, its rows are adjacent."""
    if ACROSS:
        return tl.load(matrix + rows[:, None] + depths[None, :] * ROWS)
    return tl.load(matrix + rows[:, None] * K + depths[None, :])


@treadle.jit
def product(a, b, out, K, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
            ACROSS: tl.constexpr, COMPUTED: tl.constexpr):  # fmt: skip
    """a @ b.T. ACROSS and COMPUTED have a bit for each operand: a computed one is negated in registers."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), out.dtype.element_ty)
    for start in range(0, K, BK):
        x = tile_of(a, rows, start + tl.arange(0, BK), M, K, ACROSS & 1)
        y = tile_of(b, columns, start + tl.arange(0, BK), N, K, ACROSS & 2)
        if COMPUTED & 1:
            x = (-x.to(tl.float32)).to(x.dtype)
        if COMPUTED & 2:
            y = (-y.to(tl.float32)).to(y.dtype)
        total = tl.dot(x, y.T, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


@treadle.jit
def scaled_product(a, a_scales, b, b_scales, out, K, A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr,
                   M: tl.constexpr, N: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    A_PACKING: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACKING: tl.constexpr = 2 if B == "e2m1" else 1
    rows, columns = tl.arange(0, M), tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    for trip in range(K // BK):
        x = tile_of(a, rows, trip * (BK // A_PACKING) + tl.arange(0, BK // A_PACKING), M, K // A_PACKING, False)
        y = tile_of(b, columns, trip * (BK // B_PACKING) + tl.arange(0, BK // B_PACKING), N, K // B_PACKING, False)
        groups = trip * (BK // GROUP) + tl.arange(0, BK // GROUP)
        x_scales = tile_of(a_scales, rows, groups, M, K // GROUP, False)
        y_scales = tile_of(b_scales, columns, groups, N, K // GROUP, False)
        total = tl.dot_scaled(x, x_scales, A, y.T, y_scales, B, total)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


@treadle.jit
def attention(q, k, v, out, KEYS, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    queries = tile_of(q, rows, dims, 0, D, False)
    total = tl.zeros((BM, D), tl.float32)
    weight = tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    for start in range(0, KEYS, BN):
        keys = start + tl.arange(0, BN)
        scores = tl.dot(queries, tile_of(k, keys, dims, 0, D, False).T) * (1 / D)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(weights, 1)
        values = tile_of(v, keys, dims, 0, D, False)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = new_peak
    tl.store(out + rows[:, None] * D + dims[None, :], total / weight[:, None])
