"""Times the yardstick's matmul on the CPU, in treadle's interpreter and in Triton's.

    python benchmarks/interpreter.py [--triton-path FOLDER]...

Each side runs in a process of its own. Triton 3.6's interpreter needs NumPy before 2.4; `--triton-path` puts a folder
that holds Triton, or that NumPy, on its import path.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

SIZE, TILE, REPEATS = 512, 64, 5


def measure():
    """Print the CPU seconds of the first launch, with its compiling, and of the best later one."""
    sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
    import kernels
    import torch

    torch.manual_seed(0)
    a, b, c = (torch.randn(SIZE, SIZE).half() for _ in range(3))
    launch = kernels.matmul[((SIZE // TILE) ** 2,)]
    times = []
    for _ in range(1 + REPEATS):
        start = time.process_time()
        launch(a, b, c, SIZE, SIZE, SIZE, *a.stride(), *b.stride(), *c.stride(), BM=TILE, BN=TILE, BK=TILE)
        times.append(time.process_time() - start)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-3, atol=1e-2)
    print(times[0], min(times[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--triton-path", action="append", default=[], metavar="FOLDER")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure()
    sides = {
        "treadle": (["-m", "treadle", "run", "--target", "cpu"], {"TRITON_ALWAYS_COMPILE": "1"}),
        "Triton": ([], {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(options.triton_path)}),
    }
    print(f"{SIZE}x{SIZE}x{SIZE} matmul of f16 in {TILE}x{TILE}x{TILE} tiles")
    for name, (prefix, environment) in sides.items():
        command = [sys.executable, *prefix, __file__, "--measure"]
        first, best = map(float, subprocess.check_output(command, env=os.environ | environment).split())
        print(f"{name:8} first launch {first:.3f} s, best of {REPEATS} more {best:.3f} s")


if __name__ == "__main__":
    main()
