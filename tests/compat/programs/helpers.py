"""A library's module, from which the kernels of `varied.py` take things of many kinds."""

import triton
import triton.language as tl

OFFSET = tl.constexpr(2)
WIDE = tl.constexpr(tl.float32)


@triton.jit
def shifted(x, by: tl.constexpr = OFFSET):
    return x + by


@triton.constexpr_function
def is_single(dtype):
    return dtype == tl.float32


@triton.constexpr_function
def factor(dtype):
    return 3 if is_single(dtype) else 5


@tl.core._aggregate
class Window:
    pointers: tl.tensor

    @triton.constexpr_function
    def __init__(self, pointers):
        self.pointers = pointers

    @triton.jit
    def read(self):
        return tl.load(self.pointers)
