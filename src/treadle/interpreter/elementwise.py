"""Arithmetic. Where a GPU may approximate, the result here is the nearest one."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from treadle.interpreter.machine import Kernel, computes
from treadle.ir import Op
from treadle.support import numerics
from treadle.support.numerics import Array, numpy_type

_EXACT: dict[str, Kernel] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "div_rn": operator.truediv,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "mulhi": numerics.multiply_high,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "sqrt_rn": np.sqrt,
    "select": lambda condition, a, b: np.asarray(np.where(condition, a, b))[()],
    "hint": lambda x: x,
}
_IN_FLOAT64: dict[str, Kernel] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos")},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@computes(*_EXACT)
def _exact(op: Op) -> Kernel:
    if op.opcode in ("add", "sub") and op.result.dtype.kind == "bool":
        return operator.xor
    return _EXACT[op.opcode]


@computes(*_IN_FLOAT64)
def _transcendental(op: Op) -> Kernel:
    function, type = _IN_FLOAT64[op.opcode], numpy_type(op.result.dtype)
    return lambda x: function(x.astype(np.float64)).astype(type)[()]


@computes("div")
def _divide(op: Op) -> Kernel:
    return operator.truediv if op.result.dtype.is_float else lambda a, b: (a - np.fmod(a, b)) // b


def _extreme(a: Array, b: Array, greatest: bool, keep_nan: bool = False) -> Array:
    """The minimum or maximum of floats, of which -0.0 is less than +0.0."""
    chosen: Array
    if greatest:
        chosen = np.maximum(a, b) if keep_nan else np.fmax(a, b)
    else:
        chosen = np.minimum(a, b) if keep_nan else np.fmin(a, b)
    if chosen.all():
        return chosen
    x, y = numerics.bits_of(a), numerics.bits_of(b)
    of_equals = x & y if greatest else x | y  # only the sign bits can differ
    return np.where(a == b, of_equals.view(chosen.dtype), chosen)[()]


@computes("min", "max", "min_nan", "max_nan")
def _min_or_max(op: Op) -> Kernel:
    greatest = op.opcode.startswith("max")
    if op.result.dtype.is_float:
        return partial(_extreme, greatest=greatest, keep_nan=op.opcode.endswith("nan"))
    return np.maximum if greatest else np.minimum


@computes("fma")
def _fma(op: Op) -> Kernel:
    return partial(numerics.fma, dtype=op.result.dtype) if op.result.dtype.is_float else lambda a, b, c: a * b + c


@computes("cast")
def _cast(op: Op) -> Kernel:
    return partial(numerics.convert, dtype=op.result.dtype, rounding=op.attrs.get("rounding"))


@computes("bitcast")
def _bitcast(op: Op) -> Kernel:
    type = numpy_type(op.result.dtype)
    return lambda x: x.view(type)


@computes("addptr")
def _addptr(op: Op) -> Kernel:
    pointee = op.result.dtype.pointee
    assert pointee is not None
    size: Any = np.int64(pointee.bytes)
    return lambda pointer, offset: pointer + offset.astype(np.int64) * size
