"""The load on each expert of a mixture: the sum, over all tokens, of a softmax of capped logits.

The kernel has three mistakes, and is slow. docs/kernel-tutorial.md mends it.
"""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def expert_load(logits, load, tokens, CAP: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    rows, experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, EXPERTS)
    x = tl.load(logits + rows * EXPERTS + experts).to(tl.float32)
    capped = CAP * libdevice.tanh(x * (1 / CAP))
    scores = tl.where(rows < tokens, capped, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    shares = weights / tl.sum(weights, 1, keep_dims=True)
    tl.store(load + experts, tl.load(load + experts) + tl.sum(shares, 0))


TOKENS, EXPERTS, CAP, BLOCK = 100_000, 64, 5.0, 128
logits = np.random.default_rng(0).standard_normal((TOKENS, EXPERTS), np.float32).astype(np.float16)
load = np.zeros(EXPERTS, np.float32)
expert_load[(triton.cdiv(TOKENS, BLOCK),)](logits, load, TOKENS, CAP, EXPERTS, BLOCK)

weights = np.exp(CAP * np.tanh(logits.astype(np.float32) / CAP))
expected = (weights / weights.sum(1, keepdims=True)).sum(0, np.float64)
print("right" if np.allclose(load, expected, rtol=1e-3) else "wrong")
