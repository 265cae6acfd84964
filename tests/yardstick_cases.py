"""The yardstick's kernels at small sizes: `CASES[name](device).check(**options)` launches one and checks its result.

With the device "cpu", TREADLE_TARGET chooses between the interpreter and the simulator. The tiles are the smallest
that take the same paths through the compiler as the full-size ones.
"""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import treadle
from treadle import cdiv, next_power_of_2
from treadle.tools.tensor_descriptor import TensorDescriptor

treadle.install()
_spec = importlib.util.spec_from_file_location("kernels", Path(__file__).parents[1] / "benchmarks/yardstick/kernels.py")
kernels = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(kernels)

LOG2E = math.log2(math.e)


@dataclass
class Case:
    launch: Callable  # takes constexprs and options, and returns the compiled kernel
    config: dict
    outputs: list
    expected: list
    tolerance: float = 1e-2  # of the error's norm, relative to the result's

    def check(self, **overrides):
        for output in self.outputs:
            output.fill_(math.nan)
        kernel = self.launch(**{**self.config, **overrides})
        for output, expected in zip(self.outputs, self.expected, strict=True):
            error = ((output.cpu().double() - expected).norm() / expected.double().norm()).item()
            assert error <= self.tolerance, f"relative error {error:.2g}"
        return kernel


def normal(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def blank(device, *shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=device)


def tiles(bm, bn, bk, warps=4, stages=3):
    return {"BM": bm, "BN": bn, "BK": bk, "num_warps": warps, "num_stages": stages}


def matmul(m, n, k, config, device, dtype=torch.bfloat16, weights_by_row=True):
    a, b = normal((m, k), (n, k) if weights_by_row else (k, n), dtype=dtype)
    b = b.T if weights_by_row else b
    expected, c = a.double() @ b.double(), blank(device, m, n)
    a, b = on(device, a, b)

    def launch(**cfg):
        grid = (cdiv(m, cfg["BM"]) * cdiv(n, cfg["BN"]),)
        return kernels.matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), **cfg)

    return Case(launch, config, [c], [expected])


def matmul_descriptors(m, n, k, device):
    a, b = normal((m, k), (n, k))
    c = blank(device, m, n)

    def launch(**cfg):
        bm, bn, bk = cfg["BM"], cfg["BN"], cfg["BK"]
        views = map(TensorDescriptor.from_tensor, (*on(device, a, b), c), ([bm, bk], [bn, bk], [bm, bn]))
        return kernels.matmul_descriptors[(2,)](*views, m, n, k, 2, **cfg)

    return Case(launch, tiles(64, 64, 64), [c], [a.double() @ b.double().T])


def swiglu(m, n, k, device):
    x, gate, up = normal((m, k), (n, k), (n, k))
    gate, up, out = gate / 16, up / 16, blank(device, m, n)

    def launch(**cfg):
        grid = (cdiv(m, cfg["BM"]) * cdiv(n, cfg["BN"]),)
        return kernels.swiglu[grid](*on(device, x, gate, up), out, m, n, k, **cfg)

    expected = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    return Case(launch, tiles(64, 64, 64), [out], [expected])


