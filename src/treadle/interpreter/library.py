"""The device library on the CPU. Real functions are computed in float64, and rounded to the result's type."""

from __future__ import annotations

import ctypes
import ctypes.util
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce
from statistics import NormalDist
from typing import Any

import numpy as np

from treadle.errors import InterpreterError
from treadle.interpreter.machine import Kernel, computes
from treadle.ir import DType, Op, types
from treadle.language.extra.symbols import NAMES, ROUNDINGS
from treadle.support import numerics
from treadle.support.numerics import Array, numpy_type


def _each(function: Callable[..., float]) -> Kernel:
    return np.vectorize(function, otypes=[np.float64])


@cache
def _c_function(name: str, arity: int) -> Any:
    function = ctypes.CDLL(ctypes.util.find_library("m"))[name]
    function.restype = ctypes.c_double
    function.argtypes = [ctypes.c_int, ctypes.c_double] if name in ("jn", "yn") else [ctypes.c_double] * arity
    return function


def _from_c(name: str) -> Kernel:
    """A function of the C library, which returns NaN or infinity where Python's `math` raises."""
    return _each(lambda *args: _c_function(name, len(args))(*args))


@_each
def _normal_quantile(p: float) -> float:
    if p == 0:
        return -math.inf
    if p == 1:
        return math.inf
    return NormalDist().inv_cdf(p) if 0 < p < 1 else math.nan


def _erfinv(x: Array) -> Array:
    guess = np.copysign(_normal_quantile((1 - np.abs(x)) / 2) / math.sqrt(2), x)
    polished = guess - (_from_c("erf")(guess) - x) * np.exp(guess**2) * math.sqrt(math.pi) / 2
    return np.where(np.abs(x) < 0.5, polished, guess)


def _erfcx(x: Array) -> Array:
    tail = reduce(lambda fraction, n: x + n / 2 / fraction, range(60, 0, -1), x)
    return np.where(x < 4, np.exp(x * x) * _from_c("erfc")(x), 1 / (math.sqrt(math.pi) * tail))


def _modified_bessel(order: int, x: Array) -> Array:
    total = term = (x / 2) ** order
    for k in range(1, 520):  # the terms peak at k = x / 2, and the sum overflows beyond x = 714
        term = term * (x * x / (4 * k * (k + order)))
        total = total + term
    return total


def _sinpi(x: Array, quarter_turns: int = 0) -> Array:
    x = np.fmod(x, 2)
    nearest = np.rint(2 * x)
    angle, quadrant = np.pi * (x - nearest / 2), (nearest % 4 + quarter_turns) % 4
    return np.where(quadrant % 2, np.cos(angle), np.sin(angle)) * np.where(quadrant < 2, 1, -1)


def _round(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _norm(*sides: Array) -> Array:
    return reduce(np.hypot, sides)


def _byte_perm(type: DType, x: int, y: int, picks: int) -> int:
    """Each of the four low nibbles of `picks` chooses one of the eight bytes of x and y."""
    choices = (x % 2**32).to_bytes(4, "little") + (y % 2**32).to_bytes(4, "little")
    chosen = [choices[(picks >> shift) & 7] for shift in (0, 4, 8, 12)]
    return int.from_bytes(chosen, "little")


_IN_NUMPY = (
    "cbrt", "copysign", "cos", "cosh", "exp", "exp2", "expm1", "fmod", "ldexp", "log", "log10", "log1p", "log2", "rint",
    "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_IN_C = ("erfc", "j0", "j1", "jn", "lgamma", "logb", "remainder", "tgamma", "y0", "y1", "yn")
_REAL: dict[str, Kernel] = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "atan2")},
    **{name: getattr(np, name) for name in _IN_NUMPY},
    **{name: _from_c(name) for name in _IN_C},
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "cospi": lambda x: _sinpi(x, 1),
    "cyl_bessel_i0": lambda x: _modified_bessel(0, x),
    "cyl_bessel_i1": lambda x: _modified_bessel(1, x),
    "erfcinv": lambda x: -_normal_quantile(x / 2) / math.sqrt(2),
    "erfcx": _erfcx,
    "erfinv": _erfinv,
    "exp10": lambda x: 10.0**x,
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _from_c("logb")(x)),
    "normcdf": lambda x: _from_c("erfc")(-x / math.sqrt(2)) / 2,
    "normcdfinv": _normal_quantile,
    "pow": np.power,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rcp64h": lambda x: ((1 / x).view(np.int64) & np.int64(-(2**32))).view(np.float64),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": _sinpi,
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | low.astype(np.uint32)).view(np.float64),
}

