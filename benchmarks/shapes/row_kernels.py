"""Kernels over rows that the yardstick lacks: quantisation, and loops for rows that are too long for one tile."""

import triton
import triton.language as tl


@triton.jit
def quantise(x, out, scales, N, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * N + cols
    row = tl.load(x + at, mask=cols < N, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-10) / 448
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + at, (row / scale).to(out.dtype.element_ty), mask=cols < N)


@triton.jit
def quantise_in_steps(x, out, scales, N, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * N
    peaks = tl.zeros((BLOCK,), tl.float32)
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + start + cols, mask=cols < N, other=0.0).to(tl.float32)))
    scale = tl.maximum(tl.max(peaks), 1e-10) / 448
    tl.store(scales + tl.program_id(0), scale)
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        part = tl.load(x + start + cols, mask=cols < N).to(tl.float32)
        tl.store(out + start + cols, (part / scale).to(out.dtype.element_ty), mask=cols < N)


@triton.jit
def softmax_in_steps(x, out, N, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * N
    peak = float("-inf")
    total = 0.0
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        part = tl.load(x + start + cols, mask=cols < N, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(part))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(part - new_peak))
        peak = new_peak
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        part = tl.load(x + start + cols, mask=cols < N).to(tl.float32)
        tl.store(out + start + cols, tl.exp(part - peak) / total, mask=cols < N)


@triton.jit
def rms_norm_in_steps(x, weight, out, N, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * N
    squares = tl.zeros((BLOCK,), tl.float32)
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        part = tl.load(x + start + cols, mask=cols < N, other=0.0).to(tl.float32)
        squares += part * part
    scale = tl.rsqrt(tl.sum(squares) / N + eps)
    for n0 in range(0, N, BLOCK):
        cols = n0 + tl.arange(0, BLOCK)
        part = tl.load(x + start + cols, mask=cols < N).to(tl.float32)
        tl.store(out + start + cols, part * scale * tl.load(weight + cols, mask=cols < N), mask=cols < N)
