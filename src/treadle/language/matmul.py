"""Matrix products. The IR has one, `dot`; higher precisions and scaled formats are built from it here."""

from __future__ import annotations

import math
from typing import Any, Unpack

from treadle.errors import CompilationError
from treadle.ir import Attributes, Shape
from treadle.language import checks
from treadle.language.arithmetic import compare, maximum, where
from treadle.language.conversion import as_tensor, constant, convert, reinterpret, reshaped, stretched
from treadle.language.dtypes import (
    bfloat16,
    dtype,
    float8e4b15,
    float8e4nv,
    float8e5,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint8,
    uint16,
    uint32,
)
from treadle.language.shapes import interleave, trans
from treadle.language.trace import current, emit, operation
from treadle.language.values import tensor

# The products of pieces that each precision adds to that of the leading pieces, smallest first.
_CORRECTIONS = {
    "tf32x3": ((1, 0), (0, 1)),
    "bf16x3": ((1, 0), (0, 1)),
    "bf16x6": ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)),
}
_FORMATS = {"e2m1": uint8, "e4m3": float8e4nv, "e5m2": float8e5, "bf16": bfloat16, "fp16": float16}


def _product_shape(a: tensor, b: tensor) -> Shape:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise CompilationError(
            f"a dot needs shapes [..., M, K] and [..., K, N], but got {list(a.shape)} and {list(b.shape)}"
        )
    return checks.shape((*a.shape[:-1], b.shape[-1]))


def _result_type(a: dtype, b: dtype, out_dtype: dtype) -> dtype:
    if a is not b and not (a.is_fp8() and b.is_fp8()):
        raise CompilationError(f"the operands of a dot must have one type, but are {a} and {b}")
    if a is int8:
        return int32
    if not a.is_floating():
        raise CompilationError(f"a dot takes floats or int8, not {a}")
    if out_dtype is bfloat16 or (a not in (bfloat16, float32, float64) and out_dtype not in (float16, float32)):
        raise CompilationError(f"out_dtype={out_dtype} is unsupported for {a}: use float32 or float16, then cast")
    if a is float64:
        return float64
    return float32 if a in (bfloat16, float32) else out_dtype


def _product(a: tensor, b: tensor, acc: tensor, **attrs: Unpack[Attributes]) -> tensor:
    shape = acc.shape
    if len(shape) > 3:
        a, b, acc = (reshaped(x, (math.prod(shape[:-2]), *x.shape[-2:])) for x in (a, b, acc))
    return reshaped(emit("dot", acc.dtype, acc.shape, a, b, acc, **attrs), shape)


def _pieces(x: tensor, precision: str) -> list[tensor]:
    """Narrow numbers whose sum is close to `x`, largest first."""
    if precision == "tf32x3":
        bits = reinterpret(x, uint32)
        rounded = reinterpret((bits + 0x1000) & 0xFFFF_E000, float32)
        leading = where(compare("eq", x, x), rounded, math.nan)  # the top bits of `x` might be an infinity's
        return [leading, x - leading]
    pieces = [convert(x, bfloat16)]
    for _ in range(2 if precision == "bf16x6" else 1):
        x = x - pieces[-1]
        pieces.append(convert(x, bfloat16))
    return pieces


def _compensated_product(a: tensor, b: tensor, acc: tensor, precision: str) -> tensor:
    """With a = a0 + a1 and b = b0 + b1, a b is close to (a1 b0 + a0 b1) + a0 b0. The small products are added first."""
    left, right = _pieces(a, precision), _pieces(b, precision)
    unit = "tf32" if precision == "tf32x3" else "ieee"
    small = constant(0, float32, acc.shape)
    for i, j in _CORRECTIONS[precision]:
        small = _product(left[i], right[j], small, precision=unit)
    small = where(compare("eq", small, small), small, 0.0)  # an infinity leaves NaN for its lesser pieces
    return _product(left[0], right[0], small, precision=unit) + acc


@operation
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> tensor:
    """input @ other + acc, over any batch axes. The result is f32, i32 for int8, f64 for f64, or `out_dtype`."""
    a, b = as_tensor(input), as_tensor(other)
    shape = _product_shape(a, b)
    if out_dtype is None:
        out_dtype = float16 if isinstance(acc, tensor) and acc.dtype is float16 else float32
    type = _result_type(a.dtype, b.dtype, checks.element_type(out_dtype, "`out_dtype`"))
    if acc is None:
        acc = constant(0, type, shape)
    elif not isinstance(acc, tensor) or acc.shape != shape or acc.dtype is not type:
        raise checks.expected("the accumulator", f"a tile of type {type}{list(shape)}", acc)
    precision = _precision(input_precision, allow_tf32)
    if a.dtype is float32 and precision in _CORRECTIONS:
        return _compensated_product(a, b, acc, precision)
    if a.dtype is float32:
        return _product(a, b, acc, precision=precision)
    if float8e4b15 in (a.dtype, b.dtype):
        a, b = convert(a, float16), convert(b, float16)
    attrs: Attributes = {"precision": "ieee"}
    if a.dtype.is_fp8():
        attrs |= _coarse_sums(max_num_imprecise_acc, a.shape[-1])
    return _product(a, b, acc, **attrs)


