"""Float formats, and arithmetic that rounds once, in any direction.

Narrow formats are computed in float64 and rounded to odd: an inexact result keeps its last bit set, so that the
second rounding, to the format, gives what a single one would.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import ml_dtypes
import numpy as np

from treadle.simulator.code import Array

Direction = Literal["even", "away", "zero", "down", "up"]

TO_INTEGER: dict[Direction, Callable[[Array], Array]] = {
    "even": np.rint,
    "away": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
}


class Format:
    """A float format. Values are held as bits, in unsigned integers."""

    def __init__(self, dtype: Any, fraction_bits: int | None = None) -> None:
        facts = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        self.dtype = np.dtype(dtype)
        self.bits = np.dtype(f"u{self.dtype.itemsize}")
        self.fraction_bits = int(fraction_bits or facts.nmant)
        self.min_exponent, self.tiny = int(facts.minexp), float(facts.tiny)
        self.largest = (
            float(facts.max) if fraction_bits is None else (2 - 2.0**-fraction_bits) * 2.0 ** (facts.maxexp - 1)
        )
        self.native = fraction_bits is None and dtype in (np.float16, np.float32, np.float64)
        self.table: Array | None = None
        if self.dtype.itemsize <= 2:
            with np.errstate(invalid="ignore"):
                self.table = np.arange(256**self.dtype.itemsize, dtype=self.bits).view(dtype).astype(np.float64)

    def widen(self, bits: Array) -> Array:
        """The exact values, as float64."""
        return bits.view(self.dtype).astype(np.float64) if self.table is None else self.table.take(bits)

    def round(self, values: Array, direction: Direction = "even", saturate: bool = False) -> Array:
        """The bits for float64 `values`. With `saturate`, what is too large becomes the largest finite value."""
        if saturate:
            values = values.clip(-self.largest, self.largest)
        if not (self.native and direction == "even"):
            step = np.maximum(np.frexp(values)[1] - 1, self.min_exponent) - self.fraction_bits
            rounded = np.ldexp(TO_INTEGER[direction](np.ldexp(values, -step)), step)
            if direction in ("zero", "down", "up"):
                low = -np.inf if direction == "down" else -self.largest
                high = np.inf if direction == "up" else self.largest
                rounded = np.where(np.isinf(values), values, rounded.clip(low, high))
            values = rounded
        return values.astype(self.dtype).view(self.bits)

    def flush(self, values: Array) -> Array:
        """`values`, with what is subnormal in this format turned into a zero of the same sign."""
        flushed: Array = np.where(np.abs(values) < self.tiny, np.copysign(0.0, values), values)
        return flushed


F16, BF16, F32, F64 = map(Format, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
TF32 = Format(np.float32, fraction_bits=10)
E4M3, E5M2 = Format(ml_dtypes.float8_e4m3fn), Format(ml_dtypes.float8_e5m2)


def to_odd(rounded: Array, error: Array) -> Array:
    """Round to odd, given the float64 nearest to each exact value, and the sign of what that leaves out."""
    inexact = (np.abs(error) > 0) & np.isfinite(rounded)
    if not np.count_nonzero(inexact):
        return rounded
    even = rounded.view(np.int64) & 1 == 0
    return np.where(inexact & even, np.nextafter(rounded, error * np.inf), rounded)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: Array, b: Array, direction: Direction = "even") -> Array:
    """`a + b` in float64, rounded to odd. `direction` decides only the sign of an exact zero."""
    return -to_odd(*_two_sum(-a, -b)) if direction == "down" else to_odd(*_two_sum(a, b))


def odd_integer(integers: Array) -> Array:
    """Integers of any width as float64, rounded to odd."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    return odd_sum((integers >> 32).astype(np.float64) * 2.0**32, (integers & 0xFFFFFFFF).astype(np.float64))


def fma64(a: Array, b: Array, c: Array, direction: Direction = "even") -> Array:
    """`a * b + c` of float64, rounded once (Boldo and Melquiond's sum of an exact product, where that holds)."""
    product = a * b
    moderate = all(np.abs(np.frexp(x)[1]).max() < 400 for x in (a, b, c)) and np.isfinite(product + c).all()
    if direction != "even" or not moderate:
        # A product that overflows on its own must not turn an infinite addend into NaN.
        guess = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, odd_sum(product, c, direction))
        return exactly(lambda x, y, z: x * y + z, guess, direction, a, b, c)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    rest = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    high, low = _two_sum(c, product)
    tail = odd_sum(low, rest)
    return np.where(tail == 0, high, high + tail)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def exactly(operation: Callable[..., Fraction], guess: Array, direction: Direction, *operands: Array) -> Array:
    """A float64 operation in rational arithmetic, lane by lane. `guess` stands for infinities, NaN and exact zeros."""
    results = guess.copy()
    for lane, values in enumerate(zip(*(operand.tolist() for operand in operands), strict=True)):
        try:
            exact = operation(*map(Fraction, values))
        except (OverflowError, ValueError, ZeroDivisionError):
            continue
        if exact:
            results[lane] = _round_fraction(exact, direction)
    return results


def _round_fraction(exact: Fraction, direction: Direction) -> float:
    sign = 1 if exact > 0 else -1
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = sign * math.inf
    toward = {"zero": -sign, "down": -1, "up": 1}.get(direction, 0)
    if math.isinf(nearest):
        return sign * sys.float_info.max if toward == -sign else nearest
    return math.nextafter(nearest, toward * math.inf) if (exact - Fraction(nearest)) * toward > 0 else nearest
