"""The elementary functions that the chip has no instruction for, and that are too common to need ROCm's library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from treadle.ir import DType, Value
from treadle.ir.types import f32, f64, i32
from treadle.support.numerics import round_to
from treadle.targets.amd.codegen.builder import AmdBuilder
from treadle.targets.amd.codegen.instructions import call, hole, type_of

_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42fefa39efp-1"), float.fromhex("0x1.abc9e3b39803fp-56")
_INVERSE_TURN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EA, 2**224)  # 1 / (2 pi)
_PIECE_BITS, _PIECES = 28, 7  # an f32 times such a piece of that number is exact in f64


def _operator(opcode: str, reflected: bool = False) -> Callable[[Number, Number | float], Number]:
    def method(self: Number, other: Number | float) -> Number:
        return self.like(other).do(opcode, self) if reflected else self.do(opcode, other)

    return method


@dataclass(frozen=True)
class Number:
    """A value of the thread IR, with Python's operators. `x.unless(x < 0, 0)` is `0 if x < 0 else x`."""

    builder: AmdBuilder
    value: Value

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div_rn"))
    __lt__, __gt__, __and__, __or__, __xor__ = map(_operator, ("lt", "gt", "and", "or", "xor"))
    __lshift__, __rshift__ = map(_operator, ("shl", "shr"))
    __rsub__, __rtruediv__ = _operator("sub", reflected=True), _operator("div_rn", reflected=True)

    def like(self, other: Number | float) -> Number:
        dtype = self.value.dtype
        if isinstance(other, Number):
            return other
        exact = round_to(other, dtype) if dtype.is_float else other
        return Number(self.builder, self.builder.const(exact, dtype))

    def do(self, opcode: str, *others: Number | float) -> Number:
        operands = [self.like(other).value for other in others]
        return Number(self.builder, self.builder.emit(opcode, self.value, *operands))

    def to(self, dtype: DType) -> Number:
        return Number(self.builder, self.builder.cast(self.value, dtype))

    def view(self, dtype: DType) -> Number:
        return Number(self.builder, self.builder.bitcast(self.value, dtype))

    def unless(self, condition: Number, other: Number | float) -> Number:
        return condition.do("select", self.like(other), self)

    def call(self, function: str, *others: Number, gives: DType | None = None, prefix: str = "@llvm.") -> Number:
        values = [x.value for x in (self, *others)]
        dtype = gives or self.value.dtype
        holes = [hole(type_of(value.dtype)) for value in values]
        text = call(type_of(dtype), function, *holes).replace("@llvm.", prefix)
        return Number(self.builder, self.builder.pure(type_of(dtype), text, dtype, *values))

    def polynomial(self, coefficients: Sequence[float]) -> Number:
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.do("fma", self, coefficient)
        return total


@cache
def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    """The polynomial that equals `function` at Chebyshev's points, which is close to the best one."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


# On f64.


def _small_expm1(x: Number) -> Number:
    """Taylor's series, for an `x` within ln 2 / 2 of zero."""
    square = x * x
    higher_terms = x.polynomial([1 / math.factorial(n) for n in range(2, 14)])
    return square.do("fma", higher_terms, x)


def _reduced(x: Number) -> tuple[Number, Number]:
    """n and r, with x = n ln 2 + r."""
    bounded = x.unless(x > 800, 800).unless(x < -800, -800)
    n = (bounded * math.log2(math.e)).call("rint")
    whole = n.to(i32)
    rough = n.do("fma", -_LN2_HIGH, bounded)
    return whole, n.do("fma", -_LN2_LOW, rough)


def exp(x: Number) -> Number:
    n, rest = _reduced(x)
    return (_small_expm1(rest) + 1).call("ldexp", n)


def exp2(x: Number) -> Number:
    bounded = x.unless(x > 1100, 1100).unless(x < -1100, -1100)
    n = bounded.call("rint")
    return (_small_expm1((bounded - n) * _LN2_HIGH) + 1).call("ldexp", n.to(i32))


def expm1(x: Number) -> Number:
    n, rest = _reduced(x)
    small = _small_expm1(rest)
    scale = x.like(1).call("ldexp", n)
    result = small.do("fma", scale, scale - 1)
    result = result.unless(x > 64, (small + 1).call("ldexp", n))  # there `scale` alone may overflow
    return result.call("copysign", x)


