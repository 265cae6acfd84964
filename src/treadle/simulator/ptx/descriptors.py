"""The operands that `wgmma` and `tcgen05.mma` read from shared memory, each through a descriptor of 64 bits."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from treadle.simulator.code import Array
from treadle.simulator.memory import SharedMemory
from treadle.simulator.ptx.matrices import widener
from treadle.simulator.ptx.tensor_maps import CHUNK, swizzle

DEPTH_BYTES = 32  # of one instruction, along K


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, rows: int, mn_major: bool, element_bytes: int) -> Array:
    """The shared addresses of an operand of `rows` by K: by row and then along K, or if `mn_major` the other way.

    A descriptor has a start and two strides, "leading" and "stride". Eight runs of one swizzle's width (with no
    swizzle, of one chunk) follow each other in memory, and the strides lead from one such atom to the next.
    """
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    swizzle_bytes = (0, 128, 64, 32)[descriptor >> 62]
    run = swizzle_bytes or CHUNK
    if mn_major:
        k, chunk = np.indices((DEPTH_BYTES // element_bytes, rows * element_bytes // CHUNK))
        along_k, along_rows = (stride, leading) if swizzle_bytes else (leading, stride)
        offsets = k % 8 * run + k // 8 * along_k + chunk * CHUNK % run + chunk * CHUNK // run * along_rows
    else:
        row, chunk = np.indices((rows, DEPTH_BYTES // CHUNK))
        offsets = row % 8 * run + row // 8 * stride + chunk * (CHUNK if swizzle_bytes else leading)
    return swizzle(start + offsets.ravel(), swizzle_bytes, descriptor >> 49 & 7)


def read_operand(shared: SharedMemory, chunks: Array, type: str, rows: int, mn_major: bool) -> Array:
    """Its values, as `rows` by K."""
    values = widener(type)(shared.load(chunks, CHUNK))
    return values.reshape(-1, rows).T if mn_major else values.reshape(rows, -1)
