"""Matrix products. The IR has one, `dot`; higher precisions are built from it here."""

from __future__ import annotations

import math
from typing import Any, Unpack

from treadle.errors import CompilationError
from treadle.ir import Attributes, Shape
from treadle.language import checks
from treadle.language.arithmetic import compare, where
from treadle.language.conversion import as_tensor, constant, convert, reinterpret, reshaped
from treadle.language.dtypes import (
    bfloat16,
    dtype,
    float8e4b15,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint32,
)
from treadle.language.trace import current, emit, operation
from treadle.language.values import tensor

# The products of pieces that each precision adds to that of the leading pieces, smallest first.
_CORRECTIONS = {
    "tf32x3": ((1, 0), (0, 1)),
    "bf16x3": ((1, 0), (0, 1)),
    "bf16x6": ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)),
}


def product_shape(a: tensor, b: tensor) -> Shape:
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


def product(a: tensor, b: tensor, acc: tensor, *scales: tensor, **attrs: Unpack[Attributes]) -> tensor:
    shape, operands = acc.shape, [a, b, acc, *scales]
    if len(shape) > 3:
        operands = [reshaped(x, (math.prod(shape[:-2]), *x.shape[-2:])) for x in operands]
    return reshaped(emit("dot", acc.dtype, operands[2].shape, *operands, **attrs), shape)


def accumulator(acc: Any, type: dtype, shape: Shape) -> tensor:
    if acc is None:
        return constant(0, type, shape)
    if not isinstance(acc, tensor) or acc.shape != shape or acc.dtype is not type:
        raise checks.expected("the accumulator", f"a tile of type {type}{list(shape)}", acc)
    return acc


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
        small = product(left[i], right[j], small, precision=unit)
    small = where(compare("eq", small, small), small, 0.0)  # an infinity leaves NaN for its lesser pieces
    return product(left[0], right[0], small, precision=unit) + acc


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
    shape = product_shape(a, b)
    if out_dtype is None:
        out_dtype = float16 if isinstance(acc, tensor) and acc.dtype is float16 else float32
    type = _result_type(a.dtype, b.dtype, checks.element_type(out_dtype, "`out_dtype`"))
    acc = accumulator(acc, type, shape)
    precision = _precision(input_precision, allow_tf32)
    if a.dtype is float32 and precision in _CORRECTIONS:
        return _compensated_product(a, b, acc, precision)
    if a.dtype is float32:
        return product(a, b, acc, precision=precision)
    if float8e4b15 in (a.dtype, b.dtype):
        a, b = convert(a, float16), convert(b, float16)
    attrs: Attributes = {"precision": "ieee"}
    if a.dtype.is_fp8():
        attrs |= _coarse_sums(max_num_imprecise_acc, a.shape[-1])
    return product(a, b, acc, **attrs)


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
