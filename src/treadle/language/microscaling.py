"""Products of microscaled operands: narrow numbers, with a scale for each group along k.

Where the target's matrix instructions take the scales, so does the IR's `dot`. Elsewhere the numbers are widened and
scaled first.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from treadle.errors import CompilationError
from treadle.ir import Shape
from treadle.ir.types import e4m3, padded
from treadle.language import checks
from treadle.language.arithmetic import maximum, where
from treadle.language.conversion import as_tensor, constant, convert, reinterpret, reshaped, stretched
from treadle.language.dtypes import bfloat16, dtype, float8e4nv, float8e5, float16, float32, int8, uint8, uint16, uint32
from treadle.language.matmul import accumulator, dot, product, product_shape
from treadle.language.shapes import interleave, split, trans
from treadle.language.trace import current, operation
from treadle.language.values import tensor

_FORMATS = {"e2m1": uint8, "e4m3": float8e4nv, "e5m2": float8e5, "bf16": bfloat16, "fp16": float16}
_GROUP, _NVFP4_GROUP = 32, 16  # the numbers for which an instruction takes one scale
_SHORTEST_K = 128  # of such an instruction
_NO_SCALING = 127  # as an exponent


class _Operand(NamedTuple):
    stored: tensor  # of shape [..., rows, K], with one of those halved if it is packed
    scale: tensor | None
    packed_along_k: bool

    @property
    def is_packed(self) -> bool:
        return self.stored.dtype is uint8

    @property
    def shape(self) -> Shape:
        """Of the numbers that it holds."""
        *batch, rows, depth = self.stored.shape
        if not self.is_packed:
            return self.stored.shape
        return (*batch, rows, 2 * depth) if self.packed_along_k else (*batch, 2 * rows, depth)

    def numbers(self) -> tensor:
        if not self.is_packed:
            return self.stored
        return _unpack_e2m1(self.stored) if self.packed_along_k else trans(_unpack_e2m1(trans(self.stored)))


def _operand(x: tensor, scale: Any, format: str, packed_along_k: bool) -> _Operand:
    stored = _FORMATS[format]
    if x.dtype is not stored and not (x.dtype.is_int() and x.dtype.primitive_bitwidth == stored.primitive_bitwidth):
        raise checks.expected(f"an operand in {format}", f"{stored}, or its bits as integers", x)
    if len(x.shape) < 2:
        raise checks.expected(f"an operand in {format}", "a tile of at least two axes", x)
    if format != "e2m1" and not packed_along_k:
        raise CompilationError(f"only e2m1 is packed, so {format} cannot be packed along another axis than K")
    return _Operand(reinterpret(x, stored), None if scale is None else as_tensor(scale), packed_along_k)


def _unpack_e2m1(packed: tensor) -> tensor:
    """Two 4-bit floats in each byte, low half first, along the last axis, as f16."""
    bits = convert(interleave(packed & 0xF, packed >> 4), uint16)
    sign = (bits & 8) << 12
    magnitude = (bits & 7) << 9
    return reinterpret(sign | magnitude, float16) * 2.0**14  # the biases are 1 and 15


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


def _decoded(operand: _Operand, type: dtype, fast_math: bool) -> tensor:
    numbers = convert(operand.numbers(), type)
    return numbers if operand.scale is None else _scaled(numbers, operand.scale, fast_math)


def _groups_of(operand: _Operand, group: int = _GROUP) -> Shape:
    return (*operand.shape[:-1], operand.shape[-1] // group)


def _has_exponents(operand: _Operand) -> bool:
    scale = operand.scale
    return scale is None or (scale.dtype in (uint8, int8) and scale.shape == _groups_of(operand))


def _is_nvfp4(operand: _Operand) -> bool:
    scale = operand.scale
    has_e4m3 = scale is not None and scale.dtype is float8e4nv and scale.shape == _groups_of(operand, _NVFP4_GROUP)
    return has_e4m3 and operand.is_packed and operand.packed_along_k


def _suit_an_instruction(left: _Operand, right: _Operand) -> bool:
    offered, both = current().backend.scaled_dots, (left, right)
    if offered is None or (offered.shapes and (*left.shape[:-1], right.shape[-2]) not in offered.shapes):
        return False
    for operand in both:
        is_narrow = operand.stored.dtype.primitive_bitwidth == 8
        if not is_narrow or operand.shape[-1] < _SHORTEST_K or operand.shape != padded(operand.shape):
            return False
    return all(map(_has_exponents, both)) or (e4m3 in offered.scale_types and all(map(_is_nvfp4, both)))


def _as_fp8(operand: _Operand) -> tensor:
    """e4m3 holds every e2m1 number."""
    return convert(operand.numbers(), float8e4nv) if operand.is_packed else operand.stored


def _as_long_as_fp8(operand: _Operand) -> tensor:
    """The IR's `dot` ignores the second of each two bytes, so a repeat will do, and takes no register."""
    if not operand.is_packed:
        return operand.stored
    shape = operand.stored.shape
    return reshaped(stretched(reshaped(operand.stored, (*shape, 1)), (*shape, 2)), operand.shape)


def _repacked(operand: _Operand) -> _Operand:
    """With its pairs of e2m1 along K."""
    if operand.packed_along_k:
        return operand
    across = trans(operand.stored)
    codes = trans(interleave(across & 0xF, across >> 4))
    low, high = split(reshaped(codes, (*codes.shape[:-1], codes.shape[-1] // 2, 2)))
    return _Operand(low | high << 4, operand.scale, packed_along_k=True)


def _factors(left: _Operand, right: _Operand) -> tuple[tensor, tensor]:
    """Both of shape [..., rows, K], with e2m1 as it is if the instructions can take that."""
    offered = current().backend.scaled_dots
    mixes_widths = offered is not None and offered.mixes_widths
    if mixes_widths:
        left, right = _repacked(left), _repacked(right)
    if all(operand.is_packed and operand.packed_along_k for operand in (left, right)):
        return left.stored, right.stored
    as_wide = _as_long_as_fp8 if mixes_widths else _as_fp8
    return as_wide(left), as_wide(right)


def _scales(operand: _Operand) -> tensor:
    if operand.scale is None:
        return constant(_NO_SCALING, uint8, _groups_of(operand))
    return operand.scale if _is_nvfp4(operand) else reinterpret(operand.scale, uint8)


def _product_with_scales(left: _Operand, right: _Operand, acc: Any) -> tensor:
    a, b_by_columns = _factors(left, right)
    b = trans(b_by_columns)
    total = accumulator(acc, float32, product_shape(a, b))
    return product(a, b, total, _scales(left), _scales(right), precision="ieee")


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
    """A dot of microscaled operands. In software they are decoded to bf16, or beside an fp16 operand to fp16."""
    formats = [checks.choice(checks.text(f, "a format"), "a format", *_FORMATS) for f in (lhs_format, rhs_format)]
    if out_dtype is not float32:
        raise checks.expected("`out_dtype`", "tl.float32", out_dtype)
    fast = checks.flag(fast_math, "`fast_math`")
    left = _operand(as_tensor(lhs), lhs_scale, formats[0], checks.flag(lhs_k_pack, "`lhs_k_pack`"))
    right = _operand(trans(rhs), rhs_scale, formats[1], checks.flag(rhs_k_pack, "`rhs_k_pack`"))
    if _suit_an_instruction(left, right):
        return _product_with_scales(left, right, acc)
    type = float16 if "fp16" in formats else bfloat16
    return dot(_decoded(left, type, fast), trans(_decoded(right, type, fast)), acc)
