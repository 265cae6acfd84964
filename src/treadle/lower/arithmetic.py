"""Arithmetic that no chip has, in terms of what all have: narrow integers, and 8-bit floats in software."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import Attributes, DType, Value
from treadle.ir.types import f32, i1, i32, integer, u8, u32
from treadle.lower.context import Lowering

_BITWISE, _AT_ANY_WIDTH = ("and", "or", "xor"), ("select", "bitcast", "extern")


class Minifloat(NamedTuple):
    mantissa: int
    bias: int
    largest: float
    nan: int  # the code of a NaN; 0x80 in the formats that have no negative zero
    has_infinity: bool = False


MINIFLOATS = {
    "e4m3": Minifloat(3, 7, 448.0, 0x7F),
    "e5m2": Minifloat(2, 15, 57344.0, 0x7F, has_infinity=True),
    "e4m3fnuz": Minifloat(3, 8, 240.0, 0x80),
    "e5m2fnuz": Minifloat(2, 16, 57344.0, 0x80),
}


def portable(lowering: Lowering, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes) -> Value:
    """Emit the op, or rewrite it so that integer arithmetic is 32 or 64 bits wide, and no cast involves i1 or fp8."""
    builder, source = lowering.builder, operands[0].dtype
    rewritten = None
    if opcode == "cast":
        rewritten = _awkward_cast(lowering, operands[0], dtype, attrs.get("rounding") == "rtz")
    elif opcode == "abs" and dtype.is_float and dtype.bits < 32:
        rewritten = _without_sign(lowering, operands[0])
    elif opcode == "abs" and dtype.kind in ("uint", "bool"):
        rewritten = operands[0]
    elif source.bits < 32 and opcode not in _AT_ANY_WIDTH and not (source is i1 and opcode in _BITWISE):
        rewritten = _in_32_bits(lowering, opcode, operands, dtype, attrs)
    elif opcode in ("min_nan", "max_nan") and dtype.is_integer:
        opcode = opcode.removesuffix("_nan")
    return rewritten or builder.emit(opcode, *operands, type=dtype.scalar, **attrs)


def _cast(lowering: Lowering, value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else lowering.compute("cast", [value], dtype, {})


def _awkward_cast(lowering: Lowering, value: Value, dtype: DType, toward_zero: bool) -> Value | None:
    builder, source = lowering.builder, value.dtype
    if source is i1:
        return builder.emit("select", value, builder.const(1, dtype), builder.const(0, dtype))
    if source.name in MINIFLOATS:
        return _cast(lowering, _decode(lowering, value), dtype)
    if dtype.name in MINIFLOATS:
        return _encode(lowering, _cast(lowering, value, f32), dtype, toward_zero)
    if source.is_float != dtype.is_float and any(side.is_integer and side.bits < 32 for side in (source, dtype)):
        return _cast(lowering, _cast(lowering, value, i32), dtype)
    return None


def _without_sign(lowering: Lowering, value: Value) -> Value:
    builder, bits = lowering.builder, integer(value.dtype.bits)
    magnitude = builder.apply("and", _cast(lowering, builder.bitcast(value, bits), u32), bits.limits[1] >> 1)
    return builder.bitcast(_cast(lowering, magnitude, bits), value.dtype)


def _in_32_bits(
    lowering: Lowering, opcode: str, operands: Sequence[Value], dtype: DType, attrs: Attributes
) -> Value | None:
    builder, source = lowering.builder, operands[0].dtype
    if not source.is_integer and source.name not in MINIFLOATS:
        return None
    wide = integer(32, source.kind == "int" and opcode != "mulhi") if source.is_integer else f32
    compares = opcode in ("lt", "le", "gt", "ge", "eq", "ne")
    widened = [_cast(lowering, value, wide) for value in operands]
    result = lowering.compute(opcode, widened, i1 if compares else wide, attrs)
    if source is i1 and not compares:
        return builder.apply("ne", builder.apply("and", result, 1), 0)
    return _cast(lowering, result, dtype)


def _decode(lowering: Lowering, value: Value) -> Value:
    builder, form = lowering.builder, MINIFLOATS[value.dtype.name]
    code = builder.cast(builder.bitcast(value, u8), u32)
    magnitude = builder.apply("and", code, 0x7F)
    unsigned = builder.apply("shl", magnitude, 23 - form.mantissa)
    aligned = builder.emit("or", unsigned, builder.apply("shl", builder.apply("and", code, 0x80), 24))
    # With the bits in an f32's places, only the exponent's bias is wrong, for subnormal numbers too.
    number = builder.apply("mul", builder.bitcast(aligned, f32), 2.0 ** (127 - form.bias))
    if form.has_infinity:
        special = builder.bitcast(builder.apply("or", aligned, 0x7F800000), f32)
        return builder.emit("select", builder.apply("ge", magnitude, 0x7C), special, number)
    is_nan = builder.apply("eq", code if form.nan == 0x80 else magnitude, form.nan)
    return builder.emit("select", is_nan, builder.const(float("nan"), f32), number)


def _encode(lowering: Lowering, value: Value, dtype: DType, toward_zero: bool) -> Value:
    """Round to nearest even, or toward zero, and saturate."""
    builder, form = lowering.builder, MINIFLOATS[dtype.name]
    apply, dropped = builder.apply, 23 - form.mantissa
    magnitude = apply("min", builder.emit("abs", value), form.largest)
    bits = builder.bitcast(magnitude, u32)
    steps = apply("mul", magnitude, 2.0 ** (form.bias - 1 + form.mantissa))  # of the subnormal spacing
    if toward_zero:
        subnormal = builder.cast(steps, u32)
    else:
        almost_half_more = apply("add", bits, (1 << dropped - 1) - 1)
        bits = builder.emit("add", almost_half_more, apply("and", apply("shr", bits, dropped), 1))
        subnormal = apply("and", builder.bitcast(apply("add", steps, 2.0**23), u32), 0xFF)
    normal = apply("sub", apply("shr", bits, dropped), (127 - form.bias) << form.mantissa)
    code = builder.emit("select", apply("lt", magnitude, 2.0 ** (1 - form.bias)), subnormal, normal)
    signed = builder.emit("or", code, apply("and", apply("shr", builder.bitcast(value, u32), 24), 0x80))
    if form.nan == 0x80:
        signed = builder.emit("select", apply("eq", code, 0), code, signed)
    code = builder.emit("select", builder.emit("ne", value, value), builder.const(form.nan, u32), signed)
    return builder.bitcast(builder.cast(code, u8), dtype)
