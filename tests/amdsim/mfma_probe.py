"""Runs one MFMA on matrices that are laid out in registers by someone else's rule."""

from itertools import pairwise

import ml_dtypes
import numpy as np
from waves import framed, launch

DTYPES = {"f16": "f2", "f32": "f4", "xf32": "f4", "f64": "f8", "i8": "i1", "i32": "i4", "bf16": ml_dtypes.bfloat16}
EIGHT_BITS = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}


def multiplies(chip, opcode, types, shape, place):
    """Whether D = A B + C, where `place(matrix, block, row, column)` is an element's lane and its position there."""
    (blocks, side, depth), random = shape, np.random.default_rng(0)
    sizes = {"a": (side, depth), "b": (depth, side), "c": (side, side)}
    matrices = {name: random.integers(-4, 5, (blocks, *size)) for name, size in sizes.items()}
    matrices["d"] = matrices["a"] @ matrices["b"] + matrices["c"]
    words = {}
    for (name, matrix), type in zip(matrices.items(), (*types, types[2]), strict=True):
        held = np.zeros((64, matrix.size // 64), (DTYPES | EIGHT_BITS.get(chip, {}))[type])
        for index, value in np.ndenumerate(matrix):
            held[place(name, *index)] = value
        words[name] = held.view(np.uint32).T
    source, found = (
        np.ascontiguousarray(np.concatenate([words[name] for name in "abc"])),
        np.zeros(words["d"].shape, "u4"),
    )
    ends = 8 + np.cumsum([0, *(len(words[name]) for name in "abc")])
    a, b, c = (f"v[{start}:{end - 1}]" for start, end in pairwise(ends))
    lines = [f"global_load_dword v{8 + row}, v1, s[4:5] offset:{256 * row}" for row in range(len(source))]
    lines += ["s_waitcnt vmcnt(0)", f"{opcode} a[0:{len(found) - 1}], {a}, {b}, {c}"]
    lines += [f"global_store_dword v1, a{row}, s[6:7] offset:{256 * row}" for row in range(len(found))]
    launch(framed("\n".join(lines), chip), chip, [source, found])
    return (found == words["d"]).all()
