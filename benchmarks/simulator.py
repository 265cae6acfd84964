"""How long the simulator takes, with checks on, and how its time and memory grow: `python benchmarks/simulator.py`."""

import os
import time
import tracemalloc

import ml_dtypes
import numpy as np

import treadle

treadle.install()
from yardstick.kernels import matmul  # noqa: E402

TILE = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 3}


def measure(programs, k):
    """Seconds of processor time, the best of three, and the peak of memory that a launch allocates."""
    m, n, random = 128 * programs, 128, np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((m, k), (n, k)))
    c = np.zeros((m, n), np.float32)

    def launch():
        start = time.process_time()
        matmul[(programs,)](a, b, c, m, n, k, k, 1, 1, k, n, 1, **TILE)
        return time.process_time() - start

    launch()  # compiles and decodes
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-2)
    seconds = min(launch() for _ in range(3))
    tracemalloc.start()
    launch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


if __name__ == "__main__":
    print("| Target | Programs | K | Time | Peak memory |\n|-|-|-|-|-|")
    for target in ("sm90", "sm80"):
        os.environ["TREADLE_TARGET"] = target
        for programs, k in ((1, 512), (10, 512), (1, 5120)):
            seconds, peak = measure(programs, k)
            print(f"| {target} | {programs} | {k} | {seconds:.2f} s | {peak / 1e6:.1f} MB |", flush=True)
