"""Operators on tensors, and the elementwise functions that follow the same rules of promotion."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, Unpack

from treadle.errors import CompilationError
from treadle.ir import Attributes
from treadle.language import checks
from treadle.language.conversion import (
    as_tensor,
    coerce,
    common_shape,
    convert,
    promote,
    reinterpret,
    stretched,
    typed_if_unfit,
)
from treadle.language.dtypes import (
    dtype,
    float8e4b15,
    float8e4nv,
    float8e5,
    float16,
    float32,
    get_int_dtype,
    int1,
    int32,
    int64,
    uint8,
    uint32,
)
from treadle.language.trace import emit, method, operation, warn
from treadle.language.values import tensor
from treadle.language.widening import typed_literal, widened_bfloat16

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ON_BOOLEANS = {"add": "xor", "sub": "xor", "mul": "and", "min": "and", "max": "or", "ne": "xor"}


class PropagateNan(Enum):
    NONE = 0
    ALL = 0xFFFF


def compute(opcode: str, type: dtype, *values: Any, **attrs: Unpack[Attributes]) -> tensor:
    """An elementwise op on `values`, each converted to `type`, which the op may only have to emulate."""
    shape = common_shape(*values)
    result = int1 if opcode in _COMPARISONS else type
    if type is int1:
        opcode = _ON_BOOLEANS.get(opcode, opcode)
        if opcode not in ("and", "or", "xor"):
            wide = compute(opcode, uint32, *values)
            return wide if opcode in _COMPARISONS else convert(wide & 1, int1)
    elif type.is_fp8():
        narrow = [coerce(x, type, shape) for x in values]
        return convert(compute(opcode, float16, *narrow), result)
    operands = [coerce(x, type, shape) for x in values]
    return emit(opcode, result, shape, *operands, **attrs)


def _is_pointer(x: Any) -> bool:
    return isinstance(x, tensor) and x.dtype.is_ptr()


def offset_pointer(pointer: tensor, offset: Any) -> tensor:
    offset = as_tensor(offset)
    if not offset.dtype.is_int():
        raise checks.expected("what is added to a pointer", "an integer", offset)
    if offset.dtype.primitive_bitwidth < 32:
        offset = convert(offset, int32)
    shape = common_shape(pointer, offset)
    return emit("addptr", pointer.dtype, shape, stretched(pointer, shape), stretched(offset, shape))


def _add(x: Any, y: Any) -> tensor:
    if _is_pointer(x):
        return offset_pointer(x, y)
    if _is_pointer(y):
        return offset_pointer(y, x)
    return compute("add", promote(x, y), x, y)


def _sub(x: Any, y: Any) -> tensor:
    if not _is_pointer(x):
        return compute("sub", promote(x, y), x, y)
    y = as_tensor(y)
    if not y.dtype.is_int():
        raise checks.expected("what is subtracted from a pointer", "an integer", y)
    signed = y if y.dtype.is_int_signed() else convert(y, int64)
    return offset_pointer(x, -signed)


def _mul(x: Any, y: Any) -> tensor:
    return compute("mul", promote(x, y), x, y)


def _truediv(x: Any, y: Any) -> tensor:
    type = promote(x, y, dividing=True)
    return compute("div", float32 if type.is_int() else type, x, y)


def _floordiv(x: Any, y: Any) -> tensor:
    type = promote(x, y, dividing=True)
    if not type.is_int():
        raise CompilationError(f"`//` needs integers, but the operands are {type}; tl.floor(a / b) rounds floats down")
    return compute("div", type, x, y)


def _mod(x: Any, y: Any) -> tensor:
    return compute("rem", promote(x, y, dividing=True), x, y)


def _negate(x: tensor) -> tensor:
    """-0.0 - x has the opposite sign for every float, where 0.0 - x has not for x = 0.0."""
    if x.dtype in (float8e4nv, float8e5, float8e4b15):  # a way through f16 would saturate an infinity
        return reinterpret(reinterpret(x, uint8) ^ 0x80, x.dtype)
    if x.dtype.is_floating():
        return _sub(-0.0, x)
    return _sub(False if x.dtype is int1 else 0, x)


def _integer_type(x: Any, y: Any) -> dtype:
    type = promote(x, y)
    if not type.is_int():
        raise CompilationError(f"invalid operands of type {type}: a bitwise operator needs integers")
    return type


def _bitwise(opcode: str, x: Any, y: Any) -> tensor:
    return compute(opcode, _integer_type(x, y), x, y)


def _shift_right(x: Any, y: Any) -> tensor:
    """The shift is arithmetic if `x` is signed, even where promotion makes the result unsigned."""
    type = _integer_type(x, y)
    if isinstance(x, tensor) and x.dtype.is_int_signed() and type.is_int_unsigned():
        return convert(compute("shr", get_int_dtype(type.primitive_bitwidth, True), x, y), type)
    return compute("shr", type, x, y)


def compare(opcode: str, x: Any, y: Any) -> tensor:
    if _is_pointer(x) and _is_pointer(y):
        x, y = reinterpret(x, int64), reinterpret(y, int64)
    x, y = typed_if_unfit(x, y)
    return compute(opcode, promote(x, y), x, y)


def _invert(x: tensor) -> tensor:
    if not x.dtype.is_int():
        raise checks.expected("the operand of `~`", "an integer", x)
    return compute("xor", x.dtype, x, x.dtype.ir.wrap(-1))


def _define_operators(operators: dict[str, Callable[[Any, Any], tensor]]) -> None:
    for name, function in operators.items():
        setattr(tensor, f"__{name}__", lambda x, y, function=function: function(x, y))
        setattr(tensor, f"__r{name}__", lambda x, y, function=function: function(y, x))


_define_operators({"add": _add, "sub": _sub, "mul": _mul, "truediv": _truediv, "floordiv": _floordiv, "mod": _mod})
_define_operators({name: partial(_bitwise, name) for name in ("and", "or", "xor")})
_define_operators({"lshift": partial(_bitwise, "shl"), "rshift": _shift_right})
_define_operators({name: partial(compare, name) for name in _COMPARISONS})
tensor.__neg__ = _negate
tensor.__pos__ = lambda x: x
tensor.__invert__ = _invert


def boolean(x: Any, what: str) -> tensor:
    value = as_tensor(x)
    if value.dtype is not int1:
        raise checks.expected(what, "boolean (int1)", value)
    return value


@method
def logical_and(x: Any, y: Any) -> tensor:
    return boolean(x, "an operand of `and`") & boolean(y, "an operand of `and`")


@method
def logical_or(x: Any, y: Any) -> tensor:
    return boolean(x, "an operand of `or`") | boolean(y, "an operand of `or`")


def _comparable(*values: Any) -> tuple[Any, ...]:
    """The operands of `minimum`, `maximum` and `clamp`."""
    return typed_if_unfit(*(widened_bfloat16(typed_literal(value)) for value in values))


def _extreme(opcode: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    x, y = _comparable(x, y)
    type = promote(x, y)
    keeps_nan = checks.choice(propagate_nan, "`propagate_nan`", *PropagateNan) is PropagateNan.ALL
    return compute(f"{opcode}_nan" if keeps_nan and type.is_floating() else opcode, type, x, y)


@operation
def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The lesser of each pair. A NaN loses, unless `propagate_nan` is ALL."""
    return _extreme("min", x, y, propagate_nan)


@operation
def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The greater of each pair. A NaN loses, unless `propagate_nan` is ALL."""
    return _extreme("max", x, y, propagate_nan)


@operation
def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """`x`, held between `min` and `max`."""
    operands = _comparable(x, min, max)
    type, shape = promote(*operands), common_shape(*operands)
    x, low, high = (coerce(operand, type, shape) for operand in operands)
    return minimum(maximum(x, low, propagate_nan), high, propagate_nan)


@operation
def where(condition: Any, x: Any, y: Any) -> tensor:
    """`x` where `condition` holds, and `y` elsewhere. Both are evaluated."""
    condition = as_tensor(condition)
    if condition.dtype is not int1:
        warn(f"the condition of tl.where should be boolean, not {condition.dtype}: it is compared with 0")
    are_like_pointers = _is_pointer(x) and _is_pointer(y) and x.dtype is y.dtype
    type = x.dtype if are_like_pointers else promote(x, y)
    shape = common_shape(condition, x, y)
    return emit("select", type, shape, coerce(condition, int1, shape), coerce(x, type, shape), coerce(y, type, shape))
