"""The conversions that the IR wants spelled out: of literals, of element types and of shapes."""

from __future__ import annotations

import math
import struct
from functools import lru_cache, partial, reduce
from numbers import Integral, Real
from typing import Any

from treadle.errors import CompilationError
from treadle.ir import Attributes, Shape
from treadle.language import checks
from treadle.language.dtypes import (
    bfloat16,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    int1,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from treadle.language.trace import emit, method, operation
from treadle.language.values import describe, tensor

_MIN_NORMAL_F32 = 2.0**-126
_MAX_F32 = (2 - 2.0**-23) * 2.0**127


def literal_type(value: Any) -> dtype:
    """The type that a Python number has on its own."""
    if isinstance(value, bool):
        return int1
    if isinstance(value, int | Integral):
        for candidate in (int32, uint32, int64, uint64):
            low, high = candidate.ir.limits
            if low <= int(value) <= high:
                return candidate
        raise CompilationError(f"an integer of {int(value).bit_length()} bits fits no type")
    if isinstance(value, float | Real):
        size = abs(float(value))
        fits_f32 = size == 0 or not math.isfinite(size) or _MIN_NORMAL_F32 <= size <= _MAX_F32
        return float32 if fits_f32 else float64
    raise CompilationError(f"expected a tensor or a number, but got {describe(value)}")


@lru_cache(maxsize=1024)
def _nearest(value: float, type: dtype) -> float:
    """As in Triton, a narrow type gets what is nearest to the nearest f32."""
    if type is float64:
        return value
    if type is float32 and abs(value) <= _MAX_F32:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    from treadle.support.numerics import round_to  # NumPy is slow to import, and few kernels get here

    single = round_to(value, float32.ir)
    return single if type is float8e5 and math.isinf(single) else round_to(single, type.ir)


def _zero(zero: float, type: dtype) -> float:
    """The fnuz types have only +0.0: the bits of -0.0 are their NaN."""
    return 0.0 if type in (float8e4b8, float8e5b16) else float(zero)


def constant(value: Any, type: dtype, shape: Shape = ()) -> tensor:
    """A tile that holds `value`, converted to `type`, in every element."""
    own = literal_type(value)
    if type.is_ptr() or type is float8e4b15 or (type.is_int() and not math.isfinite(value)):
        return convert(constant(value, own, shape), type)
    if type.is_floating():  # the cache would take -0.0 for 0.0
        number = _nearest(float(value), type) if value else _zero(value, type)
    elif type is int1:
        number = 1 if value else 0
    else:
        number = type.ir.wrap(int(value))
    return emit("const", type, shape, value=number)


@operation
def to_tensor(x: Any) -> tensor:
    """A number as a run-time scalar."""
    return as_tensor(x)


def as_tensor(x: Any) -> tensor:
    return x if isinstance(x, tensor) else constant(x, literal_type(x))


def reshaped(x: tensor, shape: Shape) -> tensor:
    return x if x.shape == shape else emit("reshape", x.dtype, shape, x)


def stretched(x: tensor, shape: Shape) -> tensor:
    """`x` broadcast to `shape`, with leading axes added as needed."""
    own = x.shape
    if own == shape:
        return x
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise CompilationError(f"a tile of shape {list(own)} does not broadcast to {list(shape)}")
    if (value := x.handle.constant) is not None:
        return emit("const", x.dtype, shape, value=value)
    if own:
        x = reshaped(x, _with_rank(own, len(shape)))
    return x if x.shape == shape else emit("broadcast", x.dtype, shape, x)


def common_shape(*values: Any) -> Shape:
    """The shape to which tensors and numbers broadcast together."""
    shape: Shape = ()
    for value in values:
        own = value.shape if isinstance(value, tensor) else ()
        if own and own != shape:
            shape = _broadcast_shapes(shape, own) if shape else own
    return shape


def _broadcast_shapes(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    extents = []
    for a, b in zip(_with_rank(first, rank), _with_rank(second, rank), strict=True):
        if a != b and 1 not in (a, b):
            raise CompilationError(
                f"shapes {list(first)} and {list(second)} do not broadcast: "
                f"extents must be equal or 1, but {a} meets {b}"
            )
        extents.append(max(a, b))
    return checks.shape(tuple(extents))


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def along(x: tensor, axis: int, rank: int) -> tensor:
    """A tile of one axis, as that `axis` among `rank`. The others have extent 1."""
    shape = [1] * rank
    shape[axis] = x.numel
    return reshaped(x, tuple(shape))


def coerce(x: Any, type: dtype, shape: Shape) -> tensor:
    """A tensor or a number, converted to `type` and broadcast to `shape`."""
    return stretched(convert(x, type), shape) if isinstance(x, tensor) else constant(x, type, shape)


def typed_if_unfit(*values: Any) -> tuple[Any, ...]:
    """The operands of a function that takes any number: `x < 300` of an int8 compares in int32, as in Triton 3.6."""
    type = common_type(*values)
    return values if all(fits(value, type) for value in values) else tuple(map(as_tensor, values))


def together(values: tuple[Any, ...]) -> list[tensor]:
    """`values` as tensors of one shape, each with its own type."""
    shape = common_shape(*values)
    return [stretched(as_tensor(value), shape) for value in values]


def promote_integers(a: dtype, b: dtype) -> dtype:
    """The wider type, or at equal width the unsigned one."""
    return max(a, b, key=lambda type: (type.primitive_bitwidth, type.is_int_unsigned()))


def promote(*values: Any, dividing: bool = False) -> dtype:
    """The type in which an operation on `values` is done. Numbers of no higher kind take the tensors' type."""
    result = common_type(*values, dividing=dividing)
    for value in values:
        if not fits(value, result):
            raise CompilationError(f"the constant {value} is out of range for {result}: cast one operand")
    return result


def fits(value: Any, type: dtype) -> bool:
    """False for a number that lies outside an integer type."""
    if isinstance(value, tensor) or not type.is_int():
        return True
    low, high = type.ir.limits
    return bool(low <= value <= high)


def common_type(*values: Any, dividing: bool = False) -> dtype:
    """`promote`, whether or not the numbers fit."""
    types = [value.dtype for value in values if isinstance(value, tensor)]
    literals = [literal_type(value) for value in values if not isinstance(value, tensor)]
    if any(type.is_ptr() for type in types):
        raise CompilationError(f"this operation is not defined between {' and '.join(map(str, types + literals))}")
    wider = partial(_wider, dividing=dividing)
    result = reduce(wider, types or literals)
    if literals:
        literal = reduce(wider, literals)
        if literal.kind().value > result.kind().value:
            return wider(result, literal)
    return wider(result, result)  # a division widens even a lone f16


def _wider(a: dtype, b: dtype, dividing: bool) -> dtype:
    if dividing and (a.is_floating() or b.is_floating()):
        return float64 if float64 in (a, b) else float32
    if a is b:
        return a
    for candidate, result in ((float64, float64), (float32, float32), (float16, float16), (bfloat16, float32)):
        if a is candidate or b is candidate:
            return result
    if a.is_fp8() and b.is_fp8():
        return float16
    if not (a.is_int() and b.is_int()):
        raise CompilationError(f"{a} and {b} have no common type: cast one operand")
    if dividing and a.is_int_signed() != b.is_int_signed():
        raise CompilationError(f"Cannot use /, // or % on {a} and {b}, because they have different signedness")
    return promote_integers(a, b)


def reinterpret(x: tensor, type: dtype) -> tensor:
    if x.dtype.primitive_bitwidth != type.primitive_bitwidth:
        widths = f"{x.dtype.primitive_bitwidth} bits and {type} has {type.primitive_bitwidth}"
        raise CompilationError(f"a bitcast must keep the width, but {x.dtype} has {widths}")
    return tensor(x.handle, type) if x.dtype.ir is type.ir else emit("bitcast", type, x.shape, x)


def convert(x: tensor, type: dtype, rounding: str | None = None) -> tensor:
    source = x.dtype
    if source is type:
        return x
    if source.is_ptr() or type.is_ptr():
        return _convert_pointer(x, type)
    if source is float8e4b15:
        return convert(_widen_e4b15(x), type)
    if type is float8e4b15:
        half = convert(x, float16, "rtz" if source in (float32, float64) else None)
        return _narrow_e4b15(half)
    if type is float8e5 and rounding == "rtz" and source.is_floating():
        return _truncate_to_e5m2(x)
    if (step := _stepping_stone(source, type)) is not None:
        halfway = convert(x, step, rounding if source is float64 else None)
        return convert(halfway, type, rounding)
    if type is int1:
        return emit("ne", int1, x.shape, x, constant(0, source, x.shape))
    attrs: Attributes = {"rounding": "rtz"} if rounding == "rtz" else {}
    return emit("cast", type, x.shape, x, **attrs)


def _convert_pointer(x: tensor, type: dtype) -> tensor:
    """From or to a pointer."""
    if type is int1:
        return convert(reinterpret(x, int64), int1)
    if x.dtype.is_floating() or (type not in (int64, uint64) and not type.is_ptr()):
        raise CompilationError(f"{x.dtype} cannot be cast to {type}")
    address = x if x.dtype.primitive_bitwidth == 64 else convert(x, uint64)
    return reinterpret(address, type)


def at_least_32_bits(x: tensor) -> tensor:
    if x.dtype.primitive_bitwidth >= 32:
        return x
    return convert(x, float32 if x.dtype.is_floating() else int32)


def _stepping_stone(source: dtype, type: dtype) -> dtype | None:
    """The type through which a conversion goes where no GPU makes it directly."""
    if source.is_fp8():
        return None if type in (float16, bfloat16, float32) else float16
    if type.is_fp8():
        return None if source in (float16, bfloat16, float32) else float32
    return float32 if source in (float16, bfloat16) and type is not float32 else None


def _truncate_to_e5m2(x: tensor) -> tensor:
    """e5m2 is the upper byte of an f16. An infinity stays one, where rounding to nearest saturates."""
    half = reinterpret(convert(x, float16, "rtz"), uint16)
    return reinterpret(convert(half >> 8, uint8), float8e5)


def _widen_e4b15(x: tensor) -> tensor:
    """fp8e4b15 is an f16 that lacks the top bit of the exponent and the last seven of the fraction."""
    bits = convert(reinterpret(x, uint8), uint16)
    sign = (bits & 0x80) << 8
    magnitude = (bits & 0x7F) << 7
    return reinterpret(sign | magnitude, float16)


def _narrow_e4b15(x: tensor) -> tensor:
    bits = reinterpret(x, uint16)
    size = emit("min", uint16, x.shape, bits & 0x7FFF, constant(0x3F00, uint16, x.shape))
    sign = (bits >> 8) & 0x80
    rounded = (size + 0x40) >> 7
    return reinterpret(convert(sign | rounded, uint8), float8e4b15)


@method
def cast(input: Any, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> tensor:
    """Convert to `dtype`, or with `bitcast` keep the bits. Floats narrow to nearest even ("rtne") or with "rtz"."""
    x, type = as_tensor(input), checks.element_type(dtype)
    if checks.flag(bitcast, "`bitcast`") and not (x.dtype.is_ptr() or type.is_ptr()):
        return reinterpret(x, type)
    rounding = checks.choice(fp_downcast_rounding, "`fp_downcast_rounding`", None, "rtne", "rtz")
    narrows = x.dtype.is_floating() and type.is_floating() and type.primitive_bitwidth < x.dtype.primitive_bitwidth
    if rounding and not narrows and type is not x.dtype:
        raise CompilationError(f"`fp_downcast_rounding` is for narrowing a float, not for {x.dtype} to {type}")
    return convert(x, type, rounding)


tensor.to = cast
