"""Elementwise functions of real numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import CompilationError
from treadle.language import checks
from treadle.language.arithmetic import compute
from treadle.language.conversion import as_tensor, convert, promote, reinterpret
from treadle.language.dtypes import dtype, float32, float64, int32, int64, uint8, uint32, uint64
from treadle.language.trace import emit, method, operation
from treadle.language.values import tensor

__all__ = [
    "abs", "ceil", "cos", "div_rn", "erf", "exp", "exp2", "fdiv", "floor", "fma", "log", "log2", "rsqrt", "sin", "sqrt",
    "sqrt_rn", "umulhi",
]  # fmt: skip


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
    x, y = (_among("umulhi", value, int32, int64, uint32, uint64) for value in (x, y))
    return compute("mulhi", promote(x, y), x, y)


@operation
def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """x / y on floats: approximate in f32, unless `ieee_rounding` is set."""
    type = promote(as_tensor(x), as_tensor(y))
    if not type.is_floating():
        raise CompilationError(f"tl.fdiv needs floats, but got {type}")
    if type is float64:
        return compute("div", type, x, y)
    return convert(compute("div_rn" if checks.flag(ieee_rounding, "`ieee_rounding`") else "div", float32, x, y), type)


@operation
def div_rn(x: Any, y: Any) -> tensor:
    """x / y, rounded to nearest."""
    operands = [_among("div_rn", value, float32) if isinstance(value, tensor) else value for value in (x, y)]
    return compute("div_rn", float32, *operands)


@operation
def fma(x: Any, y: Any, z: Any) -> tensor:
    """x * y + z, rounded once."""
    x, y, z = map(as_tensor, (x, y, z))
    type = promote(convert(x, promote(x, y)), z)
    return compute("fma", type, x, y, z) if type.is_floating() else compute("mul", type, x, y) + z
