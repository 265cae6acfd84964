"""A step under `torch.compile`, with a tuned kernel of the user's in it."""

import torch
import triton
import triton.language as tl
from torch._inductor import config

config.cpu_backend = "triton"


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], ["n"])
@triton.jit
def own(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * 3, at < n)


def step(x):
    y = x * x + 1
    own[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](y, y.numel())
    return y.sum(1)


x = torch.randn(6, 40, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(torch.compile(step, dynamic=True)(x), ((x * x + 1) * 3).sum(1))
print("right")
