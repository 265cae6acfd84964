"""How compiling grows with the depth of a nest of loops, and the interpreter's memory with a loop's trips.

Both should follow the source: each level of a nest adds the same, and more trips add nothing. It needs no GPU.
"""

import os
import runpy
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from treadle.targets.dialects import dialect_of

HEAD = """
import treadle, treadle.language as tl
@treadle.jit
def kernel(x, y, out, n):
    at, side = tl.arange(0, 1024), tl.arange(0, 64)
    tile, row, total = side[:, None] * 64 + side[None, :], tl.zeros((1024,), tl.float32), tl.zeros((64, 64), tl.float32)
"""
TAIL = "    tl.store(out + at, row)\n    tl.store(out + 1024 + tile, total)\n"
LOAD = "row += tl.load(x + INDEX * 1024 + at)"
STORE = "tl.store(out + INDEX * 1024 + at, row + tl.sum(row))"
DOT = "total = tl.dot(tl.load(y + INDEX * 4096 + tile), tl.load(y + INDEX * 64 + tile), total)"
NESTS = {"loads": ([LOAD], []), "loads and stores": ([LOAD, STORE], []), "loads around a dot": ([LOAD], [DOT])}


def nest(folder, depth, at_each_level, innermost):
    lines = []
    for level in range(depth):
        index, indent = f"({' + '.join(f'i{outer}' for outer in range(level + 1))})", "    " * (level + 1)
        body = at_each_level + innermost if level == depth - 1 else at_each_level
        lines += [f"{indent}for i{level} in range(n):", *(f"{indent}    {s.replace('INDEX', index)}" for s in body)]
    path = Path(tempfile.mkdtemp(dir=folder), "nest.py")
    path.write_text(HEAD + "\n".join(lines) + "\n" + TAIL)
    return runpy.run_path(str(path))["kernel"]


def compiled(kernel, target):
    """Its seconds, with the assembler's, and its instructions."""
    os.environ["TREADLE_TARGET"] = target
    x, start = np.zeros(64, np.float32), time.perf_counter()
    binary = kernel.warmup(x, x.astype(np.float16), x.copy(), 5, grid=(1,)).binary
    seconds, kind_of = time.perf_counter() - start, dialect_of(target).kind_of
    words = (line.split()[0] for line in binary.assembly.split("\n") if line.strip())
    return seconds, sum(bool(kind_of(word)) for word in words if word[0] not in "./;$")


def peak_megabytes(kernel, trips):
    os.environ["TREADLE_TARGET"] = "cpu"
    x = np.zeros(1024 * trips + 8192, np.float32)
    arguments = x, np.zeros(4096 * trips + 8192, np.float16), x.copy(), trips
    kernel[(1,)](*arguments[:3], 1)
    tracemalloc.start()
    kernel[(1,)](*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE_DIR"] = folder
        depths = (2, 4, 6, 8, 10)
        print(f"| Nest | Target | {' | '.join(f'{depth} deep' for depth in depths)} |\n|{'-|' * (2 + len(depths))}")
        for target in "sm90", "sm80", "gfx942":
            compiled(nest(folder, 1, [LOAD], []), target)  # which imports the back end
            for name, statements in NESTS.items():
                cells = ["{:.2f} s, {}".format(*compiled(nest(folder, d, *statements), target)) for d in depths]
                print(f"| {name} | {target} | {' | '.join(cells)} |", flush=True)
        loop = nest(folder, 1, [LOAD, STORE], [DOT])
        print(*(f"{trips} trips take {peak_megabytes(loop, trips):.2f} MB" for trips in (200, 2000)), sep="; ")


if __name__ == "__main__":
    main()
