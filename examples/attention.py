"""Attention in plain Triton. It runs on the GPU if torch has one, and otherwise on NumPy arrays.

treadle explain examples/attention.py
"""

import importlib.util

import numpy as np
import triton
import triton.language as tl


@triton.jit
def attention(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1) * S
    rows = head + tl.program_id(0) * BM + tl.arange(0, BM)
    dims = tl.arange(0, D)
    qs = tl.load(q + rows[:, None] * D + dims[None, :])
    acc = tl.zeros((BM, D), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    for n0 in range(0, S, BN):
        cols = head + n0 + tl.arange(0, BN)
        ks = tl.load(k + cols[None, :] * D + dims[:, None])
        scores = tl.dot(qs, ks)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        vs = tl.load(v + cols[:, None] * D + dims[None, :])
        acc = tl.dot(weights.to(tl.float16), vs, acc * decay[:, None])
        peak = new_peak
    tl.store(out + rows[:, None] * D + dims[None, :], (acc / total[:, None]).to(tl.float16))


def main():
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    on_gpu = torch is not None and torch.cuda.is_available()
    heads, length, width = (32, 4096, 128) if on_gpu else (1, 512, 128)
    q, k, v, out = np.random.default_rng(0).standard_normal((4, heads, length, width), np.float32).astype(np.float16)
    weights = np.exp(q[0].astype(np.float32) @ k[0].astype(np.float32).T / width**0.5)
    expected = weights / weights.sum(1, keepdims=True) @ v[0]
    if on_gpu:
        q, k, v, out = (torch.from_numpy(array).cuda() for array in (q, k, v, out))

    scale = np.log2(np.e) / width**0.5
    attention[length // 128, heads](q, k, v, out, length, scale, D=width, BM=128, BN=128, num_warps=8)
    error = np.linalg.norm(np.array(out[0].tolist()) - expected) / np.linalg.norm(expected)
    print(f"attention over {length} positions: relative error {error:.1e}")
    assert error < 1e-3


if __name__ == "__main__":
    main()