def _precision(input_precision: str | None, allow_tf32: bool | None) -> str:
    if input_precision is not None and allow_tf32 is not None:
        raise CompilationError("give `input_precision` or `allow_tf32`, not both")
    if input_precision is None:
        allowed = allow_tf32 is None or checks.flag(allow_tf32, "`allow_tf32`")
        input_precision = current().backend.dot_precision if allowed else "ieee"
    spelled = checks.text(input_precision, "`input_precision`").lower()
    return checks.choice(spelled, "`input_precision`", "ieee", "tf32", *_CORRECTIONS)


def _coarse_sums(limit: Any, depth: int) -> Attributes:
    """The attribute that limits how many fp8 products may be added with fewer bits than f32 has."""
    if limit is None:
        default = current().options.max_num_imprecise_acc_default
        return {} if default is None or default > depth else {"imprecise": default}
    if checks.integer(limit, "`max_num_imprecise_acc`") > depth:
        raise CompilationError(f"max_num_imprecise_acc ({limit}) must be <= K ({depth})")
    return {"imprecise": checks.integer(limit, "`max_num_imprecise_acc`")}


def _unpack_e2m1(packed: tensor) -> tensor:
    """Two 4-bit floats in each byte, low half first, along the last axis, as f16."""
    bits = convert(interleave(packed & 0xF, packed >> 4), uint16)
    sign = (bits & 8) << 12
    magnitude = (bits & 7) << 9
    return reinterpret(sign | magnitude, float16) * 2.0**14  # the biases are 1 and 15


def _decode(x: tensor, scale: Any, format: str, packed_along_k: bool, type: dtype, fast_math: bool) -> tensor:
    """The numbers that an operand of shape [..., rows, K] stands for."""
    stored = _FORMATS[format]
    if x.dtype is not stored and not (x.dtype.is_int() and x.dtype.primitive_bitwidth == stored.primitive_bitwidth):
        raise checks.expected(f"an operand in {format}", f"{stored}, or its bits as integers", x)
    x = reinterpret(x, stored)
    if format == "e2m1":
        x = _unpack_e2m1(x) if packed_along_k else trans(_unpack_e2m1(trans(x)))
    elif not packed_along_k:
        raise CompilationError(f"only e2m1 is packed, so {format} cannot be packed along another axis than K")
    x = convert(x, type)
    if scale is None:
        return x
    return _scaled(x, as_tensor(scale), fast_math)


def _scaled(x: tensor, scale: tensor, fast_math: bool) -> tensor:
    """Each scale is for a group of 16 or 32 neighbours along the last axis."""
    group = 16 if scale.dtype is float8e4nv or scale.numel * 16 == x.numel else 32
    groups = (*x.shape[:-1], x.shape[-1] // group)
    if scale.shape != groups or scale.dtype not in (uint8, int8, float8e4nv):
        raise checks.expected("the scale", f"a tile of uint8 or fp8e4nv with shape {list(groups)}", scale)
    if scale.dtype is not float8e4nv:  # e8m0: a bare exponent
        exponent = convert(reinterpret(scale, uint8), uint32)
        scale = reinterpret(maximum(exponent << 23, 1 << 22), float32)  # 0 stands for 2**-127, which is subnormal
        scale = scale if fast_math else where(exponent < 255, scale, math.nan)
    by_group = reshaped(convert(scale, x.dtype), (*groups, 1))
    by_element = stretched(by_group, (*groups, group))
    return x * reshaped(by_element, x.shape)


@operation
def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: str,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = float32,
) -> tensor:
    """A dot of microscaled operands, which are decoded to bf16 (beside an fp16 operand, to fp16) and scaled first."""
    formats = [checks.choice(checks.text(f, "a format"), "a format", *_FORMATS) for f in (lhs_format, rhs_format)]
    if out_dtype is not float32:
        raise checks.expected("`out_dtype`", "tl.float32", out_dtype)
    type = float16 if "fp16" in formats else bfloat16
    fast = checks.flag(fast_math, "`fast_math`")
    a = _decode(as_tensor(lhs), lhs_scale, formats[0], checks.flag(lhs_k_pack, "`lhs_k_pack`"), type, fast)
    b = _decode(trans(rhs), rhs_scale, formats[1], checks.flag(rhs_k_pack, "`rhs_k_pack`"), type, fast)
    return dot(a, trans(b), acc)