def log(x: Number, unit: float = 1.0, per_octave: float = _LN2_HIGH) -> Number:
    """With m near 1, ln m = 2 atanh((m - 1) / (m + 1))."""
    mantissa = x.call("amdgcn.frexp.mant")
    exponent = x.call("amdgcn.frexp.exp", gives=i32).to(f64)
    low = mantissa < math.sqrt(0.5)
    mantissa = mantissa.unless(low, mantissa * 2)
    exponent = exponent.unless(low, exponent - 1)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = (ratio * ratio).polynomial([2 * unit / n for n in range(1, 24, 2)])
    result = exponent.do("fma", per_octave, ratio * series)
    result = result.unless(x.do("eq", math.inf), x)
    result = result.unless(x.do("eq", 0), -math.inf)
    return result.unless(x < 0, math.nan)


def log2(x: Number) -> Number:
    return log(x, math.log2(math.e), 1.0)


def log1p(x: Number) -> Number:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1
    result = log(rounded) * (x / (rounded - 1))
    return result.unless(rounded.do("eq", 1) | x.do("eq", math.inf), x)


# On f32. The chip's own `exp2`, `rsqrt` and `rcp` take subnormal numbers for zero, as operands and as results.


def in_octaves(x: Number) -> Number:
    """`x` over ln 2, for an exponential."""
    negation = x.value.made_by("sub")  # as in a sigmoid. Here the sign of a zero does not matter.
    if negation and negation.operands[0].constant == 0:
        return Number(x.builder, negation.operands[1]) * -math.log2(math.e)
    return x * math.log2(math.e)


def exp2_with_subnormals(x: Number) -> Number:
    tiny = x < -126
    raised = x + x.like(0).unless(tiny, 64)
    return raised.do("exp2") * x.like(1).unless(tiny, 2.0**-64)


def rsqrt_with_subnormals(x: Number) -> Number:
    tiny = x < 2.0**-126
    scaled = x * x.like(1).unless(tiny, 2.0**24)
    return scaled.do("rsqrt") * x.like(1).unless(tiny, 2.0**12)


def sine(x: Number, quarters: int = 0) -> Number:
    """Of `x` plus some quarter turns, as an f64. Whole turns drop out of each exact product, so any `x` is right."""
    wide = x.to(f64)
    fraction = whole = wide.like(0)  # in quarter turns
    for piece in range(1, _PIECES + 1):
        scale = 2 ** (_PIECE_BITS * piece)
        digits = int(_INVERSE_TURN * scale) % 2**_PIECE_BITS
        product = wide * float(Fraction(4 * digits, scale))
        turns = (product * 0.25).call("rint")
        fraction = fraction + turns.do("fma", -4, product)
        nearest = fraction.call("rint")  # taking it out at once keeps a tiny remainder exact
        fraction, whole = fraction - nearest, whole + nearest
    angle = fraction * (math.pi / 2)
    quadrant = whole.to(i32) + quarters
    square = angle * angle
    even = square.polynomial([(-1) ** n / math.factorial(2 * n) for n in range(7)])
    odd = square.polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    result = (odd * angle).unless((quadrant & 1).do("ne", 0), even)
    result = result.unless((quadrant & 2).do("ne", 0), result * -1)
    return result if quarters else result.unless(x.do("eq", 0), wide)


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log2_erfc(beyond: float) -> float:
    return math.log2(math.erfc(1 + beyond))


def _tanh_over_root(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def erf(x: Number) -> Number:
    size = x.do("abs")
    beyond_one = size.do("min", 4) - 1
    tail = 1 - beyond_one.polynomial(_fitted(_log2_erfc, 0, 3, 8)).do("exp2")
    near_zero = x * (x * x).polynomial(_fitted(_erf_over_root, 0, 1, 6))
    return near_zero.unless(size > 1, tail.call("copysign", x))


def tanh(x: Number) -> Number:
    size = x.do("abs")
    exp_of_twice = (size * (2 * math.log2(math.e))).do("exp2")
    tail = (exp_of_twice + 1).call("amdgcn.rcp").do("fma", -2, 1)
    near_zero = x * (x * x).polynomial(_fitted(_tanh_over_root, 0, 0.5, 6))
    return near_zero.unless(size > 0.7, tail.call("copysign", x))


def power(x: Number, y: Number) -> Number:
    base, exponent = x.to(f64), y.to(f64)
    magnitude = base.do("abs")
    size = exp2(log2(magnitude) * exponent)
    size = size.unless(magnitude.do("eq", 1) | exponent.do("eq", 0), 1)
    half = exponent * 0.5
    is_fractional = exponent.do("floor").do("ne", exponent)
    is_not_even = half.do("floor").do("ne", half)
    is_odd = is_not_even & (is_fractional ^ 1)
    signed = size.unless(is_odd, size.call("copysign", base))
    has_no_real_value = is_fractional & (base < 0) & (base > -math.inf)
    return signed.unless(has_no_real_value, math.nan).to(f32)
