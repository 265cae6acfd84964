"""Kernels in styles that the yardstick does not have, as they are written in inference and training libraries."""

import triton
import triton.language as tl


@triton.jit
def batched_matmul(a, b, c, M, N, K, sab, sam, sak, sbb, sbk, sbn, scb, scm, scn,
                   BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """A three-dimensional grid, and a mask on every side."""
    batch = tl.program_id(2)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a += batch * sab + rows[:, None] * sam + ks[None, :] * sak
    b += batch * sbb + ks[:, None] * sbk + cols[None, :] * sbn
    acc = tl.zeros((BM, BN), tl.float32)
    for k0 in range(0, K, BK):
        x = tl.load(a, mask=(rows[:, None] < M) & (k0 + ks[None, :] < K), other=0.0)
        y = tl.load(b, mask=(k0 + ks[:, None] < K) & (cols[None, :] < N), other=0.0)
        acc += tl.dot(x, y)
        a += BK * sak
        b += BK * sbk
    c += batch * scb + rows[:, None] * scm + cols[None, :] * scn
    tl.store(c, acc.to(c.dtype.element_ty), mask=(rows[:, None] < M) & (cols[None, :] < N))


@triton.jit
def split_k_matmul(a, b, c, M, N, K, SPLIT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Programs take interleaved slices of K, and add their parts atomically."""
    rows = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    cols = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    wrapped_rows = tl.max_contiguous(tl.multiple_of(rows % M, BM), BM)
    wrapped_cols = tl.max_contiguous(tl.multiple_of(cols % N, BN), BN)
    ks = tl.program_id(1) * BK + tl.arange(0, BK)
    a += wrapped_rows[:, None] * K + ks[None, :]
    b += wrapped_cols[None, :] * K + ks[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK * SPLIT)):
        left = K - step * BK * SPLIT
        acc += tl.dot(tl.load(a, mask=ks[None, :] < left, other=0.0), tl.load(b, mask=ks[:, None] < left, other=0.0))
        a += BK * SPLIT
        b += BK * SPLIT
    tl.atomic_add(c + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


@triton.jit
def grouped_matmul(x, weights, out, sorted_tokens, block_experts, blocks_used, gates, TOKENS, N, K,
                   BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """A mixture of experts: each block of sorted tokens gathers its rows, and has its own expert's weights."""
    block, column = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    if block >= tl.load(blocks_used):
        return
    tokens = tl.load(sorted_tokens + block * BM + tl.arange(0, BM)).to(tl.int64)
    real = tokens < TOKENS
    cols = (column * BN + tl.arange(0, BN)) % N
    ks = tl.arange(0, BK)
    x += tokens[:, None] * K + ks[None, :]
    weights += tl.load(block_experts + block).to(tl.int64) * N * K + cols[None, :] * K + ks[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        rows = tl.load(x, mask=real[:, None] & (ks[None, :] < K - step * BK), other=0.0)
        acc += tl.dot(rows, tl.load(weights, mask=ks[:, None] < K - step * BK, other=0.0))
        x += BK
        weights += BK
    acc *= tl.load(gates + tokens, mask=real, other=0.0)[:, None]
    cols = column * BN + tl.arange(0, BN)
    tl.store(out + tokens[:, None] * N + cols[None, :], acc.to(tl.bfloat16), mask=real[:, None] & (cols[None, :] < N))


@triton.jit
def block_scaled_fp8(a, b, c, a_scales, b_scales, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """One scale for each 1x128 strip of a, and for each 128x128 block of b."""
    steps = tl.cdiv(K, BK)
    rows = (tl.program_id(0) * BM + tl.arange(0, BM)) % M
    cols = (tl.program_id(1) * BN + tl.arange(0, BN)) % N
    ks = tl.arange(0, BK)
    a += rows[:, None] * K + ks[None, :]
    b += cols[None, :] * K + ks[:, None]
    a_scales += rows * steps
    b_scales += cols // BK * steps
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        x = tl.load(a, mask=ks[None, :] < K - step * BK, other=0.0)
        y = tl.load(b, mask=ks[:, None] < K - step * BK, other=0.0)
        acc += tl.dot(x, y) * tl.load(a_scales)[:, None] * tl.load(b_scales)[None, :]
        a += BK
        b += BK
        a_scales += 1
        b_scales += 1
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c + rows[:, None] * N + cols[None, :], acc.to(c.dtype.element_ty), mask=inside)


@triton.jit
def softmax_step(scores, values, acc, total, peak):
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = acc * decay[:, None] + tl.dot(weights.to(values.dtype), values)
    return acc, total * decay + tl.sum(weights, 1), new_peak


@triton.jit
def attention_block_pointers(q, k, v, out, S, head_stride, row_stride, scale, D: tl.constexpr,
                             BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    head, m0 = tl.program_id(1).to(tl.int64) * head_stride, tl.program_id(0) * BM
    queries = tl.make_block_ptr(q + head, (S, D), (row_stride, 1), (m0, 0), (BM, D), (1, 0))
    keys = tl.make_block_ptr(k + head, (D, S), (1, row_stride), (0, 0), (D, BN), (0, 1))
    values = tl.make_block_ptr(v + head, (S, D), (row_stride, 1), (0, 0), (BN, D), (1, 0))
    qs = (tl.load(queries) * scale).to(q.dtype.element_ty)
    acc, total, peak = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e30, tl.float32)
    for _ in range(0, S, BN):
        acc, total, peak = softmax_step(tl.dot(qs, tl.load(keys)), tl.load(values), acc, total, peak)
        keys, values = tl.advance(keys, (0, BN)), tl.advance(values, (BN, 0))
    results = tl.make_block_ptr(out + head, (S, D), (row_stride, 1), (m0, 0), (BM, D), (1, 0))
    tl.store(results, (acc / total[:, None]).to(out.dtype.element_ty))


@triton.jit
def attention_any_length(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1).to(tl.int64) * S * D
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    own = head + rows[:, None] * D + dims[None, :]
    qs = tl.load(q + own, mask=rows[:, None] < S, other=0.0)
    acc, total, peak = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e30, tl.float32)
    for n0 in range(0, S, BN):
        cols = n0 + tl.arange(0, BN)
        tile = head + cols[:, None] * D + dims[None, :]
        ks, vs = tl.load(k + tile, mask=cols[:, None] < S, other=0.0), tl.load(v + tile, cols[:, None] < S, 0.0)
        scores = tl.where(cols[None, :] < S, tl.dot(qs, tl.trans(ks)) * scale, float("-inf"))
        acc, total, peak = softmax_step(scores, vs, acc, total, peak)
    tl.store(out + own, (acc / total[:, None]).to(out.dtype.element_ty), mask=rows[:, None] < S)


@triton.jit
def attention_paged(q, k_cache, v_cache, out, page_table, lengths, PAGES, scale, HEADS: tl.constexpr,
                    GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """Decoding: GROUP queries share one head of a cache whose pages lie anywhere."""
    sequence, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    own = ((sequence * HEADS + head) * GROUP + tl.arange(0, GROUP))[:, None] * D + dims[None, :]
    qs, length = tl.load(q + own), tl.load(lengths + sequence)
    acc, total = tl.zeros((GROUP, D), tl.float32), tl.zeros((GROUP,), tl.float32)
    peak = tl.full((GROUP,), -1e30, tl.float32)
    for n0 in range(0, length, BN):
        positions = n0 + tl.arange(0, BN)
        inside = positions < length
        pages = tl.load(page_table + sequence * PAGES + positions // PAGE, mask=inside, other=0).to(tl.int64)
        slots = ((pages * PAGE + positions % PAGE) * HEADS + head) * D
        ks = tl.load(k_cache + slots[None, :] + dims[:, None], mask=inside[None, :], other=0.0)
        vs = tl.load(v_cache + slots[:, None] + dims[None, :], mask=inside[:, None], other=0.0)
        scores = tl.where(inside[None, :], tl.dot(qs, ks) * scale, float("-inf"))
        acc, total, peak = softmax_step(scores, vs, acc, total, peak)
    tl.store(out + own, (acc / total[:, None]).to(out.dtype.element_ty))


@triton.jit
def linear_attention(q, k, v, out, S, scale, D: tl.constexpr, CHUNK: tl.constexpr, BV: tl.constexpr):
    """Causal, in chunks: each has a quadratic part of its own, and a state that sums up the ones before."""
    head, v0 = tl.program_id(1).to(tl.int64) * S * D, tl.program_id(0) * BV
    causal = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    state = tl.zeros((D, BV), tl.float32)
    for chunk in range(tl.cdiv(S, CHUNK)):
        t0 = chunk * CHUNK
        qs = tl.load(tl.make_block_ptr(q + head, (S, D), (D, 1), (t0, 0), (CHUNK, D), (1, 0)), boundary_check=(0, 1))
        ks = tl.load(tl.make_block_ptr(k + head, (D, S), (1, D), (0, t0), (D, CHUNK), (0, 1)), boundary_check=(0, 1))
        vs = tl.load(tl.make_block_ptr(v + head, (S, D), (D, 1), (t0, v0), (CHUNK, BV), (1, 0)), boundary_check=(0, 1))
        scores = tl.where(causal, tl.dot(qs, ks), 0.0)
        result = tl.dot(qs, state.to(qs.dtype)) + tl.dot(scores.to(vs.dtype), vs)
        state += tl.dot(ks, vs)
        results = tl.make_block_ptr(out + head, (S, D), (D, 1), (t0, v0), (CHUNK, BV), (1, 0))
        tl.store(results, (result * scale).to(out.dtype.element_ty), boundary_check=(0, 1))


@triton.jit
def attention_padded(q, k, v, out, S, scale, D: tl.constexpr, PADDED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """A head that is no power of two, in a tile that is."""
    start = tl.program_id(1).to(tl.int64) * S * D
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, PADDED)
    own, inside = start + rows[:, None] * D + dims[None, :], dims[None, :] < D
    queries = tl.load(q + own, mask=inside, other=0.0)
    acc, total, peak = (
        tl.zeros((BM, PADDED), tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.full((BM,), -1e30, tl.float32),
    )
    for first in range(0, S, BN):
        others = start + (first + tl.arange(0, BN))[:, None] * D + dims[None, :]
        scores = tl.dot(queries, tl.load(k + others, mask=inside, other=0.0).T) * scale
        acc, total, peak = softmax_step(scores, tl.load(v + others, mask=inside, other=0.0), acc, total, peak)
    tl.store(out + own, (acc / total[:, None]).to(out.dtype.element_ty), mask=inside)


@triton.jit
def attention_unpadded(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """The same head in a tile of its own size, which Triton refuses."""
    start = tl.program_id(1).to(tl.int64) * S * D
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    own = start + rows[:, None] * D + dims[None, :]
    queries = tl.load(q + own)
    acc, total, peak = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e30, tl.float32)
    for first in range(0, S, BN):
        others = start + (first + tl.arange(0, BN))[:, None] * D + dims[None, :]
        scores = tl.dot(queries, tl.load(k + others).T) * scale
        acc, total, peak = softmax_step(scores, tl.load(v + others), acc, total, peak)
    tl.store(out + own, (acc / total[:, None]).to(out.dtype.element_ty))


@triton.jit
def read_only(words, out, BLOCK: tl.constexpr):
    """The least that any kernel on these bytes must do."""
    tl.store(out + tl.program_id(0), tl.max(tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))
