"""Conversion and rounding on NumPy arrays, with a GPU's results. Callers silence NumPy's floating-point warnings."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from treadle.ir import DType, types

Array = Any  # an ndarray or a NumPy scalar

_FLOATS: dict[DType, type[np.generic]] = {
    types.e4m3: ml_dtypes.float8_e4m3fn,
    types.e5m2: ml_dtypes.float8_e5m2,
    types.e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    types.e5m2fnuz: ml_dtypes.float8_e5m2fnuz,
    types.bf16: ml_dtypes.bfloat16,
}
_FP8_LARGEST = {types.e4m3: 448, types.e5m2: 57344, types.e4m3fnuz: 240, types.e5m2fnuz: 57344}


@cache
def numpy_type(dtype: DType) -> np.dtype[Any]:
    """How elements of `dtype` are held. A pointer is an int64."""
    name = {"bool": "bool", "ptr": "int64"}.get(dtype.kind, f"{dtype.kind}{dtype.bits}")
    return np.dtype(_FLOATS[dtype]) if dtype in _FLOATS else np.dtype(name)


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _to_odd(nearest: Array, error: Array) -> Array:
    """Turn a rounding to nearest into one to odd, given `error` = exact - nearest.

    Rounding that result again, to a type with two bits fewer or less, is the same as rounding once.
    """
    bits = bits_of(np.asarray(nearest))
    inexact = ((error > 0) | (error < 0)) & np.isfinite(nearest)
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((bits - overshot.astype(bits.dtype)) | inexact.astype(bits.dtype)).view(nearest.dtype)


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _widen(x: Array) -> Array:
    """`x` in float64, rounded to odd if it is a 64-bit integer that does not fit."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 8:
        return x.astype(np.float64)
    low = x & x.dtype.type(0xFFFF_FFFF)
    return _to_odd(*_exact_sum((x - low).astype(np.float64), low.astype(np.float64)))


def _to_integer(x: Array, dtype: DType) -> Array:
    """Truncate and saturate, with 0 for a NaN. Narrow types take the low bits of the 32-bit result."""
    wide = dtype if dtype.bits >= 32 else types.i32
    low, high = wide.limits
    x = np.nan_to_num(x.astype(np.float64))
    inside = np.clip(x, low, math.nextafter(high + 1, 0)).astype(numpy_type(wide))
    return np.where(x >= float(high + 1), numpy_type(wide).type(high), inside).astype(numpy_type(dtype))[()]


def convert(x: Array, dtype: DType, rounding: str | None = None) -> Array:
    """The IR's `cast`. Floats round once, to nearest even or (with "rtz") toward zero, and saturate in fp8."""
    target = numpy_type(dtype)
    if not dtype.is_float:
        return x.astype(target) if x.dtype.kind in "biu" else _to_integer(x, dtype)
    if dtype not in _FLOATS and rounding != "rtz" and x.dtype.kind in "biuf":
        return x.astype(target)
    if x.dtype.itemsize <= 2 or x.dtype == np.float32:
        exact = single = x.astype(np.float32)
    else:  # ml_dtypes would round twice
        exact = _widen(x)
        single = exact.astype(np.float32)
        if dtype.bits < 32:
            single = _to_odd(single, exact - single)
    if dtype.bits == 8:
        largest = np.float32(_FP8_LARGEST[dtype])
        single = np.clip(single, -largest, largest)
    nearest = single.astype(target)
    return _toward_zero(nearest, exact, dtype) if rounding == "rtz" else nearest


def _toward_zero(nearest: Array, exact: Array, dtype: DType) -> Array:
    """Turn a rounding to nearest into one toward zero: where it went outward, take the next smaller magnitude."""
    bits = bits_of(nearest)
    went_outward = np.abs(nearest.astype(exact.dtype)) > np.abs(exact)
    bits = bits - went_outward.astype(bits.dtype)
    if dtype in (types.e4m3fnuz, types.e5m2fnuz):  # their -0 would be the NaN
        bits = np.where((bits == 0x80) & ~np.isnan(exact), np.uint8(0), bits)[()]
    return bits.view(nearest.dtype)


def round_to(value: float, dtype: DType) -> float:
    """The number of a float type that is nearest to `value`."""
    with np.errstate(all="ignore"):
        return float(convert(np.float64(value), dtype))


def truncate_tf32(x: Array) -> Array:
    """What a tensor core reads of an f32: the top 10 bits of its fraction."""
    return (bits_of(x) & np.uint32(0xFFFF_E000)).view(np.float32)


def _fma64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma(a: Array, b: Array, c: Array, dtype: DType) -> Array:
    """a * b + c with one rounding."""
    if dtype is not types.f64:  # the product is exact in float64
        return convert(_to_odd(*_exact_sum(_widen(a) * _widen(b), _widen(c))), dtype)
    # Boldo and Melquiond's emulation is exact away from the ends of the exponent range. Fractions do the rest.
    a, b, c = np.broadcast_arrays(a, b, c)
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    product = a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, rest = _exact_sum(c, product)
    result = np.array(total + _to_odd(*_exact_sum(rest, error)))
    risky = ~(np.isfinite(result) & (np.abs(product) > 2.0**-900) & (result != 0))
    result[risky] = [_fma64(*row) for row in zip(*(x[risky].tolist() for x in (a, b, c)), strict=True)]
    return result[()]


def from_e2m1(packed: Array) -> Array:
    """The two numbers in each byte, low half first, along the last axis."""
    halves = np.stack([packed & 0xF, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    return halves.view(ml_dtypes.float4_e2m1fn).astype(np.float64)


def microscaled(stored: Array, scales: Array) -> Array:
    """Each scale is for a group of numbers along the last axis. Bytes stand for pairs of e2m1, or for e8m0 scales."""
    numbers = from_e2m1(stored) if stored.dtype == np.uint8 else stored.astype(np.float64)
    factors = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
    scaled: Array = numbers * factors.astype(np.float64).repeat(numbers.shape[-1] // scales.shape[-1], axis=-1)
    return scaled


def multiply_high(a: Array, b: Array) -> Array:
    """The high half of the product of two integers that are read as unsigned."""
    x, y = bits_of(a).astype(np.uint64), bits_of(b).astype(np.uint64)
    width = a.dtype.itemsize * 8
    if width < 64:
        return (x * y >> np.uint64(width)).astype(a.dtype)
    half, low = np.uint64(32), np.uint64(0xFFFF_FFFF)
    x_high, x_low = x >> half, x & low
    y_high, y_low = y >> half, y & low
    middle = x_high * y_low + ((x_low * y_low) >> half)
    carry = (x_low * y_high + (middle & low)) >> half
    return (x_high * y_high + (middle >> half) + carry).astype(a.dtype)
