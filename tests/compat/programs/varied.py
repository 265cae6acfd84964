"""Kernels that name, and are given, things of many kinds. It checks their results, on a GPU if torch has one."""

from collections import namedtuple

import helpers
import numpy as np
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = tl.constexpr(DEVICE == "cuda")
Pair = namedtuple("Pair", "data scale")


@triton.jit
def shifted(x):
    """It has the name of a function in `helpers`."""
    return helpers.shifted(x) + 1


def make_named_things(extra):
    @triton.jit
    def named_things(x, out, N: tl.constexpr):
        at = tl.arange(0, N)
        window = helpers.Window(x + at)
        if ON_GPU:  # noqa: SIM108  (Triton's interpreter finds no methods)
            value = window.read().to(helpers.WIDE)
        else:
            value = tl.load(window.pointers).to(helpers.WIDE)
        tl.store(out + at, shifted(value) * helpers.factor(value.dtype) + extra)

    return named_things


@triton.jit
def given_things(pair, bits, nothing, out, flag, TYPE: tl.constexpr, FUNCTION: tl.constexpr):
    at = tl.arange(0, 16)
    value = FUNCTION(tl.load(pair.data + at).to(TYPE)) * pair.scale + tl.load(bits + at).to(TYPE)
    if nothing is None:
        tl.store(out + at, value, flag)


@triton.jit
def described(source, out):
    tile = source.load([0, 0])
    view = tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16])
    view.store([0, 0], tile * 2)


def timed_thrice(work, quantiles):
    work(), work(), work()
    return [1.0] * 3


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], ["n"], do_bench=timed_thrice)
@triton.jit
def tuned_in_place(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def main():
    checks = []
    x = torch.arange(256.0, device=DEVICE)
    out = torch.zeros(256, device=DEVICE)
    make_named_things(tl.constexpr(7))[(1,)](x.half(), out, 256)
    checks.append(torch.equal(out, (x + 3) * 3 + 7))

    bits = triton.reinterpret(torch.full((16,), -1, dtype=torch.int8, device=DEVICE), tl.uint8)
    given_things[(1,)](Pair(x[16:], 0.5), bits, None, out, True, tl.float32, shifted)
    checks.append(torch.equal(out[:16], (x[16:32] + 3) * 0.5 + 255))

    described[(1,)](TensorDescriptor.from_tensor(x.view(16, 16), [16, 16]), out)
    checks.append(torch.equal(out, x * 2))

    counts = np.zeros(40, np.int32) if DEVICE == "cpu" else torch.zeros(40, dtype=torch.int32, device=DEVICE)
    for _ in range(3):
        tuned_in_place[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](counts, 40)
    checks.append(counts.tolist() == [3] * 40)
    print("right" if all(checks) else checks, triton.jit.__module__)


if __name__ == "__main__":
    main()
