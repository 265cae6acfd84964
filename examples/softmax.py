"""treadle under its own name: a softmax on NumPy arrays, then compiled for GPUs that need not be here.

python examples/softmax.py [TARGET ...]    # such as sm90 gfx942
"""

import sys

import numpy as np

import treadle
import treadle.language as tl


@treadle.jit
def softmax(x, out, N, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + cols
    row = tl.load(x + at, mask=cols < N, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), mask=cols < N)


x = np.random.default_rng(0).standard_normal((8, 1000), np.float32)
out = np.empty_like(x)
softmax[(len(x),)](x, out, x.shape[1], BLOCK=treadle.next_power_of_2(x.shape[1]))
np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
print("softmax matches NumPy's")

source = treadle.ASTSource(softmax, {"x": "*fp32", "out": "*fp32", "N": "i32"}, {"BLOCK": 1024})
for target in sys.argv[1:]:
    kernel = treadle.compile(source, target)
    image = kernel.asm["cubin" if target.startswith("sm") else "hsaco"]
    print(f"{target}: {len(image)} bytes of code, {kernel.n_regs} registers, {kernel.metadata.shared} bytes shared")
