"""Kernels that make Triton 3.9 emit what plain ones do not: its own roles, and each shape of a move to tensor memory.

`simulator_on_triton.py` runs them. A product goes through the tensor cores between a store and a load, so a shape that
the simulator misread in both directions alike would still give wrong values.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def specialised(a, b, c, TILES, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    for tile in tl.range(TILES, flatten=True, warp_specialize=True):
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(K // BK):
            total = tl.dot(a.load([tile * BM, step * BK]), b.load([0, step * BK]).T, total)
        c.store([tile * BM, 0], total)


@gluon.jit
def offsets_in(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def moves(a, b, c, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, SHAPE: gl.constexpr):
    """c += a @ b.T, where a and c go to tensor memory and c comes back, all in one SHAPE."""
    dtype: gl.constexpr = a.dtype.element_ty
    left = blackwell.allocate_tensor_memory(dtype, [M, K], blackwell.TensorMemoryLayout([M, K], col_stride=1))
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, N], blackwell.TensorMemoryLayout([M, N], col_stride=1))
    of_sums: gl.constexpr = sums.get_reg_layout(instr_variant=SHAPE)
    left.store(gl.load(a + offsets_in(M, K, left.get_reg_layout(instr_variant=SHAPE))))
    sums.store(gl.load(c + offsets_in(M, N, of_sums)))
    rows = gl.load(b + offsets_in(N, K, gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])))
    right = gl.allocate_shared_memory(dtype, [N, K], gl.NVMMASharedLayout.get_default_for([N, K], dtype), rows)
    done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(done, count=1)
    fence_async_shared()
    gl.barrier()
    blackwell.tcgen05_mma(left, right.permute((1, 0)), sums, mbarriers=[done])
    mbarrier.wait(done, 0)
    gl.store(c + offsets_in(M, N, of_sums), sums.load(of_sums))


def whole_numbers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check_specialised(kernels):
    a, b, c = whole_numbers(3 * 128, 320), whole_numbers(64, 320), torch.zeros(3 * 128, 64)
    views = map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [64, 64], [128, 64]))
    kernels.specialised[(1,)](*views, 3, 320, 128, 64, 64, num_stages=2)
    assert torch.equal(c, a.float() @ b.float().T)


def check_moves(shape, rows, warps, dtype, kernels):
    columns, depth = rows // 4, 128 // dtype.itemsize
    a, b = whole_numbers(rows, depth, dtype=dtype), whole_numbers(columns, depth, dtype=dtype)
    c = whole_numbers(rows, columns, dtype=torch.float32)
    expected = c + a.float() @ b.float().T
    kernels.moves[(1,)](a, b, c, rows, columns, depth, shape, num_warps=warps)
    assert torch.equal(c, expected)


def checks_for(target):
    checks = {"Triton's roles": check_specialised}
    for shape in ("32x32b", "16x64b", "16x128b", "16x256b") if target < "sm120" else ():
        for rows, warps, dtype in (128, 4, torch.float16), (64, 4, torch.float8_e4m3fn), (128, 8, torch.float32):
            checks[f"{shape} for {rows} rows on {warps} warps"] = partial(check_moves, shape, rows, warps, dtype)
    return checks