# Functions of the operands' type and of their values as Python integers.
_WHOLE: dict[str, Callable[..., int]] = {
    "clz": lambda type, x: type.bits - (x % 2**type.bits).bit_length(),
    "popc": lambda type, x: (x % 2**type.bits).bit_count(),
    "ffs": lambda type, x: (x & -x).bit_length(),
    "brev": lambda type, x: int(f"{x % 2**type.bits:0{type.bits}b}"[::-1], 2),
    "mulhi": lambda type, x, y: (x * y) >> type.bits,
    "mul24": lambda type, x, y: (type.wrap(x << 8) >> 8) * (type.wrap(y << 8) >> 8),
    "hadd": lambda type, x, y: (x + y) >> 1,
    "rhadd": lambda type, x, y: (x + y + 1) >> 1,
    "sad": lambda type, x, y, z: abs(x - y) + z,
    "byte_perm": _byte_perm,
}
_RATIONAL: dict[str, Kernel] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "fma": lambda a, b, c: a * b + c,
}


def _rounded(name: str, mode: str, result: DType) -> Kernel:
    """A conversion or a basic operation, in one of IEEE's four roundings."""
    if not result.is_float:
        whole = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}[mode]
        saturated = types.integer(result.bits, signed="2u" not in name)
        return lambda x: numerics.convert(whole(x), saturated).astype(numpy_type(result))
    exact: Kernel = _RATIONAL.get(name, lambda x: x)

    def to_nearest(*args: Array) -> Array:
        if name == "fma":
            return numerics.fma(args[0], args[1], args[2], result)
        return np.sqrt(*args) if name == "sqrt" else numerics.convert(exact(*args), result)

    def excess(nearest: float, *args: float) -> float:
        """The sign of `nearest` minus the exact result."""
        if not all(map(math.isfinite, args)) or math.isnan(nearest) or (name in ("div", "rcp") and args[-1] == 0):
            return 0
        if math.isinf(nearest):
            return math.copysign(1, nearest)
        found, wanted = Fraction(nearest), exact(*map(Fraction, args))
        if name == "sqrt":  # a root is not rational, so its square is compared with the operand
            found = found**2
        if found == wanted:
            return 0
        return 1 if found > wanted else -1

    def directed(*args: Array) -> Array:
        nearest = to_nearest(*args)
        if mode == "rd" and name in ("add", "sub", "fma"):  # here terms that cancel give -0.0
            nearest = -to_nearest(-args[0], *args[1:-1], -args[-1])
        sign = _each(excess)(*(np.asarray(x).astype(object) for x in (nearest, *args)))
        unwanted = {"rd": 1, "ru": -1, "rz": np.sign(nearest)}[mode]
        moved = np.nextafter(nearest, (-sign * np.inf).astype(nearest.dtype))
        return np.where((sign != 0) & (sign == unwanted), moved, nearest)[()]

    return to_nearest if mode == "rn" else directed


def _in_float64(function: Kernel, result: DType) -> Kernel:
    def kernel(*args: Array) -> Array:
        wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in args]
        return numerics.convert(np.asarray(function(*wide)), result)[()]

    return kernel


@computes("extern")
def _extern(op: Op) -> Kernel:
    symbol, result = op.attrs["symbol"], op.result.dtype
    name = NAMES.get(symbol, symbol)
    if name.startswith("fast_"):  # fast_logf is log
        name = name.removeprefix("fast_").removesuffix("f")
    if name == "nextafter":
        return np.nextafter
    if name in _REAL:
        return _in_float64(_REAL[name], result)
    if name in _WHOLE:
        whole, type = _WHOLE[name], op.operands[0].dtype
        wrapped = np.vectorize(lambda *args: result.wrap(whole(type, *map(int, args))), otypes=[numpy_type(result)])
        return lambda *args: wrapped(*args)[()]
    operation, _, mode = name.rpartition("_")
    if mode in ROUNDINGS:
        return _rounded(operation, mode, result)
    raise InterpreterError(f"the interpreter does not know the function {symbol}", op.span)
