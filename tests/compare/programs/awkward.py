"""Launches that need care, on the CPU. Their results are checked: repeating one must not change them."""

import multiprocessing

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import load
from triton.language.extra.libdevice import tanh


@triton.jit
def doubled(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * 2)


@triton.jit
def overlapping(source, destination):
    at = tl.arange(0, 8)
    tl.store(destination + at, tl.load(source + at) + 1)
    tl.store(source + at, tl.load(destination + at) + 1)


@triton.jit
def through_table(table, out, WRITES: tl.constexpr):
    pointer = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(pointer if WRITES else out, tl.load(pointer) + 1)


@triton.jit
def to_cache(cache):
    tl.store(cache, tl.load(cache) + 1)


@triton.jit
def printing(x):
    tl.device_print("once", tl.load(x))


@triton.jit
def with_assembly(x):
    tl.store(x, tl.inline_asm_elementwise("add.s32 $0, $1, 1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


@triton.jit
def in_bf16(a, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tile = tl.load(a + at)
    tl.store(out + at, tl.dot(tile * tile + 1, -tile).to(tl.float8e4nv))


@triton.jit
def with_library(x, scale):
    at = tl.arange(0, 8)
    tl.store(x + at, tanh(load(x + at) * scale.to(tl.float32)))


@triton.jit
def in_a_child(x):
    tl.store(x, 1)


x = torch.ones(8)
for _ in range(5):
    doubled[(1,)](x, 8)
assert x.tolist() == [32] * 8
for size in 1, 2, 4:
    doubled[(1,)](x, size)

pool = np.zeros(16, np.float32)
overlapping[(1,)](pool[4:], pool[4:].view())
assert pool.tolist() == [0] * 4 + [2] * 8 + [0] * 4

cell, out = torch.zeros(1), torch.zeros(1)
for writes in True, False:
    through_table[(1,)](torch.tensor([cell.data_ptr()]), out, writes)
assert (cell.item(), out.item()) == (1, 2)

cache = torch.zeros(1 << 20)
to_cache[(1,)](cache[:1])
count = torch.zeros(1, dtype=torch.int32)
with_assembly[(1,)](count)
assert cache[0] == count == 1
printing[(1,)](count)
in_bf16[(1,)](torch.linspace(-4, 4, 256).bfloat16(), torch.empty(256, dtype=torch.float8_e4m3fn))
with_library[(1,)](torch.linspace(-1, 1, 8), 0.3)

child = multiprocessing.get_context("fork").Process(target=lambda: in_a_child[(1,)](np.zeros(1)))
child.start()
child.join()
print("right")
