"""A plain Triton matmul, autotuned. It runs on the GPU if torch has one, and otherwise on NumPy arrays.

treadle run examples/matmul.py
treadle run --target sm90 examples/matmul.py    # with no GPU: simulates Hopper's code
"""

import importlib.util

import numpy as np
import triton
import triton.language as tl


@triton.autotune(
    [
        triton.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8),
        triton.Config({"BM": 128, "BN": 256, "BK": 64}, num_warps=8),
        triton.Config({"BM": 64, "BN": 64, "BK": 64}, num_warps=4),
    ],
    key=["M", "N", "K"],
)
@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for k0 in range(0, K, BK):
        ks = k0 + tl.arange(0, BK)
        x = tl.load(a + rows * K + ks[None, :], mask=(rows < M) & (ks[None, :] < K), other=0.0)
        y = tl.load(b + ks[:, None] * N + cols, mask=(ks[:, None] < K) & (cols < N), other=0.0)
        acc = tl.dot(x, y, acc)
    tl.store(c + rows * N + cols, acc.to(tl.float16), mask=(rows < M) & (cols < N))


def multiply(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    return matmul[lambda meta: (triton.cdiv(n, meta["BN"]), triton.cdiv(m, meta["BM"]))](a, b, c, m, n, k)


def main():
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    on_gpu = torch is not None and torch.cuda.is_available()
    size = 4096 if on_gpu else 200
    a, b, c = np.random.default_rng(0).standard_normal((3, size, size)).astype(np.float16)
    expected = a[:64].astype(np.float32) @ b.astype(np.float32)
    if on_gpu:
        a, b, c = (torch.from_numpy(array).cuda() for array in (a, b, c))

    kernel = multiply(a, b, c)
    error = np.linalg.norm(np.array(c[:64].tolist()) - expected) / np.linalg.norm(expected)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{size}x{size} matmul for the target {kernel.metadata.target.name}, on {where}: relative error {error:.1e}")
    print(f"configuration: {matmul.best_config}")
    if on_gpu:
        print(f"{2 * size**3 / triton.testing.do_bench(lambda: multiply(a, b, c)) / 1e9:.0f} TFLOP/s")
    assert error < 1e-3


if __name__ == "__main__":
    main()
