"""What the self-test launches, with the results that NumPy gives.

Products are of small whole numbers and of powers of two, so every order of summing gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from treadle.support.numerics import Array

_TYPES: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "int8": np.int8,
}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_TRIPS = 9  # enough for a producer, and to go round its rings
_A, _B = 1, 2  # the operands' bits in ACROSS and COMPUTED


class Case(NamedTuple):
    kernel: str  # of `kernels.py`
    grid: tuple[int, ...]
    inputs: dict[str, Array]
    keywords: dict[str, object]
    expected: Array  # in the argument `out`
    tolerance: float = 0.0

    def blank(self) -> Array:
        return np.full_like(self.expected, 12345)

    def fault(self, out: Array) -> str:
        """Empty if `out` is right."""
        wrong = np.argwhere(~np.isclose(out, self.expected, 0, self.tolerance))
        if not len(wrong):
            return ""
        first = tuple(wrong[0].tolist())
        return f"{len(wrong)} of {out.size} are wrong: at {first}, {out[first]} and not {self.expected[first]}"


def _whole_numbers(*shapes: tuple[int, int]) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(np.float64) for shape in shapes]


def product(
    types: str,
    tile: tuple[int, int],
    row_bytes: int = 128,
    warps: int = 4,
    across: int = 0,
    computed: int = 0,
    grid: tuple[int, int] = (1, 1),
    trips: int = _TRIPS,
) -> Case:
    """`types` names one for both operands, or two. A tile has `row_bytes` along k."""
    dtypes = [np.dtype(_TYPES[name]) for name in (types.split() * 2)[:2]]
    m, n, step = tile[0] * grid[0], tile[1] * grid[1], row_bytes // dtypes[0].itemsize
    a, b = _whole_numbers((m, step * max(trips, 1)), (n, step * max(trips, 1)))
    expected = a @ b.T * (-1) ** computed.bit_count() * (trips > 0)
    stored = {"a": a.T if across & _A else a, "b": b.T if across & _B else b}
    inputs = {name: matrix.astype(dtype, "C") for (name, matrix), dtype in zip(stored.items(), dtypes, strict=True)}
    sizes = {"K": step * trips, "M": m, "N": n, "BM": tile[0], "BN": tile[1], "BK": step}
    keywords = {**sizes, "ACROSS": across, "COMPUTED": computed, "num_warps": warps, "num_stages": 2}
    return Case("product", grid, inputs, dict(keywords), expected.astype(np.int32 if types == "int8" else np.float32))


def scaled_product(formats: str, tile: tuple[int, int], step: int = 128, group: int = 32, warps: int = 4) -> Case:
    """Groups of 32 numbers have an exponent, and groups of 16 an e4m3."""
    random, depth, inputs, factors = np.random.default_rng(0), step * 3, {}, []
    left, right = (formats.split() * 2)[:2]
    for name, format, rows in ("a", left, tile[0]), ("b", right, tile[1]):
        codes = random.integers(16, size=(rows, depth), dtype=np.uint8)
        exponents = random.integers(-1, 2, (rows, depth // group))
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        inputs[name] = packed if format == "e2m1" else _E2M1[codes].astype(_TYPES[format])
        scales = (exponents + 127).astype(np.uint8) if group == 32 else (2.0**exponents).astype(_TYPES["e4m3"])
        inputs[f"{name}_scales"] = scales
        factors.append(_E2M1[codes] * 2.0 ** exponents.repeat(group, axis=1))
    sizes = {"K": depth, "M": tile[0], "N": tile[1], "BK": step, "GROUP": group}
    keywords = {**sizes, "A": left, "B": right, "num_warps": warps, "num_stages": 2}
    return Case("scaled_product", (1,), inputs, dict(keywords), (factors[0] @ factors[1].T).astype(np.float32))


def attention(rows: int, warps: int, keys: int = 64 * _TRIPS, head: int = 64) -> Case:
    q, k, v = _whole_numbers((rows, head), (keys, head), (keys, head))
    weights = np.exp2(q @ k.T / head)
    expected = (weights @ v / weights.sum(1, keepdims=True)).astype(np.float32)
    inputs = {"q": q.astype(np.float16), "k": k.astype(np.float16), "v": v.astype(np.float16)}
    keywords = {"KEYS": keys, "D": head, "BM": rows, "BN": 64, "num_warps": warps, "num_stages": 2}
    return Case("attention", (1,), inputs, dict(keywords), expected, 1e-3)


def _cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for types in (*_TYPES, "e4m3 e5m2"):
        yield f"dot of {types}", partial(product, types, (128, 64))
    for row_bytes in 32, 64:
        yield f"dot with rows of {row_bytes} bytes", partial(product, "f16", (64, 32), row_bytes)
    for tile in (128, 128), (64, 32), (64, 16):
        yield f"dot of {tile[0]}x{tile[1]}, transposed", partial(product, "f16", tile, across=_A | _B)
    for types, rows in ("bf16", 128), ("f16", 64), ("tf32", 128), ("e4m3", 128):
        yield f"dot of {rows} computed rows of {types}", partial(product, types, (rows, 32), computed=_A)
    yield "dot of computed columns", partial(product, "f16", (32, 128), computed=_B)
    yield "dot of 16 rows", partial(product, "bf16", (16, 64))
    yield "dot on 2 warps", partial(product, "f16", (32, 32), warps=2)
    for tile in (128, 256), (256, 64), (64, 128):
        yield f"dot of {tile[0]}x{tile[1]} on 8 warps", partial(product, "bf16", tile, 64, warps=8)
    yield "dots of many programs", partial(product, "f16", (128, 32), 64, grid=(3, 3))
    yield "dot in a loop of no trips", partial(product, "f16", (128, 32), grid=(2, 2), trips=0)
    for formats in "e4m3", "e5m2 e4m3", "e2m1":
        yield f"scaled dot of {formats}", partial(scaled_product, formats, (128, 128))
    yield "scaled dot of 128x256 on 8 warps", partial(scaled_product, "e2m1", (128, 256), 256, warps=8)
    yield "scaled dot of nvfp4", partial(scaled_product, "e2m1", (128, 128), group=16)
    for rows, warps in (128, 4), (128, 8), (64, 4):
        yield f"attention of {rows} rows on {warps} warps", partial(attention, rows, warps)


CASES = dict(_cases())
