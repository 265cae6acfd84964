"""Times the front end in CPU time: on the yardstick's attention, as unrolling and tiles grow, and at its limits.

python benchmarks/frontend.py
"""

import resource
import sys
import time
import tracemalloc
from pathlib import Path

import treadle
import treadle.language as tl
from treadle.abi.options import Options
from treadle.frontend import build_function

MEMORY_CAP = 2 << 30


@treadle.jit
def unrolled(x, out, STEPS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in tl.static_range(STEPS):
        total += tl.exp(tl.load(x + step * BLOCK + at, mask=at < 100))
    tl.store(out + at, total)


@treadle.jit
def doubling(x, DEPTH: tl.constexpr):
    if DEPTH > 0:
        doubling(x, DEPTH - 1)
        doubling(x, DEPTH - 1)


def build(kernel, arguments):
    start = time.process_time()
    try:
        outcome = f"{sum(1 for _ in build_function(kernel, arguments, Options()).walk())} ops"
    except treadle.CompilationError:
        outcome = "Refused"
    return time.process_time() - start, outcome


def report(label, kernel, repeats=5, **arguments):
    seconds, outcome = min(build(kernel, arguments) for _ in range(repeats))
    tracemalloc.start()
    build(kernel, arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"| {label} | {seconds * 1e3:,.1f} ms | {peak / 1e6:.2f} MB | {outcome} |", flush=True)


def main():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    treadle.install()
    sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
    from kernels import attention

    halves, floats = tl.pointer_type(tl.bfloat16), tl.pointer_type(tl.float32)
    tensors = {**dict.fromkeys(("q", "k", "v", "out"), halves), "lse": floats, "S": tl.int32, "scale": tl.float32}
    print("| Kernel | CPU time | Peak memory | Outcome |\n|-|-|-|-|")
    report("The yardstick's causal attention", attention, 20, **tensors, D=128, CAUSAL=True, BM=128, BN=128)
    for steps, block in (16, 1024), (16, 16384), (160, 1024), (1600, 1024), (10**9, 1024), (16, 2**21):
        repeats = 5 if steps < 10**6 else 1
        report(
            f"{steps:,} unrolled steps, on {block:,} elements",
            unrolled,
            repeats,
            x=floats,
            out=floats,
            STEPS=steps,
            BLOCK=block,
        )
    for depth in 40, 1000:
        report(f"Two calls a level, {depth} deep", doubling, 1, x=floats, DEPTH=depth)


if __name__ == "__main__":
    main()
