"""Elementwise functions of real numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.arithmetic import compute
from treadle.language.conversion import as_tensor, convert, promote, reinterpret, typed_if_unfit
from treadle.language.dtypes import dtype, float32, float64, int32, int64, uint8, uint32, uint64
from treadle.language.trace import emit, method, operation
from treadle.language.values import tensor, tensors_in
from treadle.language.widening import follows_36, typed_literal

__all__ = [
    "abs",
    "ceil",
    "cos",
    "div_rn",
    "erf",
    "exp",
    "exp2",
    "fdiv",
    "floor",
    "fma",
    "log",
    "log2",
    "rsqrt",
    "sin",
    "sqrt",
    "sqrt_rn",
    "umulhi",
]


def _among(name: str, value: Any, *allowed: dtype) -> tensor:
    x = as_tensor(value)
    if x.dtype not in allowed:
        raise CompilationError(f"tl.{name}: Expected dtype {' or '.join(map(str, allowed))}, but got {x.dtype}")
    return x


def _unary(opcode: str, meaning: str, allowed: tuple[dtype, ...] = (float32, float64)) -> Callable[[Any], tensor]:
    def function(x: Any) -> tensor:
        x = _among(opcode, x, *allowed)
        return emit(opcode, x.dtype, x.shape, x)

    function.__name__ = function.__qualname__ = opcode
    function.__doc__ = meaning
    return method(function)


exp = _unary("exp", "e to the power of `x`.")
exp2 = _unary("exp2", "2 to the power of `x`.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
erf = _unary("erf", "The error function.")
sqrt = _unary("sqrt", "The square root, approximate in f32.")
sqrt_rn = _unary("sqrt_rn", "The square root, rounded to nearest.", (float32,))
rsqrt = _unary("rsqrt", "1 / sqrt(x), approximate.")
floor = _unary("floor", "The greatest whole number that is not above `x`.")
ceil = _unary("ceil", "The least whole number that is not below `x`.")


@method
def abs(x: Any) -> tensor:
    """The absolute value."""
    value = as_tensor(x)
    if value.dtype.is_ptr():
        raise checks.expected("the argument of tl.abs", "a number", value)
    if value.dtype.is_fp8():
        return reinterpret(reinterpret(value, uint8) & 0x7F, value.dtype)
    return value if value.dtype.is_int_unsigned() else emit("abs", value.dtype, value.shape, value)


@operation
def umulhi(x: Any, y: Any) -> tensor:
    """The high half of the unsigned product."""
    x, y = typed_if_unfit(typed_literal(x), typed_literal(y))
    for value in tensors_in((x, y)) or (x, y):
        _among("umulhi", value, int32, int64, uint32, uint64)
    type = promote(x, y)
    if type.is_floating():
        raise CompilationError(f"tl.umulhi needs integers, but got {type}")
    return compute("mulhi", type, x, y)


@operation
def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """x / y on floats. In f32 it is approximate, unless `ieee_rounding` is set; `approx` also narrows the range."""
    exact, fast = checks.flag(ieee_rounding, "`ieee_rounding`"), checks.flag(approx, "`approx`")
    type = promote(x, y, dividing=True)
    if not type.is_floating():
        raise CompilationError(f"tl.fdiv needs floats, but got {type}")
    if fast and (exact or type is not float32):
        raise CompilationError("`approx` is for f32, and cannot go with `ieee_rounding`")
    if fast:
        return compute("div", type, x, y, approx=True)
    quotient = compute("div_rn" if exact and type is float32 else "div", type, x, y)
    alike = isinstance(x, tensor) and isinstance(y, tensor) and x.dtype is y.dtype
    return convert(quotient, x.dtype) if alike and x.dtype is not type and follows_36() else quotient


@operation
def div_rn(x: Any, y: Any) -> tensor:
    """x / y, rounded to nearest."""
    operands = [_among("div_rn", value, float32) if isinstance(value, tensor) else value for value in (x, y)]
    return compute("div_rn", float32, *operands)


@operation
def fma(x: Any, y: Any, z: Any) -> tensor:
    """x * y + z, rounded once."""
    x, y, z = typed_if_unfit(*map(typed_literal, (x, y, z)))
    type = promote(x, y, z)
    return compute("fma", type, x, y, z) if type.is_floating() else compute("mul", type, x, y) + z