def matmul_int4(m, n, k, device):
    x, scales = normal((m, k), (k // 128, n), dtype=torch.float16)
    scales, out = scales / 16, blank(device, m, n, dtype=torch.float16)
    nibbles = torch.randint(16, (k // 8, 8, n), generator=torch.Generator().manual_seed(0))
    packed = (nibbles << 4 * torch.arange(8)[:, None]).sum(1).to(torch.int32)
    weights = (nibbles.view(k, n) - 8).half() * scales.repeat_interleave(128, 0)

    def launch(**cfg):
        grid = (cdiv(n, cfg["BN"]), cdiv(m, cfg["BM"]))
        return kernels.matmul_int4[grid](*on(device, x, packed, scales), out, m, n, k, **cfg)

    return Case(launch, tiles(16, 32, 128, 4, 4), [out], [x.double() @ weights.double()])


def attention(heads, s, d, causal, device):
    q, k, v = normal(*[(heads, s, d)] * 3)
    out, lse = blank(device, heads, s, d), blank(device, heads, s, dtype=torch.float32)
    scores = q.double() @ k.double().mT / d**0.5
    if causal:
        scores = scores.masked_fill(torch.ones(s, s, dtype=torch.bool).triu(1), -math.inf)

    def launch(**cfg):
        grid = (s // cfg["BM"], heads)
        return kernels.attention[grid](*on(device, q, k, v), out, lse, s, LOG2E / d**0.5, d, causal, **cfg)

    config = {"BM": 128, "BN": 64, "num_warps": 8, "num_stages": 3}
    return Case(launch, config, [out, lse], [scores.softmax(-1) @ v.double(), scores.logsumexp(-1) * LOG2E])


def attention_dkdv(heads, s, d, device):
    q, k, v, dout = normal(*[(heads, s, d)] * 4)
    dk, dv = blank(device, heads, s, d), blank(device, heads, s, d)
    exact_k, exact_v = k.double().requires_grad_(), v.double().requires_grad_()
    scores = q.double() @ exact_k.mT / d**0.5
    out = scores.softmax(-1) @ exact_v
    lse, delta = (scores.logsumexp(-1) * LOG2E).detach().float(), (out * dout).sum(-1).detach().float()

    def launch(**cfg):
        inputs = on(device, q, k, v, dout, lse, delta)
        return kernels.attention_dkdv[(s // cfg["BN"], heads)](*inputs, dk, dv, s, LOG2E / d**0.5, d, **cfg)

    expected = list(torch.autograd.grad(out, (exact_k, exact_v), dout.double()))
    return Case(launch, {"BM": 32, "BN": 64, "num_warps": 4, "num_stages": 3}, [dk, dv], expected)


def softmax(m, n, device):
    (x,), out = normal((m, n)), blank(device, m, n)
    launch = partial(kernels.softmax[(m,)], x.to(device), out, n, next_power_of_2(n))
    return Case(launch, {}, [out], [x.double().softmax(1)])


def layer_norm(m, n, device):
    x, weight, bias = normal((m, n), n, n)
    out = blank(device, m, n)
    launch = partial(kernels.layer_norm[(m,)], *on(device, x, weight, bias), out, n, 1e-5, next_power_of_2(n))
    return Case(launch, {}, [out], [F.layer_norm(x.double(), (n,), weight.double(), bias.double())])


def log_sum_exp(m, n, device):
    (x,), out = normal((m, n)), blank(device, m, dtype=torch.float32)
    launch = partial(kernels.log_sum_exp[(m,)], x.to(device), out, n)
    return Case(launch, {"BLOCK": 1024}, [out], [x.double().logsumexp(1)], 1e-5)


def running_sum(m, n, device):
    (x,), out = normal((m, n), dtype=torch.float32), blank(device, m, n, dtype=torch.float32)
    return Case(partial(kernels.running_sum[(m,)], x.to(device), out, n), {}, [out], [x.double().cumsum(1)], 1e-5)


def transpose(m, n, device):
    (x,), out = normal((m, n)), blank(device, n, m)

    def launch(**cfg):
        return kernels.transpose[(m // cfg["BM"], n // cfg["BN"])](x.to(device), out, m, n, **cfg)

    return Case(launch, {"BM": 64, "BN": 64}, [out], [x.T.double()], 0.0)


def add(n, device):
    x, y = normal(n, n, dtype=torch.float32)
    out = blank(device, n, dtype=torch.float32)

    def launch(**cfg):
        return kernels.add[(cdiv(n, cfg["BLOCK"]),)](*on(device, x, y), out, n, **cfg)

    return Case(launch, {"BLOCK": 1024}, [out], [x + y], 0.0)


CASES = {
    "matmul-weights-by-column": partial(matmul, 128, 128, 320, tiles(64, 64, 64), weights_by_row=False),
    "matmul": partial(matmul, 256, 128, 320, tiles(128, 128, 64, 8)),
    "matmul-short-k": partial(matmul, 192, 192, 64, tiles(64, 64, 64, 4, 4)),
    "matmul-ragged": partial(matmul, 100, 120, 200, tiles(64, 64, 64)),
    "matmul-fp8": partial(matmul, 128, 64, 512, tiles(64, 64, 128), dtype=torch.float8_e4m3fn),
    "matmul-decode": partial(matmul, 16, 128, 768, tiles(16, 64, 128, 4, 5)),
    "matmul-int4": partial(matmul_int4, 16, 64, 640),
    "matmul-descriptors": partial(matmul_descriptors, 192, 104, 200),
    "swiglu": partial(swiglu, 100, 128, 256),
    "attention-d128": partial(attention, 1, 256, 128, False),
    "attention-d128-causal": partial(attention, 1, 256, 128, True),
    "attention-d64-causal": partial(attention, 2, 256, 64, True),
    "attention-dkdv": partial(attention_dkdv, 1, 128, 128),
    "softmax": partial(softmax, 3, 1024),
    "softmax-odd-width": partial(softmax, 9, 1027),
    "layer-norm": partial(layer_norm, 3, 1280),
    "log-sum-exp": partial(log_sum_exp, 3, 3001),
    "running-sum": partial(running_sum, 2, 1024),
    "transpose": partial(transpose, 128, 192),
    "add": partial(add, 3000),
}
